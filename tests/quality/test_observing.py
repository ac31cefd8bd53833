"""Outcomes in observe mode, of jobs that the stock gridmanager runs."""

from gridmanager_sandbox import wait_for
from tests.harness.desk import Desk
from tests.harness.queues import PATIENCE, wait_ad, wait_gone
from tests.harness.services import answer, watch

HOLDING = {"SYSTEM_PERIODIC_HOLD": "JobStatus == 1 && Unwanted =?= true"}
COUNTS = ("submitted", "succeeded", "failed", "held", "missing", "removed")


def test_every_attempt_counts_once_whether_or_not_it_was_seen(box):
    access, site = box.pool("ap"), box.pool("site", slots=5, extra=HOLDING)
    desk = Desk(box, access, gated=False)
    service = watch(box, access, quality={"min_jobs": 3, "bad_share": 0.6}, log={"jobs": "summary"}).start()

    def expect(**counts):
        def found():
            return [{name: row[name] for name in COUNTS if row[name]} for row in answer(service, "report")]

        wait_for(lambda: found() == [counts], f"the report to have {counts}", PATIENCE)

    def verdict():
        return [(row["verdict"], row["succeeded"], row["failed"]) for row in service.status()["resources"]]

    desk.gate("pilot")
    (pilot,) = desk.submit(site, name="pilot")
    (held,) = desk.submit(site, "+Unwanted = true\nrequirements = false")
    (lingering,) = desk.submit(site, "leave_in_queue = JobStatus == 4")
    wait_ad(access, pilot, JobStatus=2)
    expect(submitted=3, succeeded=1, held=1)

    service.kill()
    wait_gone(access, *desk.submit(site, count=4, codes="1"))
    service.start()
    expect(submitted=7, succeeded=1, failed=4, held=1)
    service.wait_event("resource_degraded", verdict="failing")

    site.run("condor_rm", "-reason", "past its wall time", service.job(pilot)["remote_id"])
    wait_for(lambda: "past its wall time" in str(service.job(pilot)), "the pilot's fate", PATIENCE)
    desk.wait_held(pilot)  # So that the removal doesn't race with the stock gridmanager's hold.
    desk.run("condor_qedit", lingering, "LeaveJobInQueue", "false")
    desk.run("condor_rm", pilot, held)
    wait_gone(access, pilot, held, lingering)
    expect(submitted=7, succeeded=1, failed=4, held=1, removed=2)
    service.kill()
    service.start()
    expect(submitted=7, succeeded=1, failed=4, held=1, removed=2)
    wait_for(lambda: verdict() == [("failing", 1, 4)], "the verdict to be recalled")

    seconds = sum(ad["RemoteWallClockTime"] for ad in access.history("JobStatus == 4"))
    assert answer(service, "report")[0]["core_hours"] * 3600 > seconds
    service.stop()
    assert not service.events("internal_error")
    assert len(service.events("resource_degraded")) == 1
    assert all("job" not in each and each["count"] for each in service.events("job_left"))
