"""An ARC CE whose file system is away denies having its jobs. However long that lasts, it proves nothing."""

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.arc import ArcPoint, wait_cleaned
from tests.harness.queues import HELD, HOLD, PATIENCE, RUNNING, TERMINATE, wait_ad, wait_gone
from tests.harness.services import answer, polls, refused


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.arc("arc", slots=20)


@pytest.fixture(scope="module")
def point(module_box):
    point = ArcPoint(module_box, poll={"interval": "500ms"})
    point.start()
    yield point
    assert not point.service.events(("internal_error", "orphan"))


def test_only_a_persons_release_risks_a_second_run(point, site):
    point.close_gate()
    [waits], [released], [removed] = (point.submit(site) for _ in range(3))
    [by_policy] = point.submit(site, "periodic_release = NumSystemHolds < 2")
    jobs = [waits, released, removed, by_policy]
    for job in jobs:
        wait_ad(point.pool, job, JobStatus=RUNNING)
    copies = {job: point.copy(job) for job in jobs}
    site.hide_sessions()
    try:
        for job in (waits, released, removed):
            reason = point.wait_held(job)
            assert reason.startswith("Job disappeared from remote schedd") and "may run twice" in reason
        point.wait_logged([by_policy], HOLD, count=2)
        assert "may then run twice" in answer(point.service, "why", waits)[0]["advice"]
        point.service.stop()
        point.start()
        point.run("condor_release", released)
        point.run("condor_rm", removed)
        wait_for(lambda: point.copy(released) != copies[released], "a new copy", PATIENCE)
        wait_gone(point.pool, removed)
        for job in (waits, by_policy):
            assert (point.copy(job), point.pool.job(job)["JobStatus"]) == (copies[job], HELD)
    finally:
        site.restore_sessions()
    for job in (released, removed):
        point.service.wait_event("copy_removed", remote_id=copies[job])
    wait_ad(point.pool, waits, JobStatus=RUNNING, GridManagerDeniedBySite=None)
    point.open_gate()
    point.assert_done([waits, by_policy])
    point.assert_done([released], runs=2)
    assert "may run twice" in point.service.events("job_released", job=released)[0]["message"]
    [row] = answer(point.service, "report")
    assert (row["submitted"], row["succeeded"], row["missing"]) == (5, 3, 2)
    wait_cleaned(site)


def test_a_hold_does_not_take_a_denial_for_the_end_of_a_copy(point, site):
    point.close_gate()
    [job] = point.submit(site)
    wait_ad(point.pool, job, JobStatus=RUNNING)
    copy = point.copy(job)
    site.hide_sessions()
    try:
        point.run("condor_hold", job)
        point.run("condor_release", job)
        assert "may run twice" in point.wait_held(job)
        assert point.copy(job) == copy
        assert "the hold will stop its copy" in answer(point.service, "why", job)[0]["advice"]
    finally:
        site.restore_sessions()
    wait_for(lambda: point.copy(job) != copy, "a new copy", PATIENCE)
    point.open_gate()
    wait_gone(point.pool, job)
    assert point.final_events(job) == [TERMINATE]
    wait_cleaned(site)


def test_a_move_does_not_take_a_denial_for_the_end_of_a_copy(module_box, point, site):
    full = module_box.arc("full")
    [job], [asked_earlier] = point.submit(full), point.submit(full)
    point.seen([job, asked_earlier], full)
    full.hide_sessions()
    try:
        point.run(
            "condor_qedit", asked_earlier, "GridManagerIntent", rf'"{{\"kind\":\"move\",\"to\":\"{site.resource}\"}}"'
        )
        polls(point.service, full, 2)
        assert "--force" in refused(point.service, "move", job, "--to", site.resource, "--timeout", "10s")
        point.wait_held(asked_earlier)
        assert not point.service.events("job_moved")
        answer(point.service, "move", job, "--to", site.resource, "--force")
    finally:
        full.restore_sessions()
    point.service.wait_event("copy_removed", job=job)
    point.run("condor_rm", job, asked_earlier)
    wait_cleaned(full)
