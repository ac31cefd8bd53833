"""Background work. None of it fails unseen or outlives the service."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from gridmanager.core.pacing import NEVER

T = TypeVar("T")

REST_AFTER_BUG = 5.0  # Seconds.
GRACE = 10.0  # Seconds for which a stop waits for work that is shielded.


class Tasks:
    def __init__(self, report_bug: Callable[[BaseException], None]) -> None:
        self.report_bug = report_bug
        self._running: set[asyncio.Task[Any]] = set()
        self._shielded: set[asyncio.Task[Any]] = set()
        self.stopping = False

    def spawn(self, work: Coroutine[Any, Any, T], shielded: bool = False) -> asyncio.Task[T]:
        """A stop lets work that is `shielded` finish."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        if shielded:
            self._shielded.add(task)
        elif self.stopping:
            task.cancel()
        return task

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """A stop that comes during this block takes effect at its end."""
        task = asyncio.current_task()
        assert task is not None
        self._shielded.add(task)
        try:
            yield
        finally:
            self._shielded.discard(task)
        if self.stopping:
            raise asyncio.CancelledError

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        self._shielded.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.report_bug(error)

    async def stop(self, grace: float = GRACE) -> None:
        self.stopping = True
        if self._shielded:
            for task in self._running - self._shielded:
                task.cancel()
            await asyncio.wait(self._shielded, timeout=grace)
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


class Rounds:
    """Runs a step again and again. The step returns how long to rest, and `hurry` cuts that short."""

    def __init__(self, tasks: Tasks, step: Callable[[], Coroutine[Any, Any, float]]) -> None:
        self._tasks, self._step = tasks, step
        self._hurried = asyncio.Event()
        self.due_at = NEVER  # When the step that is under way, or the next, was to begin.

    def start(self) -> asyncio.Task[None]:
        self.hurry()
        return self._tasks.spawn(self._run())

    def hurry(self) -> None:
        self.due_at = min(self.due_at, asyncio.get_running_loop().time())
        self._hurried.set()

    def made_progress(self) -> None:
        """A long step that gets on is not overdue."""
        self.due_at = asyncio.get_running_loop().time()

    async def _run(self) -> None:
        while True:
            self._hurried.clear()
            try:
                rest = await self._step()
                self.due_at = asyncio.get_running_loop().time() + rest
            except Exception as error:
                self._tasks.report_bug(error)
                await asyncio.sleep(rest := REST_AFTER_BUG)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if rest == NEVER else max(rest, 0.001)):
                    await self._hurried.wait()
