"""The released service is stopped with jobs in flight, and this one starts on its settings and its state."""

from gridmanager_sandbox import wait_for
from tests.harness.arc import PROXY, ArcPoint, wait_cleaned
from tests.harness.desk import NEVER, Desk
from tests.harness.queues import (
    ABORT,
    COMPLETED,
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
    PATIENCE,
    RELEASE,
    RUNNING,
    SUBMIT,
    TERMINATE,
    WHOLE_LIFE,
    copies_ever,
    copy_id,
    wait_ad,
    wait_count,
    wait_empty,
)
from tests.harness.release import as_released
from tests.harness.services import alarms, answer, recorded

CLOSED = "condor closed@localhost localhost"


def written_managed(pool, job):
    return pool.run("condor_q", job, "-af:r", "Managed").strip()


def test_jobs_that_the_release_left_in_flight_are_adopted_as_they_are(box):
    pool, site = box.pool("ap", stock=False), box.pool("site", slots=4)
    desk = Desk(box, pool, gated=False)
    service = box.service(pool, {"mode": "manage", "poll": {"timeout": "30s"}, "submit": {"retry_delay": "1h"}})
    gates = {name: desk.gate(name) for name in ("running", "ended", "removed")}
    running, ended, removed = (desk.submit(site, name=name)[0] for name in gates)
    idle, held = desk.submit(site, NEVER, 2)
    [retried] = desk.submit(site, "max_retries = 1", codes="1 0")

    with as_released(box, service):
        service.take_over()
        service.start()
        desk.wait_logged([running, ended, removed], EXECUTE)
        service.wait_event("job_retry", job=retried)
        desk.wait_logged([idle, held], GRID_SUBMIT)
        desk.run("condor_hold", held)
        wait_ad(pool, held, GridJobStatus="HELD")
        assert written_managed(pool, running) == '"External"'  # As only the release leaves it.
        answer(service, "drain", CLOSED, "--reason", "new disks")
        wait_for(lambda: answer(service, "report")[0]["failed"] == 1, "the first attempt to be counted")
        events = service.cli("events").stdout
        assert service.stop() == 0
    gates["ended"].unlink()
    wait_count(site, f"JobStatus == {COMPLETED}", 1)
    desk.run("condor_rm", removed)
    [fresh] = desk.submit(site)

    service.start()
    wait_ad(pool, running, JobStatus=RUNNING, Managed="External")
    wait_for(lambda: written_managed(pool, idle).startswith("ifThenElse"), "the claim of this release")
    desk.run("condor_hold", idle)
    wait_ad(pool, idle, GridJobStatus="HELD")
    assert pool.job(held)["JobStatus"] == HELD and desk.runs(retried) == 1
    assert len(recorded(service, running, "job_submitted")) == 1
    site.run("condor_qedit", copy_id(pool, idle), copy_id(pool, held), "Requirements", "true")
    desk.run("condor_release", held, idle)
    pool.run("condor_qedit", retried, "GridManagerNotBefore", "0")
    gates["running"].unlink()
    wait_empty(pool, site)

    once = [running, ended, removed, idle, held, fresh]
    wait_for(lambda: copies_ever(site) == sorted([*once, retried, retried]), "one copy for each attempt")
    desk.assert_done([idle, held, fresh])
    desk.assert_done([retried], runs=2)
    assert [(desk.runs(name), desk.fetched_run(name)) for name in gates] == [(1, 1), (1, 1), (1, None)]
    assert [desk.events(job) for job in (running, ended, fresh)] == [WHOLE_LIFE] * 3
    assert desk.events(removed) == [SUBMIT, GRID_SUBMIT, EXECUTE, ABORT]
    assert desk.events(held) == desk.events(idle) == [SUBMIT, GRID_SUBMIT, HOLD, RELEASE, EXECUTE, TERMINATE]
    assert alarms(service) == []

    assert "job_retry" in events and service.cli("events").stdout.startswith(events)
    assert [(row["resource"], row["reason"]) for row in answer(service, "downtimes")] == [(CLOSED, "new disks")]

    def totals():
        (row,) = answer(service, "report", "--resource", site.name)
        return [row[name] for name in ("submitted", "succeeded", "failed", "removed")]

    wait_for(lambda: totals() == [8, 6, 1, 1], "both releases' attempts, each counted once")


def test_so_are_its_jobs_at_an_arc_ce(box):
    point, site = ArcPoint(box), box.arc("arc", slots=4)
    service, pool = point.service, point.pool
    gates = {name: point.gate(name) for name in ("running", "ended", "removed", "released")}
    [running] = point.submit(site, PROXY, name="running")
    ended, removed, released = (point.submit(site, name=name)[0] for name in ("ended", "removed", "released"))

    with as_released(box, service):
        service.start()
        point.wait_logged([running, ended, removed, released], EXECUTE)
        [waiting] = point.submit(site)
        point.run("condor_hold", released)  # Under the release, that leaves its copy running.
        point.wait_logged([released], HOLD)
        point.run("condor_release", released)
        wait_ad(pool, released, JobStatus=RUNNING)
        point.wait_logged([waiting], GRID_SUBMIT)
        assert written_managed(pool, running) == '"External"'
        assert service.stop() == 0
    copies = {job: point.copy(job) for job in (running, ended, removed, released, waiting)}
    gates["ended"].unlink()
    wait_for(lambda: site.jobs()[copies[ended]] == "FINISHED", "a copy to end unseen", PATIENCE)
    point.run("condor_rm", removed)

    service.start()
    point.assert_done([waiting])
    for job in (running, released):
        wait_for(lambda job=job: written_managed(pool, job).startswith("ifThenElse"), "the claim of this release")
        assert point.copy(job) == copies[job]
    for name in ("running", "released"):
        gates[name].unlink()
    wait_empty(pool)
    wait_cleaned(site)
    assert [(point.runs(name), point.fetched_run(name)) for name in gates] == [(1, 1), (1, 1), (1, None), (1, 1)]
    assert [point.events(job) for job in (running, ended)] == [WHOLE_LIFE] * 2
    assert [point.final_events(job) for job in (removed, released)] == [[ABORT], [TERMINATE]]
    assert alarms(service) == []
