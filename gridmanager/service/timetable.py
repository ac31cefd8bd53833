"""Fires whatever is regular, with APScheduler.

Its triggers go by the wall clock. Each entry's phase is kept on the monotonic one, and is laid on the wall clock afresh
whenever that has been set.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from gridmanager.core.pacing import slot_from
from gridmanager.service.tasks import Tasks

CLOCK_CHECK = 1.0  # Seconds between looks at the wall clock.
CLOCK_STEP = 0.25  # Seconds by which it must have been set to matter.


class _Entry(NamedTuple):
    seconds: float
    action: Callable[[], object]
    first_at: float


class Timetable:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None, "coalesce": True})
        self._entries: dict[str, _Entry] = {}
        self._wall_offset = time.time() - time.monotonic()
        logging.getLogger("apscheduler").setLevel(logging.ERROR)

    def start(self) -> None:
        self._scheduler.start()
        self._tasks.spawn(self._follow_wall_clock())

    def stop(self) -> None:
        if self._scheduler.running:
            self._scheduler.pause()
            self._scheduler.shutdown(wait=False)

    def every(self, seconds: float, name: str, action: Callable[[], object], spread: bool = False) -> None:
        """Replaces the entry of that name, unless its interval is the same.

        It first fires after `seconds`, or if `spread`, at the name's own offset within the interval.
        """
        if name not in self._entries or self._entries[name].seconds != seconds:
            now = time.monotonic()
            self._entries[name] = _Entry(seconds, action, slot_from(name, seconds, now) if spread else now + seconds)
            self._schedule(name, now)

    def cancel(self, name: str) -> None:
        if self._entries.pop(name, None):
            self._scheduler.remove_job(name)

    def _schedule(self, name: str, earliest: float) -> None:
        entry = self._entries[name]
        next_at = max(entry.first_at, earliest + (entry.first_at - earliest) % entry.seconds)
        self._scheduler.add_job(
            self._fire,
            "interval",
            [entry.action],
            seconds=entry.seconds,
            next_run_time=datetime.fromtimestamp(next_at + self._wall_offset, UTC),
            id=name,
            replace_existing=True,
        )

    async def _fire(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # The scheduler would swallow it.
            self._tasks.report_bug(error)

    async def _follow_wall_clock(self) -> None:
        while True:
            checked_at = time.monotonic()
            await asyncio.sleep(CLOCK_CHECK)
            if abs((offset := time.time() - time.monotonic()) - self._wall_offset) > CLOCK_STEP:
                self._wall_offset = offset
                for name in self._entries:
                    self._schedule(name, checked_at)  # What fell due meanwhile may not have fired.
