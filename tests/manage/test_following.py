"""A job's life under manage mode: what users and sites do to it, and what it shows meanwhile."""

import os
import random
import time

import htcondor2
import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, Desk
from tests.harness.queues import (
    ABORT,
    COMPLETED,
    DOWN,
    EVICT,
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
    IDLE,
    KNOWN,
    PATIENCE,
    RELEASE,
    RUNNING,
    SUBMIT,
    TERMINATE,
    UNKNOWN,
    UP,
    WHOLE_LIFE,
    copy_id,
    events_in,
    wait_ad,
    wait_empty,
    wait_gone,
)
from tests.harness.services import manager


@pytest.fixture(scope="module")
def pool(module_box):
    extra = {
        "SYSTEM_PERIODIC_HOLD": 'Mood =?= "bad"',
        "SYSTEM_PERIODIC_HOLD_SUBCODE": 7,
        "EVENT_LOG": "$(LOG)/EventLog",
        "DAGMAN_USER_LOG_SCAN_INTERVAL": 1,
        "DAGMAN_USE_STRICT": 0,
    }
    return module_box.pool("ap", extra=extra)


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.pool(
        "site",
        slots=3,
        stock=False,
        extra={"SYSTEM_PERIODIC_HOLD": "Banned =?= true", "SYSTEM_PERIODIC_HOLD_SUBCODE": 42},
    )


@pytest.fixture(scope="module")
def service(module_box, pool):
    return manager(module_box, pool, poll={"usage_interval": "2s"}).start()


@pytest.fixture
def desk(module_box, pool, service):
    desk = Desk(module_box, pool)
    yield desk
    pool.run("condor_rm", "-all", check=False)


def test_hold_release_and_remove_reach_the_site(desk, pool, site):
    [job] = desk.submit(site)
    desk.wait_logged([job], EXECUTE)
    copy = copy_id(pool, job)
    desk.run("condor_hold", "-reason", "my own words", job)
    # A quiet schedd overlooks a job that is released before its shadow has gone, for up to 20 minutes.
    wait_ad(site, copy, JobStatus=HELD, CurrentHosts=0)
    assert wait_ad(pool, job, GridJobStatus="HELD", JobStatus=HELD)["HoldReason"].startswith("my own words")
    desk.run("condor_release", job)
    desk.wait_logged([job], EXECUTE, 2)
    assert copy_id(pool, job) == copy
    desk.run("condor_rm", job)
    wait_gone(site, copy)
    wait_gone(pool, job)
    assert desk.events(job) == [SUBMIT, GRID_SUBMIT, EXECUTE, HOLD, RELEASE, EXECUTE, ABORT]
    assert events_in(pool.folder / "log" / "EventLog", job) == desk.events(job)


def test_a_job_held_or_removed_before_submission_never_reaches_the_site(desk, pool, site):
    released, removed = desk.submit(site, NEVER + "hold = true", 2)
    desk.run("condor_rm", removed)
    desk.run("condor_release", released)
    desk.wait_logged([released], GRID_SUBMIT)
    wait_gone(pool, removed)
    assert desk.events(removed) == [SUBMIT, ABORT]
    assert len(site.jobs(f'regexp("{desk.folder}", Arguments ?: Args)')) == 1


def test_a_hold_at_the_site_comes_with_its_codes_and_can_be_released(desk, pool, site):
    [job] = desk.submit(site, NEVER)
    wait_ad(pool, job, GridJobStatus="IDLE")
    copy = copy_id(pool, job)
    site.run("condor_qedit", copy, "Banned", "true")
    ad = wait_ad(pool, job, JobStatus=HELD, GridJobStatus="HELD", NumSystemHolds=1)
    assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (26, 42)
    assert ad["HoldReason"] == site.job(copy)["HoldReason"]
    desk.wait_logged([job], HOLD)  # The event follows the change, and a release could come between.
    site.run("condor_qedit", copy, "Banned", "false")
    desk.run("condor_release", job)
    wait_ad(site, copy, JobStatus=IDLE)
    wait_ad(pool, job, JobStatus=IDLE, GridJobStatus="IDLE")
    assert desk.events(job) == [SUBMIT, GRID_SUBMIT, HOLD, RELEASE]


