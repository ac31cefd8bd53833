"""Follows the local schedd: cheaply through its job queue log, with a full read as the safety net."""

import asyncio
import time
from collections.abc import Collection

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.text import span
from gridmanager.service.context import Context, Rounds
from gridmanager.service.state.fleet import Health
from gridmanager.service.state.registry import Registry
from gridmanager.workers.messages import Cursor, Describe, LocalRead, ReadLocal

FULL_READ_SHARE = 0.05  # Of the time, at most, when there is no job queue log to follow.


class LocalQueue:
    def __init__(self, context: Context, registry: Registry) -> None:
        self._context, self._registry = context, registry
        self._turn = asyncio.Lock()
        self._cursor: Cursor | None = None
        self._full_at = 0.0
        self._full_limits = context.settings.limits  # Those of the last full read. New ones call for another.
        self.rounds = Rounds(context, self._round)

    async def _round(self) -> float:
        began = time.monotonic()
        worked = await self.read()
        interval = self._context.settings.local.interval
        return max(interval, (time.monotonic() - began) / FULL_READ_SHARE) if worked and not self._cursor else interval

    async def read(self, also: Collection[str] = ()) -> bool:
        """Catches up with the queue, and looks afresh at the jobs in `also`. False if the schedd can't be asked."""
        async with self._turn:
            limits = self._context.settings.limits
            was_up = self._context.local.health is Health.UP
            result = await self._attempt(also, afresh=not was_up)
            if isinstance(result, Failure) and was_up:
                # A schedd that has restarted has a new address, and has forgotten our session.
                result = await self._attempt(also, afresh=True)
            if isinstance(result, Failure):
                self._went_down(result)
                return False
            self._cursor = result.cursor
            if result.asked is None:
                self._full_at, self._full_limits = result.asked_at, limits
            self._registry.take(result)
            if not was_up:
                self._came_up()
            return True

    async def _attempt(self, also: Collection[str], afresh: bool) -> LocalRead | Failure:
        context, settings = self._context, self._context.settings
        if afresh or context.local.schedd is None:
            found = await context.children.call(Describe(settings.local.schedd), None, None, settings.poll.timeout)
            if isinstance(found, Failure):
                return found
            context.local.schedd, context.children.local_address = found, found.address
        due = time.monotonic() - self._full_at > settings.local.full_interval or settings.limits != self._full_limits
        cursor = None if due or afresh else self._cursor
        request = ReadLocal(
            settings.local.constraint, context.local.schedd.journal, cursor, list(also), settings.limits.jobs
        )
        # If following the log turns into a full read that takes too long, the second attempt has the time for it.
        timeout = settings.poll.timeout if cursor else context.local_timeout
        return await context.children.call(request, None, None, timeout, reuse="local" if cursor else None)

    def _went_down(self, failure: Failure) -> None:
        context, local = self._context, self._context.local
        local.reason = failure.reason
        if local.health is not Health.UP and local.health is not Health.UNKNOWN:
            return
        local.health = Health.DENIED if failure.cause is Cause.DENIED else Health.DOWN
        if context.is_news("outage", "", str(time.time())):
            context.say("local_down", "The local schedd can't be read. What is known is kept.", reason=failure.reason)
        local.since = float(context.store.facts("outage")[""])
        context.local_changed(local)

    def _came_up(self) -> None:
        context, local = self._context, self._context.local
        local.health, local.reason, local.since = Health.UP, None, time.time()
        if since := context.store.facts("outage").get(""):
            context.store.drop_fact("outage", "")
            seconds = round(local.since - float(since), 1)
            context.say("local_up", f"The local schedd is back after {span(seconds)}.", seconds=seconds)
        context.local_changed(local)
