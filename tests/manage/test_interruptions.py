"""A process dies at each write on which a promise rests, and no job is the worse for it.

tests/plans interrupts every change in memory. This shows that real daemons behave as those tests take them to.
"""

import itertools
import signal
import time
from dataclasses import dataclass

import psutil
import pytest

from gridmanager.service.api.protocol import SOCKET_NAME
from gridmanager_sandbox import wait_for
from tests.harness.desk import AccessPoint
from tests.harness.processes import has_ended
from tests.harness.queues import ABORT, COMPLETED, HELD, HOLD, IDLE, PATIENCE, RUNNING, WHOLE_LIFE, id_of
from tests.harness.tripwire import Tripwire

PARKED = "+remote_Requirements = false"
# Each way through the lifecycle: its submit commands, and an exit code for each time that its job is to run.
STORIES = {
    "plain": ("", "0"),
    "exit hold": ("on_exit_hold = ExitCode =!= 0", "1 0"),
    "retry": ("max_retries = 1", "1 0"),
    "site hold": (PARKED, "0"),
    "user hold": (PARKED, "0"),
    "lost": (PARKED, "0"),
    "remove": (PARKED, "0"),
    "move": ('grid_resource = {still.resource}\n+GridAlternatives = "{site.resource}"', "0"),
}
POINTS = {
    *("create: submit", "start: spool", "fetch_output: retrieve", "purge: edit"),
    *("hold: act", "release: act", "cancel: act", "withdraw: act"),
    *(f"write: JobStatus {status}" for status in (RUNNING, COMPLETED, HELD)),
    *(f"write: Managed {value}" for value in ("External", "Schedd", "ScheddDone")),
    *(f"write: {name} {value}" for name in ("GridJobId", "GridManagerIntent") for value in ("set", "undefined")),
    *("write: GridResource set", "write: dequeue"),
    *(f"log {kind}" for kind in ("GRID_SUBMIT", "EXECUTE", "TERMINATED", "ABORTED", "HELD")),
}


@dataclass
class Story:
    kind: str
    acted: bool = False
    free: bool = False  # Its copy may start.


class Stage:
    """Plays the users and the site's administrator."""

    def __init__(self, box, site, still):
        # Each death of the site can send a job that has no copy yet back again, and that uses up two moves.
        overrides = [{"match": still.name, "failover": {"after_idle": "1s", "max_moves": 2 * len(POINTS)}}]
        self.point, self.site, self.still = AccessPoint(box, resources=overrides), site, still
        # A site's schedd that is killed may count a copy's completion and then run it again.
        self.point.tell_runs_apart_by("GlobalJobId")
        self.stories = {}
        for kind, (lines, codes) in STORIES.items():
            for job in self.point.submit(site, lines.format(site=site, still=still), 2, codes=codes):
                self.stories[job] = Story(kind)
                if kind == "plain":
                    self.point.gate(job)

    def advance(self):
        """Returns the jobs that are left."""
        names = ["ClusterId", "ProcId", "JobStatus", "GridJobStatus", "GridJobId", "Managed", "Requirements"]
        queue = {id_of(ad): ad for ad in self.point.pool.jobs(attributes=names)}
        copies = {f"{self.site.resource} {id_of(ad)}": ad for ad in self.site.jobs(attributes=names)}
        # Removals come last. The schedd drops such a job by itself if its round is cut off at another job's write.
        others = {job: ad for job, ad in queue.items() if self.stories[job].kind != "remove"}
        for job, ad in (others or queue).items():
            self._advance(job, self.stories[job], ad, copies.get(ad.get("GridJobId"), {}))
        return queue

    def _advance(self, job, story, ad, copy):
        point, status = self.point, ad["JobStatus"]
        waits = copy.get("JobStatus") == IDLE and ad.get("GridJobStatus") == "IDLE" and status == IDLE
        if status == RUNNING:
            (point.folder / f"{job}.gate1").unlink(missing_ok=True)
        elif status == HELD and ad["Managed"] == "Schedd" and copy.get("JobStatus", HELD) in (HELD, COMPLETED):
            point.run("condor_release", job)
            story.free = story.acted
        elif waits and story.free and not copy["Requirements"]:
            self.site.run("condor_qedit", id_of(copy), "Requirements", "true")
        elif waits and not story.acted and STORIES[story.kind][0] == PARKED:
            story.acted = True
            if story.kind in ("site hold", "lost"):
                self.site.run("condor_rm" if story.kind == "lost" else "condor_hold", id_of(copy))
            else:
                point.run("condor_rm" if story.kind == "remove" else "condor_hold", job)

    def assert_well(self):
        point = self.point
        for job, story in self.stories.items():
            if story.kind == "remove":
                assert (job, point.final_events(job), point.runs(job)) == (job, [ABORT], 0)
            else:
                point.assert_done([job], len(STORIES[story.kind][1].split()))
            assert (job, point.events(job).count(HOLD)) == (job, story.kind.endswith(("hold", "lost")))
        point.assert_clean(self.site, self.still)
        lost = {job for job, story in self.stories.items() if story.kind == "lost"}
        assert {event["job"] for event in point.service.events("job_missing")} == lost


def kill_the_child(stage, pause):
    pause.kill()


def kill_the_service(stage, pause):
    stage.point.service.kill()
    wait_for(pause.over, "the child to die with the service")
    stage.point.service.start()


def kill_the_schedd(stage, pause):
    """The one that the paused call is to."""
    schedd = stage.point.pool if pause.point.startswith(("write", "log")) else stage.site
    schedd.kill()
    schedd.revive()


@pytest.mark.parametrize(
    ("when", "faults"),
    [
        pytest.param("after", [kill_the_service], id="the service dies after it"),
        pytest.param("before", [kill_the_schedd, kill_the_child], id="the schedd or the child dies before it"),
    ],
)
def test_every_write_can_be_interrupted(box, when, faults):
    stage = Stage(box, box.pool("site", slots=8), box.pool("still"))
    tripwire, next_fault = Tripwire(stage.point, when), itertools.cycle(faults)
    stage.point.start()
    deadline, look_at, left = time.monotonic() + 2 * PATIENCE, 0, True
    while left or tripwire.paused():
        for pause in tripwire.paused():
            next(next_fault)(stage, pause)
            pause.resume()
        if time.monotonic() > look_at:
            left, look_at = stage.advance(), time.monotonic() + 0.5
            assert time.monotonic() < deadline, [(stage.stories[job], ad) for job, ad in left.items()]
        time.sleep(0.03)
    stage.assert_well()
    assert tripwire.points() >= POINTS


def test_a_stop_between_a_change_and_its_event_loses_no_event(box):
    point, site = AccessPoint(box), box.pool("site", slots=1)
    tripwire, service = Tripwire(point, "after"), point.service
    point.close_gate()
    [job] = point.submit(site)

    def started():
        for pause in tripwire.paused():
            if pause.point == f"write: JobStatus {RUNNING}":
                return True
            pause.resume()
        return False

    service.start()
    process = psutil.Process(service.pid)
    wait_for(started, "the job to start", PATIENCE)
    service.process.send_signal(signal.SIGTERM)
    wait_for(lambda: not (service.state_dir / SOCKET_NAME).exists(), "the service to begin to stop", PATIENCE)
    wait_for(lambda: tripwire.resume_all() or has_ended(process), "the service to stop", PATIENCE)
    assert (service.process.wait(), point.events(job)) == (0, WHOLE_LIFE[:-1])
    assert service.events()[-1]["event"] == "stopped"
    assert not service.events(("internal_error", "action_failed"))
