"""Keeps a loop for each site, and passes each what the rest of the service has learnt about it."""

import asyncio
from collections.abc import Collection, Iterable

from gridmanager.core.credentials import Inspection
from gridmanager.core.failures import Failure
from gridmanager.core.tracking import Presence
from gridmanager.drivers.interface import Answer
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.orphans import OrphanWatch
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.site_loop import SiteLoop
from gridmanager.service.observe.stale_copies import StaleCopies
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, SiteState, TrackedJob


class SiteLoops(Listener):
    def __init__(self, runtime: Runtime, fleet: Fleet, mode: Mode, local: LocalQueue, listener: Listener) -> None:
        self._runtime, self._fleet, self.mode, self._local, self._listener = runtime, fleet, mode, local, listener
        self.credentials = CredentialWatch(runtime, fleet, listener)
        self.stale_copies = StaleCopies(runtime, fleet, local, mode)
        self._loops: dict[SiteState, SiteLoop] = {}
        self._started = False

    def _loop(self, site: SiteState) -> SiteLoop:
        runtime, fleet, local, listener = self._runtime, self._fleet, self._local, self._listener
        orphans = OrphanWatch(runtime, site, fleet, local.state, self.stale_copies)
        reconciler = Reconciler(runtime, site, fleet, local, self.mode, orphans, listener, self.call_failed)
        return SiteLoop(runtime, site, fleet, self.mode, reconciler, self.credentials, listener)

    def settings_changed(self) -> None:
        for loop in self._loops.values():
            loop.settings_changed()

    # What commands and manage mode ask and report.

    async def refresh(self, sites: Iterable[SiteState]) -> None:
        """Inspects the credentials, and then makes one whole attempt to get a fresh answer from each of these."""
        await self.credentials.inspect_all()
        await asyncio.gather(*(loop.refresh() for site in sites if (loop := self._loops.get(site))))

    async def histories_read(self) -> None:
        """Returns once the sites have said what became of the jobs that are missing."""
        await asyncio.gather(*(loop.reconciler.history.was_read() for loop in self._loops.values()))

    async def look(self, site: SiteState, jobs: Collection[TrackedJob]) -> Failure | None:
        """Asks the site about these jobs now."""
        return await self._loops[site].reconciler.look(jobs)

    def take(self, site: SiteState, jobs: Collection[TrackedJob], answer: Answer) -> None:
        """Applies what another call has seen. `jobs` are those that its question covered."""
        if loop := self._loops.get(site):
            loop.reconciler.take(jobs, answer)

    def orphans(self, site: SiteState) -> OrphanWatch:
        return self._loops[site].reconciler.orphans

    def call_failed(self, resource: Resource, failure: Failure) -> None:
        """Checks whichever may be to blame: the local schedd, the credential or the site."""
        if failure.local:
            self._local.rounds.hurry()
        elif loop := self._loops.get(resource.site):
            loop.call_failed(resource, failure)

    def saw_progress(self, site: SiteState) -> None:
        if loop := self._loops.get(site):
            loop.saw_progress()

    # What the registry and the credential watch report.

    def resource_added(self, resource: Resource) -> None:
        if (site := resource.site).name is not NOWHERE:
            if site not in self._loops:
                self._loops[site] = self._loop(site)
            self._loops[site].add(resource)
            self.stale_copies.recall(resource)
            self.credentials.add(resource)

    def credential_inspected(self, resource: Resource, inspection: Inspection) -> None:
        if loop := self._loops.get(resource.site):
            loop.inspected(resource, inspection)

    def resource_forgotten(self, resource: Resource) -> None:
        if loop := self._loops.get(resource.site):
            loop.remove(resource)

    def site_forgotten(self, site: SiteState) -> None:
        if loop := self._loops.pop(site, None):
            loop.stop()

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        if not self._started:
            self._started = True
            for each in self._loops.values():
                each.start()
        for job in () if self.mode.managing else jobs:
            if job.presence is Presence.UNASKED and job.remote_id and (loop := self._loops.get(job.resource.site)):
                loop.reconciler.expect(job)

    def jobs_came_early(self, jobs: Collection[TrackedJob]) -> None:
        for site in {job.resource.site for job in jobs} if self.mode.managing else ():
            if loop := self._loops.get(site):
                loop.start()

    def copy_left(self, resource: Resource, remote_id: str) -> None:
        if loop := self._loops.get(resource.site):
            loop.reconciler.orphans.expect(remote_id, resource)

    def held_as_missing(self, job: TrackedJob) -> None:
        if not self.mode.managing and (loop := self._loops.get(job.resource.site)):
            loop.reconciler.history.explain([job])
