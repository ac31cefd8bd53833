"""A cluster of this host with no accounting, and all the ways in which it ends a job or fails to answer."""

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.queues import (
    DOWN,
    EVICT,
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
    IDLE,
    PATIENCE,
    RUNNING,
    SUBMIT,
    TERMINATE,
    UP,
    WHOLE_LIFE,
    drop,
    wait_ad,
    wait_gone,
)
from tests.harness.services import answer, audit, mark, prose, wait_refusal
from tests.harness.slurm import QUICK, RUN_IN_PLACE, SlurmPoint, wait_state

LATER = "batch_extra_submit_args = --begin=now+1hour"
LIMITS_REQUESTS = {"SlurmctldParameters": "rl_enable,rl_bucket_size=20,rl_refill_rate=10"}
NO_REQUEUE = "batch_extra_submit_args = --no-requeue"


@pytest.fixture(scope="module")
def slurm(module_box):
    return module_box.slurm("cluster", settings=QUICK | LIMITS_REQUESTS)


@pytest.fixture(scope="module")
def point(module_box, slurm):
    blahp = module_box.blahp(slurm)
    blahp.configure(RUN_IN_PLACE)
    point = SlurmPoint(module_box, module_box.pool("ap", extra=blahp.settings))
    point.start()
    yield point
    assert not point.service.events("internal_error")


def running(point, slurm, lines="", codes="0"):
    point.close_gate()
    (job,) = point.submit(slurm, lines, codes=codes)
    wait_ad(point.pool, job, JobStatus=RUNNING)
    return job


def test_a_running_job_outlasts_the_controllers_outage(point, slurm):
    job, seen = running(point, slurm, codes="7"), mark(point.service)
    slurm.stop()
    point.service.wait_event("resource_down", after=seen)
    (later,) = point.submit(slurm)
    point.wait_logged([job], DOWN)
    assert point.pool.job(job)["JobStatus"] == RUNNING
    assert "DOWN" in prose(point.service, "why", job)

    slurm.revive()
    point.wait_logged([job], UP)
    assert point.pool.job(job)["JobStatus"] == RUNNING
    point.open_gate()
    point.assert_done([job, later])
    assert point.events(job) == [SUBMIT, GRID_SUBMIT, EXECUTE, DOWN, UP, TERMINATE]
    assert point.ended(job)["ExitCode"] == 7
    assert not point.service.events(("job_missing", "job_held"), after=seen)


def test_a_job_runs_once_although_sbatch_fails_after_slurm_has_taken_it(point, slurm):
    before = set(slurm.jobs())
    point.open_gate()
    slurm.lose_replies()
    (job,) = point.submit(slurm)
    wait_for(lambda: set(slurm.jobs()) - before, "Slurm to take the job", PATIENCE)
    slurm.lose_replies(False)
    point.assert_done([job])
    *unknown, _ = sorted(set(slurm.jobs()) - before, key=int)
    for copy in unknown:
        point.service.wait_event("copy_removed", remote_id=copy)
    assert {slurm.jobs()[copy] for copy in unknown} == {"CANCELLED"}
    assert (point.starts().count(job), point.events(job)) == (1, WHOLE_LIFE)


def test_each_end_is_true_also_after_the_controller_has_forgotten_it(point, slurm):
    """The service is away meanwhile, so only the exit files can tell."""
    point.write("dies", '#!/bin/sh\nwhile [ -e gate ]; do sleep 0.2; done\nkill -"$1" $$\n', 0o755)
    exited, high, cancelled = (running(point, slurm, codes=code) for code in ("3", "143", "0"))
    killed = running(point, slurm, "executable = dies\narguments = TERM")
    (lost,) = point.submit(slurm, LATER)
    point.wait_logged([lost], GRID_SUBMIT)
    copies = {job: point.copy(job) for job in (exited, high, killed, cancelled)}
    point.service.stop()
    slurm.run("scancel", copies[cancelled])
    wait_state(slurm, copies[cancelled], "CANCELLED")
    point.open_gate()
    for job in (exited, high, killed):
        wait_state(slurm, copies[job], "FAILED")
    slurm.forget()
    point.start()

    ends = [[point.ended(job).get(name) for name in ("ExitBySignal", "ExitCode")] for job in (exited, high)]
    assert ends == [[False, 3], [False, 143]]
    assert (point.ended(killed)["ExitBySignal"], point.ended(killed)["ExitSignal"]) == (True, 15)
    assert point.wait_held(cancelled) == "Slurm job failed: it was cancelled"
    assert point.wait_held(lost).startswith("Job disappeared")
    point.run("condor_rm", cancelled, lost)
    wait_gone(point.pool, cancelled, lost)
    assert not list(point.folder.glob(".gridmanager-*"))


