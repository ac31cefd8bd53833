"""Something goes wrong at each distinct write of each way through the lifecycle, and no job is the worse for it."""

import os
import time
from dataclasses import dataclass

import pytest

from gridmanager.sandbox import wait_for
from tests.manage.faults_support import (
    ABORTED,
    COMPLETED,
    HELD,
    IDLE,
    PATIENCE,
    REMOVED,
    RUNNING,
    AccessPoint,
    Tripwire,
)

PARKED = "+remote_Requirements = false"
# Each way through the lifecycle: its submit commands, and how often its job is to run.
STORIES = {
    "plain": ("", 1),
    "exit hold": ("on_exit_hold = ExitCode =!= 0", 2),
    "retry": ("max_retries = 1", 2),
    "site hold": (PARKED, 1),
    "user hold": (PARKED, 1),
    "lost": (PARKED, 1),
    "remove": (PARKED, 0),
    "move": ('grid_resource = {still.resource}\n+GridAlternatives = "{site.resource}"', 1),
}
STEPS = ("submit", "mirror", "finish", "hold_remote", "release_remote", "remove", "lose", "request_move", "detach")
# A recovery leads past some of the later writes. It takes about five waves of jobs to reach even the rarest.
WAVES = int(os.environ.get("INTERRUPTION_WAVES", "1"))
USERS_REASON = "the owner's own reason"


@dataclass
class Story:
    kind: str
    acted: bool = False
    free: bool = False  # Its copy may start.
    removed: bool = False


class Stage:
    """Plays the users and the site's administrator."""

    def __init__(self, box, name, site, still):
        overrides = [{"match": still.name, "failover": {"after_idle": "1s"}}]
        self.point, self.site, self.still = AccessPoint(box, name, {"resources": overrides}), site, still
        self.stories = {}
        self.users_holds = {}  # The pause in which each landed.

    def submit(self, each):
        point = self.point
        for number, (kind, (lines, runs)) in enumerate(STORIES.items()):
            # A credential of its own makes a job a resource of its own, and so gives it its own batches.
            for process in range(each):
                point.box.token(point.work / f"token-{number}-{process}", point.owner)
            lines = lines.format(site=self.site, still=self.still)
            lines += f'\n+ScitokensFile = "{point.work}/token-{number}-$(Process)"\nqueue {each}'
            for job in point.pool.submit(point.description(self.site, lines, runs), point.owner, point.work):
                self.stories[job] = Story(kind)
                if kind == "plain":
                    (point.ledger / f"{job}.gate").touch()

    def advance(self):
        """Returns the jobs that are left."""
        queue, copies = self.point.queue(), dict(self.point.copies(self.site))
        for job, story in self.stories.items():
            if job in queue and job not in self.users_holds:
                self._advance(job, story, queue[job], copies.get(job, {}))
        return queue

    def _advance(self, job, story, ad, copy):
        point, status = self.point, ad["JobStatus"]
        remote_id = copy and f"{copy['ClusterId']}.{copy['ProcId']}"
        waits = copy.get("JobStatus") == IDLE and ad.get("GridJobStatus") == "IDLE" and status == IDLE
        if status == RUNNING:
            (point.ledger / f"{job}.gate").unlink(missing_ok=True)
        elif status == HELD and (story.kind != "user hold" or copy.get("JobStatus", HELD) in (HELD, COMPLETED)):
            point.user("condor_release", job, check=False)
            story.free = story.acted
        elif waits and story.free and not copy["Requirements"]:
            self.site.run("condor_qedit", remote_id, "Requirements", "true", check=False)
        elif waits and not story.acted and STORIES[story.kind][0] == PARKED:
            story.acted = True
            if story.kind in ("site hold", "lost"):
                self.site.run("condor_rm" if story.kind == "lost" else "condor_hold", remote_id)
            else:
                story.removed = story.kind == "remove"
                point.user("condor_rm" if story.removed else "condor_hold", job, check=False)

    def assert_well(self):
        point = self.point
        for job, story in self.stories.items():
            runs = STORIES[story.kind][1]
            if story.removed:
                assert (job, point.final_events(job)) == (job, [ABORTED])
                assert point.runs(job) <= runs
            else:
                point.assert_done([job], runs)
        point.assert_clean(self.site, self.still)
        lost = {job for job, story in self.stories.items() if story.kind == "lost"}
        assert {event["job"] for event in point.service.events("job_missing")} <= lost
        to_be_held = {job for job, story in self.stories.items() if story.kind in ("lost", "site hold", "exit hold")}
        assert point.holds().keys() <= to_be_held


