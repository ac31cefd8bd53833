"""Hands chosen events to the operator's commands."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from gridmanager.core.events import Emit, Event, Field
from gridmanager.core.text import plural
from gridmanager.report.encoding import encode
from gridmanager.report.hook_process import Failure, run
from gridmanager.report.log import as_json

BATCH_DELAY = 0.2  # Seconds: a steady trickle starts at most five processes a second.
BACKLOG = 100_000  # One event for each job of the largest queue.
GRACE = 3.0  # Seconds that pending events get at shutdown.


class HookSpec(Protocol):
    @property
    def events(self) -> Collection[str]: ...

    @property
    def command(self) -> Sequence[str]: ...

    @property
    def timeout(self) -> float:
        """Seconds."""


class _Settings(NamedTuple):
    events: frozenset[str]
    command: tuple[str, ...]
    timeout: float


class Hooks:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._hooks: dict[_Settings, _Hook] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stop = threading.Event()

    def configure(self, hooks: Sequence[HookSpec]) -> None:
        """A hook that is changed or removed still gets the events that it was already offered."""
        wanted = [_Settings(frozenset(hook.events), tuple(hook.command), float(hook.timeout)) for hook in hooks]
        self._hooks = {each: self._hooks.get(each) or _Hook(each, self._emit, self._stop) for each in wanted}

    def offer(self, event: Event) -> None:
        # A failure to deliver only failures goes no further, which ends every chain of them.
        if event.name == "hook_failed" and event.fields.get("secondary"):
            return
        for settings, hook in self._hooks.items():
            if event.name in settings.events and (task := hook.queue(event)):
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=GRACE)
        finally:
            self._hooks = {}
            self._stop.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=GRACE)


class _Hook:
    """One command and the events that wait for it."""

    def __init__(self, settings: _Settings, emit: Emit, stop: threading.Event) -> None:
        self._settings = settings
        self._emit = emit
        self._stop = stop
        self._pending: deque[Event] = deque(maxlen=BACKLOG)
        self._dropped = 0
        self._task: asyncio.Task[None] | None = None

    def queue(self, event: Event) -> asyncio.Task[None] | None:
        """Returns the task that will deliver the event, if that is a new one."""
        self._dropped += len(self._pending) == BACKLOG
        self._pending.append(event)
        if self._task and not self._task.done():
            return None
        self._task = asyncio.create_task(self._deliver())
        return self._task

    async def _deliver(self) -> None:
        # A thread of its own, so that hooks that hang can't use up a shared pool.
        thread = ThreadPoolExecutor(1, "hook")
        try:
            while self._pending:
                await asyncio.sleep(BATCH_DELAY)
                batch, self._pending = self._pending, deque(maxlen=BACKLOG)
                dropped, self._dropped = self._dropped, 0
                if dropped:
                    self._report(Failure(f"fell behind and missed {plural(dropped, 'event')}"), batch, dropped)
                if failure := await asyncio.get_running_loop().run_in_executor(thread, self._run, batch):
                    self._report(failure, batch)
        finally:
            thread.shutdown(wait=False)

    def _run(self, batch: Collection[Event]) -> Failure | None:
        if self._stop.is_set():
            return Failure("was not started before shutdown")
        lines = (encode(as_json(event)) for event in batch)
        return run(self._settings.command, lines, self._settings.timeout, self._stop)

    def _report(self, failure: Failure, batch: Collection[Event], dropped: int = 0) -> None:
        program = self._settings.command[0]  # Its arguments may hold a secret, such as a webhook's address.
        fields: dict[str, Field] = {
            "command": program,
            "reason": failure.reason,
            "stderr": failure.stderr,
            "events": len(batch),
            "dropped": dropped,
            "secondary": all(event.name == "hook_failed" for event in batch),
        }
        self._emit(Event("hook_failed", f"The hook {program} {failure.reason}.", fields, time.time()))
