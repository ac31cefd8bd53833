"""The poll of an ARC CE brings no news of a job that has no copy, so its outcome must be counted without one."""

from gridmanager_sandbox import wait_for
from tests.harness.arc import ArcPoint
from tests.harness.queues import PATIENCE
from tests.harness.services import answer, polls
from tests.harness.tripwire import Tripwire


def test_an_attempt_counts_although_its_hold_was_read_before_the_job_let_go_of_its_copy(box):
    point, site = ArcPoint(box), box.arc("arc", slots=1)
    tripwire = Tripwire(point, "before")
    [job] = point.submit(site, "arc_rte = ENV/ABSENT")
    service = point.service.start()

    def let_go():
        for pause in tripwire.paused():
            if pause.point == "write: GridJobId undefined":
                service.wait_event("job_local_status", job=job, local_status="HELD")
                service.reload({"local": {"interval": "1h"}})  # The writer is the first to see the rest.
                polls(service, site)
            pause.resume()
        return "write: Managed Schedd" in tripwire.points()

    wait_for(let_go, "the job to be handed back", PATIENCE)
    tripwire.resume_all()

    wait_for(lambda: [row["failed"] for row in answer(service, "report")] == [1], "the attempt to be counted", 30)