def test_periodic_policy_of_the_job_and_of_the_system(desk, pool, site, service):
    policy = 'periodic_hold = Mood =?= "tired"\nperiodic_release = Mood =?= "rested"\nperiodic_remove = Mood =?= "done"'
    own, system = desk.submit(site, NEVER + policy, 2)
    for job, mood, code in ((own, "tired", 3), (system, "bad", 26)):
        wait_ad(pool, job, GridJobStatus="IDLE")
        desk.run("condor_qedit", job, "Mood", f'"{mood}"')
        wait_ad(pool, job, JobStatus=HELD, HoldReasonCode=code)
        wait_ad(site, copy_id(pool, job), JobStatus=HELD)
    service.wait_event("job_status", job=own, remote_status="HELD")
    assert service.job(own)["reason"] == pool.job(own)["HoldReason"]
    copy = copy_id(pool, own)
    desk.run("condor_qedit", own, "Mood", '"rested"')
    wait_ad(site, copy, JobStatus=IDLE)
    desk.run("condor_qedit", own, "Mood", '"done"')
    wait_gone(site, copy)
    wait_gone(pool, own)
    assert desk.events(own) == [SUBMIT, GRID_SUBMIT, HOLD, RELEASE, ABORT]


def test_a_periodic_hold_sees_how_the_job_ended(desk, pool, site):
    desk.open_gate()
    [job] = desk.submit(site, "periodic_hold = ExitCode =?= 0\nperiodic_hold_subcode = 8")
    wait_ad(pool, job, JobStatus=HELD, HoldReasonCode=3, HoldReasonSubCode=8)
    assert TERMINATE not in desk.events(job)


def test_a_missing_job_is_held_and_a_release_submits_it_afresh(desk, pool, site):
    [job] = desk.submit(site, NEVER)
    wait_ad(pool, job, GridJobStatus="IDLE")
    site.run("condor_rm", "-reason", "the queue was too long", copy_id(pool, job))
    reason = wait_ad(pool, job, JobStatus=HELD, GridJobId=None)["HoldReason"]
    assert reason.startswith("Job disappeared from remote schedd")
    assert "the queue was too long" in reason
    desk.wait_logged([job], HOLD)
    desk.run("condor_qedit", job, "Requirements", "true")
    desk.open_gate()
    desk.run("condor_release", job)
    wait_gone(pool, job)
    assert desk.events(job) == [SUBMIT, GRID_SUBMIT, HOLD, RELEASE, GRID_SUBMIT, EXECUTE, TERMINATE]
    assert desk.output(job) == f"done {job}\n"


def test_usage_comes_back_but_a_site_cannot_rewrite_the_job(desk, module_box, pool, site):
    [job] = desk.submit(site)
    desk.wait_logged([job], EXECUTE)
    copy, elsewhere = copy_id(pool, job), module_box.workdir(desk.owner)
    planted = {
        "SUBMIT_Iwd": f'"{elsewhere}"',
        "SUBMIT_TransferOutputRemaps": f'"{job}.out={elsewhere}/stolen"',
        "NotifyUser": '"someone"',
        "ChirpSum": "1 + 2",
        "ChirpPhase": '"second"',
        "ScratchDirFileCount": "4321",
    }
    site.run("condor_qedit", copy, *(f"{name}={expression}" for name, expression in planted.items()))
    ad = wait_ad(pool, job, ChirpPhase="second", ChirpSum=3, ScratchDirFileCount=4321)
    assert ad["Iwd"] == str(desk.folder)
    assert not {"NotifyUser", "SUBMIT_Iwd", "TransferOutputRemaps"} & ad.keys()
    desk.open_gate()
    wait_gone(pool, job)
    assert desk.output(job) == f"done {job}\n"
    assert not list(elsewhere.iterdir())


def test_an_eviction_at_the_site_is_logged(desk, pool, site):
    [job] = desk.submit(site)
    desk.wait_logged([job], EXECUTE)
    site.run("condor_qedit", copy_id(pool, job), "Requirements", "false")
    site.run("condor_vacate_job", "-fast", copy_id(pool, job))
    desk.wait_logged([job], EVICT)
    wait_ad(pool, job, JobStatus=IDLE, GridJobStatus="IDLE")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read what the owner can't")
