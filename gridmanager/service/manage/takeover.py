"""Keeps manage mode still for as long as another manager could claim the same jobs."""

import asyncio
import os
from collections.abc import Callable

from gridmanager.access_point.requests import Conflict, Describe, FindConflicts, LocalSchedd
from gridmanager.access_point.spool_lock import LockError, SpoolLock
from gridmanager.core.failures import Failure, is_outage
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState, Mode
from gridmanager.service.tasks import Rounds

SHORTEST_INTERVAL, LONGEST_INTERVAL = 5.0, 30.0  # Seconds between checks. Each takes a fresh child.
CHECK_EVERY = 6  # Times `local.interval`, while all is well.
UNCHECKED = "it has not yet been checked that these jobs have no other manager"


def second_manager(pid: int, schedd: LocalSchedd) -> Conflict:
    return Conflict(f"another gridmanager is managing this schedd: process {pid} holds a lock on {schedd.spool}.", True)


class Takeover(Listener):
    def __init__(self, runtime: Runtime, mode: Mode, local_state: LocalState, on_resume: Callable[[], None]) -> None:
        self._clock, self._settings, self._announcer = runtime.clock, runtime.settings, runtime.announcer
        self._calls, self._mode, self._local_state = runtime.calls, mode, local_state
        self._on_resume = on_resume
        self._spool_lock: SpoolLock | None = None
        self._announced, self._turn = False, asyncio.Lock()
        self.rounds = Rounds(runtime.tasks, self._round)
        self._mode.conflict = UNCHECKED

    def local_changed(self) -> None:
        if not self._local_state.answers:
            self._mode.conflict = self._mode.conflict or UNCHECKED  # It may come back with another configuration.
        elif self._mode.conflict:
            self.rounds.hurry()

    async def check(self) -> list[Conflict] | Failure:
        local = self._settings().local
        call, timeout = self._calls.children.call, self._settings().poll.timeout
        found = await call(
            FindConflicts(local.schedd, local.constraint, self._settings().grid_types), None, None, timeout
        )
        schedd = self._local_state.schedd or await call(Describe(local.schedd), None, None, timeout)
        if isinstance(found, Failure):
            return found
        return schedd if isinstance(schedd, Failure) else found + self._claim(schedd)

    def _claim(self, schedd: LocalSchedd) -> list[Conflict]:
        # The first keeps its place. But root takes no notice of an ordinary account's claim, so that one must yield.
        if self._spool_lock and os.geteuid() == 0:
            return []
        try:
            self._spool_lock = self._spool_lock or SpoolLock(schedd.spool, managing=True)
        except LockError as error:
            return [Conflict(str(error))]
        if not (others := self._spool_lock.managers()):
            return []
        self._spool_lock.close()
        self._spool_lock = None
        return [second_manager(others[0], schedd)]

    async def catch_up(self) -> None:
        """So that a command just after a start, ours or the schedd's, waits for the check and is not refused."""
        if self._mode.conflict == UNCHECKED:
            async with self._turn:
                if self._mode.conflict == UNCHECKED:
                    await self._decide()

    async def _round(self) -> float:
        async with self._turn:
            return await self._decide()

    async def _decide(self) -> float:
        """Returns how soon to check again."""
        local = self._local_state
        interval = min(self._settings().poll.interval, LONGEST_INTERVAL)
        if not local.answers:
            return interval
        began = self._clock.wall()
        found = await self.check()
        reason = found.reason if isinstance(found, Failure) and self._mode.conflict and not is_outage(found) else None
        self._announcer.chore_done("rule out a second manager", reason, "No job is acted on until this works.")
        if isinstance(found, Failure) or not local.answers or local.since > began:
            return min(self._settings().local.interval, 1.0) if self._mode.conflict else interval
        if found:
            reason = " Also, ".join(each.reason for each in found)
            if not self._announced:
                self._announcer.say("manage_paused", "No job is acted on until this is mended.", reason=reason)
            self._mode.conflict, self._announced = reason, True
        elif self._mode.conflict:
            if self._announced:
                self._announcer.say("manage_resumed", "These jobs have no other manager any more.")
            self._mode.conflict, self._announced = None, False
            self._on_resume()
        routine = min(max(CHECK_EVERY * self._settings().local.interval, SHORTEST_INTERVAL), LONGEST_INTERVAL)
        return interval if self._mode.conflict else routine
