"""Applies one site's answers to its jobs, and confirms each absence before it is announced."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import cast

from gridmanager.core.failures import Failure
from gridmanager.core.health import Health
from gridmanager.core.jobs import ACTIVE, EXTERNAL, STARTED, RemoteAd, Status, name_of
from gridmanager.core.site.calls import Part
from gridmanager.core.tracking import Matching, Presence, match
from gridmanager.drivers.interface import Answer
from gridmanager.drivers.requests import Look
from gridmanager.service.listeners import Listener
from gridmanager.service.observe import site_views
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.orphans import OrphanWatch
from gridmanager.service.observe.site_history import SiteHistory
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import Mode
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob
from gridmanager.workers.limiter import FairSemaphore

LOOKS_AT_ONCE = 4
REVIEW_EVERY = 10  # Polls. At the others, the listeners hear only of the jobs that have changed.


class Reconciler:
    def __init__(
        self,
        runtime: Runtime,
        site: SiteState,
        fleet: Fleet,
        local: LocalQueue,
        mode: Mode,
        orphans: OrphanWatch,
        listener: Listener,
        on_failure: Callable[[Resource, Failure], None],
    ) -> None:
        self._calls, self._store, self._clock = runtime.calls, runtime.store, runtime.clock
        self._announcer, self._tasks = runtime.announcer, runtime.tasks
        self._site, self._fleet, self._local, self._mode = site, fleet, local, mode
        self._listener, self._on_failure = listener, on_failure
        self.orphans, self.history = orphans, SiteHistory(runtime, site, listener)
        self._polls = 0
        self._turn, self._looks = asyncio.Lock(), FairSemaphore(1, LOOKS_AT_ONCE)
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

    def take_changes(self, answer: Answer, earlier: Mapping[str, RemoteAd]) -> None:
        """Applies it to the jobs whose copies it has. Its cost doesn't grow with the site's other jobs."""
        ads = [*filter(None, (earlier.get(job.remote_id or "") for job in self._newcomers)), *answer.ads]
        jobs = {job: ad for ad in ads if (job := self._fleet.job_behind(ad.global_id)) and job.remote_id == ad.id}
        if jobs:
            self.take(jobs, Answer(answer.asked_at, list(jobs.values())))
            self._unexplained.update(job for job in jobs if self._needs_hold_reason(job))
            self._follow_up()

    def take_poll(self, jobs: Collection[TrackedJob], answer: Answer, part: Part) -> Matching:
        """`jobs` are those that this part of the poll covered."""
        matching = self.take(jobs, answer, only_news=self._polls % REVIEW_EVERY > 0)
        if self._site.kind.holds and any(ad.hold for ad in answer.ads):
            self._unexplained.update(filter(self._needs_hold_reason, jobs))
        if part.owner is None:
            self.orphans.take(part.view, matching.unowned)
        if self._suspects or self._unexplained:
            self._follow_up()
        return matching

    def poll_ended(self, stale_before: float | None, views: Collection[str]) -> None:
        """Unless it covered all jobs, what was known of those with no news since `stale_before` is no longer fresh."""
        for job in self._site.jobs() if stale_before is not None else ():
            if job.answered_at < (stale_before or 0.0):
                job.unask()
        self._polls += 1
        self._newcomers = set(filter(_is_unasked, self._newcomers))
        self.orphans.poll_ended(views)
        self._follow_up()

    def take(self, jobs: Collection[TrackedJob], answer: Answer, only_news: bool = False) -> Matching:
        """`jobs` are those that the question covered."""
        site = self._site
        idle_since = {job: job.ad.entered for job in jobs if job.local.moves and job.ad}
        matching = match(
            [job for job in jobs if job.resource.site is site], answer.ads, answer.asked_at, self._clock.wall()
        )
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
                site.record.add(self._clock.now(), wait=max(wait, 0))
            fields = {"previous": name_of(previous), "remote_status": name_of(status)}
            self._announcer.say_of(job, "job_status", status_in_words(job.ad), **fields)
        self._suspects.update(cast(list[TrackedJob], matching.suspects))
        self._listener.jobs_changed(cast(list[TrackedJob], matching.news) if only_news else jobs)
        return matching

    async def look(self, jobs: Collection[TrackedJob]) -> Failure | None:
        """Asks the site about these jobs now. It takes a further question to confirm that one is missing."""
        results = [await self._look(*each, routine=True) for each in self._parts(jobs)]
        self._follow_up()
        return next((each for each in results if isinstance(each, Failure)), None)

    def _parts(self, jobs: Collection[TrackedJob]) -> list[tuple[Part, list[TrackedJob]]]:
        """A direct query shows text that owners can write, so each owner's jobs have their own."""
        there = (job for job in jobs if job.remote_id and job.resource.site is self._site)
        return [(part, some) for part, some in site_views.jobs_by_part(self._site, there).items() if part.owner]

    async def _look(
        self, part: Part, jobs: list[TrackedJob], routine: bool = False
    ) -> tuple[float, list[TrackedJob]] | Failure | None:
        """Returns when the site was asked, and which jobs it lacks."""
        if (reader := self._site.machine.credentials.reader_for(*part)) is None or self._site.health.address is None:
            return None
        resource = self._site.resources[reader.identity]
        copies, known = site_views.known(resource, part.view, jobs)
        if self._mode.managing:
            known.unstarted = [copy for job, copy in copies.items() if _may_lack_input(job)]
        request = Look(resource.target, sorted(known.copies), known)
        ask = self._calls.ask_in_own_child if routine else self._calls.ask
        if isinstance(answer := await ask(resource, request, self._calls.limiters.polls), Failure):
            self._on_failure(resource, answer)
            return answer
        if answer.view != part.view:  # The credential has been replaced since it was inspected.
            return None
        matching = self.take(site_views.covered(copies, known, answer), answer)
        return answer.asked_at, cast(list[TrackedJob], matching.suspects)

    def _follow_up(self) -> None:
        if self._following_up is None and self._has_work:
            self._following_up = self._tasks.spawn(self._keep_following_up())

    @property
    def _has_work(self) -> bool:
        return bool(self._suspects or self._unexplained or self.orphans.has_work)

    async def _keep_following_up(self) -> None:
        try:
            while self._has_work:
                await self.follow_up()
        finally:
            self._following_up = None

    async def follow_up(self) -> None:
        """Looks into what the polls so far have left open."""
        async with self._turn:
            suspects, self._suspects = self._suspects, set()
            unexplained, self._unexplained = self._unexplained, set()
            if self._local.state.health is not Health.UP:
                suspects.clear()  # They can't be confirmed, and the next poll brings them up again.
            parts = self._parts({job for job in suspects if self._may_be_missing(job)} | unexplained)
            await asyncio.gather(*(self._look_into(*each) for each in parts))
            await self.orphans.examine()

    async def _look_into(self, part: Part, jobs: list[TrackedJob]) -> None:
        async with self._looks.acquire(part.owner or ""):
            result = await self._look(part, jobs)
        if isinstance(result, tuple):
            self._suspects.difference_update(result[1])
            await self._confirm(*result)

    def _needs_hold_reason(self, job: TrackedJob) -> bool:
        """Polls leave it out, since it is long. Manage mode reads it anyway as it copies the hold to an active job."""
        ad = job.ad
        if not (ad and ad.hold) or ad.hold_reason is not None or ad.never_started or job.presence is not Presence.FOUND:
            return False
        return not (self._mode.may_act and job.local.status in ACTIVE and job.local.managed == EXTERNAL) or job.foreign

    def _may_be_missing(self, job: TrackedJob) -> bool:
        patience = (
            0
            if self._mode.once or job.local.denied
            else self._site.kind.denial_polls * self._site.settings.poll.interval
        )
        return job.presence is Presence.SUSPECT and job.answered_at - job.suspected_at >= patience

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
            job.missing_reason = self._store.facts("missing").get(job.local.global_id) or None
        if missing:
            self._site.record.add(self._clock.now(), failures=1)
            self._listener.jobs_changed(missing)
            self.history.explain([job for job in missing if job.missing_reason is None])


def status_in_words(ad: RemoteAd | None) -> str:
    """Any end is COMPLETED to the lifecycle, and people would take that word for a success."""
    if ad is None or ad.status is not Status.COMPLETED:
        return f"The job is now {name_of(ad.status if ad else None) or 'without a valid status'} at its site."
    how = ad.failure or (ad.site_status not in (None, ad.status.name) and f"it is {ad.site_status}")
    return f"The job has ended at its site{f': {how}' if how else ''}."


def _is_unasked(job: TrackedJob) -> bool:
    return job.presence is Presence.UNASKED and job.remote_id is not None and not job.departed


def _may_lack_input(job: TrackedJob) -> bool:
    """condor_gridmanager copies to a job the status of a copy that is held for its input."""
    return job.ad.never_started if job.ad else job.local.grid_status in (None, Status.HELD)
