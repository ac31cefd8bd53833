"""Children without processes. The real `Children` and `Session` keep their deadlines, lanes and reuse."""

import asyncio
import time
from collections.abc import Iterable

import htcondor2
import msgspec

from benchmarks.simulation import schedd
from benchmarks.simulation.plan import SERVICE
from benchmarks.simulation.timeline import Gate, Script
from benchmarks.simulation.world import Blocked, Killed, TimedRecord, World
from gridmanager.access_point import dispatch as local
from gridmanager.access_point import requests
from gridmanager.access_point.eventlog import past_of
from gridmanager.access_point.recent_ads import RecentAds
from gridmanager.bindings.ads import parse_ad, text
from gridmanager.bindings.queue import Queue
from gridmanager.bindings.requests import Inspect
from gridmanager.core.failures import CallError, Cause, Failure, clipped, where_raised
from gridmanager.core.plans.changes import Kind
from gridmanager.core.plans.facts import Action
from gridmanager.core.plans.log_state import SUBMIT, Logged, Past, bare, lacking, may_be_released, state_of
from gridmanager.core.policy import SystemPolicy
from gridmanager.drivers import dispatch as site
from gridmanager.drivers import load_drivers
from gridmanager.drivers.interface import Driver
from gridmanager.drivers.requests import Act, RemoveStaging, SiteRequest
from gridmanager.workers import actions
from gridmanager.workers.children import KEPT_FOR_CALLS, WATCH_EVERY, Children, Watch
from gridmanager.workers.protocol import HEADER, Call, Frame, framed

LATENCY = 0.02  # Seconds for a call to reach its child, and for the reply to come back, each at most.
PAGE_TAKES = 0.5  # Seconds, so that jobs come while a long queue is being read.
SCHEDD_PID = 1
_POLICY = SystemPolicy(interval=schedd.POLICY_INTERVAL)
_decode = msgspec.msgpack.Decoder(Call).decode


