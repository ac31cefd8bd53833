"""The released service is stopped with jobs in flight, and this one starts on its settings and its state."""

import subprocess
from pathlib import Path

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, Desk
from tests.harness.queues import (
    ABORT,
    COMPLETED,
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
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
from tests.harness.services import alarms, answer, recorded

RELEASED = "1ac06bc"
CLOSED = "condor closed@localhost localhost"


@pytest.fixture
def release(box):
    """A folder that holds the released package."""
    git = ["git", "-C", Path(__file__).parents[2]]
    if subprocess.run([*git, "cat-file", "-e", RELEASED], capture_output=True).returncode:
        pytest.skip("this checkout lacks the history that holds the release")
    folder = box.workdir(box.owners[0])
    archive = subprocess.run([*git, "archive", RELEASED, "gridmanager"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def written_managed(pool, job):
    return pool.run("condor_q", job, "-af:r", "Managed").strip()


def test_jobs_that_the_release_left_in_flight_are_adopted_as_they_are(box, release, monkeypatch):
    pool, site = box.pool("ap", stock=False), box.pool("site", slots=4)
    desk = Desk(box, pool, gated=False)
    service = box.service(pool, {"mode": "manage", "poll": {"timeout": "30s"}, "submit": {"retry_delay": "1h"}})
    gates = {name: desk.gate(name) for name in ("running", "ended", "removed")}
    running, ended, removed = (desk.submit(site, name=name)[0] for name in gates)
    idle, held = desk.submit(site, NEVER, 2)
    [retried] = desk.submit(site, "max_retries = 1", codes="1 0")

    with monkeypatch.context() as patch:
        patch.setitem(service.env, "PYTHONPATH", str(release))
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
