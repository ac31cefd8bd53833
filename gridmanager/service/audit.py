"""What `audit` and `check` find out without a daemon."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gridmanager.core.events import Event
from gridmanager.core.failures import Failure
from gridmanager.service.api import views
from gridmanager.service.context import Context
from gridmanager.service.observe.tracker import Tracker
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children
from gridmanager.workers.messages import Conflict, FindConflict, LocalSchedd


class Unsaved:
    """Facts that last as long as the process."""

    def __init__(self) -> None:
        self._facts: dict[str, dict[str, str]] = {}

    def facts(self, kind: str) -> Mapping[str, str]:
        return self._facts.setdefault(kind, {})

    def set_fact(self, kind: str, key: str, value: str) -> None:
        self._facts.setdefault(kind, {})[key] = value

    def drop_fact(self, kind: str, key: str) -> None:
        self._facts.get(kind, {}).pop(key, None)

    async def flush(self) -> bool:
        return True


def _observer(settings: Settings, bugs: list[Event]) -> Context:
    def keep_bugs(event: Event) -> None:
        if event.name == "internal_error":
            bugs.append(event)

    return Context(replace(settings, mode="observe"), Children(), Unsaved(), keep_bugs)


def audit(settings: Settings) -> views.Json:
    async def one_round() -> views.Json:
        bugs: list[Event] = []
        context = _observer(settings, bugs)
        try:
            await Tracker(context).one_round()
        finally:
            await context.stop_tasks()
            context.children.close()
        if bugs:
            raise RuntimeError(bugs[0].fields)
        jobs = views.job_rows(context, list(context.fleet.jobs.values()))
        return {**views.status(context), "mode": settings.mode, "jobs": jobs}

    return asyncio.run(one_round())


@dataclass
class Checkup:
    """`schedd` is None if the local queue can't be read, and `reason` then says why."""

    schedd: LocalSchedd | None
    reason: str | None
    jobs: int = 0
    conflict: Conflict | Failure | None = None


def check(settings: Settings) -> Checkup:
    async def attempt() -> Checkup:
        context = _observer(settings, [])
        try:
            if not await Tracker(context).local.read():
                return Checkup(None, context.local.reason)
            result = Checkup(context.local.schedd, None, len(context.fleet.jobs))
            if settings.mode == "manage":
                request = FindConflict(settings.local.schedd, settings.local.constraint)
                result.conflict = await context.ask_locally(request, context.lanes.questions)
            return result
        finally:
            context.children.close()

    return asyncio.run(attempt())