def kill_the_service(stage, pauses):
    stage.point.service.kill()
    for pause in pauses:
        wait_for(pause.over, "the child to die with the service")
    stage.point.service.start()


def kill_the_child(stage, pauses):
    for pause in pauses:
        pause.kill()


def kill_the_local_schedd(stage, pauses):
    stage.point.pool.kill()
    stage.point.pool.revive()


def kill_the_site(stage, pauses):
    stage.site.kill()
    stage.site.revive()


def hold(stage, pauses):
    queue = stage.point.queue()
    for pause in pauses:
        for job in pause.jobs:
            if job in queue and queue[job]["JobStatus"] in (IDLE, RUNNING):
                stage.point.user("condor_hold", "-reason", USERS_REASON, job)
                stage.users_holds[job] = pause


def remove(stage, pauses):
    queue = stage.point.queue()
    for job in (job for pause in pauses for job in pause.jobs):
        if job in queue and queue[job]["JobStatus"] not in (REMOVED, COMPLETED):
            stage.point.user("condor_rm", job)
            stage.stories[job].removed = True


def check_users_holds(stage):
    """Each must have outlasted the step in which it landed."""
    if over := [job for job, pause in stage.users_holds.items() if pause.over()]:
        queue = stage.point.queue()
        for job in over:
            point = stage.users_holds.pop(job).point
            assert queue[job]["JobStatus"] == HELD, point
            assert queue[job]["HoldReason"].startswith(USERS_REASON), point


def play(stage, tripwire, fault):
    deadline, look_at = time.monotonic() + PATIENCE, 0
    while True:
        if pauses := tripwire.paused():
            fault(stage, pauses)
            for pause in pauses:
                pause.resume()
        check_users_holds(stage)
        if time.monotonic() > look_at:
            if not (left := stage.advance()) and not tripwire.paused():
                return
            assert time.monotonic() < deadline, [(stage.stories[job], ad) for job, ad in left.items()]
            look_at = time.monotonic() + 0.4
        time.sleep(0.03)


@pytest.fixture(scope="module")
def sites(module_box):
    return module_box.pool("site", slots=8), module_box.pool("still")


@pytest.mark.parametrize(
    ("fault", "when", "most_per_job", "each"),
    [
        (kill_the_child, "after", 6, 3),
        (hold, "before", 6, 2),
        (remove, "before", 2, 5),
        (kill_the_service, "after", 2, 2),
        (kill_the_local_schedd, "before", 2, 2),
        (kill_the_site, "before", 2, 2),
    ],
)
def test_every_write_can_be_interrupted(module_box, sites, fault, when, most_per_job, each):
    stage = Stage(module_box, fault.__name__, *sites)
    tripwire = Tripwire(stage.point, when, most_per_job)
    stage.point.service.start()
    for _ in range(WAVES):
        stage.submit(each)
        play(stage, tripwire, fault)
    print(f"Interrupted at {len(tripwire.points())} points:", *tripwire.points(), sep="\n")
    stage.assert_well()
    stage.point.service.stop()
    # Where a fault is costly or ends the job, one wave may not reach a rarer step.
    expected = STEPS if fault in (kill_the_child, hold) else STEPS[:3]
    assert {point.partition(":")[0] for point in tripwire.points()} >= set(expected)
