"""`report`, and the filters of `events`."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import cache

from gridmanager.core.downtimes import Drain
from gridmanager.core.events import Event
from gridmanager.core.totals import Scope
from gridmanager.report.history import History
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.views import Json
from gridmanager.service.quality.judge import Judge
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies, site_named

FRESH_WITHIN = 1.0  # Seconds that a report waits for the latest endings.


class Reports:
    def __init__(self, runtime: Runtime, ledger: Ledger, judge: Judge, history: History) -> None:
        self._clock, self._tasks, self._settings = runtime.clock, runtime.tasks, runtime.settings
        self._ledger, self._judge, self._history = ledger, judge, history
        self._catching_up: asyncio.Task[None] | None = None

    async def report(self, request: protocol.Report) -> list[Json]:
        if request.until >= request.since:
            raise RefusalError(Exit.USAGE, "--since must reach further back than --until")
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = self._tasks.spawn(self._ledger.catch_up())
        await asyncio.wait([self._catching_up], timeout=FRESH_WITHIN)
        self._judge.time_sites(add=True)
        is_there = _site_test(request.resource)

        def wanted(scope: Scope) -> bool:
            return request.owner in (None, scope.owner) and is_there(scope.resource)

        now = self._clock.wall()
        since = now - min(request.since, self._settings().history.keep_totals)
        try:
            return await self._history.report(since, max(now - request.until, since), request.by, wanted)
        except (OSError, sqlite3.Error) as error:
            raise RefusalError(Exit.UNKNOWN, f"the history database gives no report: {error}") from None


def event_filter(request: protocol.Events) -> Callable[[Event], bool] | None:
    is_there = _site_test(request.resource)

    def wanted(event: Event) -> bool:
        return (not request.names or event.name in request.names) and is_there(str(event.fields.get("resource")))

    return wanted if request.names or request.resource else None


def _site_test(text: str | None) -> Callable[[str], bool]:
    """Tells whether a GridResource goes by this name, GridResource or glob."""
    wanted = Drain(" ".join((text or "").split()))

    @cache
    def is_there(resource: str) -> bool:
        return not text or ((site := site_named(resource)) is not None and applies(wanted, site))

    return is_there
