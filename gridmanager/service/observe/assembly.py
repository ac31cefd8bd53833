"""Puts observe mode's parts together: the local queue, the credentials, and a loop for each site."""

from gridmanager.service.listeners import Listeners
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.site_loops import SiteLoops
from gridmanager.service.runtime import Runtime
from gridmanager.service.staging_records import StagingRecords
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.state.registry import Registry


class ObserveMode:
    """Manage mode does all of this too."""

    def __init__(self, runtime: Runtime, mode: Mode) -> None:
        self._runtime, self.mode = runtime, mode
        self.fleet, self.listeners = Fleet(), Listeners()
        self.registry = Registry(runtime, self.fleet, self.listeners)
        self.local = LocalQueue(runtime, self.fleet, self.registry, self.listeners)
        self.sites = SiteLoops(runtime, self.fleet, mode, self.local, self.listeners)
        self.staging = StagingRecords(runtime)
        self.listeners.add(self.sites)

    def start(self) -> None:
        self.local.rounds.start()
        self.sites.credentials.rounds.start()
        self.staging.remove_left()  # In either mode, since the jobs may have been handed back.
        self._runtime.timetable.every(3600, "staging folders", self.staging.remove_left)
        self.settings_changed()

    async def one_round(self) -> None:
        """In place of `start`, for `audit`."""
        if await self.local.read():
            await self.sites.refresh(self.fleet.real_sites())
            await self.sites.histories_read()

    def settings_changed(self) -> None:
        timetable, credentials = self._runtime.timetable, self.sites.credentials
        self.registry.settings_changed()
        self.sites.settings_changed()
        timetable.every(self._runtime.settings().local.interval, "local", self.local.read_soon)
        timetable.every(credentials.interval, "credentials", credentials.inspect_soon)
        self.local.watch_log()
        self.local.rounds.hurry()
