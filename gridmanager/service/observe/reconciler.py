"""Applies one site's answers to its jobs, and confirms each absence before it is announced."""

import asyncio
import time
from collections.abc import Collection
from typing import cast

from gridmanager.core.failures import Failure
from gridmanager.core.jobs import STARTED, Status, name_of
from gridmanager.core.lifecycle import EXTERNAL
from gridmanager.core.tracking import Matching, Presence, State, match
from gridmanager.service.context import Context, Signal
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.orphans import OrphanWatch
from gridmanager.service.state.fleet import Health, SiteState, TrackedJob
from gridmanager.workers.messages import Answer, Look, RemoteEndings

LONGEST_SCAN_GAP = 15.0  # Seconds between scans of one site's history.
MOST_FATES = 10_000  # Jobs asked about in one scan, which is as far back as a schedd looks by default.


class Reconciler:
    def __init__(self, context: Context, site: SiteState, local: LocalQueue) -> None:
        self._context, self._site, self._local = context, site, local
        self.orphans = OrphanWatch(context, site, local)
        self.look_failed = Signal[Failure]()
        self._suspects: set[TrackedJob] = set()
        self._unexplained: set[TrackedJob] = set()
        self._lost: set[TrackedJob] = set()
        self._following_up: asyncio.Task[None] | None = None
        self._scanning: asyncio.Task[None] | None = None
        self._scan_at = 0.0

    def take_poll(self, answer: Answer) -> Matching:
        jobs = list(self._site.jobs())
        matching = self.take(jobs, answer)
        if any(ad.hold for ad in answer.ads):
            self._unexplained.update(filter(_lacks_hold_reason, jobs))
        self.orphans.take(matching.unowned)
        self._follow_up()
        return matching

    def take(self, jobs: Collection[TrackedJob], answer: Answer) -> Matching:
        """`jobs` are those that the question covered."""
        context, site = self._context, self._site
        idle_since = {job: job.ad.entered for job in jobs if job.local.moves and job.ad}
        matching = match((job for job in jobs if job.resource.site is site), answer.ads, answer.asked_at, time.time())
        flagged = context.store.facts("missing")
        changed = cast(list[tuple[TrackedJob, Status | None]], matching.changed)
        for job in {*cast(list[TrackedJob], matching.reappeared), *(job for job, _ in changed if flagged)}:
            if job.local.global_id in flagged:
                context.store.drop_fact("missing", job.local.global_id)
                context.say_of(
                    job, "job_found", "The job is back at its site.", remote_status=name_of(job.remote_status)
                )
        for job, previous in changed:
            status = job.remote_status
            if previous is None and job.at_start:
                job.at_start = False
                continue
            if previous is Status.IDLE and status in STARTED and job.ad:
                # After a move, the local job's idle time includes its wait at another site.
                wait = job.ad.entered - idle_since.get(job, job.local.entered)
                site.record.add(time.monotonic(), wait=max(wait, 0))
            message = f"The job is now {name_of(status) or 'without a valid status'} at its site."
            context.say_of(job, "job_status", message, previous=name_of(previous), remote_status=name_of(status))
        self._suspects.update(cast(list[TrackedJob], matching.suspects))
        context.jobs_changed(jobs)
        return matching

    async def look(self, jobs: Collection[TrackedJob]) -> Failure | None:
        """Asks the site about these jobs now."""
        result = await self._look(jobs)
        self._follow_up()
        return result if isinstance(result, Failure) else None

    async def _look(self, jobs: Collection[TrackedJob]) -> tuple[float, list[TrackedJob]] | Failure | None:
        """Returns when the site was asked, and which jobs it lacks."""
        context, speaker = self._context, self._site.speaker()
        asked = {job: job.local.grid_job_id for job in jobs if job.remote_id and job.resource.site is self._site}
        if speaker is None or not asked or not self._site.address:
            return None
        request = Look(speaker.target, sorted({job.remote_id for job in asked if job.remote_id}))
        answer = await context.ask(speaker, request, context.lanes.polls)
        if isinstance(answer, Failure):
            self.look_failed(answer)
            return answer
        same = [job for job, copy in asked.items() if job.local.grid_job_id == copy and not job.departed]
        return answer.asked_at, cast(list[TrackedJob], self.take(same, answer).suspects)

    def _follow_up(self) -> None:
        if self._following_up is None and (self._suspects or self._unexplained or self.orphans.has_work):
            self._following_up = self._context.spawn(self._keep_following_up())

    async def settled(self) -> None:
        """Returns once what the last poll left in doubt has been looked into."""
        if self._following_up:
            await asyncio.wait([self._following_up])

    async def fates_known(self) -> None:
        if self._scanning:
            await asyncio.wait([self._scanning])

    async def _keep_following_up(self) -> None:
        try:
            while self._suspects or self._unexplained or self.orphans.has_work:
                suspects, self._suspects = self._suspects, set()
                unexplained, self._unexplained = self._unexplained, set()
                if self._context.local.health is not Health.UP:
                    suspects.clear()  # They can't be confirmed, and the next poll brings them up again.
                result = await self._look({job for job in suspects if job.presence is Presence.SUSPECT} | unexplained)
                if isinstance(result, tuple):
                    self._suspects.difference_update(result[1])
                    await self._confirm(*result)
                await self.orphans.examine()
        finally:
            self._following_up = None

    async def _confirm(self, absent_at: float, absent: list[TrackedJob]) -> None:
        context, ids = self._context, [job.local.id for job in absent]
        if not absent or not await self._local.read(ids):
            return
        undecided = [job for job in absent if job.presence is Presence.SUSPECT and not job.departed]
        if not context.managing and context.local.schedd and any(job.local.managed == EXTERNAL for job in undecided):
            # The stock gridmanager acts at the site first, and tells the local queue some seconds later.
            await asyncio.sleep(context.local.schedd.stock_delay + 1)
            if not await self._local.read([job.local.id for job in undecided]):
                return
        missing = [job for job in undecided if not job.departed and job.confirm(absent_at)]
        for job in missing:
            if context.is_news("missing", job.local.global_id):
                previous = name_of(job.ad.status if job.ad else job.local.grid_status)
                context.say_of(
                    job, "job_missing", "The site no longer has the job.", previous=previous, remote_status=None
                )
            job.fate = context.store.facts("missing").get(job.local.global_id) or None
        if missing:
            self._site.record.add(time.monotonic(), failures=1)
            context.jobs_changed(missing)
            self.explain([job for job in missing if job.fate is None])

    def explain(self, missing: Collection[TrackedJob]) -> None:
        """Asks the site's history, in the background, what became of these jobs."""
        self._lost.update(missing)
        self._scanning = self._scanning or self._context.spawn(self._keep_scanning())

    async def _keep_scanning(self) -> None:
        """A scan of its history is costly for a site, so there is one at a time, and a gap between them."""
        try:
            while self._lost:
                await asyncio.sleep(self._scan_at - time.monotonic())
                jobs, self._lost = self._lost, set()
                await self._learn_fates({job: copy for job in jobs if (copy := job.remote_id or job.lost_copy)})
                self._scan_at = time.monotonic() + min(self._site.settings.poll.interval, LONGEST_SCAN_GAP)
        finally:
            self._scanning = None

    async def _learn_fates(self, jobs: dict[TrackedJob, str]) -> None:
        context, speaker = self._context, self._site.speaker()
        asked = set(sorted(jobs.values())[:MOST_FATES])
        fates, default = {}, "its history could not be read"
        if speaker and asked:
            request = RemoteEndings(speaker.target, sorted(self._site.submitters), sorted(asked))
            endings = await context.ask(speaker, request, context.lanes.chores)
            if not isinstance(endings, Failure):
                fates = {(each.id, each.global_id): str(each) for each in reversed(endings)}
                default = "its history has no record of it"
        for job, remote_id in jobs.items():
            fate = fates.get((remote_id, job.local.global_id)) or fates.get((remote_id, None))
            unasked = "too many went at once to ask its history about each"
            if job.current_state is State.MISSING and job.remote_id in (None, remote_id) and not job.departed:
                job.fate = f"its history says {fate}" if fate else default if remote_id in asked else unasked
                context.store.set_fact("missing", job.local.global_id, job.fate)
                if fate:
                    context.say_of(job, "job_fate", "The site's history says what became of the job.", reason=fate)
        context.jobs_changed(jobs)


def _lacks_hold_reason(job: TrackedJob) -> bool:
    """Polls leave it out, since it is long."""
    ad = job.ad
    return bool(ad and ad.hold and ad.hold_reason is None and not ad.never_started and job.presence is Presence.FOUND)
