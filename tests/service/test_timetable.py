"""What is regular keeps firing, whatever happens to the wall clock or to another entry."""

import asyncio
import time
from datetime import datetime

import apscheduler.schedulers.base
import pytest

from gridmanager.service import timetable as module
from gridmanager.service.tasks import Tasks
from gridmanager.service.timetable import Timetable


def run(test):
    """Returns the bugs that were reported."""
    bugs = []

    async def main():
        tasks = Tasks(bugs.append)
        timetable = Timetable(tasks)
        timetable.start()
        try:
            await asyncio.wait_for(test(timetable), 30)
        finally:
            timetable.stop()
            await tasks.stop()

    asyncio.run(main())
    return bugs


async def fired(ticks, count):
    for _ in range(count):
        await ticks.acquire()


@pytest.mark.parametrize("step", [-3600, 3600])
def test_setting_the_wall_clock_stalls_nothing(monkeypatch, step):
    real = time.time

    class Stepped(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(real() + step, tz)

    async def test(timetable):
        ticks = asyncio.Semaphore(0)
        timetable.every(0.02, "tick", ticks.release)
        await fired(ticks, 1)
        monkeypatch.setattr(time, "time", lambda: real() + step)
        monkeypatch.setattr(apscheduler.schedulers.base, "datetime", Stepped)
        await fired(ticks, 10)

    monkeypatch.setattr(module, "CLOCK_CHECK", 0.05)
    assert run(test) == []


def test_an_entry_that_is_given_again_keeps_its_place_and_a_new_interval_replaces_it():
    async def test(timetable):
        ticks = asyncio.Semaphore(0)
        timetable.every(3600, "tick", ticks.release)
        while ticks.locked():
            timetable.every(0.2, "tick", ticks.release)
            await asyncio.sleep(0.001)

    assert run(test) == []


def test_a_bug_in_an_entry_is_reported_and_a_cancelled_entry_is_silent():
    async def test(timetable):
        ticks = asyncio.Semaphore(0)
        timetable.every(0.01, "cancelled", lambda: [].pop())
        timetable.cancel("cancelled")
        timetable.every(0.02, "faulty", lambda: ticks.release() or 1 / 0)
        await fired(ticks, 2)

    assert {type(bug) for bug in run(test)} == {ZeroDivisionError}
