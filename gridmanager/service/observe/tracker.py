"""Everything that observe mode does, put together: the local queue, the credentials, and a watcher for each site."""

import asyncio
import time
from collections.abc import Iterable

from gridmanager.core.tracking import Presence
from gridmanager.service.context import Context
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.watcher import Watcher
from gridmanager.service.state.fleet import NOWHERE, Resource, SiteState, TrackedJob
from gridmanager.service.state.registry import Registry


class Tracker:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.registry = Registry(context)
        self.local = LocalQueue(context, self.registry)
        self.credentials = CredentialWatch(context)
        self.watchers: dict[SiteState, Watcher] = {}
        self._tasks: dict[SiteState, asyncio.Task[None]] = {}
        self._running = False
        context.resource_added.listen(self._watch)
        context.site_forgotten.listen(self._unwatch)
        context.stock_lost_job.listen(self._explain)
        context.jobs_changed.listen(self._jobs_changed)
        self.credentials.inspected.listen(self._credential_changed)

    def start(self) -> None:
        self._running = True
        self.local.rounds.start()
        self.credentials.rounds.start()
        self._tasks.update((site, watcher.rounds.start()) for site, watcher in self.watchers.items())

    async def one_round(self) -> bool:
        """Without the loops, for `audit`. False if the local queue can't be read."""
        if not await self.local.read():
            return False
        await self.credentials.inspect_all()
        await asyncio.gather(*(watcher.catch_up() for watcher in self.watchers.values()))
        await asyncio.gather(*(watcher.reconciler.fates_known() for watcher in self.watchers.values()))
        return True

    def settings_changed(self) -> None:
        for site in self.context.fleet.sites.values():
            site.settings = self.context.settings.for_site(site.name.schedd, site.name.pool)
        for watcher in self.watchers.values():
            watcher.reschedule()
        self.local.rounds.hurry()
        self.credentials.rounds.hurry()

    def _watch(self, resource: Resource) -> None:
        site = resource.site
        if site.name is not NOWHERE and site not in self.watchers:
            reconciler = Reconciler(self.context, site, self.local)
            self.watchers[site] = Watcher(self.context, site, reconciler, self.credentials)
            if self._running:
                self._tasks[site] = self.watchers[site].rounds.start()

    def _unwatch(self, site: SiteState) -> None:
        if watcher := self.watchers.pop(site, None):
            watcher.release_waiters()
            self._tasks.pop(site).cancel()

    def _jobs_changed(self, jobs: Iterable[TrackedJob]) -> None:
        for site in {job.resource.site for job in jobs if job.presence is Presence.UNASKED and job.remote_id}:
            if watcher := self.watchers.get(site):
                watcher.jobs_arrived()

    def _explain(self, job: TrackedJob) -> None:
        if watcher := self.watchers.get(job.resource.site):
            watcher.reconciler.explain([job])

    def _credential_changed(self, resource: Resource) -> None:
        if resource.verify_at:
            resource.verify_at = time.monotonic()
        if watcher := self.watchers.get(resource.site):
            watcher.rounds.hurry()
