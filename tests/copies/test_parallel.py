"""Jobs for a site's dedicated scheduler, which in 23.9.6 crashes its schedd if one starts while another waits."""

import pytest

from gridmanager_sandbox import CURRENT, STABLE, wait_for
from gridmanager_sandbox.condor_config import OLD_PEERS
from tests.harness.desk import NEVER, AccessPoint
from tests.harness.queues import PATIENCE, copies, settle

DEDICATED = {"DedicatedScheduler": '"DedicatedScheduler@$(SCHEDD_NAME)"', "STARTD_ATTRS": "DedicatedScheduler"}
PARALLEL = "+remote_JobUniverse = 11\n"
TWO_NODES = f"{PARALLEL}+remote_MinHosts = 2\n+remote_MaxHosts = 2\n"
SCHEDULED_AS_PARALLEL = "+remote_WantParallelScheduling = true\n"


@pytest.fixture
def point(box):
    return AccessPoint(box, box.pool("ap", extra=OLD_PEERS))


def test_an_old_site_survives_parallel_jobs_that_come_together(box, point):
    site = box.pool("site", slots=5, suite=STABLE, extra=DEDICATED)
    point.close_gate()
    kinds = (PARALLEL, SCHEDULED_AS_PARALLEL, PARALLEL, TWO_NODES)
    jobs = [job for lines in kinds for job in point.submit(site, lines)]
    point.start()
    wait_for(lambda: set(point.starts()) == set(jobs) or not site.alive(), "the jobs to start", PATIENCE)
    assert site.alive()
    point.open_gate()
    point.assert_done(jobs)
    point.assert_clean(site)


@pytest.mark.parametrize(("suite", "sent"), [(STABLE, 1), (CURRENT, 2)])
def test_only_parallel_jobs_wait_their_turn_and_only_for_an_old_site(box, point, suite, sent):
    site = box.pool("site", suite=suite)
    parallel = [job for lines in (PARALLEL, SCHEDULED_AS_PARALLEL) for job in point.submit(site, lines)]
    plain = point.submit(site, NEVER)
    point.start().wait_event("job_submitted", job=plain[0])
    assert copies(site) == parallel[:sent] + plain
    point.run("condor_rm", parallel[0])
    settle(site, parallel[1:] + plain)
