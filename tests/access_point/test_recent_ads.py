"""The writer asks the schedd for a job again unless the job queue log shows that only it has written there."""

import classad2
import pytest

from gridmanager.access_point import recent_ads
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.queue_writer import Round
from gridmanager.access_point.recent_ads import RecentAds
from gridmanager.access_point.requests import JobPlan, Write
from gridmanager.bindings.ads import source
from gridmanager.bindings.expressions import literal
from gridmanager.core.jobs import CLAIM, Status
from gridmanager.core.plans.changes import Dequeue, Enter, Guard, Set, SetIf
from tests.plans import test_writer


class Queue(test_writer.Queue):
    """With a job queue log, unless it `is_late` with that."""

    def __init__(self, log):
        super().__init__(2)
        self.log, self.reads, self.is_late, self.recent = log, 0, False, RecentAds()
        log.write_text("107 1 CreationTimestamp 1\n")
        self.recent.follow("<here>", str(log))
        self.write()

    def note(self, line):
        with self.log.open("a") as file:
            file.write("" if self.is_late else f"105 \n{line}\n106 \n")

    def fetch(self, jobs, names=(), where=None):
        self.reads += bool(jobs)
        return super().fetch(jobs, names, where)

    def set(self, jobs, name, to, where=None, durable=True):
        for job in self._matching(jobs, where):
            if name == "JobStatus":
                self.set([job], "LastJobStatus", self.ads[job][name])
            self.note(f"103 {job} {name} {literal(to)}")
        return super().set(jobs, name, to, where)

    def act(self, action, jobs, reason, where=None):
        for job in jobs:
            del self.ads[job]

    def _matching(self, jobs, where):
        return super()._matching(self.ads.keys() & jobs, where)

    def write(self, *changes, local=None, whole_ad=False):
        """Returns the reply, and how often the schedd was asked."""
        before, plan = self.reads, JobPlan(local or local_job(self.ads["1.0"]), list(changes), whole_ad=whole_ad)
        return Round(self, Write([plan]), self.recent).write(), self.reads - before


@pytest.fixture
def queue(tmp_path):
    return Queue(tmp_path / "job_queue.log")


@pytest.mark.parametrize(
    ("change", "reads"),
    [
        pytest.param(Set({"GridJobId": "condor a b 1.0", "ExitCode": -3, "ExitBySignal": False}), 0, id="plain values"),
        pytest.param(Set({"RemoteWallClockTime": 1e22, "ShadowBday": None}), 0, id="a real and undefined"),
        pytest.param(SetIf("Managed", CLAIM, Guard.UNCLAIMED), 0, id="the claim"),
        pytest.param(Enter(Status.RUNNING), 0, id="a status, and the last one"),
        pytest.param(Set({"HoldReason": 'a "b"'}), 1, id="an escape"),
        pytest.param(Set({"HoldReason": "caf\xe9"}), 1, id="not ASCII"),
    ],
)
def test_its_own_writes_need_no_read(queue, change, reads):
    queue.write(whole_ad=True)
    written, asked = queue.write(change, whole_ad=True)
    assert (asked, written.made) == (reads, {"1.0"})
    assert source(classad2.ClassAd(written.ads["1.0"])) == source(queue.ads["1.0"])


@pytest.mark.parametrize(
    ("line", "reads"),
    [
        pytest.param("103 1.1 JobStatus 5", 0, id="another job"),
        pytest.param("103 02.-1 JobStatus 5", 0, id="another cluster"),
        pytest.param('103 1.1 Note "103 1.0 JobStatus 5"', 0, id="a text like an entry"),
        pytest.param("103 1.0 Anything 5", 1, id="any attribute"),
        pytest.param("103 1.0 LastJobStatus 5", 1, id="one that goes with a write that was not ours"),
        pytest.param("103 1.0 'caf\xe9' 5", 1, id="an odd name"),
        pytest.param("104 1.0 GridJobId", 1, id="a deletion"),
        pytest.param("102 1.0", 1, id="it has left"),
        pytest.param("103 01.-1 GridResource 5", 1, id="its cluster"),
    ],
)
def test_what_others_write(queue, line, reads):
    queue.note(line)
    assert queue.write()[1] == reads


def test_a_plan_is_dropped_after_a_users_hold(queue):
    seen = local_job(queue.ads["1.0"])
    queue.set(["1.0"], "JobStatus", 5)
    written, _ = queue.write(Set({"GridJobStatus": "RUNNING"}), local=seen)
    assert (written.made, written.jobs["1.0"].status) == (set(), Status.HELD)
    assert "GridJobStatus" not in queue.ads["1.0"]


@pytest.mark.parametrize("change", [Enter(Status.RUNNING), Dequeue()], ids=["a write", "an action"])
def test_a_change_that_the_log_does_not_show_yet(queue, change):
    queue.is_late = True
    written, _ = queue.write(change)
    assert written.jobs == {job: local_job(ad) for job, ad in queue.ads.items() if job == "1.0"}


@pytest.mark.parametrize("why", ["compacted", "another schedd", "no log", "old", "more is wanted", "large"])
def test_when_the_schedd_is_asked_again(queue, monkeypatch, why):
    match why:
        case "compacted":
            queue.log.write_text("107 2 CreationTimestamp 1\n")
        case "another schedd":
            queue.recent.follow("<there>", str(queue.log))
        case "no log":
            queue.recent.follow("<here>", None)
            queue.write()
        case "old":
            monkeypatch.setattr(recent_ads, "KEPT_FOR", 0)
        case "more is wanted":
            queue.ads["1.0"]["GridJobId"] = "condor here pool 7.0"  # A new job is read whole anyway.
            queue.recent.forget(["1.0"])
            queue.write()
        case "large":
            queue.write(Set({"Err": "x" * recent_ads.LARGEST_AD}))
    assert queue.write(whole_ad=why == "more is wanted")[1] == 1


def test_one_read_serves_a_new_jobs_claim_and_its_submission(queue):
    queue.recent.forget(["1.0"])
    plan = JobPlan(local_job(queue.ads["1.0"]), [SetIf("Managed", CLAIM, Guard.UNCLAIMED)], checked=False)
    before = queue.reads
    Round(queue, Write([plan]), queue.recent).write()
    written, _ = queue.write(whole_ad=True)
    assert (queue.reads - before, list(written.ads)) == (1, ["1.0"])
