"""`gridmanager run`: puts the parts together, and answers to signals and to systemd."""

import asyncio
import ctypes
import fcntl
import gc
import os
import resource
import signal
import time
from pathlib import Path

from gridmanager import __version__
from gridmanager.core.events import Event
from gridmanager.core.health import Health
from gridmanager.report.drain_file import DrainFile, UnreadableDrains
from gridmanager.report.history import History, NewerDatabase
from gridmanager.report.hooks import Hooks
from gridmanager.report.log import Log
from gridmanager.service import exposure
from gridmanager.service.announcer import Announcer
from gridmanager.service.api.commands import Commands
from gridmanager.service.api.control import ControlSocket
from gridmanager.service.api.drains import Drains
from gridmanager.service.api.failures import Failures
from gridmanager.service.api.forgetting import Forgetting
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.queries import Queries
from gridmanager.service.api.reports import Reports
from gridmanager.service.api.tail import Tails
from gridmanager.service.api.views import Views
from gridmanager.service.api.why import Explainer
from gridmanager.service.calls import Calls
from gridmanager.service.clock import Clock
from gridmanager.service.manage.assembly import ManageMode
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.observe.assembly import ObserveMode
from gridmanager.service.quality.assembly import Quality
from gridmanager.service.runtime import Runtime
from gridmanager.service.settings_in_force import SettingsInForce
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import Resource
from gridmanager.service.systemd import Notifier
from gridmanager.service.tasks import Rounds, Tasks
from gridmanager.service.timetable import Timetable
from gridmanager.settings import loader
from gridmanager.settings.loader import SettingsError
from gridmanager.settings.schema import Settings, keep_fixed, needs_restart
from gridmanager.workers.children import Children

SUMMARY_INTERVAL = 300.0
M_MMAP_THRESHOLD = -3  # From malloc.h.
COLLECT_YOUNG_EVERY, COLLECT_ALL_EVERY = 20.0, 3600.0
PRUNE_INTERVAL = 3600.0
LOCK_PATIENCE = 2.0  # Seconds for the children of a service that was killed to follow it.

_libc = ctypes.CDLL(None)


def run(settings: Settings, path: Path | None) -> None:
    """Raises RefusalError if it can't start."""
    folder = settings.state_folder()
    lock = _lock(folder)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    gc.set_threshold(50_000, 20, 20)  # Jobs live long, and come by the hundred thousand.
    _libc.mallopt(M_MMAP_THRESHOLD, 2**17)  # Left to adapt, it keeps what a large reply once needed.
    asyncio.run(_serve(settings, path, folder, lock))


def _free_memory() -> None:
    gc.collect(1)
    _libc.malloc_trim(0)


def _lock(folder: Path) -> int:
    try:
        if not exposure.of_state(folder):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if problems := exposure.of_state(folder):  # In a folder such as /tmp, another account may have been quicker.
            raise RefusalError(Exit.USAGE, problems[0])
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise RefusalError(Exit.USAGE, f"state_dir: can't use {folder}: {error.strerror}") from None
    deadline = time.monotonic() + LOCK_PATIENCE
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise RefusalError(Exit.BAD_NEWS, f"another gridmanager is already running on {folder}") from None
            time.sleep(0.05)
        else:
            return lock


async def _serve(settings: Settings, path: Path | None, folder: Path, lock: int) -> None:
    daemon = Daemon(settings, path, folder, lock)
    try:
        await daemon.run()
    finally:
        await daemon.close()


