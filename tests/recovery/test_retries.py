"""Retries, as a user and as DAGMan see them."""

import os

from gridmanager_sandbox import wait_for
from tests.harness.queues import HOLD, SUBMIT, TERMINATE, settle
from tests.harness.services import answer, polls

# For each job: its exit codes, its policy, and how often it runs.
POLICIES = {
    "recovers": ("1 1 0", "max_retries = 5", 3),
    "exhausted": ("7", "max_retries = 1", 2),
    "none": ("7", "max_retries = 0", 1),
    "until_code": ("1 9 0", "max_retries = 5\nretry_until = 9", 2),
    "until_true": ("1 4 0", "max_retries = 5\nretry_until = ExitCode > 3", 2),
    "success": ("0 3 1", "max_retries = 5\nsuccess_exit_code = 3", 2),
}


def test_retries_end_as_those_of_a_vanilla_job_do(box, grid):
    site = box.pool("site", slots=6)
    service = grid.start()
    jobs, twins = {}, {}
    for name, (codes, policy, _) in POLICIES.items():
        (jobs[name],) = grid.submit(site, policy, name=name, codes=codes)
        vanilla = grid.description(site, f"{policy}\nlog = twins.log", f"{name}_twin", codes).split("\n", 2)[2]
        (twins[name],) = site.submit(vanilla, grid.owner, grid.folder)
    wait_for(lambda: not grid.pool.jobs() and not site.jobs(), "all the jobs to end", 150)

    def endings(pool):
        ads = pool.history(attributes=["ClusterId", "ExitCode", "NumJobCompletions", "JobStatus"])
        return {f"{ad.pop('ClusterId')}.0": ad for ad in ads}

    ours, theirs = endings(grid.pool), endings(site)
    for name, (_, _, runs) in POLICIES.items():
        assert grid.runs(name) == grid.starts().count(f"{name}_twin") == runs, name
        assert ours[jobs[name]] == theirs[twins[name]], name
        assert grid.fetched_run(name) == runs
        logged = grid.events(jobs[name])
        assert logged.count(TERMINATE) == 1 and logged[-1] == TERMINATE
        assert HOLD not in logged
    first, second = service.events("job_retry", job=jobs["recovers"])
    assert second["delay"] > first["delay"]
    assert len(answer(service, "history", jobs["recovers"])[0]["attempts"]) == 3


def test_the_count_survives_a_kill_and_the_loss_of_the_database(box, grid):
    site = box.pool("site", slots=1)
    service = grid.start(submit={"retry_delay": "1h"})
    (job,) = grid.submit(site, "max_retries = 1", codes="1")
    service.wait_event("job_retry", job=job, attempt=1)
    settle(site, [])
    service.kill()
    service.configure({"state_dir": service.folder / "fresh"})
    service.start()
    polls(service, site)
    assert "next is due in" in " ".join(answer(service, "why", job)[0]["sentences"])
    assert not site.jobs() and grid.runs(job) == 1

    grid.pool.run("condor_qedit", job, "GridManagerNotBefore", "0")
    assert service.wait_event("job_completed", job=job)["exit_code"] == 1
    assert grid.runs(job) == 2


def test_dagman_notices_neither_a_retry_nor_a_move(box, grid):
    quiet, busy = box.pool("quiet"), box.pool("busy", slots=1)
    service = grid.start()
    (grid.folder / "first.sub").write_text(grid.description(quiet, "max_retries = 1\nqueue", "first", "1 0"))
    (grid.folder / "second.sub").write_text(grid.description(busy, "queue", "second"))
    (grid.folder / "flow.dag").write_text("JOB first first.sub\nJOB second second.sub\nPARENT first CHILD second\n")
    grid.pool.configure("DAGMAN_USER_LOG_SCAN_INTERVAL = 1\nDAGMAN_USE_STRICT = 0")
    grid.pool.env["PATH"] = f"{box.installation.program('condor_dagman').parent}:{os.defpath}"
    grid.pool.run("condor_submit_dag", "flow.dag", user=grid.owner, cwd=grid.folder)
    node = service.wait_event("job_status", resource=quiet.resource, remote_status="IDLE")["job"]
    answer(service, "move", node, "--to", busy.resource)

    wait_for(lambda: not grid.pool.jobs(), "the DAG to end", 90)
    report = (grid.folder / "flow.dag.dagman.out").read_text()
    assert "EXITING WITH STATUS 0" in report and "BAD EVENT" not in report
    assert (grid.runs("first"), grid.runs("second")) == (2, 1)
    assert grid.events(node).count(SUBMIT) == grid.events(node).count(TERMINATE) == 1
