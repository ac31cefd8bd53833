"""The operator's commands, retries, moves and DAGs, with an ARC CE beside an HTCondor-CE."""

import httpx
import psutil
import pytest

from gridmanager_sandbox import wait_for
from tests.harness.arc import BOTH_TYPES, TOKEN, ArcPoint, wait_cleaned
from tests.harness.desk import NEVER, Desk, alternatives
from tests.harness.queues import PATIENCE, RUNNING, drop, wait_ad
from tests.harness.services import alarms, answer, audit, mark, polls, prose, states, watch

DAGMAN = {"DAGMAN_USER_LOG_SCAN_INTERVAL": 1, "DAGMAN_USE_STRICT": 0, "DAGMAN_STARTUP_CYCLE_DETECT": "false"}


@pytest.fixture(scope="module")
def arc(module_box):
    return module_box.arc("arc", slots=10)


@pytest.fixture(scope="module")
def ce(module_box):
    return module_box.ce("ce", slots=2)


@pytest.fixture(scope="module")
def point(module_box):
    point = ArcPoint(module_box, module_box.pool("ap", extra=DAGMAN), quality={"min_jobs": 3})
    point.start()
    return point


def test_a_dag_runs_across_both_kinds_of_site(point, arc, ce):
    for name, site in (("first", arc), ("second", ce)):
        point.write(f"{name}.sub", point.description(site, name=name) + "queue\n")
    point.write("both.dag", "JOB first first.sub\nJOB second second.sub\nPARENT first CHILD second\n")
    point.run(
        "condor_submit_dag", "-no_submit", "-dagman", str(point.pool.installation.program("condor_dagman")), "both.dag"
    )
    point.run("condor_submit", "both.dag.condor.sub")
    point.run("condor_wait", "-wait", "110", "both.dag.dagman.log")
    assert "EXITING WITH STATUS 0" in (point.folder / "both.dag.dagman.out").read_text()
    assert point.starts() == ["first", "second"] and point.output("second") == "done second\n"


def test_jobs_move_and_fail_over_both_ways(module_box, point, arc, ce):
    service, full = point.service, module_box.arc("full", slots=0)
    [to_ce], [to_arc] = point.submit(full), point.submit(ce, NEVER + "+remote_Requirements = false")
    point.seen([to_ce], full)
    point.seen([to_arc], ce)
    for job, site in ((to_ce, ce), (to_arc, arc)):
        assert answer(service, "move", job, "--to", site.resource)[0]["done"]
    point.assert_done([to_ce, to_arc])
    wait_cleaned(full)

    for drained, other in ((full, ce), (ce, arc)):
        answer(service, "drain", drained.resource)
        point.assert_done(jobs := point.submit(drained, alternatives(other)))
        service.wait_event("job_moved", job=jobs[0], to=other.resource)
        answer(service, "resume", drained.resource)
    assert not alarms(service)


def knocks(service, site):
    return any(each.raddr and each.raddr.port == site.port for each in psutil.Process(service.pid).net_connections())


def test_an_operator_sees_arc_jobs_and_removes_an_orphan(point, arc):
    service = point.service
    point.close_gate()
    job, dropped = point.submit(arc, count=2)
    for each in (job, dropped):
        wait_ad(point.pool, each, JobStatus=RUNNING)
    row = service.job(job)
    assert (row["grid_type"], row["site_status"], row["remote_id"]) == ("arc", "RUNNING", point.copy(job))
    [resource] = [each for each in audit(service)[1]["resources"] if each["resource"] == arc.resource]
    assert (resource["schedd"], resource["pool"], resource["state"], resource["running"]) == (arc.name, None, "up", 2)
    assert f"At {arc.name} it is job {row['remote_id']}, and RUNNING" in " ".join(prose(service, "why", job).split())
    assert arc.name in prose(service, "status")
    assert {each["ok"] for each in answer(service, "diagnose", arc.name) if each["stage"] != "verdict"} == {True}

    copy, seen = point.copy(dropped), mark(service)
    arc.freeze()  # So that the job leaves during a poll that still asks about it.
    try:
        wait_for(lambda: knocks(service, arc), "a poll to be overdue")
        service.freeze()
        drop(point.pool, dropped)
        (point.pool.folder / "spool" / "history").write_text("")  # Nothing says that it was removed, and not lost.
        service.thaw()
        service.wait_event("job_left", job=dropped)
    finally:
        arc.thaw()
    service.wait_event("orphan", after=seen, remote_id=copy)
    assert [(each["remote_id"], each["removed"]) for each in answer(service, "orphans", "--remove")] == [(copy, True)]
    wait_for(lambda: copy not in arc.jobs(), "the orphan to be cleaned", PATIENCE)
    polls(service, arc)
    assert alarms(service, seen) == [("orphan", arc.name)]

    point.open_gate()
    assert service.cli("wait", job, timeout=PATIENCE).returncode == 0
    events = [each["event"] for each in answer(service, "history", job)[0]["events"]]
    assert {"job_submitted", "job_status", "job_completed"} <= set(events)


