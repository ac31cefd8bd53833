"""Jobs whose meaning a careless copy would change."""

import pytest

from gridmanager_sandbox import CURRENT, STABLE, wait_for
from tests.harness.desk import Desk
from tests.harness.queues import COMPLETED, HELD, PATIENCE, copy_id, wait_ad
from tests.harness.services import manager

WRITES_AND_EXITS = '#!/bin/sh\necho said\necho complained >&2\n[ "$1" = 0 ] && echo made > result\nexit "$1"\n'
ON_SUCCESS = "when_to_transfer_output = on_success\ntransfer_output_files = result\n"
BOTH_STREAMS = {"out": "said\n", "err": "complained\n"}
CASES = {
    "streamed": ("arguments = 0\nstream_output = true\nstream_error = true", 0, BOTH_STREAMS),
    "on success": (f"{ON_SUCCESS}arguments = 0", 0, {**BOTH_STREAMS, "result": "made\n"}),
    "on success, failing": (f"{ON_SUCCESS}arguments = 3", 3, BOTH_STREAMS),
    "empty names": ('arguments = 0\n+x509UserProxy = ""\n+SciTokensFile = ""\n+In = ""', 0, BOTH_STREAMS),
}


@pytest.fixture(scope="module", params=[CURRENT, STABLE])
def ended(request, module_box):
    suite = request.param
    pool, site = module_box.pool(f"ap-{suite}", suite=suite), module_box.pool(f"site-{suite}", slots=4, suite=suite)
    manager(module_box, pool, submit={"retry_delay": "20ms"}).start()
    jobs = {}
    for case, (lines, _, _) in CASES.items():
        desk = Desk(module_box, pool)
        desk.write("payload.sh", WRITES_AND_EXITS, 0o755)
        common = "executable = payload.sh\noutput = out\nerror = err\nleave_in_queue = JobStatus == 4\n"
        jobs[case] = desk, desk.submit(site, common + lines)[0]
    return jobs


@pytest.mark.parametrize("case", CASES)
def test_the_job_ends_and_its_files_come_back(ended, case):
    (desk, job), (_, code, expected) = ended[case], CASES[case]
    ad = wait_for(lambda: (ad := desk.pool.job(job))["JobStatus"] >= COMPLETED and ad, "the job to end", PATIENCE)
    assert ad.get("HoldReason") is None
    assert ad["ExitCode"] == code
    if code and desk.pool.installation.version < (24,):  # Such an execute node keeps nothing of a job that fails.
        expected = {}
    assert {name: (desk.folder / name).read_text() for name in expected} == expected


@pytest.fixture(scope="module")
def idle(module_box):
    """A site that runs nothing, so that its copies can be looked at."""
    pool = module_box.pool("ap")
    manager(module_box, pool).start()
    return pool, module_box.pool("idle", stock=False)


def test_a_name_that_only_the_site_could_fill_in_holds_the_job(module_box, idle):
    pool, site = idle
    [job] = Desk(module_box, pool).submit(site, "output = $$(OpSys).out")
    ad = wait_ad(pool, job, JobStatus=HELD)
    assert ad["HoldReason"].startswith(f"Error sending files to schedd {site.name}: $$() in output")
    assert not ad.get("GridJobId")


@pytest.mark.parametrize("lines", ["+remote_JobUniverse = 11", '+ProjectName = "p$(Process)"'])
def test_jobs_that_a_cluster_would_join_get_one_each(module_box, idle, lines):
    pool, site = idle
    copies = [copy_id(pool, job) for job in Desk(module_box, pool).submit(site, lines, 2)]
    assert len({each.partition(".")[0] for each in copies}) == 2


def test_a_job_that_is_passed_on_gets_no_lease_that_it_did_not_ask_for(module_box, idle):
    pool, site = idle
    [job] = Desk(module_box, pool).submit(site, "remote_universe = grid\nremote_grid_resource = condor last localhost")
    assert not site.job(copy_id(pool, job)).keys() & {"JobLeaseDuration", "TimerRemove"}


def test_a_retry_starts_from_nothing_at_a_ce_and_chirps_come_back(box):
    prefixes = {"CHIRP_DELAYED_UPDATE_PREFIX": "Chirp*, Pilot*"}
    pool, ce = box.pool("ap", extra=prefixes), box.ce("ce", slots=1)
    manager(box, pool).start()
    desk = Desk(box, pool)
    desk.open_gate()
    token = box.token(desk.folder / "token", desk.owner)
    [job] = desk.submit(ce, f"max_retries = 1\nscitokens_file = {token}\n+remote_PilotLoad = 7", codes="1 0")
    desk.assert_done([job], runs=2)
    [ad] = wait_for(pool.history, "the job to leave", PATIENCE)
    assert (ad["ExitCode"], ad["PilotLoad"]) == (0, 7)