class Child:
    """A call takes effect at one moment, between its way there and its way back.

    During it, `steps` counts what it has asked of any daemon, and `spent` is for how long that delays its reply.
    """

    def __init__(self, world: World, children: "InMemoryChildren", owner: str | None) -> None:
        self._world, self._children, self.owner = world, children, owner
        self.born_at = self.used_at = self.began_at = world.timeline.now
        self.kept_for, self.renewals, self.connection = None, 0, self
        self.frozen: Gate | None = None
        self.sessions: dict[object, int] = {}  # With the life of the daemon that each is from.
        self.steps, self.spent = 0, 0.0
        self._driver: Driver | None = None
        self._recent = RecentAds()
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None
        self._hangs = self._has_hung = False

    # What `Session` asks of a child.

    async def exchange(self, frame: bytes) -> tuple[int, bytes]:
        if not self.alive():
            raise EOFError
        self._reply = asyncio.get_running_loop().create_future()
        self._world.timeline.play(self._serve(_decode(frame[HEADER.size :])))
        try:
            return await self._reply
        finally:
            self._reply, self.used_at = None, self._world.timeline.now

    async def watched(self, frame: bytes, watch: Watch) -> tuple[int, bytes]:
        timeline, loop = self._world.timeline, asyncio.get_running_loop()

        def look(moved_at: float) -> None:
            nonlocal timer
            if self._reply and not self._reply.done():
                now = timeline.now
                moved_at = moved_at if self._hangs or self.frozen else now
                if failure := watch(now - moved_at):
                    self._reply.set_exception(CallError(failure))
                timer = loop.call_later(WATCH_EVERY, look, moved_at)

        timer = loop.call_later(WATCH_EVERY, look, timeline.now)
        try:
            return await self.exchange(frame)
        finally:
            timer.cancel()

    def alive(self) -> bool:
        return self in self._children.living

    async def end(self) -> None:
        self.close()

    def close(self) -> None:
        self._children.living.pop(self, None)
        if self._reply and not self._reply.done():
            self._reply.set_exception(EOFError())

    # Its own side.

    @property
    def is_stray(self) -> bool:
        """Nobody has waited for it for longer than any child is kept."""
        return not self._reply and self._world.timeline.now - self.used_at > KEPT_FOR_CALLS[1] + 1

    def leave_thread_behind(self, seconds: float) -> None:
        self.spent, self._has_hung = self.spent + seconds, True

    def _serve(self, call: Call) -> Script:
        world, reply = self._world, None
        self.began_at = world.timeline.now
        while reply is None:
            yield LATENCY * world.random.random()
            if self.frozen:
                yield self.frozen
            if not self.alive():
                return
            world.child, self.steps, self.spent, self._hangs = self, 0, 0.0, False
            try:
                reply = self._framed_answer(call)
            except Killed:
                return
            except Blocked as blocked:
                self._hangs = True
                yield blocked.gate
        yield self.spent + LATENCY * world.random.random()
        if self.frozen:
            yield self.frozen
        if self._reply and not self._reply.done():
            self._reply.set_result((reply[0], reply[HEADER.size :]))

    def _framed_answer(self, call: Call) -> bytes:
        try:
            answer = self._answer(call)
            return framed(Frame.LAST_REPLY if self._has_hung else Frame.REPLY, answer)
        except CallError as error:
            return framed(Frame.FAILURE, error.failure)
        except Exception as error:
            return framed(Frame.BUG, (clipped(repr(error)), where_raised(error)))

    def _answer(self, call: Call) -> object:
        world, request = self._world, call.request
        match request:
            case SiteRequest():
                goes_on = isinstance(request, Act) and request.action in (Action.CREATE, Action.START)
                if self._driver is None or not goes_on:
                    self._driver = self._children.drivers[request.target.site.grid_type](request.target)
                return (
                    actions.act(self._driver, request)
                    if isinstance(request, Act)
                    else site.answer(request, self._driver)
                )
            case Inspect():
                return world.files.inspect(request.identities)
            case requests.LogEvents():
                return self._log(request.entries)
            case RemoveStaging() | requests.Advertise():
                return True
            case requests.Describe() | requests.FindConflicts() | requests.ReadPolicy():
                return self._describe(request)
            case requests.ReadLocal() if request.page:
                self.spent += PAGE_TAKES
        return local.answer(request, Queue(call.local_address or ""), None, self._recent)

    def _describe(self, request: object) -> object:
        queue = self._world.schedd
        try:
            queue.reach()
        except htcondor2.HTCondorException:
            raise CallError(Failure(Cause.REFUSED, "connection refused", local=True)) from None
        if not isinstance(request, requests.Describe):
            return _POLICY if isinstance(request, requests.ReadPolicy) else []
        return requests.LocalSchedd(
            schedd.NAME, queue.address, str(queue.journal), "/spool", 5, _POLICY, SCHEDD_PID, False
        )

    def _log(self, entries: list[requests.LogEntry]) -> dict[str, requests.LogFailure]:
        world = self._world
        for entry in entries:
            record = world.records[entry.job]
            world.acting_for(record.account, "wrote to the log")
            if entry.job in world.files.hanging_jobs:
                raise Blocked
            ad = parse_ad(entry.ad)
            for kind in _wanted(entry, record, past_of(ad)) if text(ad, "UserLog") else ():
                world.pass_by(SERVICE)
                record.log.append(int(kind))
                record.logged_copies += [bare(text(ad, "GridJobId") or "")] if kind is Kind.GRID_SUBMIT else []
        return {}


def _wanted(entry: requests.LogEntry, record: TimedRecord, past: Past) -> list[Kind]:
    """As the search of a real log would find."""
    if entry.local is None:
        return entry.kinds
    copies = iter(record.logged_copies)
    events = [Logged(each, next(copies) if each == Kind.GRID_SUBMIT else "") for each in record.log]
    places = [at for at, each in enumerate(record.log) if entry.recent and each in (Kind.HELD, Kind.RELEASED)]
    recent = events[places[-1] :] if places else []
    read = recent if recent and not may_be_released(recent, entry.local) else [Logged(SUBMIT), *events]
    lacks = lacking(state_of(read, entry.copy_age), entry.local, past, entry.kinds, time.time())
    return [kind for kind in Kind if kind in lacks]


class InMemoryChildren(Children):
    def __init__(self, world: World, grid_types: Iterable[str]) -> None:
        super().__init__(grid_types)
        self._world, self.drivers = world, load_drivers(grid_types)
        self.living: dict[Child, None] = {}
        self.has_died = False

    async def start(self, owner: str | None) -> Child:
        child = Child(self._world, self, owner)
        if not self.has_died:
            self.living[child] = None
        return child

    def die(self) -> None:
        self.has_died = True
        for child in list(self.living):
            child.close()
