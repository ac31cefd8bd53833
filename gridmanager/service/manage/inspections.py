"""Reads whole copies in the child that probes their site. Owners who wait for it at the same time share one call."""

import asyncio
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from gridmanager.core.failures import Failure
from gridmanager.drivers.requests import Act, Report
from gridmanager.service.calls import turn_of
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource, SiteState

MOST_SHARING = 100  # Jobs in a call that several batches share.
SHARED_TIMEOUT = 5.0  # Seconds. An owner's copies can be slow to read, and must not keep the others' waiting.
APART_FOR = 600.0  # Seconds for which a site's batches share no call, after one that they shared has failed.


@dataclass(eq=False)
class _Call:
    request: Act
    is_shared: bool = False
    done: asyncio.Future[Report | None] = field(default_factory=asyncio.Future)


class Inspections:
    def __init__(self, runtime: Runtime) -> None:
        self._clock, self._tasks, self._calls = runtime.clock, runtime.tasks, runtime.calls
        self._waiting: dict[SiteState, _Call] = {}
        self._failed_at: dict[SiteState, float] = {}

    def forget(self, site: SiteState) -> None:
        self._failed_at.pop(site, None)

    async def ask(self, site: SiteState, request: Act) -> Report | None:
        """A handshake for each resource would cost both ends far more than the read. Any failure is left to that.

        The report may cover other jobs too.
        """
        if not (site.kind.probes and site.answering and not site.kind.view_of and (reader := site.reader())):
            return None
        may_share = self._clock.now() - self._failed_at.get(site, -math.inf) > APART_FOR
        call = self._waiting.get(site)
        if call and may_share and len(call.request.tasks) + len(request.tasks) <= MOST_SHARING:
            call.request.tasks, call.is_shared = [*call.request.tasks, *request.tasks], True
        else:
            call = self._waiting[site] = _Call(replace(request, target=reader.target))
            self._tasks.spawn(self._make(call, reader))
        return await asyncio.shield(call.done)

    async def _make(self, call: _Call, reader: Resource) -> None:
        site, child, report = reader.site, self._calls.limiters.shared_child(reader), None
        try:
            async with child.limiter.acquire(turn_of(reader)):
                self._close(site, call)
                timeout = min(site.settings.poll.timeout, SHARED_TIMEOUT if call.is_shared else math.inf)
                found = await self._calls.children.call(call.request, reader.identity.owner, None, timeout, child.name)
            if not (isinstance(found, Failure) or found.failure):
                report = found
            elif call.is_shared:
                self._failed_at[site] = self._clock.now()
        finally:
            self._close(site, call)
            call.done.set_result(report)

    def _close(self, site: SiteState, call: _Call) -> None:
        if self._waiting.get(site) is call:
            del self._waiting[site]
