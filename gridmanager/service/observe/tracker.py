"""Everything that observe mode does, put together: the local queue, the credentials, and a watcher for each site."""

import asyncio
import time
from collections.abc import Collection

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.polling import PollSchedule
from gridmanager.core.tracking import Presence
from gridmanager.drivers.interface import Answer
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.observe.fates import Fates
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.orphans import OrphanWatch
from gridmanager.service.observe.pinger import Pinger
from gridmanager.service.observe.poller import Poller
from gridmanager.service.observe.prober import Prober
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.stale_copies import StaleCopies
from gridmanager.service.observe.verifier import Verifier
from gridmanager.service.observe.watcher import Watcher
from gridmanager.service.staging_records import StagingRecords
from gridmanager.service.state.current import CurrentSettings, Mode
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, SiteState, TrackedJob
from gridmanager.service.state.health import HealthReporter
from gridmanager.service.state.registry import Registry
from gridmanager.service.tasks import Tasks
from gridmanager.service.timetable import Timetable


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
        self.staging = StagingRecords(store, calls, announcer, tasks)
        self.watchers: dict[SiteState, Watcher] = {}
        self._timetable: Timetable | None = None  # Once it runs.

    def _watcher(self, site: SiteState) -> Watcher:
        settings, mode, store, reporter = self._settings, self._mode, self._store, self._reporter
        announcer, tasks, listener, fleet = self._announcer, self._tasks, self._listener, self.fleet
        schedule = PollSchedule(site.key, site.settings.poll.interval, site.settings.poll.probe_interval)
        client = SiteClient(site, self._calls, tasks, on_return=lambda: self._hurry(site))
        orphans = OrphanWatch(site, fleet, self.local.state, self.stale_copies, self._calls, store, announcer)
        fates = Fates(site, client, store, announcer, tasks, listener)
        reconciler = Reconciler(
            site, fleet, self.local, mode, orphans, fates, client, store, announcer, tasks, listener, self._ping_soon
        )
        pinger = Pinger(site, schedule, client, store, reporter)
        verifier = Verifier(site, client, mode, self.credentials, reporter)
        poller = Poller(site, schedule, client, pinger, verifier, reconciler, settings, reporter, announcer, listener)
        prober = Prober(site, schedule, client, reconciler, settings)
        return Watcher(site, schedule, client, pinger, verifier, poller, prober, reconciler, tasks)

    def start(self, timetable: Timetable) -> None:
        self._timetable = timetable
        self.local.rounds.start()
        self.credentials.rounds.start()
        self.staging.remove_left()  # In either mode, since the jobs may have been handed back.
        timetable.every(3600, "staging folders", self.staging.remove_left)
        self.settings_changed()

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
        if timetable := self._timetable:
            timetable.every(self._settings().local.interval, "local", self.local.read_soon)
            self.local.watch_log()
            timetable.every(self.credentials.interval, "credentials", self.credentials.inspect_soon)
            for watcher in self.watchers.values():
                watcher.run_on(timetable)
        self.local.rounds.hurry()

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
        if failure.cause in (Cause.DENIED, Cause.UNTRUSTED):
            resource.verification.ask_again(time.monotonic())
            if resource.health is Health.DENIED and failure.cause is Cause.DENIED:  # It was only reading.
                resource.verification.reads_refused = True
        self._ping_soon(resource.site)

    # What the registry reports.

    def resource_added(self, resource: Resource) -> None:
        site = resource.site
        self.stale_copies.recall(resource)
        self.credentials.rounds.hurry()
        if site.name is not NOWHERE and site not in self.watchers:
            watcher = self.watchers[site] = self._watcher(site)
            if self._timetable:
                watcher.run_on(self._timetable)

    def site_forgotten(self, site: SiteState) -> None:
        if (watcher := self.watchers.pop(site, None)) and self._timetable:
            watcher.stop(self._timetable)
        self._listener.site_forgotten(site)

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        for job in () if self._mode.managing else jobs:
            if job.presence is Presence.UNASKED and job.remote_id and (watcher := self.watchers.get(job.resource.site)):
                watcher.reconciler.expect(job)
        self._listener.jobs_changed(jobs)

    def copy_left(self, resource: Resource, remote_id: str) -> None:
        if watcher := self.watchers.get(resource.site):
            watcher.reconciler.orphans.expect(remote_id, resource)

    def held_as_missing(self, job: TrackedJob) -> None:
        if not self._mode.managing and (watcher := self.watchers.get(job.resource.site)):
            watcher.reconciler.fates.explain([job])

    def _hurry(self, site: SiteState) -> None:
        if watcher := self.watchers.get(site):
            watcher.hurry()

    def _ping_soon(self, site: SiteState) -> None:
        site.health.call_failed()
        self._hurry(site)

    def _credential_changed(self, resource: Resource) -> None:
        resource.verification.credential_changed(time.monotonic())
        self._reporter.review(resource)
        self._hurry(resource.site)
