"""Asks one site's history, in the background, what became of the jobs that it has lost."""

import asyncio
from collections import defaultdict
from collections.abc import Collection

from gridmanager.core.failures import Failure
from gridmanager.core.outcomes import DENIAL
from gridmanager.core.tracking import State
from gridmanager.drivers.requests import RemoteEndings
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import SiteState, TrackedJob

LONGEST_SCAN_GAP = 15.0  # Seconds between scans of one site's history.
MOST_PER_SCAN = 10_000  # Jobs asked about in one scan, which is as far back as a schedd looks by default.
UNREAD = "its history could not be read"


class SiteHistory:
    def __init__(self, runtime: Runtime, site: SiteState, listener: Listener) -> None:
        self._calls, self._store, self._clock = runtime.calls, runtime.store, runtime.clock
        self._announcer, self._tasks = runtime.announcer, runtime.tasks
        self._site, self._listener = site, listener
        self._lost: set[TrackedJob] = set()
        self._scanning: asyncio.Task[None] | None = None
        self._scan_at = 0.0

    def explain(self, missing: Collection[TrackedJob]) -> None:
        self._lost.update(missing)
        self._scanning = self._scanning or self._tasks.spawn(self._keep_scanning())

    async def was_read(self) -> None:
        if self._scanning:
            await asyncio.wait([self._scanning])

    async def _keep_scanning(self) -> None:
        """A scan of its history is costly for a site, so there is one at a time, and a gap between them."""
        try:
            while self._lost:
                await asyncio.sleep(self._scan_at - self._clock.now())
                jobs, self._lost = self._lost, set()
                views: defaultdict[str | None, dict[TrackedJob, str]] = defaultdict(dict)
                for job in jobs:
                    if copy := job.remote_id or job.lost_copy:
                        views[job.resource.credential.view if self._site.kind.view_of else ""][job] = copy
                for view, some in views.items():
                    await self._learn(view, some)
                self._scan_at = self._clock.now() + min(self._site.settings.poll.interval, LONGEST_SCAN_GAP)
        finally:
            self._scanning = None

    async def _learn(self, view: str | None, jobs: dict[TrackedJob, str]) -> None:
        resource = self._site.reader(view)
        asked = set(sorted(jobs.values())[:MOST_PER_SCAN])
        reasons, unread, default = {}, set(), UNREAD
        if resource and asked:
            request = RemoteEndings(resource.target, self._site.submitter_names, sorted(asked))
            endings = await self._calls.ask(resource, request, self._calls.limiters.chores)
            if endings is None:
                default = "it keeps no history that could say why" if self._site.kind.proves_absence else DENIAL
            elif not isinstance(endings, Failure):
                reasons = {(each.id, each.global_id): str(each) for each in reversed(endings) if each.status}
                unread = {each.id for each in endings if not each.status}
                default = "its history has no record of it"
        for job, remote_id in jobs.items():
            missing_reason = reasons.get((remote_id, job.local.global_id)) or reasons.get((remote_id, None))
            unasked = "too many went at once to ask its history about each"
            if job.current_state is State.MISSING and job.remote_id in (None, remote_id) and not job.departed:
                job.missing_reason = (
                    f"its history says {missing_reason}"
                    if missing_reason
                    else UNREAD
                    if remote_id in unread
                    else default
                    if remote_id in asked
                    else unasked
                )
                self._store.set_fact("missing", job.local.global_id, job.missing_reason)
                if missing_reason:
                    message = "The site's history says what became of the job."
                    self._announcer.say_of(job, "job_fate", message, reason=missing_reason)
        self._listener.jobs_changed(jobs)
