"""Listens for signs of life from one site. Its silence is trusted only if it has answered a knock before."""

import asyncio
import time
from collections.abc import Callable
from pkgutil import resolve_name

from gridmanager.core.failures import Cause
from gridmanager.service.state.fleet import SiteState
from gridmanager.service.tasks import Tasks

SILENT_AFTER = 2.0  # Seconds.
DEAF_AFTER = 60.0  # Seconds for which a knock goes unanswered although calls are.


class Knocker:
    def __init__(self, site: SiteState, tasks: Tasks, on_return: Callable[[], None]) -> None:
        self._site, self._tasks, self._on_return = site, tasks, on_return
        self._send = resolve_name(site.kind.heartbeat or "")
        self._knock: asyncio.Task[bool] | None = None
        self._repeating: asyncio.Task[None] | None = None
        self._knocked_at = 0.0
        self._answers = self._away = False

    @property
    def is_silent(self) -> bool:
        return self._answers and self._unanswered_for() >= SILENT_AFTER

    async def falls_silent(self) -> bool:
        return self._answers and not await self.stirs_within(SILENT_AFTER)

    async def stirs_within(self, seconds: float) -> bool:
        """A refusal counts too: a call would then fail at once, and tell why."""
        knock = self._begin()
        await asyncio.wait([knock], timeout=max(seconds, 0))
        return knock.done()

    def site_answered(self) -> None:
        """The first time, finds out whether it answers knocks too."""
        self._away = False
        if self._knock is None:
            self._begin()
        elif self._unanswered_for() > DEAF_AFTER:
            self._knock.cancel()

    def await_return(self) -> None:
        """Knocks every `ping.interval` for as long as the site is down and refuses."""
        health = self._site.health
        if health.outage and health.outage.cause in (Cause.TIMED_OUT, Cause.REFUSED) and health.failed_pings == 1:
            self._away = True  # It may be back before the first knock has had time to go unanswered.
        if health.address and (self._repeating is None or self._repeating.done()):
            self._repeating = self._tasks.spawn(self._repeat())

    def reset(self) -> None:
        """The site has moved, or is no longer watched."""
        for task in filter(None, (self._repeating, self._knock)):
            task.cancel()
        self._knock = self._repeating = None
        self._answers = self._away = False

    async def _repeat(self) -> None:
        while self._site.health.outage and not await asyncio.shield(self._begin()):
            await asyncio.sleep(self._site.settings.ping.interval)

    def _unanswered_for(self) -> float:
        return time.monotonic() - self._knocked_at if self._knock and not self._knock.done() else 0.0

    def _begin(self) -> asyncio.Task[bool]:
        if self._knock is None or self._knock.done():
            self._knock, self._knocked_at = self._tasks.spawn(self._knock_once()), time.monotonic()
        return self._knock

    async def _knock_once(self) -> bool:
        answered: bool = await self._send(next(iter(self._site.resources.values())).target)
        was_away = self._away or self._unanswered_for() >= SILENT_AFTER
        self._answers, self._away = self._answers or answered, not answered
        if answered and was_away:
            self._on_return()
        return answered
