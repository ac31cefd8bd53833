"""A completed job stays in the queue until the schedd's next periodic pass, which can be minutes away."""

from tests.harness.desk import AccessPoint
from tests.harness.queues import COMPLETED, WHOLE_LIFE, cluster, wait_ad, wait_gone


def test_a_removal_after_the_end_logs_nothing(box):
    point = AccessPoint(
        box, box.pool("access", extra={"PERIODIC_EXPR_INTERVAL": 3600, "MAX_PERIODIC_EXPR_INTERVAL": 3600})
    )
    jobs = point.submit(box.pool("site", slots=2), count=2)
    service = point.start()
    for job in jobs:
        wait_ad(point.pool, job, JobStatus=COMPLETED, Managed="ScheddDone")
    point.run("condor_rm", jobs[0])
    wait_gone(point.pool, jobs[0])
    service.wait_event("job_left", job=jobs[0])
    service.stop()
    point.run("condor_rm", cluster(jobs))
    service.start()
    wait_gone(point.pool, *jobs)
    assert [point.events(job) for job in jobs] == [WHOLE_LIFE] * 2
    assert [service.wait_event("job_left", job=job)["local_status"] for job in jobs] == ["COMPLETED"] * 2
    assert not service.events("job_removed")
