"""One round of observing, without a daemon."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gridmanager.core.events import Event
from gridmanager.service.announcer import Announcer
from gridmanager.service.api.views import Json, Views
from gridmanager.service.calls import Calls
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.state.current import Mode
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children


@contextlib.asynccontextmanager
async def observing(settings: Settings) -> AsyncIterator[tuple[Tracker, Views, Calls]]:
    """In observe mode, whatever the settings say. Nothing is announced or saved, and a bug raises."""
    bugs: list[Event] = []
    announcer = Announcer(lambda event: bugs.append(event) if event.name == "internal_error" else None)
    calls, tasks = Calls(Children(settings.grid_types), lambda: settings), Tasks(announcer.report_bug)
    mode, store = Mode(managing=False, once=True), Unsaved()
    tracker = Tracker(lambda: settings, mode, calls, store, announcer, tasks, Listener())
    try:
        yield tracker, Views(tracker.fleet, tracker.local.state, mode, lambda: settings, store), calls
    finally:
        await tasks.stop()
        calls.children.close()
    if bugs:
        raise RuntimeError(bugs[0].fields)


def audit(settings: Settings) -> Json:
    async def one_round() -> Json:
        async with observing(settings) as (tracker, views, _):
            await tracker.one_round()
        return {**views.status(), "jobs": views.job_rows(list(tracker.fleet.jobs.values()))}

    return asyncio.run(one_round())
