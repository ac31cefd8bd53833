"""What the parts of the service share: the settings, the fleet, the children, and ways to announce and to wait."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from gridmanager.core.events import Emit, Event, Field
from gridmanager.core.failures import Failure
from gridmanager.service.lanes import Lanes
from gridmanager.service.state.fleet import NOWHERE, Fleet, Health, Resource, SiteState, TrackedJob
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children, Lane
from gridmanager.workers.messages import LocalSchedd, Request

T = TypeVar("T")

LOCAL_TIMEOUT = 120.0  # Seconds for a call whose work grows with the local queue, at the least.


class Facts(Protocol):
    """What must survive a restart although neither queue holds it."""

    def facts(self, kind: str) -> Mapping[str, str]: ...
    def set_fact(self, kind: str, key: str, value: str) -> None: ...
    def drop_fact(self, kind: str, key: str) -> None: ...
    async def flush(self) -> bool: ...


class Signal(Generic[T]):
    def __init__(self) -> None:
        self._listeners: list[Callable[[T], object]] = []

    def listen(self, listener: Callable[[T], object]) -> None:
        self._listeners.append(listener)

    def __call__(self, subject: T) -> None:
        for listener in self._listeners:
            listener(subject)


@dataclass
class LocalState:
    """`since` is in seconds since the epoch."""

    schedd: LocalSchedd | None = None
    health: Health = Health.UNKNOWN
    reason: str | None = None
    since: float = field(default_factory=time.time)
    known: bool = False  # The queue has been read at least once.
    conflict: str | None = None  # Why manage mode is holding still.


class Context:
    def __init__(self, settings: Settings, children: Children, store: Facts, emit: Emit) -> None:
        self.settings = settings
        self.children = children
        self.store = store
        self.fleet = Fleet()
        self.local = LocalState()
        self.lanes = Lanes()
        self.jobs_changed = Signal[Iterable[TrackedJob]]()
        self.stock_lost_job = Signal[TrackedJob]()
        self.resource_added = Signal[Resource]()
        self.resource_changed = Signal[Resource]()
        self.site_polled = Signal[SiteState]()
        self.poll_failed = Signal[tuple[SiteState, Failure]]()
        self.site_forgotten = Signal[SiteState]()
        self.local_changed = Signal[LocalState]()
        self._emit = emit
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def managing(self) -> bool:
        return self.settings.mode == "manage"

    @property
    def local_timeout(self) -> float:
        return max(self.settings.poll.timeout, LOCAL_TIMEOUT)

    def say(self, event: str, message: str, **fields: Field) -> None:
        self._emit(Event(event, message, fields, time.time()))

    def say_of(self, job: TrackedJob, event: str, message: str, **fields: Field) -> None:
        site = job.resource.site.name
        resource = job.local.grid_resource if site is NOWHERE else str(site)
        about = {"job": job.local.id, "owner": job.local.owner, "resource": resource, "remote_id": job.remote_id}
        self._emit(Event(event, message, {**about, **fields}, time.time()))

    def say_of_site(self, site: SiteState, event: str, message: str, **fields: Field) -> None:
        self.say(event, message, resource=str(site.name), schedd=site.name.schedd, pool=site.name.pool, **fields)

    def say_of_resource(self, resource: Resource, event: str, message: str, **fields: Field) -> None:
        identity = resource.identity
        self.say_of_site(resource.site, event, message, owner=identity.owner, credential=identity.credential, **fields)

    def is_news(self, kind: str, key: str, value: str = "") -> bool:
        """True the first time, restarts included, until the fact is dropped."""
        if key in self.store.facts(kind):
            return False
        self.store.set_fact(kind, key, value)
        return True

    async def ask(self, resource: Resource, request: Request[T], lane: Lane, reuse: str | None = None) -> T | Failure:
        """One question to a site, as the resource's owner."""
        timeout = resource.site.settings.poll.timeout
        return await self.children.call(request, resource.identity.owner, lane, timeout, reuse)

    async def ask_locally(self, request: Request[T], lane: Lane) -> T | Failure:
        return await self.children.call(request, None, lane, self.local_timeout)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.report_bug(error)

    def report_bug(self, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        where = " > ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
        self.say("internal_error", "This is a bug in gridmanager. It carries on.", reason=repr(error), where=where)

    async def stop_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)


class Rounds:
    """Runs a step again and again. The step returns how long to rest, and `hurry` cuts that short."""

    def __init__(self, context: Context, step: Callable[[], Coroutine[Any, Any, float]]) -> None:
        self._context, self._step = context, step
        self._hurried = asyncio.Event()
        self.due_at = time.monotonic()  # When the step that is under way, or the next, was to begin.

    def start(self) -> asyncio.Task[None]:
        return self._context.spawn(self._run())

    def hurry(self, *_: object) -> None:
        self._hurried.set()

    async def _run(self) -> None:
        while True:
            self._hurried.clear()
            try:
                rest = await self._step()
                self.due_at = time.monotonic() + rest
            except Exception as error:
                self._context.report_bug(error)
                await asyncio.sleep(rest := 5.0)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(rest, 0.001)):
                    await self._hurried.wait()
