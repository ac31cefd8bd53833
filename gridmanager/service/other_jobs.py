"""Counts the jobs that we could serve, and that `grid_types` leaves out."""

import asyncio

from gridmanager.access_point.requests import CountJobs
from gridmanager.core.failures import Failure
from gridmanager.core.pacing import NEVER
from gridmanager.drivers import GRID_TYPES, our_jobs
from gridmanager.service.runtime import Runtime

FRESH_WITHIN = 2.0  # Seconds that a command waits for the schedd, before it makes do with the last count.


class OtherJobs:
    """A count makes the schedd walk its queue, so it is made only when asked for, and at most each `local.interval`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._counts: dict[str, int] = {}
        self._counted_at = -NEVER
        self._counting: asyncio.Task[None] | None = None

    async def by_grid_type(self, patience: float | None = FRESH_WITHIN) -> dict[str, int]:
        runtime = self._runtime
        if not self._counting and runtime.clock.now() - self._counted_at >= runtime.settings().local.interval:
            self._counting = runtime.tasks.spawn(self._count())
            await asyncio.wait([self._counting], timeout=patience)
        return self._counts

    async def _count(self) -> None:
        runtime, settings = self._runtime, self._runtime.settings()
        others = [each for each in GRID_TYPES if each not in settings.grid_types]
        request = CountJobs([our_jobs(settings.local.constraint, [each]) for each in others])
        try:
            found = await runtime.calls.children.call(request, None, None, settings.poll.timeout) if others else []
            if not isinstance(found, Failure):
                self._counts = {each: count for each, count in zip(others, found, strict=True) if count}
        finally:
            self._counting, self._counted_at = None, runtime.clock.now()
