"""Caps on the calls that are under way, shared fairly among owners."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from gridmanager.core.fairness import FairQueue


class FairSemaphore:
    """Owners take turns, however many calls each has waiting."""

    def __init__(self, for_an_owner: int, for_all: int) -> None:
        self._queue: FairQueue[asyncio.Future[None]] = FairQueue(for_an_owner, for_all)
        self.has_capacity = self._queue.has_capacity

    @contextlib.asynccontextmanager
    async def acquire(self, owner: str) -> AsyncIterator[Callable[[], None]]:
        """Yields a way to give up the place early."""

        def give_up() -> None:
            self._queue.remove(owner, turn)
            self._let_in()

        self._queue.add(owner, turn := asyncio.get_running_loop().create_future())
        self._let_in()
        try:
            await turn
            yield give_up
        finally:
            give_up()

    def _let_in(self) -> None:
        while turn := self._queue.take():
            if not turn.done():  # One that has been cancelled is about to give up its place.
                turn.set_result(None)


class Limiter:
    """Caps the calls of one kind.

    `working` of them run at once. One that takes longer than `patience` seconds is waiting for a site, not using the
    processor, so it gives up its place. `most` caps one owner's, and so their memory. A quarter as many again are left
    for the others. A call first lets those start that are already waiting in the limiter that it is `behind`.
    """

    def __init__(self, working: int, most: int, patience: float, behind: "Limiter | None" = None) -> None:
        self._working, self._most = FairSemaphore(working, working), FairSemaphore(most, most + max(most // 4, 1))
        self._patience, self._behind = patience, behind

    def has_capacity(self, owner: str) -> bool:
        """Whether a call would start at once."""
        is_next = self._behind is None or self._behind._working.has_capacity(owner)
        return is_next and self._working.has_capacity(owner) and self._most.has_capacity(owner)

    @contextlib.asynccontextmanager
    async def acquire(self, owner: str) -> AsyncIterator[Callable[[], None]]:
        """Yields a way to give up the place before the patience is over."""
        if self._behind:
            async with self._behind._working.acquire(owner):
                pass
        async with self._most.acquire(owner), self._working.acquire(owner) as give_up:
            timer = asyncio.get_running_loop().call_later(self._patience, give_up)
            try:
                yield give_up
            finally:
                timer.cancel()
