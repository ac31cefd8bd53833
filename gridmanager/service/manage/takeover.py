"""Keeps manage mode still for as long as another manager could claim the same jobs."""

import fcntl
import os
import time

from gridmanager.core.failures import Failure
from gridmanager.service.context import Context, LocalState, Rounds, Signal
from gridmanager.service.state.fleet import Health
from gridmanager.workers.messages import Conflict, Describe, FindConflict, LocalSchedd

LONGEST_INTERVAL = 30.0  # Seconds between checks.
UNCHECKED = "it has not yet been checked that these jobs have no other manager"


class Takeover:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._spool_lock: int | None = None
        self._announced = False
        self.paused = Signal[None]()
        self.rounds = Rounds(context, self._round)
        context.local.conflict = UNCHECKED
        context.local_changed.listen(self._local_changed)

    def _local_changed(self, local: LocalState) -> None:
        if local.health is not Health.UP:
            local.conflict = local.conflict or UNCHECKED  # It may come back with another configuration.
        elif local.conflict:
            self.rounds.hurry()

    async def check(self) -> Conflict | Failure | None:
        context, local = self._context, self._context.settings.local
        call, timeout = context.children.call, context.settings.poll.timeout
        if found := await call(FindConflict(local.schedd, local.constraint), None, None, timeout):
            return found
        schedd = context.local.schedd or await call(Describe(local.schedd), None, None, timeout)
        return schedd if isinstance(schedd, Failure) else self._claim(schedd)

    def _claim(self, schedd: LocalSchedd) -> Conflict | None:
        """Two services with different state folders would both submit every job. The spool is what they share."""
        if self._spool_lock is not None or schedd.spool is None:
            return None
        try:
            folder = os.open(schedd.spool, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return None
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            return Conflict(f"another gridmanager is managing this schedd: it holds a lock on {schedd.spool}.", True)
        except OSError:
            pass  # This file system has no locks on folders.
        self._spool_lock = folder
        return None

    async def _round(self) -> float:
        context, local = self._context, self._context.local
        interval = min(context.settings.poll.interval, LONGEST_INTERVAL)
        if local.health is not Health.UP:
            return interval
        began = time.time()
        found = await self.check()
        if isinstance(found, Failure) or local.health is not Health.UP or local.since > began:
            return min(context.settings.local.interval, 1.0) if local.conflict else interval
        if found:
            if not self._announced:
                context.say("manage_paused", "No job is acted on until this is mended.", reason=found.reason)
            local.conflict, self._announced = found.reason, True
            self.paused(None)
        elif local.conflict:
            if self._announced:
                context.say("manage_resumed", "These jobs have no other manager any more.")
            local.conflict, self._announced = None, False
            context.local_changed(local)
        return interval
