"""`gridmanager run`: puts the parts together, and answers to signals and to systemd."""

import asyncio
import fcntl
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Callable
from datetime import UTC
from pathlib import Path

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from gridmanager import __version__
from gridmanager.core.events import Event
from gridmanager.report.history import History, NewerDatabase
from gridmanager.report.hooks import Hooks
from gridmanager.report.log import Log
from gridmanager.report.metrics import Metrics, MetricsServer
from gridmanager.service.api import views
from gridmanager.service.api.commands import Orders
from gridmanager.service.api.control import ControlSocket
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.queries import Questions
from gridmanager.service.context import Context, Rounds
from gridmanager.service.manage.manager import Manager
from gridmanager.service.manage.publishing import Publisher
from gridmanager.service.manage.takeover import Takeover
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.state.fleet import Health
from gridmanager.service.systemd import Notifier
from gridmanager.settings import loader
from gridmanager.settings.loader import SettingsError
from gridmanager.settings.schema import Settings, keep_fixed, needs_restart
from gridmanager.workers.children import Children
from gridmanager.workers.messages import Conflict

SUMMARY_INTERVAL = 300.0
PRUNE_INTERVAL = 3600.0
LOCK_PATIENCE = 2.0  # Seconds for the children of a service that was killed to follow it.


def run(settings: Settings, path: Path | None) -> None:
    """Raises RefusalError if it can't start."""
    folder = settings.state_folder()
    lock = _lock(folder)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    gc.set_threshold(50_000, 20, 20)  # Jobs live long, and come by the hundred thousand.
    asyncio.run(_serve(settings, path, folder, lock))


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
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
        self._path, self._folder = path, folder
        self._notifier = Notifier()
        self._log, self._metrics, self._hooks = Log(), Metrics(), Hooks(self._emit)
        try:
            self._configure(settings)
            self._history = History(folder, self._emit)
        except (SettingsError, NewerDatabase) as error:
            raise RefusalError(Exit.USAGE, str(error)) from None
        context = self._context = Context(settings, Children([lock]), self._history, self._emit)
        self._tracker = Tracker(context)
        self._manager = Manager(self._tracker) if context.managing else None
        questions = Questions(self._tracker, self._history)
        self._control = ControlSocket(
            context, questions, Orders(self._tracker, questions, self._manager), self._history
        )
        self._clock = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None, "coalesce": True})
        self._metrics_server: MetricsServer | None = None
        self._stopping = asyncio.Event()
        self._reload_ok = True
        context.poll_failed.listen(
            lambda pair: self._metrics.count_failure(pair[0].name.schedd, pair[0].name.pool, pair[1].cause)
        )
        context.site_forgotten.listen(lambda site: self._metrics.forget(site.name.schedd, site.name.pool))

    def _configure(self, settings: Settings) -> None:
        try:
            self._log.configure(settings.log.level, settings.log.format, settings.log.file)
        except OSError as error:
            raise SettingsError(f"{self._path}: log.file: can't open {settings.log.file}: {error.strerror}") from None
        self._hooks.configure(settings.hooks)

    def _emit(self, event: Event) -> None:
        if event.name != "poll":
            self._history.record(event)
        self._log.write(event)
        self._metrics.observe(event)
        self._hooks.offer(event)

    async def run(self) -> None:
        loop, context = asyncio.get_running_loop(), self._context
        loop.set_exception_handler(lambda _, about: context.report_bug(about.get("exception") or Exception(about)))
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
        await context.stop_tasks()
        context.say("stopped", "gridmanager has stopped. Jobs at their sites carry on.")

    async def _start(self) -> None:
        context, settings = self._context, self._context.settings
        self._listen_for_metrics()
        takeover = Takeover(context) if self._manager else None
        if takeover and isinstance(conflict := await takeover.check(), Conflict):
            status = Exit.BAD_NEWS if conflict.passing else Exit.USAGE
            raise RefusalError(status, f"manage mode is refused: {conflict.reason}")
        try:
            await self._control.open(self._folder)
        except OSError as error:
            raise RefusalError(Exit.USAGE, f"state_dir: can't make a socket in {self._folder}: {error}") from None
        message = f"gridmanager {__version__} has started in {settings.mode} mode."
        config = str(self._path) if self._path else None
        context.say("started", message, version=__version__, mode=settings.mode, config=config, pid=os.getpid())
        self._tracker.start()
        if takeover and self._manager:
            manager = self._manager
            takeover.paused.listen(lambda _: manager.stop_all())
            takeover.rounds.start()
            Publisher(context).rounds.start()
        Rounds(context, self._tick).start()
        logging.getLogger("apscheduler").setLevel(logging.WARNING)
        self._every(SUMMARY_INTERVAL, self._summarize)
        self._every(PRUNE_INTERVAL, self._prune)
        self._clock.start()
        self._prune()
        self._notifier.ready()

    def _listen_for_metrics(self) -> None:
        context = self._context
        if address := context.settings.metrics.address():
            try:
                self._metrics_server = MetricsServer(
                    self._metrics,
                    address,
                    lambda: views.snapshot(context, self._reload_ok),
                    lambda: context.local.health is Health.UP and context.local.conflict is None,
                )
            except OSError as error:
                listen = context.settings.metrics.listen
                raise RefusalError(Exit.USAGE, f"metrics.listen: can't listen on {listen}: {error.strerror}") from None

    def _every(self, seconds: float, chore: Callable[[], None]) -> None:
        async def on_the_loop() -> None:
            try:
                chore()
            except Exception as error:  # The scheduler would swallow it.
                self._context.report_bug(error)

        self._clock.add_job(on_the_loop, "interval", seconds=seconds)

    def _summarize(self) -> None:
        message, fields = views.summary(self._context)
        self._context.say("summary", message, **fields)

    def _prune(self) -> None:
        self._history.prune(time.time() - self._context.settings.history.keep)

    async def _tick(self) -> float:
        context = self._context
        if context.local.known:
            self._tracker.registry.forget_idle()
        if self._manager:
            self._manager.sweep()
        self._notifier.status(views.summary(context)[0])
        # Every call has a deadline, so the local loop turns whether or not any schedd answers.
        if time.monotonic() - self._tracker.local.rounds.due_at < 5 * context.local_timeout:
            self._notifier.watchdog()
        return min(context.settings.poll.interval, (self._notifier.watchdog_interval or 10) / 2, 5)

    def _reload(self) -> None:
        context = self._context
        self._notifier.reloading()
        try:
            new = loader.load(self._path)
            restart = needs_restart(context.settings, new)
            settings = keep_fixed(context.settings, new)
            self._configure(settings)
        except SettingsError as error:
            self._reload_ok = False
            context.say("reload_failed", "The old settings stay in force.", reason=str(error))
        else:
            self._reload_ok, context.settings = True, settings
            context.children.renew()
            self._tracker.settings_changed()
            self._prune()
            if self._manager:
                self._manager.wake_all()
            note = f" These changes need a restart: {', '.join(restart)}." if restart else ""
            context.say("reloaded", f"The settings are reloaded.{note}", needs_restart=",".join(restart) or None)
        self._notifier.ready()

    async def close(self) -> None:
        self._control.close()
        if self._metrics_server:
            self._metrics_server.close()
        if self._clock.running:
            self._clock.shutdown(wait=False)
        await self._context.stop_tasks()
        self._context.children.close()
        await self._hooks.close()
        await self._history.close()
        self._log.close()
