"""`abandon` and `orphans`, and who may give which order."""

import getpass

import pytest

from gridmanager_sandbox import owners, wait_for
from tests.harness.desk import Desk
from tests.harness.queues import ABORT, REMOVED, copies, settle
from tests.harness.services import answer, recorded, refused, take_down


def test_abandoned_jobs_leave_and_their_copies_go_when_the_site_returns(box, grid):
    site = box.pool("site")
    service = grid.start()
    (alive,), (plain,) = grid.submit(site), grid.submit(site)
    (kept,) = grid.submit(site, "leave_in_queue = true")
    grid.seen([alive, plain, kept], site)
    take_down(service, site)
    grid.pool.run("condor_rm", plain, kept)
    assert "remove it with condor_rm first" in refused(service, "abandon", alive)
    assert answer(service, "abandon", plain, "--dry-run")[0]["done"]
    assert grid.pool.job(plain)["JobStatus"] == REMOVED

    answer(service, "abandon", plain, kept, "--reason", "site is gone")
    wait_for(lambda: not grid.pool.job(plain), "the job to leave")
    assert grid.pool.job(kept)["Managed"] == "ScheddDone"
    assert grid.final_events(plain) == [ABORT]
    assert set(grid.final_events(kept)) == {ABORT}  # The schedd logs it too, as its periodic pass tries to drop it.
    (event,) = recorded(service, plain, "job_abandoned")
    assert (event["by"], event["reason"]) == (getpass.getuser(), "site is gone")

    service.kill()
    service.start()
    site.revive()
    settle(site, [alive])
    service.wait_event("copy_removed", count=2)
    assert not service.events("orphan")


def test_orphans_are_checked_again_and_removed_with_their_owners_credentials(box, grid):
    site = box.pool("site", tokens=True)
    service = grid.start()
    jobs = {}
    for owner in box.owners[:2]:
        token = box.token(box.workdir(owner) / "token", owner)
        jobs[owner] = Desk(box, grid.pool, owner).submit(site, f"scitokens_file = {token}", 2)
    grid.seen([job for pair in jobs.values() for job in pair], site)
    lost, alive = zip(*jobs.values(), strict=True)
    stranger = 'executable = /bin/true\n+SubmitterId = "elsewhere"\n+SubmitterGlobalJobId = "elsewhere#77.0#1"'
    site.submit(stranger, grid.owner, grid.folder)
    service.stop()  # So nobody sees whose they were.
    grid.pool.run("condor_rm", *lost)
    grid.pool.run("condor_rm", "-forcex", *lost)
    service.start().wait_event("orphan", count=len(lost))

    assert sorted(row["global_id"].split("#")[1] for row in answer(service, "orphans")) == list(lost)
    rows = answer(service, "orphans", "--remove", "--dry-run")
    assert sorted(row["global_id"].split("#")[1] for row in rows if not row["removed"]) == list(lost)
    assert len(site.jobs(f"JobStatus != {REMOVED}")) == len(lost) + len(alive) + 1

    assert all(row["removed"] for row in answer(service, "orphans", "--remove", "--reason", "tidy"))
    settle(site, [*alive, "77.0"])
    for owner, (job, _) in jobs.items():
        (event,) = recorded(service, job, "orphan_removed")
        assert (event["owner"], event["by"], event["reason"]) == (owner, getpass.getuser(), "tidy")
    assert answer(service, "orphans") == []


def test_an_orphan_that_a_job_claims_after_all_is_spared(box, grid):
    site = box.pool("site")
    service = grid.start()
    (job,) = grid.submit(site)
    grid.seen([job], site)
    service.stop()
    copy = grid.pool.job(job)["GridJobId"]
    grid.pool.run("condor_hold", job)
    grid.pool.run("condor_qedit", job, "GridJobId", "undefined")
    service.configure({"poll": {"interval": "1000h"}})
    service.start().wait_event("orphan")

    grid.pool.run("condor_qedit", job, "GridJobId", f'"{copy}"')
    (row,) = answer(service, "orphans", "--remove", status=1)
    assert (row["removed"], row["reason"]) == (False, "it is no orphan any more")
    assert not site.jobs(f"JobStatus == {REMOVED}") and copies(site) == [job]


@pytest.mark.skipif(len(owners()) < 2, reason="needs several accounts")
def test_owners_act_on_their_own_jobs_only(box, grid):
    old, new = box.pool("old"), box.pool("new")
    service = grid.start()
    me, other = box.owners[:2]
    (mine,), (theirs,) = grid.submit(old), Desk(box, grid.pool, other).submit(old)
    grid.seen([mine, theirs], old)
    for command in (
        ("move", mine, theirs, "--to", new.resource),
        ("move", "--from", old.name, "--to", new.resource),
        ("abandon", theirs),
        ("drain", old.name),
        ("resume", old.name),
        ("orphans", "--remove"),
    ):
        assert "only root and the service's own account" in refused(service, *command, user=me)
    assert new.commands("query") == 0 and not service.events("move_requested")
    answer(service, "move", mine, "--to", new.resource, user=me)
    assert service.wait_event("move_requested", job=mine)["by"] == me
    settle(new, [mine])


def test_observe_mode_refuses_every_change(box, grid):
    site = box.pool("site")
    (job,) = grid.submit(site)
    service = grid.start(mode="observe")
    service.wait_event("poll")
    for command in (
        ("move", job, "--to", site.resource),
        ("abandon", job),
        ("orphans", "--remove"),
    ):
        assert "needs `mode: manage`" in refused(service, *command)
    assert answer(service, "orphans") == []
    assert "quiets alerts and stops no job" in refused(service, "drain", site.name, status=0)
    assert "'nowhere*' matches no site now" in refused(service, "drain", "nowhere*", status=0)
    assert [row["drained"] for row in service.status()["sites"]] == [True]