def test_files_are_opened_as_the_owner(desk, module_box, pool, site):
    secret, closed = module_box.folder / "secret", module_box.workdir("root")
    secret.write_text("root's")
    secret.chmod(0o600)
    reads, writes, logs, fine = desk.submit(site, "hold = true", 4)
    desk.run("condor_qedit", reads, "TransferInput", f'"{secret}"')
    desk.run("condor_qedit", writes, "Out", f'"{closed}/out"')
    desk.run("condor_qedit", logs, "UserLog", f'"{closed}/log"')
    desk.open_gate()
    desk.run("condor_release", reads, writes, logs, fine)
    for job in (logs, fine):
        wait_gone(pool, job)
    assert f"{secret}: Permission denied" in wait_ad(pool, reads, JobStatus=HELD)["HoldReason"]
    assert wait_ad(pool, writes, JobStatus=HELD)["HoldReason"].startswith("Error receiving files from schedd")
    assert not list(closed.iterdir())
    assert (desk.folder / f"{fine}.out").owner() == desk.owner


def test_a_lease_is_renewed_and_the_status_stays_fresh(desk, pool, site):
    [job] = desk.submit(site, NEVER + "job_lease_duration = 30")
    first = wait_ad(pool, job, GridJobStatus="IDLE")
    copy = copy_id(pool, job)
    began = site.job(copy)["TimerRemove"]
    wait_for(lambda: site.job(copy)["TimerRemove"] > began, "the lease to be renewed", PATIENCE)
    assert pool.job(job)["JobLeaseExpiration"] >= site.job(copy)["TimerRemove"] - 30
    wait_for(lambda: pool.job(job)["LastRemoteStatusUpdate"] > first["LastRemoteStatusUpdate"], "fresh news", PATIENCE)
    assert desk.events(job) == [SUBMIT, GRID_SUBMIT]


def test_a_factory_of_jobs_is_served_as_they_materialize(desk, site):
    desk.open_gate()
    cluster = desk.submit(site, "max_materialize = 1", 2)[0].partition(".")[0]
    jobs = [f"{cluster}.0", f"{cluster}.1"]
    desk.wait_logged(jobs, TERMINATE)
    assert [desk.output(job) for job in jobs] == [f"done {job}\n" for job in jobs]


def test_any_text_reaches_the_site_unchanged(desk, pool, site):
    pieces = [*"$$$()[] ;,=#'\t@é", '\\"', "\\x", "$(Process)", "$ENV(HOME)", "$(DOLLAR)", "\udce9", "\x1f"]
    chance, names = random.Random(1), [f"Text{number}" for number in range(60)]
    jobs = desk.submit(site, NEVER + "hold = true", 3)
    for job, seed in zip(jobs, (1, 1, 2), strict=True):
        chance.seed(seed)
        desk.run("condor_qedit", job, *(f'{name}="<{"".join(chance.choices(pieces, k=8))}>"' for name in names))
    for some in (jobs[:1], jobs[1:]):  # Alone, all of a job's text is shared. In company, it goes in rows.
        desk.run("condor_release", *some)
        desk.wait_logged(some, GRID_SUBMIT)
    for job in jobs:
        here = pool.run("condor_q", job, "-af:n", *names)
        assert here.count("<") == len(names)
        assert site.run("condor_q", copy_id(pool, job), "-af:n", *names) == here


def test_the_streams_go_to_paths_that_look_like_remaps(desk, pool, site):
    out, err = "logs/a=b;c\\", "logs/d\\e $(f)"
    desk.write("logs/keep", "")
    desk.open_gate()
    [job] = desk.submit(site, "error = err\nhold = true")
    desk.run("condor_qedit", job, f'Out="{out}"', f'Err="{err}"')
    desk.run("condor_release", job)
    desk.wait_logged([job], TERMINATE)
    assert (desk.folder / out).read_text() == f"done {job}\n"
    assert (desk.folder / err).read_text() == ""


