"""How the writer joins the plans of many jobs."""

import time

import classad2
import pytest

from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.queue_writer import Round
from gridmanager.access_point.requests import JobPlan, Write
from gridmanager.bindings.ads import value
from gridmanager.bindings.expressions import literal
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.jobs import Status
from gridmanager.core.plans import holding
from gridmanager.core.plans.changes import Enter, Set
from gridmanager.core.plans.facts import Case, Hold, Result


class Queue:
    """Counts the calls that would make a schedd walk its queue. `meddle` is called before each guarded write."""

    def __init__(self, count, meddle=lambda queue, name: None):
        self.ads = {
            f"1.{proc}": classad2.ClassAd({"ClusterId": 1, "ProcId": proc, "JobStatus": 1}) for proc in range(count)
        }
        self.walks, self.refused, self._meddle = 0, None, meddle

    def _matching(self, jobs, where):
        return [job for job in jobs if classad2.ExprTree(where or "true").eval(self.ads[job]) is True]

    def fetch(self, jobs, names=(), where=None):
        self.walks += bool(jobs)
        return {job: classad2.ClassAd(repr(self.ads[job])) for job in self._matching(self.ads.keys() & jobs, where)}

    def set(self, jobs, name, to, where=None, durable=True):
        if self.refused in jobs:
            raise CallError(Failure(Cause.REJECTED, "no"))
        if where:
            self.walks += 1
            self._meddle(self, name)
        for job in (matching := self._matching(jobs, where)):
            self.ads[job][name] = classad2.ExprTree(literal(to))
        return len(matching)

    def answers(self):
        pass


def mixed(queue):
    """A third start, and the rest are held, each for a reason of its own."""
    plans = []
    for number, ad in enumerate(queue.ads.values()):
        local = local_job(ad)
        starts = [Set({"JobStartDate": number}), Enter(Status.RUNNING)]
        plans.append(
            JobPlan(
                local, holding.held(local, Hold(f"why {number}", number % 2, number)).changes if number % 3 else starts
            )
        )
    return Round(queue, Write(plans)).write()


@pytest.mark.parametrize("count", [6, 300])
def test_the_walks_of_a_round_do_not_grow_with_its_jobs(count):
    queue = Queue(count)
    assert mixed(queue).made == queue.ads.keys()
    assert (
        queue.walks == 10
    )  # Three reads, and a write for Managed, the subcodes, each code, the reasons and each status.
    assert [queue.ads["1.4"][name] for name in ("JobStatus", "HoldReason", "HoldReasonSubCode")] == [5, "why 4", 4]
    assert queue.ads["1.3"]["JobStatus"] == Status.RUNNING


@pytest.mark.parametrize("before", ["HoldReasonSubCode", "HoldReasonCode", "HoldReason", "JobStatus"])
def test_a_users_hold_keeps_its_reason_among_many_of_ours(before):
    def hold(queue, name):
        if name == before:
            queue.ads["1.4"].update({"JobStatus": 5, "HoldReason": "mine", "HoldReasonCode": 1})

    queue = Queue(9, hold)
    assert mixed(queue).made == queue.ads.keys() - {"1.4"}
    assert [value(queue.ads["1.4"], name) for name in ("HoldReason", "HoldReasonCode")] == ["mine", 1]


def test_a_job_that_the_schedd_refuses_to_edit_costs_the_others_nothing():
    queue = Queue(9)
    queue.refused = "1.4"
    written = mixed(queue)
    assert (written.made, list(written.troubles)) == (queue.ads.keys() - {"1.4"}, ["1.4"])


@pytest.mark.parametrize("forced_out", [False, True])
def test_the_schedd_is_told_to_leave_a_removal_to_us_before_we_log_it(forced_out):
    class Forcing(Queue):
        def set(self, jobs, name, *arguments):
            self.written = name
            return super().set(jobs, name, *arguments) + bool(forced_out and self.ads.pop("1.0"))

    queue = Forcing(1)
    queue.ads["1.0"].update({"JobStatus": 3, "Managed": "External", "UserLog": "/log"})
    local = local_job(queue.ads["1.0"])
    plan = holding.log_status(Case(local, None, None), Result(), 0)
    written = Round(queue, Write([JobPlan(local, plan.changes, logs=plan.logs)])).write()
    assert queue.written == "JobAbortEventLogged"
    for age, is_left_to_us in () if forced_out else ((1, True), (60, False)):  # We may have died.
        queue.ads["1.0"]["EnteredCurrentStatus"] = int(time.time()) - age
        assert bool(value(queue.ads["1.0"], queue.written)) is is_left_to_us
    assert written.made == written.ads.keys() == {"1.0"}
    assert written.forced_out == ({"1.0"} if forced_out else set())
