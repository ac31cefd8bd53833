"""Applies one site's answers to its jobs, and confirms each absence before it is announced."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection
from typing import cast

from gridmanager.core.copies import KnownCopies
from gridmanager.core.failures import Failure
from gridmanager.core.health import Health
from gridmanager.core.jobs import ACTIVE, EXTERNAL, STARTED, Status, name_of
from gridmanager.core.tracking import Matching, Presence, match
from gridmanager.drivers.interface import Answer, Known
from gridmanager.drivers.requests import Look
from gridmanager.service.announcer import Announcer
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.by_user import Replies, ask_each
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.observe.fates import Fates
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.orphans import OrphanWatch
from gridmanager.service.state.current import Mode
from gridmanager.service.state.facts import Facts, is_news
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob
from gridmanager.service.tasks import Tasks

REVIEW_EVERY = 10  # Polls. At the others, the listeners hear only of the jobs that have changed.


class Reconciler:
    def __init__(
        self,
        site: SiteState,
        fleet: Fleet,
        local: LocalQueue,
        mode: Mode,
        orphans: OrphanWatch,
        fates: Fates,
        client: SiteClient,
        store: Facts,
        announcer: Announcer,
        tasks: Tasks,
        listener: Listener,
        on_failure: Callable[[SiteState], None],
    ) -> None:
        self._site, self._local, self._mode, self._client, self._store = site, local, mode, client, store
        self._announcer, self._tasks, self._listener, self._on_failure = announcer, tasks, listener, on_failure
        self._fleet, self.orphans, self.fates = fleet, orphans, fates
        self.copies = KnownCopies()
        self._polls = itertools.count()
        self._newcomers: set[TrackedJob] = set()
        self._suspects: set[TrackedJob] = set()
        self._unexplained: set[TrackedJob] = set()
        self._following_up: asyncio.Task[None] | None = None

    def expect(self, job: TrackedJob) -> None:
        """Another manager has submitted the job. The site may have told of its copy before we knew whose it was."""
        self._newcomers.add(job)

    @property
    def has_newcomers(self) -> bool:
        self._newcomers = {job for job in self._newcomers if _is_unasked(job) and job.resource.site is self._site}
        return bool(self._newcomers)

    def take_changes(self, answer: Answer) -> None:
        """Applies it to the jobs whose copies it has. Its cost doesn't grow with the site's other jobs."""
        self.copies.take_changes(answer.ads, answer.cursor)
        ads = [*answer.ads, *filter(None, (self.copies.ads.get(job.remote_id or "") for job in self._newcomers))]
        jobs = {job: ad for ad in ads if (job := self._fleet.job_behind(ad.global_id)) and job.remote_id == ad.id}
        if jobs:
            self.take(jobs, Answer(answer.asked_at, list(jobs.values())))
            self._unexplained.update(job for job in jobs if self._needs_hold_reason(job))
            self._follow_up()

    def take_poll(self, answer: Answer, replies: Replies | None) -> Matching:
        """With `replies`, the poll was made user by user."""
        jobs = replies.covered if replies else list(self._site.jobs())
        for job in {*self._site.jobs()}.difference(jobs) if replies else ():
            if job.answered_at < answer.asked_at:
                job.unask()
        matching = self.take(jobs, answer, only_news=next(self._polls) % REVIEW_EVERY > 0)
        self.copies.take_poll(matching.ads, answer.cursor)
        if self._site.kind.holds and any(ad.hold for ad in answer.ads):
            self._unexplained.update(filter(self._needs_hold_reason, jobs))
        self._newcomers = set(filter(_is_unasked, self._newcomers))
        if not (replies and replies.failures):
            self.orphans.take(matching.unowned)
        self._follow_up()
        return matching

    def take(self, jobs: Collection[TrackedJob], answer: Answer, only_news: bool = False) -> Matching:
        """`jobs` are those that the question covered."""
        site = self._site
        idle_since = {job: job.ad.entered for job in jobs if job.local.moves and job.ad}
        matching = match([job for job in jobs if job.resource.site is site], answer.ads, answer.asked_at, time.time())
        flagged = self._store.facts("missing")
        changed = cast(list[tuple[TrackedJob, Status | None]], matching.changed)
        for job in {*cast(list[TrackedJob], matching.reappeared), *(job for job, _ in changed if flagged)}:
            if job.local.global_id in flagged:
                self._store.drop_fact("missing", job.local.global_id)
                self._announcer.say_of(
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
            self._announcer.say_of(
                job, "job_status", message, previous=name_of(previous), remote_status=name_of(status)
            )
        self._suspects.update(cast(list[TrackedJob], matching.suspects))
        self._listener.jobs_changed(cast(list[TrackedJob], matching.news) if only_news else jobs)
        return matching

    async def look(self, jobs: Collection[TrackedJob]) -> Failure | None:
        """Asks the site about these jobs now."""
        result = await self._look(jobs)
        self._follow_up()
        return result if isinstance(result, Failure) else None

    async def _look(self, jobs: Collection[TrackedJob]) -> tuple[float, list[TrackedJob]] | Failure | None:
        """Returns when the site was asked, and which jobs it lacks."""
        resource = self._site.polling_resource()
        asked = {job: job.local.grid_job_id for job in jobs if job.remote_id and job.resource.site is self._site}
        if resource is None or not asked or not self._site.health.address:
            return None
        if self._site.kind.view_of:
            return await self._look_by_user(asked)
        request = Look(resource.target, sorted({job.remote_id for job in asked if job.remote_id}))
        if self._mode.managing:
            request.known.unstarted = [job.remote_id for job in asked if job.remote_id and _may_lack_input(job)]
        answer = await self._client.ask(resource, request, self._client.lanes.polls)
        if isinstance(answer, Failure):
            self._on_failure(self._site)
            return answer
        same = [job for job, copy in asked.items() if job.local.grid_job_id == copy and not job.departed]
        return answer.asked_at, cast(list[TrackedJob], self.take(same, answer).suspects)

    async def _look_by_user(self, jobs: Collection[TrackedJob]) -> tuple[float, list[TrackedJob]] | Failure:
        async def ask(resource: Resource, known: Known) -> Answer | Failure:
            return await self._client.ask(
                resource, Look(resource.target, [*known.copies], known), self._client.lanes.polls
            )

        replies = await ask_each(self._site, jobs, ask, None)
        if replies.failures and not replies.answered:
            self._on_failure(self._site)
            return next(iter(replies.failures.values()))
        same = [job for job in replies.covered if not job.departed]
        return replies.answer.asked_at, cast(list[TrackedJob], self.take(same, replies.answer).suspects)

    def _follow_up(self) -> None:
        if self._following_up is None and (self._suspects or self._unexplained or self.orphans.has_work):
            self._following_up = self._tasks.spawn(self._keep_following_up())

    async def settled(self) -> None:
        """Returns once what the last poll left open has been looked into."""
        if self._following_up:
            await asyncio.wait([self._following_up])

    async def _keep_following_up(self) -> None:
        try:
            while self._suspects or self._unexplained or self.orphans.has_work:
                suspects, self._suspects = self._suspects, set()
                unexplained, self._unexplained = self._unexplained, set()
                if self._local.state.health is not Health.UP:
                    suspects.clear()  # They can't be confirmed, and the next poll brings them up again.
                result = await self._look({job for job in suspects if self._may_be_missing(job)} | unexplained)
                if isinstance(result, tuple):
                    self._suspects.difference_update(result[1])
                    await self._confirm(*result)
                await self.orphans.examine()
        finally:
            self._following_up = None

    def _needs_hold_reason(self, job: TrackedJob) -> bool:
        """Polls leave it out, since it is long. Manage mode reads it anyway as it copies the hold to an active job."""
        ad = job.ad
        if not (ad and ad.hold) or ad.hold_reason is not None or ad.never_started or job.presence is not Presence.FOUND:
            return False
        return not (self._mode.may_act and job.local.status in ACTIVE and job.local.managed == EXTERNAL) or job.foreign

    def _may_be_missing(self, job: TrackedJob) -> bool:
        lapse = (
            0
            if self._mode.once or job.local.denied
            else self._site.kind.denial_polls * self._site.settings.poll.interval
        )
        return job.presence is Presence.SUSPECT and job.answered_at - job.suspected_at >= lapse

    async def _confirm(self, absent_at: float, absent: list[TrackedJob]) -> None:
        ids = [job.local.id for job in absent]
        if not absent or not await self._local.read(ids):
            return
        undecided = [job for job in absent if job.presence is Presence.SUSPECT and not job.departed]
        if (
            not self._mode.managing
            and self._local.state.schedd
            and any(job.local.managed == EXTERNAL for job in undecided)
        ):
            # The stock gridmanager acts at the site first, and tells the local queue some seconds later.
            await asyncio.sleep(self._local.state.schedd.stock_delay + 1)
            if not await self._local.read([job.local.id for job in undecided]):
                return
        is_proof = self._site.kind.proves_absence
        missing = [job for job in undecided if not job.departed and job.confirm(absent_at, is_proof)]
        message = "The site no longer has the job." if is_proof else "The site denies having the job. We go on asking."
        for job in missing:
            if is_news(self._store, "missing", job.local.global_id):
                previous = name_of(job.ad.status if job.ad else job.local.grid_status)
                self._announcer.say_of(job, "job_missing", message, previous=previous, remote_status=None)
            job.fate = self._store.facts("missing").get(job.local.global_id) or None
        if missing:
            self._site.record.add(time.monotonic(), failures=1)
            self._listener.jobs_changed(missing)
            self.fates.explain([job for job in missing if job.fate is None])


def _is_unasked(job: TrackedJob) -> bool:
    return job.presence is Presence.UNASKED and job.remote_id is not None and not job.departed


def _may_lack_input(job: TrackedJob) -> bool:
    """condor_gridmanager copies to a job the status of a copy that is held for its input."""
    return job.ad.never_started if job.ad else job.local.grid_status in (None, Status.HELD)
