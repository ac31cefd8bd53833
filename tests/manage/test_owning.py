"""While a job is at its site it is ours: the schedd leaves it alone, and its policy and its log are our work."""

import os

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, AccessPoint, Desk
from tests.harness.queues import (
    ABORT,
    COMPLETED,
    DOWN,
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
    PATIENCE,
    RUNNING,
    SUBMIT,
    UP,
    WHOLE_LIFE,
    copy_id,
    settle,
    wait_ad,
    wait_count,
    wait_gone,
)
from tests.harness.services import mark, polls

STALE = "JobStatus == 1 && time() - QDate > 1"
OVERRUN = "RemoteWallClockTime > 3"
LIMITS = {
    "hold": f"periodic_hold = {OVERRUN}",
    "hold with a reason": f'periodic_hold = {OVERRUN}\nperiodic_hold_reason = "too slow"\nperiodic_hold_subcode = 12',
    "remove": f"periodic_remove = {OVERRUN}",
    "system hold": '+Limit = "hold"',
    "system remove": '+Limit = "remove"',
}
SYSTEM_LIMITS = {
    "SYSTEM_PERIODIC_HOLD": f'Limit =?= "hold" && {OVERRUN}',
    "SYSTEM_PERIODIC_HOLD_REASON": 'strcat("the limit of ", Owner)',
    "SYSTEM_PERIODIC_HOLD_SUBCODE": 34,
    "SYSTEM_PERIODIC_REMOVE": f'Limit =?= "remove" && {OVERRUN}',
}
VERDICT = ("JobStatus", "HoldReason", "HoldReasonCode", "HoldReasonSubCode", "RemoveReason")


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.pool("site", slots=2 * len(LIMITS))


@pytest.fixture(autouse=True)
def _empty_site(site):
    yield
    site.thaw()
    site.run("condor_rm", "-all", check=False)


def test_a_restart_of_the_schedd_with_the_site_away_changes_no_job(box, site):
    point = AccessPoint(box, box.pool("restarted", extra={"SYSTEM_PERIODIC_REMOVE": f"Pilot =?= true && {STALE}"}))
    point.close_gate()
    own, system = jobs = point.submit(site, count=2)
    service = point.start()
    wait_count(point.pool, f"JobStatus == {RUNNING}", 2)
    point.wait_logged(jobs, EXECUTE)
    point.run("condor_qedit", own, "PeriodicRemove", STALE)
    point.run("condor_qedit", system, "Pilot", "true")

    site.freeze()
    service.freeze()
    point.pool.kill()
    point.pool.revive()
    witness = point.pool.submit("executable = /bin/true\n+Pilot = true", point.owner, point.folder)
    wait_gone(point.pool, *witness)  # So the schedd has applied the policy since its start.
    assert [ad["JobStatus"] for ad in point.pool.jobs()] == [RUNNING, RUNNING]

    service.thaw()
    site.thaw()
    polls(service, site)
    point.open_gate()
    point.assert_done(jobs)
    assert [[event for event in point.events(job) if event not in (DOWN, UP)] for job in jobs] == [WHOLE_LIFE] * 2


def test_a_limit_on_run_time_is_enforced_during_the_run_as_stock_does(box, site):
    stock = Desk(box, box.pool("stock", extra=SYSTEM_LIMITS))
    ours = AccessPoint(box, box.pool("ours", extra=SYSTEM_LIMITS))
    ours.close_gate()
    ours.start()
    jobs = {desk: {case: desk.submit(site, lines)[0] for case, lines in LIMITS.items()} for desk in (stock, ours)}

    def outcome(desk, case):
        job = jobs[desk][case]
        desk.wait_logged([job], ABORT if "remove" in case else HOLD)
        if "remove" in case:
            cluster = f"ClusterId == {job.split('.')[0]}"
            [ad] = wait_for(lambda: desk.pool.history(cluster), f"{job} to leave", PATIENCE)
        else:
            ad = wait_ad(desk.pool, job, JobStatus=HELD)
        events = desk.events(job)
        if desk is stock and events[-2:] == [ABORT, ABORT]:  # Now and then stock logs one removal twice.
            events.pop()
        return {name: ad.get(name) for name in VERDICT}, events

    for case in LIMITS:
        assert outcome(ours, case) == outcome(stock, case), case
    running = f'JobStatus == {RUNNING} && SubmitterId == "{ours.pool.name}"'
    wait_for(lambda: not site.jobs(running, ["ProcId"]), "the copies to stop")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can sign a token with the pool's key")
def test_a_job_submitted_with_a_token_from_another_domain_is_served(box, site, monkeypatch):
    point = AccessPoint(box, box.factory("foreign", {"TRUST_UID_DOMAIN": "true"}))
    user = f"{point.owner}@elsewhere.example"
    token = point.write("tokens/foreign", point.pool.run("condor_token_create", "-identity", user), 0o600)
    with monkeypatch.context() as patch:
        patch.setitem(point.pool.env, "_CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS", "IDTOKENS")
        patch.setitem(point.pool.env, "_CONDOR_SEC_TOKEN_DIRECTORY", str(token.parent))
        [job] = point.submit(site)
    assert point.pool.job(job)["User"] == user

    point.start()
    point.assert_done([job])
    assert point.events(job) == WHOLE_LIFE
    assert (point.folder / f"{job}.out").owner() == point.owner


def test_a_job_waits_while_its_hold_or_its_end_cannot_be_logged(box):
    point, site = AccessPoint(box), box.pool("site", slots=1)
    gate = point.gate("ending")
    [ending], (removed, held_here, held_there) = point.submit(site, name="ending"), point.submit(site, NEVER, 3)
    service = point.start()
    point.wait_logged([ending], EXECUTE)
    point.wait_logged([removed, held_here, held_there], GRID_SUBMIT)
    point.seen([removed, held_here, held_there], site)
    log = point.folder / "events.log"
    log.chmod(0o444)

    seen = mark(service)
    gate.unlink()
    point.run("condor_rm", removed)
    point.run("condor_hold", held_here)
    site.run("condor_hold", copy_id(point.pool, held_there))
    point.seen([ending], site, "COMPLETED")
    point.seen([held_there], site, "HELD")
    wait_for(lambda: point.fetched_run("ending"), "the output")
    assert f"{log}: Permission denied" in service.wait_event("action_failed", after=seen)["reason"]
    polls(service, site, 4)
    for job in (ending, removed):
        assert point.pool.job(job)["Managed"] == "External"

    log.chmod(0o644)
    point.wait_logged([held_here, held_there], HOLD)
    wait_gone(point.pool, ending, removed)
    settle(site, [held_here, held_there])
    assert point.events(ending) == WHOLE_LIFE and point.runs("ending") == 1
    assert point.pool.history(f"JobStatus == {COMPLETED}", ["ExitCode"]) == [{"ExitCode": 0}]
    assert point.events(removed) == [SUBMIT, GRID_SUBMIT, ABORT]
    assert point.events(held_here) == point.events(held_there) == [SUBMIT, GRID_SUBMIT, HOLD]
