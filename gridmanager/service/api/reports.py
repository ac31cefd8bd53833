"""`report`, and the filters of `events`."""

import asyncio
import sqlite3
from collections.abc import Callable

from gridmanager.core.events import Event
from gridmanager.core.totals import Scope
from gridmanager.report.history import History
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.site_filter import require_known, site_test
from gridmanager.service.api.views import Json
from gridmanager.service.quality.judge import Judge
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet

FRESH_WITHIN = 1.0  # Seconds that a report waits for the latest endings.


class Reports:
    def __init__(self, runtime: Runtime, fleet: Fleet, ledger: Ledger, judge: Judge, history: History) -> None:
        self._clock, self._tasks, self._settings = runtime.clock, runtime.tasks, runtime.settings
        self._fleet, self._ledger, self._judge, self._history = fleet, ledger, judge, history
        self._catching_up: asyncio.Task[None] | None = None

    async def report(self, request: protocol.Report) -> list[Json]:
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = self._tasks.spawn(self._ledger.catch_up())
        await asyncio.wait([self._catching_up], timeout=FRESH_WITHIN)
        self._judge.time_sites(add=True)
        await require_known(request.resource, self._fleet, self._history)
        is_there = site_test(request.resource)

        def wanted(scope: Scope) -> bool:
            return request.owner in (None, scope.owner) and is_there(scope.resource)

        now = self._clock.wall()
        since = max(request.since, now - self._settings().history.keep_totals)
        until = now if request.until is None else min(request.until, now)
        try:
            return await self._history.report(since, max(until, since), request.by, wanted)
        except (OSError, sqlite3.Error) as error:
            raise RefusalError(Exit.UNKNOWN, f"the history database gives no report: {error}") from None


def event_filter(request: protocol.Events) -> Callable[[Event], bool] | None:
    is_there = site_test(request.resource)

    def wanted(event: Event) -> bool:
        return (not request.names or event.name in request.names) and is_there(str(event.fields.get("resource")))

    return wanted if request.names or request.resource else None
