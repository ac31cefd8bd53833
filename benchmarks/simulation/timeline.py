"""Virtual time. The world outside the service runs on a `Timeline`, and each life of the service on a `VirtualLoop`."""

import asyncio
import heapq
import itertools
import math
import selectors
from collections.abc import Callable, Generator
from typing import Any

START = 10_000.0  # Of the monotonic clock.
EPOCH = 1_700_000_000  # The wall clock, when the monotonic one is 0.
TICK = 1e-7  # Seconds that pass with each look at the clock, so that no two looks are equal.
TURN = 2e-5  # Seconds that one turn of the service's loop takes.


class Gate:
    """What a script can wait for. One that nobody opens is waited at for ever."""

    def __init__(self) -> None:
        self.waiting: list[Callable[[], None]] = []

    def open(self) -> None:
        waiting, self.waiting = self.waiting, []
        for resume in waiting:
            resume()


Script = Generator[float | Gate, None, None]
"""It yields the seconds for which it sleeps, or a gate at which it waits."""


class Timeline:
    def __init__(self) -> None:
        self.now = START
        self._due: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def monotonic(self) -> float:
        self.now += TICK
        return self.now

    def wall(self) -> float:
        return EPOCH + self.now

    def after(self, seconds: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._numbers), action, arguments))

    def play(self, script: Script) -> None:
        """Runs it up to its next wait."""
        wait = next(script, None)
        if isinstance(wait, Gate):
            wait.waiting.append(lambda: self.play(script))
        elif wait is not None:
            self.after(wait, self.play, script)

    def step(self, until: float = math.inf) -> None:
        """Does the next thing, or goes on to that time if nothing comes before."""
        if self._due and self._due[0][0] <= until:
            until, _, action, arguments = heapq.heappop(self._due)
            self.now = max(self.now, until)
            action(*arguments)
        else:
            self.now = until


class _Task(asyncio.Task[Any]):
    """The service keeps its tasks in sets, whose order must not depend on where they are in memory."""

    def __hash__(self) -> int:
        return self.number

    def __init__(self, loop: "VirtualLoop", work: Any, **options: Any) -> None:
        self.number = next(loop.numbers)
        super().__init__(work, loop=loop, **options)


class _Selector(selectors.SelectSelector):
    def __init__(self, wait: Callable[[float], None]) -> None:
        super().__init__()
        self._wait = wait

    def select(self, timeout: float | None = None) -> list[Any]:
        self._wait(math.inf if timeout is None else timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where a real loop would sleep, this one lets the world go on."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(_Selector(self._wait))
        self._timeline, self.numbers = timeline, itertools.count()
        self.frozen = self.killed = False
        self.turns = 0
        self.set_task_factory(_Task)
        self.set_debug(False)

    def time(self) -> float:
        return self._timeline.now

    def _wait(self, seconds: float) -> None:
        if not self.killed:
            self.turns += 1
            self._timeline.step(self._timeline.now + seconds + TURN)
            while self.frozen and not self.killed:
                self._timeline.step()

    def kill(self) -> None:
        self.killed = True
        self.stop()

    def clear_away(self) -> None:
        """Ends its tasks now, in no time. Left to the garbage collector, their `finally` would run at any moment."""
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.stop()
            self.run_forever()
        self.close()