def test_remote_attributes_make_a_grid_job_of_the_copy(desk, pool, site):
    lines = 'remote_universe = grid\nremote_grid_resource = batch slurm\n+remote_remote_queue = "long"\n'
    [job] = desk.submit(site, lines + '+remote_SubmitterId = "someone else"')
    wait_ad(pool, job, GridJobStatus="IDLE")
    copy = site.job(copy_id(pool, job))
    assert (copy["JobUniverse"], copy["GridResource"], copy["remote_queue"]) == (9, "batch slurm", "long")
    assert copy["SubmitterId"] == pool.name


def test_a_dag_runs_in_order(desk, pool, site):
    desk.open_gate()
    desk.write("node.sub", desk.description(site).replace("$(Cluster).$(Process)", "$(JOB)") + "queue\n")
    desk.write("chain.dag", "JOB first node.sub\nJOB second node.sub\nPARENT first CHILD second\n")
    dagman = str(pool.installation.program("condor_dagman"))
    desk.run("condor_submit_dag", "-no_submit", "-dagman", dagman, "chain.dag")
    desk.run("condor_submit", "chain.dag.condor.sub")
    desk.run("condor_wait", "-wait", "110", "chain.dag.dagman.log")
    assert "EXITING WITH STATUS 0" in (desk.folder / "chain.dag.dagman.out").read_text()
    assert desk.starts() == ["first", "second"]
    assert desk.output("second") == "done second\n"
    desk.run("condor_wait", "-wait", "10", "events.log")


@pytest.mark.parametrize("style", ["", "log_xml = true", "+UserLogUseXML = 2"], ids=["text", "xml", "json"])
def test_the_bindings_read_the_log(desk, pool, site, style):
    desk.open_gate()
    [job] = desk.submit(site, f'{style}\n+Entry = "east"\njob_ad_information_attrs = Entry')
    wait_gone(pool, job)
    events = list(htcondor2.JobEventLog(str(desk.folder / "events.log")).events(0))
    assert [int(event.type) for event in events[::2]] == WHOLE_LIFE
    assert [event["Entry"] for event in events[1::2]] == ["east"] * 4
    assert events[-2]["ReturnValue"] == 0


def test_a_running_job_rides_out_a_restart_of_the_local_schedd(desk, pool, site, service):
    [job] = desk.submit(site, "leave_in_queue = JobStatus == 4")
    desk.wait_logged([job], EXECUTE)
    seen = len(service.events())
    pool.kill()
    service.wait_event("local_down", after=seen)
    pool.revive()
    wait_ad(pool, job, JobStatus=RUNNING)
    desk.open_gate()
    wait_ad(pool, job, JobStatus=COMPLETED, Managed="ScheddDone", ExitCode=0)
    assert desk.events(job) == WHOLE_LIFE
    assert desk.starts() == [job]


def test_an_outage_is_marked_in_pairs_and_published(box):
    pool, site = box.pool("ap"), box.pool("site")
    manager(box, pool, poll={"stale_after": "8s"}).start()
    desk = Desk(box, pool)
    [job] = desk.submit(site)
    wait_ad(pool, job, GridJobStatus="IDLE")

    def published(*names):
        return pool.run("condor_status", "-grid", "-af", *names).strip()

    wait_for(lambda: published("Name", "Owner", "IdleJobs") == f"{site.resource} {desk.owner} 1", "a Grid ad")
    pool.kill("collector")
    pool.revive("collector")
    wait_for(lambda: published("Name") == site.resource, "the ad to reach a collector that has restarted")
    site.kill()
    died = time.time()
    ad = wait_ad(pool, job, CurrentStatusUnknown=True, JobStatus=IDLE)
    desk.wait_logged([job], DOWN)
    assert pool.job(job)["GridResourceUnavailableTime"] >= int(died) - 1
    assert ad["LastRemoteStatusUpdate"] <= died
    wait_for(lambda: "refused" in published("GridResourceUnavailableReason"), "the reason to be published")
    site.revive()
    wait_ad(pool, job, CurrentStatusUnknown=False, GridResourceUnavailableTime=None)
    wait_for(lambda: published("GridResourceUnavailableTime") == "undefined", "the outage to be withdrawn")
    desk.run("condor_rm", job)
    wait_empty(pool, site)
    events = desk.events(job)
    assert [event for event in events if event in (DOWN, UP)] == [DOWN, UP]
    assert [event for event in events if event in (UNKNOWN, KNOWN)] == [UNKNOWN, KNOWN]
