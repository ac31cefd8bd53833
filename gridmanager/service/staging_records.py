"""Remembers where each fetch may have a staging folder, so that one is removed even after a power cut."""

import asyncio
import contextlib
import json
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterable

from gridmanager.core.failures import Failure
from gridmanager.drivers.requests import RemoveStaging
from gridmanager.service.runtime import Runtime
from gridmanager.workers.limiter import Limiter

_FACT = "staging"
_PAUSES = (0, 2, 20)  # Seconds before each try at a removal. What ended the fetch may end the first try too.


class StagingRecords:
    def __init__(self, runtime: Runtime) -> None:
        self._tasks, self._store, self._announcer = runtime.tasks, runtime.store, runtime.announcer
        self._calls = runtime.calls
        self._in_use: set[str] = set()
        self._limiter = Limiter(working=2, most=8, patience=1)

    @contextlib.asynccontextmanager
    async def recorded(self, account: str, folders: Iterable[bytes]) -> AsyncIterator[tuple[str, Callable[[], None]]]:
        """Yields a name for one fetch, and what to call if its child has come to the end, and so has left nothing."""
        name = secrets.token_hex(8)
        self._in_use.add(name)
        self._store.set_fact(_FACT, name, json.dumps([account, *map(os.fsdecode, set(folders))]))
        try:
            await self._store.flush()
            yield name, lambda: self._store.drop_fact(_FACT, name)
        finally:
            self._in_use.remove(name)
            if name in self._store.facts(_FACT):
                self._start_removal(name)

    def remove_left(self) -> None:
        """What an earlier run left, or what could not be removed at the time."""
        for name in self._store.facts(_FACT).keys() - self._in_use:
            self._start_removal(name)

    def _start_removal(self, name: str) -> None:
        self._in_use.add(name)
        self._tasks.spawn(self._remove(name)).add_done_callback(lambda _: self._in_use.discard(name))

    async def _remove(self, name: str) -> None:
        account, *folders = json.loads(self._store.facts(_FACT)[name])
        request = RemoveStaging(name, list(map(os.fsencode, folders)))
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            removed = await self._calls.children.call(request, account, self._limiter, self._calls.local_timeout)
            if removed is True:
                self._store.drop_fact(_FACT, name)
                break
        reason = removed.reason if isinstance(removed, Failure) else None if removed else "it can't be deleted"
        self._announcer.chore_done(f"remove a staging folder of {account}", reason, "It is tried again each hour.")
