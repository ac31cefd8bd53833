"""Asks one site questions, and waits without a child while the site answers nobody.

A question that hangs holds a child, and sites freeze by the dozen. So when one is overdue we knock, which costs a
socket. If that goes unanswered too, the child is ended, and the question is put again once the site stirs.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.requests import Request
from gridmanager.drivers.requests import Locate
from gridmanager.service.calls import Calls
from gridmanager.service.observe.knocker import Knocker
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.tasks import Tasks
from gridmanager.workers.children import Lane

T = TypeVar("T")

OVERDUE = 2.0  # Seconds.


class SiteClient:
    def __init__(self, site: SiteState, calls: Calls, tasks: Tasks, on_return: Callable[[], None]) -> None:
        self._site, self._calls, self._tasks, self._on_return = site, calls, tasks, on_return
        self.lanes = calls.lanes
        self.knocker = Knocker(site, tasks, self._returned)
        self._lookups: set[asyncio.Timeout] = set()
        self._between_probes = 0.0  # Seconds.

    async def ask(self, resource: Resource, request: Request[T], lane: Lane, reuse: str | None = None) -> T | Failure:
        """Only for questions that change nothing."""
        return (await self._timed(resource, request, lane, reuse))[0]

    async def probe(self, resource: Resource, request: Request[T]) -> T | Failure:
        """Asks in the child that the site shares with others."""
        prober = self.lanes.prober(resource)
        answer, seconds = await self._timed(resource, request, prober.lane, prober.name)
        if not isinstance(answer, Failure):
            self.lanes.probe_took(resource, seconds + self._between_probes)
            self._between_probes = 0.0
        return answer

    async def ask_between_probes(self, resource: Resource, request: Request[T]) -> T | Failure:
        """That child has a session with the site already. The time counts towards the site's share of it."""
        prober = self.lanes.prober(resource)
        answer, seconds = await self._timed(resource, request, prober.lane, prober.name)
        self._between_probes += seconds
        return answer

    async def _timed(
        self, resource: Resource, request: Request[T], lane: Lane, reuse: str | None
    ) -> tuple[T | Failure, float]:
        began = time.monotonic()
        if not self.knocker.is_silent:
            async with lane.place():
                began = time.monotonic()
                with contextlib.suppress(TimeoutError):
                    return await self._unless_silent(resource, request, reuse), time.monotonic() - began
        timeout = self._site.settings.poll.timeout
        if not await self.knocker.stirs_within(began + timeout - time.monotonic()):
            return Failure(Cause.TIMED_OUT, f"timed out after {timeout:g} s"), timeout
        return await self._calls.ask(resource, request, lane, reuse), time.monotonic() - began

    async def _unless_silent(self, resource: Resource, request: Request[T], reuse: str | None) -> T | Failure:
        async def cut_off_if_silent() -> None:
            await asyncio.sleep(OVERDUE)
            if await self.knocker.falls_silent():
                limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            guard = self._tasks.spawn(cut_off_if_silent())
            try:
                answer = await self._calls.ask(resource, request, None, reuse)
            finally:
                guard.cancel()
        if not isinstance(answer, Failure):
            self.knocker.site_answered()
        return answer

    async def locate(self, resource: Resource, lane: Lane) -> str | Failure:
        """Its directory may hang too. That is not waited out if the site itself comes back."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                self._lookups.add(limit)
                try:
                    return await self._calls.ask(resource, Locate(resource.target), lane)
                finally:
                    self._lookups.discard(limit)
        return Failure(Cause.TIMED_OUT, "timed out")

    def _returned(self) -> None:
        if self._site.health.showed_life(time.monotonic()):
            while self._lookups:
                self._lookups.pop().reschedule(0)
            self._on_return()
