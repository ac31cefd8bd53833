"""Work at a site that is far away: many jobs at once, and one job's trouble among them."""

import os
from collections import Counter

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import AccessPoint, Desk
from tests.harness.queues import (
    ABORT,
    COMPLETED,
    HELD,
    IDLE,
    PATIENCE,
    copies,
    copies_ever,
    copy_id,
    id_of,
    settle,
    wait_ad,
    wait_count,
    wait_gone,
)
from tests.harness.services import alarms, prose

AT_THE_SITE = 'GridJobStatus =?= "IDLE"'


def test_a_long_queue_arrives_once_in_batches_that_leave_the_site_free(box):
    """As one transaction these jobs would outlast the time-out of our own pings."""
    point, site = AccessPoint(box, poll={"timeout": "12s"}), box.pool("site")
    far = box.relay(site, round_trip=0.15)
    jobs = point.submit(far, count=100)
    service = point.start()

    wait_for(lambda: alarms(service) or len(copies(site, f"JobStatus == {IDLE}")) >= len(jobs), "the jobs", PATIENCE)
    assert alarms(service) == []
    wait_count(point.pool, AT_THE_SITE, len(jobs))
    assert copies_ever(site) == sorted(jobs)
    assert not service.events(("action_failed", "copy_removed"))
    # A schedd answers nobody while it takes a cluster, which is nine round trips and one for each job.
    largest = max(Counter(ad["ClusterId"] for ad in site.jobs(attributes=["ClusterId"])).values())
    assert largest > 1 and (9 + largest) * far.round_trip < 5


def test_a_proxy_is_renewed_for_many_jobs_while_their_status_still_flows(box):
    """One after another, the renewals take several times the time-out."""
    point, site = AccessPoint(box, poll={"timeout": "15s"}), box.pool("site", proxies=True)
    far, proxy = box.relay(site), box.proxy(point.folder / "proxy", point.owner, lifetime=3600)
    jobs = point.submit(far, f"x509userproxy = {proxy}", 50)
    service = point.start()
    wait_count(point.pool, AT_THE_SITE, len(jobs))
    before = point.pool.job(jobs[0])["DelegatedProxyExpiration"]
    renewed = f"DelegatedProxyExpiration > {before + 1800}"

    far.round_trip = 0.25
    box.proxy(proxy, point.owner, lifetime=7200)
    service.wait_event("proxy_refreshed")
    site.run("condor_hold", copy_id(point.pool, jobs[0]), user=point.owner)
    wait_ad(point.pool, jobs[0], JobStatus=HELD)
    assert len(point.pool.jobs(renewed, ["ProcId"])) < len(jobs) - 1

    far.round_trip = 0
    wait_count(point.pool, f"{renewed} && ProcId > 0", len(jobs) - 1)
    assert max(Counter(event["job"] for event in service.events("proxy_refreshed")).values()) == 1
    assert site.commands("DELEGATE_GSI_CRED_SCHEDD") <= len(jobs)
    assert alarms(service) == []


def test_removals_during_submission_cost_the_other_jobs_nothing(box):
    point, site = AccessPoint(box), box.pool("site")
    far = box.relay(site, round_trip=0.05)
    jobs, removed, writes = point.submit(far, count=70), [], 0
    service = point.start()

    def remove_one_whenever_the_site_is_written_to():
        """The oldest job that has no copy yet is in the batch under way, if any is."""
        nonlocal writes
        if site.commands("QMGMT_WRITE_CMD") > writes:
            writes = site.commands("QMGMT_WRITE_CMD")
            waiting = point.pool.jobs(f"JobStatus == {IDLE} && GridJobId =?= undefined", ["ClusterId", "ProcId"])
            if not waiting:
                return True
            removed.append(id_of(min(waiting, key=lambda ad: ad["ProcId"])))
            point.run("condor_rm", removed[-1])
        return len(removed) == 8 or len(service.events("job_submitted")) + len(removed) >= len(jobs)

    wait_for(remove_one_whenever_the_site_is_written_to, "the removals", PATIENCE)
    assert len(removed) >= 2
    others = sorted(set(jobs) - set(removed))
    wait_gone(point.pool, *removed)
    wait_count(point.pool, AT_THE_SITE, len(others))
    settle(site, others)

    assert [job for job, count in Counter(copies_ever(site)).items() if count > 1] == []
    announced = [event["remote_id"] for event in service.events("copy_removed")]
    assert len(announced) == len(set(announced)) <= len(removed)
    assert [point.final_events(job) for job in removed] == [[ABORT]] * len(removed)
    assert alarms(service) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")
def test_an_output_file_that_blocks_stalls_its_own_job_alone(box):
    """A FIFO that nobody reads stands for a mount that hangs."""
    point, site = AccessPoint(box, submit={"stall_timeout": "8s"}), box.pool("site", slots=6)
    far, neighbour = box.relay(site, round_trip=0.02), Desk(box, point.pool, box.owners[1], gated=False)
    point.close_gate()
    jobs = point.submit(far, count=6)
    service = point.start()
    service.wait_event("job_submitted", count=len(jobs))
    service.stop()  # So that it finds them all ended at once.
    point.open_gate()
    wait_count(site, f"JobStatus == {COMPLETED}", len(jobs))
    hopeless, mended = stuck = jobs[0], jobs[3]
    for job in stuck:
        (point.folder / f"{job}.out").unlink(missing_ok=True)
        os.mkfifo(point.folder / f"{job}.out")
        (point.folder / f"{job}.out").chmod(0o666)

    service.start()
    neighbour.assert_done(neighbour.submit(far))
    for job in stuck:
        service.wait_event("transfer_stalled", job=job, timeout=PATIENCE)
    point.assert_done([job for job in jobs if job not in stuck])
    assert {event.get("job") for event in service.events("transfer_stalled")} <= {None, *stuck}
    assert "moved no data" in " ".join(prose(service, "why", hopeless).split())

    point.run("condor_rm", hopeless)
    (point.folder / f"{mended}.out").unlink()
    wait_gone(point.pool, hopeless)
    assert point.final_events(hopeless) == [ABORT]
    point.assert_done([mended])
    point.assert_clean(site)
    assert alarms(service) == []
