"""One round of observing, without a daemon."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from gridmanager.core.events import Event
from gridmanager.service.announcer import Announcer
from gridmanager.service.api.views import Json, Views
from gridmanager.service.calls import Calls
from gridmanager.service.clock import Clock
from gridmanager.service.observe.assembly import ObserveMode
from gridmanager.service.quality.reviews import judge_once
from gridmanager.service.runtime import Runtime
from gridmanager.service.settings_in_force import SettingsInForce
from gridmanager.service.state.current import Mode
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.tasks import Tasks
from gridmanager.service.timetable import Timetable
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children


@contextlib.asynccontextmanager
async def observing(settings: Settings) -> AsyncIterator[tuple[Runtime, ObserveMode]]:
    """In observe mode, whatever the settings say. Nothing is announced or saved, and a bug raises."""
    bugs: list[Event] = []
    clock = Clock()
    announcer = Announcer(lambda event: bugs.append(event) if event.name == "internal_error" else None, clock)
    in_force = SettingsInForce(settings, children := Children(settings.grid_types))
    calls, tasks = Calls(children, in_force), Tasks(announcer.report_bug)
    runtime = Runtime(clock, tasks, Timetable(tasks), in_force, Unsaved(), announcer, calls)
    observe = ObserveMode(runtime, Mode(managing=False, once=True))
    observe.listeners.add(in_force)
    try:
        yield runtime, observe
    finally:
        await tasks.stop()
        calls.children.close()
    if bugs:
        raise RuntimeError(bugs[0].fields)


def audit(settings: Settings) -> Json:
    async def one_round() -> Json:
        async with observing(settings) as (runtime, observe):
            await observe.one_round()
        judge_once(observe.fleet)
        views = Views(runtime, observe.fleet, observe.local.state, observe.mode)
        return {**views.status(), "jobs": views.job_rows(list(observe.fleet.jobs.values()))}

    return asyncio.run(one_round())
