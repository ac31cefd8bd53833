"""Reads whole copies in the child that probes their site. Owners who wait for it at the same time share one call."""

import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from gridmanager.core.failures import Cause, Failure
from gridmanager.drivers.requests import Act, Report
from gridmanager.service.calls import turn_of
from gridmanager.service.limiters import SharedChild
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource, SiteState

MOST_SHARING = 100  # Jobs in a call that several batches share.
TIMEOUT = 10.0  # Seconds. An owner's copies can be slow to read, and must not keep the others' waiting.
APART_FOR = 600.0  # Seconds for which each owner's own child reads at a site, after a call there was too much.


class _Call(NamedTuple):
    request: Act
    task: asyncio.Task[Report | None]


class Inspections:
    def __init__(self, runtime: Runtime) -> None:
        self._clock, self._tasks, self._calls = runtime.clock, runtime.tasks, runtime.calls
        self._waiting: dict[SiteState, _Call] = {}
        self._apart_until: dict[str, float] = {}

    async def ask(self, site: SiteState, request: Act) -> Report | None:
        """A handshake for each resource would cost both ends far more than the read. None leaves it to that.

        The report may cover other jobs too.
        """
        if not (site.kind.probes and site.answering and not site.kind.view_of and (reader := site.reader())):
            return None
        if self._clock.now() < self._apart_until.get(site.key, 0):
            return None
        call = self._waiting.get(site)
        if call and len(call.request.tasks) + len(request.tasks) <= MOST_SHARING:
            call.request.tasks = [*call.request.tasks, *request.tasks]
        else:
            request, child = replace(request, target=reader.target), self._calls.limiters.shared_child(reader)
            call = self._waiting[site] = _Call(request, self._tasks.spawn(self._make(request, reader, child)))
        return await asyncio.shield(call.task)

    async def _make(self, request: Act, reader: Resource, child: SharedChild) -> Report | None:
        site = reader.site
        async with child.limiter.acquire(turn_of(reader)):
            if (last := self._waiting.get(site)) and last.request is request:
                del self._waiting[site]
            timeout = min(site.settings.poll.timeout, TIMEOUT)
            found = await self._calls.children.call(request, reader.identity.owner, None, timeout, child.name)
        failure = found if isinstance(found, Failure) else found.failure
        if failure and failure.cause in (Cause.TIMED_OUT, Cause.TOO_LARGE, Cause.CRASHED):
            now = self._clock.now()
            self._apart_until = {key: until for key, until in self._apart_until.items() if until > now}
            self._apart_until[site.key] = now + APART_FOR
        return None if isinstance(found, Failure) or failure else found