class Daemon:
    def __init__(self, settings: Settings, path: Path | None, folder: Path, lock: int) -> None:
        children, self._path, self._folder = Children(settings.grid_types, [lock]), path, folder
        self._settings = SettingsInForce(settings, children)
        self._notifier = Notifier()
        self._log, self._hooks = Log(), Hooks(self._emit)
        self._exporter = None
        if address := settings.metrics.address():
            from gridmanager.service.exporter import Exporter

            self._exporter = Exporter(address)
        try:
            self._configure(settings)
            self._drain_file = DrainFile(folder, self._drains_saved)
            self._history = History(folder, self._emit)
        except (SettingsError, UnreadableDrains, NewerDatabase) as error:
            raise RefusalError(Exit.USAGE, str(error)) from None
        self._assemble(children)
        self._stopping = asyncio.Event()
        self._reload_ok = True

    def _assemble(self, children: Children) -> None:
        """Every part gets its collaborators here, or in the `assembly.py` of its package."""
        clock = self._clock = Clock()
        announcer = self._announcer = Announcer(self._emit, clock)
        tasks = self._tasks = Tasks(announcer.report_bug)
        children.on_bug = announcer.report_bug_at
        self._timetable, self._calls = Timetable(tasks), Calls(children, self._settings)
        runtime = Runtime(clock, tasks, self._timetable, self._settings, self._history, announcer, self._calls)

        mode = self._mode = Mode(managing=self._settings().mode == "manage")
        observe = self._observe = ObserveMode(runtime, mode)
        fleet, local = observe.fleet, observe.local
        observe.listeners.add(self._settings)
        self._settings.on_change = self._stock_settings_changed
        self._stock_reads = Rounds(tasks, self._settings.read_again)
        if self._exporter:
            observe.listeners.add(self._exporter)
        relocation = Relocation(runtime, fleet, observe.registry)
        self._manage = ManageMode(runtime, observe, relocation) if mode.managing else None
        self._manager = self._manage.manager if self._manage else None
        quality = self._quality = Quality(
            runtime, observe, self._history, self._drain_file, self._on_capacity, self._wake
        )

        views = self._views = Views(runtime, fleet, local.state, mode)
        explainer = Explainer(clock, views, local.state, mode, relocation)
        queries = Queries(runtime, fleet, local, views, explainer, self._history)
        drains = Drains(runtime, quality.downtimes, fleet)
        reports = Reports(runtime, fleet, quality, self._history)
        forgetting = Forgetting(runtime, observe, quality.ledger, self._history)
        commands = Commands(runtime, fleet, local, observe.sites, self._manage, queries, drains, forgetting)
        failures, tails = (
            Failures(runtime, fleet, quality.ledger, quality.causes, self._history),
            Tails(runtime, queries),
        )
        self._control = ControlSocket(queries, commands, reports, drains, failures, tails, self._history, tasks)

    def _drains_saved(self, problem: str | None) -> None:
        self._announcer.chore_done("save the drains", problem, "A restart would undo their latest changes.")

    def _on_capacity(self, resource: Resource) -> None:
        if self._manager:
            self._manager.limits_changed(resource)

    def _wake(self) -> None:
        if self._manager:
            self._manager.wake_all()

    def _configure(self, settings: Settings) -> None:
        if problems := exposure.of_settings(settings, self._path):
            raise SettingsError(". Also, ".join(problems))
        try:
            self._log.configure(settings.log.level, settings.log.format, settings.log.file, settings.log.jobs)
        except OSError as error:
            raise SettingsError(f"{self._path}: log.file: can't open {settings.log.file}: {error.strerror}") from None
        self._hooks.configure(settings.hooks)

    def _emit(self, event: Event) -> None:
        if event.name != "poll":
            self._history.record(event)
        self._log.write(event)
        if self._exporter:
            self._exporter.metrics.observe(event)
        self._hooks.offer(event)
        self._quality.ledger.hear(event)
        self._quality.incidents.hear(event)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(
            lambda _, about: self._announcer.report_bug(about.get("exception") or Exception(about))
        )
        for stop in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop, self._stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        starting, stopping = asyncio.create_task(self._start()), asyncio.create_task(self._stopping.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
            await stopping
        starting.cancel()
        self._notifier.stopping()
        self._control.close()
        await self._tasks.stop()
        self._announcer.say("stopped", "gridmanager has stopped. Jobs at their sites carry on.")

    async def _start(self) -> None:
        settings = self._settings()
        self._listen_for_metrics()
        # A schedd that can't be asked yet is waited for.
        if self._manage and (conflicts := await self._manage.takeover.check()) and isinstance(conflicts, list):
            status = Exit.BAD_NEWS if all(each.passing for each in conflicts) else Exit.USAGE
            raise RefusalError(status, "manage mode is refused: " + " Also, ".join(each.reason for each in conflicts))
        try:
            await self._control.open(self._folder)
        except OSError as error:
            raise RefusalError(Exit.USAGE, f"state_dir: can't make a socket in {self._folder}: {error}") from None
        message = f"gridmanager {__version__} has started in {settings.mode} mode."
        config = str(self._path) if self._path else None
        self._announcer.say("started", message, version=__version__, mode=settings.mode, config=config, pid=os.getpid())
        self._timetable.start()
        self._observe.start()
        if self._manage:
            self._manage.start()
        self._quality.start()
        self._stock_reads.start()
        Rounds(self._tasks, self._tick).start()
        self._timetable.every(SUMMARY_INTERVAL, "summary", self._summarize)
        self._timetable.every(PRUNE_INTERVAL, "pruning", self._prune)
        # The collector goes by the number of objects, and a failed call leaves few, but large ones.
        self._timetable.every(COLLECT_YOUNG_EVERY, "young garbage", _free_memory)
        self._timetable.every(COLLECT_ALL_EVERY, "all garbage", lambda: gc.collect(2))
        self._prune()
        self._notifier.ready()

    def _listen_for_metrics(self) -> None:
        if self._exporter:
            try:
                self._exporter.listen(
                    lambda: self._views.snapshot(self._reload_ok),
                    lambda: self._observe.local.state.health is Health.UP and self._mode.conflict is None,
                )
            except OSError as error:
                listen = self._settings().metrics.listen
                raise RefusalError(Exit.USAGE, f"metrics.listen: can't listen on {listen}: {error.strerror}") from None

    def _summarize(self) -> None:
        message, fields = self._views.summary()
        self._announcer.say("summary", message, **fields)

    def _prune(self) -> None:
        now, history = self._clock.wall(), self._settings().history
        self._history.prune(now - history.keep, now - history.keep_totals, history.max_size)
        self._quality.causes.prune()
        self._quality.incidents.prune(now - history.keep_totals)

    async def _tick(self) -> float:
        if self._observe.fleet.known:
            self._observe.registry.forget_idle()
        if self._manager:
            self._manager.sweep()
        self._notifier.status(self._views.summary()[0])
        # Every call has a deadline, so the local loop turns whether or not any schedd answers.
        if self._clock.now() - self._observe.local.rounds.due_at < 5 * self._calls.local_timeout:
            self._notifier.watchdog()
        return min(self._settings().poll.interval, (self._notifier.watchdog_interval or 10) / 2, 5)

    def _apply_settings(self) -> None:
        self._observe.settings_changed()
        self._quality.settings_changed()
        self._wake()

    def _stock_settings_changed(self) -> None:
        self._apply_settings()
        applied, unused = self._settings.names(that_apply=True), self._settings.names(that_apply=False)
        message = "The settings for the stock gridmanager have been read. `gridmanager check` explains them."
        self._announcer.say("stock_settings", message, applied=applied, unused=unused)

    def _reload(self) -> None:
        self._notifier.reloading()
        try:
            new = loader.load(self._path)
            restart = needs_restart(self._settings.from_file, new)
            settings = keep_fixed(self._settings.from_file, new)
            self._configure(settings)
        except SettingsError as error:
            self._reload_ok = False
            self._announcer.say("reload_failed", "The old settings stay in force.", reason=str(error))
        else:
            self._reload_ok = True
            self._settings.replace_own(settings)
            self._calls.children.renew()
            self._apply_settings()
            self._stock_reads.hurry()
            self._prune()
            note = f" These changes need a restart: {', '.join(restart)}." if restart else ""
            self._announcer.say(
                "reloaded", f"The settings are reloaded.{note}", needs_restart=",".join(restart) or None
            )
        self._notifier.ready()

    async def close(self) -> None:
        self._control.close()
        if self._exporter:
            self._exporter.close()
        self._timetable.stop()
        await self._tasks.stop()
        self._calls.children.close()
        self._quality.judge.time_sites(add=True)
        await self._drain_file.flush()
        await self._hooks.close()
        await self._history.close()
        self._log.close()
