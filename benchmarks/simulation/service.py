"""The real service in manage mode, put together as `Daemon` does it, less its reports, verdicts and socket."""

import asyncio
import contextlib
from collections.abc import Callable

from benchmarks.simulation.children import InMemoryChildren
from benchmarks.simulation.drivers import GRID_TYPES
from benchmarks.simulation.timeline import Gate, VirtualLoop
from benchmarks.simulation.world import World
from gridmanager.core.events import Event
from gridmanager.core.pacing import slot_from
from gridmanager.service.announcer import Announcer
from gridmanager.service.api import protocol
from gridmanager.service.api.commands import Caller, Commands
from gridmanager.service.calls import Calls
from gridmanager.service.clock import Clock
from gridmanager.service.manage.assembly import ManageMode
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.observe.assembly import ObserveMode
from gridmanager.service.quality.limits import Recounts
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import Mode
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import TrackedJob
from gridmanager.service.tasks import Rounds, Tasks
from gridmanager.settings import schema

# The durations are about a third of the defaults, and the limit on sites is one that a neighbour can reach.
SETTINGS = schema.Settings(
    mode="manage",
    grid_types=tuple(GRID_TYPES),
    local=schema.Local(interval=3.0),
    poll=schema.Poll(interval=20.0, probe_interval=5.0, timeout=10.0, stale_after=60.0, usage_interval=300.0),
    ping=schema.Ping(interval=2.0, max_interval=40.0),
    submit=schema.Submit(stall_timeout=40.0, retry_delay=3.0),
    failover=schema.Failover(after_down=200.0, after_idle=6.0, max_moves=2),
    limits=schema.Limits(sites=24),
)
TICK = 5.0  # Seconds between the daemon's own rounds.
FLUSH_TAKES = 0.03

Disk = dict[str, dict[str, str]]


class Store(Unsaved):
    """Only what was flushed reaches the disk."""

    def __init__(self, disk: Disk, loop: VirtualLoop) -> None:
        super().__init__()
        self._disk, self._loop = disk, loop
        self._changes: dict[tuple[str, str], str | None] = {}
        for kind, facts in disk.items():
            for key, value in facts.items():
                super().set_fact(kind, key, value)

    def set_fact(self, kind: str, key: str, value: str) -> None:
        super().set_fact(kind, key, value)
        self._changes[kind, key] = value

    def drop_fact(self, kind: str, key: str) -> None:
        super().drop_fact(kind, key)
        self._changes[kind, key] = None

    async def flush(self) -> bool:
        await asyncio.sleep(FLUSH_TAKES)
        changes, self._changes = self._changes, {}
        for (kind, key), value in () if self._loop.killed else changes.items():
            if value is None:
                self._disk.get(kind, {}).pop(key, None)
            else:
                self._disk.setdefault(kind, {})[key] = value
        return True


class Timetable:
    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop
        self._entries: dict[str, tuple[float, asyncio.TimerHandle]] = {}

    def every(self, seconds: float, name: str, action: Callable[[], object], spread: bool = False) -> None:
        def plan(at: float) -> None:
            self._entries[name] = seconds, self._loop.call_at(at, fire, at)

        def fire(due_at: float) -> None:
            plan(due_at + (max(self._loop.time() - due_at, 0) // seconds + 1) * seconds)
            action()

        if name not in self._entries or self._entries[name][0] != seconds:
            self.cancel(name)
            plan(slot_from(name, seconds, self._loop.time()) if spread else self._loop.time() + seconds)

    def cancel(self, name: str) -> None:
        if entry := self._entries.pop(name, None):
            entry[1].cancel()


class Service:
    """One life of it. `ended` opens once that is over."""

    def __init__(self, world: World, disk: Disk) -> None:
        self._world, self.loop, self.ended = world, VirtualLoop(world.timeline), Gate()
        self.children, self._store = InMemoryChildren(world, SETTINGS.grid_types), Store(disk, self.loop)
        self._clock = Clock(world.timeline.monotonic, world.timeline.wall)
        self._announcer = Announcer(self._emit, self._clock)
        self._tasks, self._commands = Tasks(self._announcer.report_bug), None
        self.children.on_bug = self._announcer.report_bug_at
        self.loop.set_exception_handler(
            lambda _, about: self._announcer.report_bug(about.get("exception") or Exception(about["message"]))
        )
        self.loop.call_soon(lambda: self._tasks.spawn(self._start()))

    def _emit(self, event: Event) -> None:
        if not self.loop.killed and event.name != "poll":
            told = {"time": self._world.time(), "event": event.name, "message": event.message, **event.fields}
            if event.name == "resource_down":
                site = self._observe.fleet.sites[str(event.fields["resource"])]
                told["owners"] = sorted({identity.owner for identity in site.resources})
            self._world.evidence.events.append(told | {"at": self._world.timeline.now})

    async def _start(self) -> None:
        calls, timetable = Calls(self.children, lambda: SETTINGS), Timetable(self.loop)
        runtime = Runtime(self._clock, self._tasks, timetable, lambda: SETTINGS, self._store, self._announcer, calls)
        observe = self._observe = ObserveMode(runtime, Mode(managing=True))
        manage = self._manage = ManageMode(runtime, observe, Relocation(runtime, observe.fleet, observe.registry))
        observe.listeners.add(Recounts(manage.manager.limits_changed))
        await manage.takeover.check()
        self._commands = Commands(runtime, observe.fleet, observe.local, observe.sites, manage, self, None, None)
        observe.start()
        manage.start()
        Rounds(self._tasks, self._tick).start()

    async def _tick(self) -> float:
        if self._observe.fleet.known:
            self._observe.registry.forget_idle()
        self._manage.manager.sweep()
        return TICK

    async def select(self, ids: list[str]) -> dict[str, list[TrackedJob]]:
        """All that `move` needs of `Queries`."""
        jobs = self._observe.fleet.jobs
        return {each: [jobs[each]] if each in jobs else [] for each in ids}

    def move(self, job: str, to: str) -> None:
        """`gridmanager move`, never forced, and not waited for."""

        async def ask() -> None:
            with contextlib.suppress(protocol.RefusalError):
                await self._commands.move(protocol.Move(to=to, jobs=[job]), Caller(0))

        if self._commands and not self.loop.killed:
            self.loop.call_soon(lambda: self._tasks.spawn(ask()))

    def stop(self) -> None:
        async def stop() -> None:
            await self._tasks.stop()
            await self._store.flush()
            self.kill()

        self._stopping = self.loop.create_task(stop())

    def kill(self) -> None:
        self.loop.kill()
        self._tasks.stopping = True
        self.children.die()

    def live(self) -> None:
        """Returns once it has been killed or stopped."""
        self.loop.run_forever()
        self.loop.clear_away()
        self.ended.open()


class Host:
    """The machine, whose disk outlasts the service."""

    def __init__(self, world: World) -> None:
        self._world, self._disk = world, Disk()
        self.start()

    def start(self) -> None:
        self.service = Service(self._world, self._disk)