def test_a_requeue_is_an_eviction_and_a_failed_node_is_named(point, slurm):
    requeued, failed = running(point, slurm), running(point, slurm, NO_REQUEUE)
    copy = point.copy(requeued)
    slurm.run("scontrol", "update", "node=n1", "state=down", "reason=test")
    assert point.wait_held(failed) == "Slurm job failed: its node failed"
    wait_ad(point.pool, requeued, JobStatus=IDLE)
    point.wait_logged([requeued], EVICT)
    assert point.copy(requeued) == copy
    assert point.events(requeued) == [SUBMIT, GRID_SUBMIT, EXECUTE, EVICT]
    assert point.events(failed) == [SUBMIT, GRID_SUBMIT, EXECUTE, HOLD]
    slurm.revive()  # The node registers again by itself.
    point.run("condor_rm", requeued, failed)
    wait_gone(point.pool, requeued, failed)
    assert slurm.jobs()[copy] == "CANCELLED"
    assert "its node failed" in prose(point.service, "failures")


def test_holds_retries_refusals_and_orphans(point, slurm):
    point.open_gate()
    (retried,) = point.submit(slurm, "max_retries = 2", codes="3 0")
    (refused,) = point.submit(slurm, "batch_queue = absent")
    (lacking,) = point.submit(slurm, '+remote_iwd = "/absent"')
    point.assert_done([retried], runs=2)
    assert "invalid partition" in point.wait_held(refused)
    assert point.wait_held(lacking).startswith("File stage-in failed: can't read /absent")
    wait_refusal(point.service, refused, "invalid partition")
    assert "/absent" not in prose(point.service, "failures")
    ticket = point.service.cli("diagnose", slurm.resource, "--owner", point.owner, "--json")
    assert "invalid partition" in ticket.stdout  # Its exit status depends on the verdict that earlier tests have left.
    point.run("condor_rm", refused, lacking)

    job = running(point, slurm)
    first = point.copy(job)
    point.run("condor_hold", job)
    wait_state(slurm, first, "CANCELLED")
    wait_ad(point.pool, job, JobStatus=HELD, GridJobId=None)
    point.run("condor_release", job)
    wait_for(lambda: point.runs(job) == 2, "a second run", PATIENCE)
    second = point.copy(job)
    assert audit(point.service)[0] == 0

    point.service.stop()
    drop(point.pool, job)
    point.start()
    point.service.wait_event("orphan", remote_id=second)
    answer(point.service, "orphans", "--remove")
    wait_state(slurm, second, "CANCELLED")


def test_a_hold_in_slurm_shows_and_can_be_released(point, slurm):
    """That is also how a job looks whose release a controller has lost in a crash."""
    point.open_gate()
    (job,) = point.submit(slurm, LATER)
    point.wait_logged([job], GRID_SUBMIT)
    slurm.run("scontrol", "uhold", copy := point.copy(job))
    assert "JobHeldUser" in point.wait_held(job)
    slurm.run("scontrol", "update", f"JobId={copy}", "StartTime=now")
    point.run("condor_release", job)
    point.assert_done([job])
    assert slurm.jobs()[copy] == "COMPLETED"


def test_a_limit_on_requests_means_waiting_and_one_squeue_serves_all_jobs(point, slurm):
    seen, jobs = mark(point.service), point.submit(slurm, LATER, count=30)
    point.wait_logged(jobs, GRID_SUBMIT)
    assert not point.service.events(("job_held", "job_missing"), after=seen)
    before, seen = len(slurm.calls()), mark(point.service)
    point.service.wait_event("poll", after=seen, count=3)
    calls = [each.split()[0] for each in slurm.calls()[before:]]
    assert set(calls) == {"squeue"}
    assert len(calls) <= len(point.service.events("poll", after=seen)) + 1
    point.run("condor_rm", *jobs)
    wait_gone(point.pool, *jobs)
