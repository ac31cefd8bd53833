"""Everything that observe mode does, put together: the local queue, the credentials, and a watcher for each site."""

import asyncio
import time
from collections.abc import Collection

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.tracking import Presence
from gridmanager.drivers.interface import Answer
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.observe.fates import Fates
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.orphans import OrphanWatch
from gridmanager.service.observe.pinger import Pinger
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.stale_copies import StaleCopies
from gridmanager.service.observe.verifier import Verifier
from gridmanager.service.observe.watcher import Watcher
from gridmanager.service.state.current import CurrentSettings, Mode
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, SiteState, TrackedJob
from gridmanager.service.state.health import HealthReporter
from gridmanager.service.state.registry import Registry
from gridmanager.service.tasks import Tasks


class Tracker:
    def __init__(
        self,
        settings: CurrentSettings,
        mode: Mode,
        calls: Calls,
        store: Facts,
        announcer: Announcer,
        tasks: Tasks,
        listener: Listener,
    ) -> None:
        self._settings, self._mode, self._calls, self._store = settings, mode, calls, store
        self._announcer, self._tasks, self._listener = announcer, tasks, listener
        self._reporter = HealthReporter(store, announcer, listener)
        self.fleet = fleet = Fleet()
        self.registry = Registry(fleet, settings, store, announcer, follower=self)
        self.local = LocalQueue(self.registry, settings, calls, store, announcer, tasks, listener)
        self.credentials = CredentialWatch(
            fleet, settings, calls, store, announcer, tasks, on_change=self._credential_changed
        )
        self.stale_copies = StaleCopies(fleet, self.local, mode, calls, store, announcer)
        self.watchers: dict[SiteState, Watcher] = {}
        self._running = False

    def _watcher(self, site: SiteState) -> Watcher:
        calls, store, announcer, tasks, listener = (
            self._calls,
            self._store,
            self._announcer,
            self._tasks,
            self._listener,
        )
        orphans = OrphanWatch(site, self.fleet, self.local.state, self.stale_copies, calls, store, announcer)
        fates = Fates(site, calls, store, announcer, tasks, listener)
        reconciler = Reconciler(
            site, self.local, self._mode, orphans, fates, calls, store, announcer, tasks, listener, self._ping_soon
        )
        pinger = Pinger(site, calls, store, self._reporter)
        verifier = Verifier(site, calls, self._mode, self.credentials, self._reporter)
        return Watcher(
            site,
            self._settings,
            self._mode,
            pinger,
            verifier,
            reconciler,
            self._reporter,
            calls,
            announcer,
            tasks,
            listener,
        )

    def start(self) -> None:
        self._running = True
        self.local.rounds.start()
        self.credentials.rounds.start()
        for watcher in self.watchers.values():
            watcher.start()

    async def one_round(self) -> bool:
        """Without the loops, for `audit`. False if the local queue can't be read."""
        if not await self.local.read():
            return False
        await self.credentials.inspect_all()
        await asyncio.gather(*(watcher.catch_up() for watcher in self.watchers.values()))
        await asyncio.gather(*(watcher.reconciler.fates.known() for watcher in self.watchers.values()))
        return True

    def settings_changed(self) -> None:
        self.registry.settings_changed()
        for watcher in self.watchers.values():
            watcher.reschedule()
        self.local.rounds.hurry()
        self.credentials.rounds.hurry()

    # What manage mode asks and reports.

    async def look(self, site: SiteState, jobs: Collection[TrackedJob]) -> Failure | None:
        """Asks the site about these jobs now."""
        return await self.watchers[site].reconciler.look(jobs)

    def take(self, site: SiteState, jobs: Collection[TrackedJob], answer: Answer) -> None:
        """Applies what another call has seen. `jobs` are those that its question covered."""
        if watcher := self.watchers.get(site):
            watcher.reconciler.take(jobs, answer)

    def call_failed(self, resource: Resource, failure: Failure) -> None:
        """Checks whichever may be to blame: the local schedd, the credential or the site."""
        if failure.local:
            self.local.rounds.hurry()
            return
        if failure.cause is Cause.DENIED:
            resource.verification.ask_again(time.monotonic())
        self._ping_soon(resource.site)

    # What the registry reports.

    def resource_added(self, resource: Resource) -> None:
        site = resource.site
        self.stale_copies.recall(resource)
        self.credentials.rounds.hurry()
        if site.name is not NOWHERE and site not in self.watchers:
            watcher = self.watchers[site] = self._watcher(site)
            if self._running:
                watcher.start()

    def site_forgotten(self, site: SiteState) -> None:
        if watcher := self.watchers.pop(site, None):
            watcher.stop()
        self._listener.site_forgotten(site)

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        for site in {job.resource.site for job in jobs if job.presence is Presence.UNASKED and job.remote_id}:
            if watcher := self.watchers.get(site):
                watcher.jobs_arrived()
        self._listener.jobs_changed(jobs)

    def copy_left(self, resource: Resource, remote_id: str) -> None:
        if watcher := self.watchers.get(resource.site):
            watcher.reconciler.orphans.expect(remote_id, resource)

    def held_as_missing(self, job: TrackedJob) -> None:
        if not self._mode.managing and (watcher := self.watchers.get(job.resource.site)):
            watcher.reconciler.fates.explain([job])

    def _ping_soon(self, site: SiteState) -> None:
        site.health.call_failed()
        if watcher := self.watchers.get(site):
            watcher.hurry()

    def _credential_changed(self, resource: Resource) -> None:
        resource.verification.credential_changed(time.monotonic())
        self._reporter.review(resource)
        if watcher := self.watchers.get(resource.site):
            watcher.hurry()