def test_a_copy_that_the_site_is_slow_to_remove_is_no_orphan_after_a_restart(point, arc):
    service, seen = point.service, mark(point.service)
    point.close_gate()
    job, removed = point.submit(arc, count=2)
    for each in (job, removed):
        wait_ad(point.pool, each, JobStatus=RUNNING)
    copy = point.copy(removed)
    arc.freeze_manager()
    try:
        point.run("condor_rm", removed)
        service.wait_event("job_left", job=removed)
        service.stop()
        service.start()
        polls(service, arc, 4)
        assert copy in arc.jobs() and not alarms(service, seen)
    finally:
        arc.thaw()
        point.open_gate()
    point.assert_done([job])


def test_failures_are_retried_counted_and_judged(module_box, point, arc):
    service = point.service
    module_box.token(point.folder / "second", point.owner)
    retried = point.submit(arc, "max_retries = 1", codes="4 0")
    broken = point.submit(arc, "scitokens_file = second\narc_rte = ENV/ABSENT", 3)
    point.assert_done(retried, runs=2)

    def judged():
        return [each for each in service.status()["resources"] if each["verdict"] == "failing"]

    [row] = wait_for(judged, "a verdict", PATIENCE)
    assert (row["resource"], row["failed"]) == (arc.resource, 3) and "ARC job failed" in row["samples"][0]["reason"]
    assert arc.name in prose(service, "report")
    point.run("condor_rm", *broken)


def test_diagnose_names_the_stage_that_fails(module_box, point, arc):
    def failing(*arguments):
        stages = answer(point.service, "diagnose", arc.resource, *arguments, status=1)
        return next((each["stage"], each["detail"]) for each in stages if each["ok"] is False)

    stranger = module_box.token(point.folder / "stranger", point.owner, subject="stranger")
    stage, detail = failing("--credential", str(stranger))
    assert stage == "read" and "does not map https://localhost/sandbox/stranger" in detail
    astray = answer(point.service, "diagnose", f"arc {arc.name}/arx", "--credential", str(point.token), status=1)
    assert any("for /arx/rest/1.0/jobs. Check the path" in each["detail"] for each in astray)
    point.service.env["X509_CERT_DIR"] = str(point.folder)
    assert failing("--credential", str(point.token))[0] == "certificate"


def test_observe_mode_follows_the_stock_gridmanagers_jobs(module_box, arc):
    stock = Desk(module_box, module_box.pool("stock", extra={"GRIDMANAGER_JOB_PROBE_INTERVAL": 2}))
    module_box.token(stock.folder / "token", stock.owner)
    port = module_box.port()
    service = watch(module_box, stock.pool, grid_types=BOTH_TYPES, metrics={"listen": f"127.0.0.1:{port}"}).start()
    stock.close_gate()
    [job] = stock.submit(arc, f"{TOKEN}transfer_output_files =")
    polls(service, arc)
    wait_for(lambda: states(service.jobs()) == {job: ("found", "RUNNING")}, "the job to be seen running", PATIENCE)
    assert f'schedd="{arc.name}"' in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text

    stock.open_gate()
    wait_for(lambda: not stock.pool.jobs() and not service.jobs(), "the job to leave", PATIENCE)
    polls(service, arc)
    assert not alarms(service)


def test_the_copy_of_a_last_job_is_found_before_its_resource_is_forgotten(module_box, arc):
    point = ArcPoint(module_box, module_box.pool("forgetful"), poll={"interval": "2s", "forget_after": "6s"})
    point.start()
    point.close_gate()
    [job] = point.submit(arc)
    wait_ad(point.pool, job, JobStatus=RUNNING)
    copy = point.copy(job)
    answer(point.service, "poll")  # This lists the site's jobs, so the next listing is as far off as it can be.
    point.service.freeze()
    drop(point.pool, job)
    point.service.thaw()
    point.service.wait_event("copy_removed", remote_id=copy)
    wait_for(lambda: copy not in arc.jobs(), "the copy to be cleaned", PATIENCE)
    point.open_gate()
