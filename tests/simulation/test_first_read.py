"""Jobs that are submitted while the service reads a long queue for the first time."""

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.chaos.plan import NEAR
from benchmarks.simulation import children, service
from benchmarks.simulation.plan import OWNERS, SERVICE, Cluster, Fault, Job, make_plan
from benchmarks.simulation.run import run
from benchmarks.simulation.service import SETTINGS, Service
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.verdicts import Standing, Verdict
from gridmanager.service.observe.local_queue import LocalQueue

OLD, NEW, RESTART_AT, PAGE_TAKES = 100, 6, 60, 6.0
THROTTLING = replace(SETTINGS, quality=replace(SETTINGS.quality, throttle=True))
LIMITS = {
    "none": ({}, NEW),
    "max_jobs": ({"max_jobs": OLD + 2}, 2),
    "site_max_jobs, which others may have waited for": ({"site_max_jobs": OLD + 3}, 0),
    "max_idle, with the old jobs running": ({"max_idle": 4}, 4),
}


def sent_early(monkeypatch, again_after=None, **submit):
    """The old jobs run on at the site. Returns how many new ones join them before the first poll after a restart."""
    emit, early = Service._emit, []

    def note(self, event):
        emit(self, event)
        if len(lives) == 2 and not self._observe.fleet.known:
            early.append(event.name)

    def start(self, *arguments):
        lives.append(self)
        if len(lives) == 2:
            monkeypatch.setattr(service, "SETTINGS", replace(THROTTLING, submit=replace(SETTINGS.submit, **submit)))
            monkeypatch.setattr(children, "PAGE_TAKES", PAGE_TAKES)
        make(self, *arguments)

    make, lives = Service.__init__, []
    monkeypatch.setattr(Service, "_emit", note)
    monkeypatch.setattr(Service, "__init__", start)
    old = Cluster(0, OWNERS[0], tuple(Job(f"old{number}", seconds=150, site=NEAR) for number in range(OLD)))
    new = [
        Cluster(RESTART_AT + after, OWNERS[0], tuple(Job(f"new{after}.{number}", site=NEAR) for number in range(NEW)))
        for after in filter(None, (8, again_after))
    ]
    faults = [Fault(RESTART_AT, "restart service", SERVICE, 1)]
    world = run(2, make_plan(2, 1)._replace(faults=faults, clusters=[old, *new], mischief=[], timed=[]))
    assert [each for each in world.violations if each.rule != "late"] == []
    assert "poll" not in early
    return early.count("job_submitted")


@pytest.mark.parametrize(("submit", "sent"), LIMITS.values(), ids=LIMITS)
def test_they_go_at_once_as_far_as_the_jobs_that_are_still_unread_leave_room(monkeypatch, submit, sent):
    assert sent_early(monkeypatch, **submit) == sent


def test_they_wait_if_the_site_was_throttled_before_the_start(monkeypatch):
    def with_a_verdict(self, disk, loop):
        key = msgspec.json.encode([f"pool {NEAR}", OWNERS[0]]).decode()
        standing = msgspec.json.encode(Standing(verdict=Verdict.FAILING)).decode()
        make(self, disk | {"site_standing": {key: standing}}, loop)

    make = service.Store.__init__
    monkeypatch.setattr(service.Store, "__init__", with_a_verdict)
    assert sent_early(monkeypatch) == 0


def test_the_room_is_not_given_out_again_if_the_read_fails_and_begins_afresh(monkeypatch):
    async def fail_once(self, pages, ask):
        if self._fleet.early and any(job.remote_id for job in self._fleet.early) and not failed:
            failed.append(Failure(Cause.REFUSED, "refused", local=True))
            return failed[0]
        return await read_next(self, pages, ask)

    read_next, failed = LocalQueue._read_next, []
    monkeypatch.setattr(LocalQueue, "_read_next", fail_once)
    assert (sent_early(monkeypatch, again_after=25, max_jobs=OLD + NEW + 2), len(failed)) == (NEW + 2, 1)
