"""Keeps each job queued for its next step, and keeps a step that fails or changes nothing from spinning."""

import asyncio
import math
import os
import pwd
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from gridmanager.core.failures import BUG
from gridmanager.core.health import Health
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import DISAPPEARED, STARTED, Status
from gridmanager.core.lifecycle import (
    START_SETTLES,
    TRANSFER_STEPS,
    Circumstances,
    Step,
    is_at_rest,
    next_step,
    wanted_flags,
)
from gridmanager.core.plans.facts import Case
from gridmanager.core.text import span
from gridmanager.core.tracking import Presence
from gridmanager.service.isolation import Isolation
from gridmanager.service.manage.batch import Outcome
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.quality import limits
from gridmanager.service.runtime import Runtime
from gridmanager.service.state import unlogged
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, StepQueue, TrackedJob

TICK = 0.25  # Seconds. Wake-ups are rounded up to this, so that jobs share timers and batches.
SITE_STARTS_IN = 1.1  # Seconds that a site is given to let a copy go, before it is asked about it.
INPUT_SETTLES = 5.0  # Seconds for a site to act on input that may have arrived just before we were cut off.
RELEASE_GRACE = 180.0  # Seconds for a renewed credential to be noticed, before a released job is held for the old one.


class Planner:
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        isolation: Isolation,
        relocation: Relocation,
        may_act: Callable[[], bool],
        on_work: Callable[[Resource], None],
    ) -> None:
        self._clock, self._settings, self.relocation = runtime.clock, runtime.settings, relocation
        self._tasks, self._isolation, self._on_work = runtime.tasks, isolation, on_work
        self._store, self._fleet, self._may_act = runtime.store, fleet, may_act
        self._alarms: dict[int, set[TrackedJob]] = {}
        self._dirty: dict[TrackedJob, None] = {}
        self._scheduled = False
        self._began_at = self._clock.now()
        self.only_owner = None if os.geteuid() == 0 else pwd.getpwuid(os.geteuid()).pw_name

    def reconsider(self, jobs: Iterable[TrackedJob]) -> None:
        if not self._may_act():  # All jobs are reconsidered when that changes.
            return
        self._dirty.update(dict.fromkeys(jobs if self._fleet.known else filter(self._fleet.early.__contains__, jobs)))
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._think)

    def polled(self, resource: Resource) -> None:
        """Steps fall due with time too, for a job of which the poll had no news."""
        resource.work.swept_in = None
        wall, expiry, running = self._clock.wall(), resource.proxy_expiry, Status.RUNNING
        usage_due = self._clock.now() - resource.site.settings.poll.usage_interval
        self.reconsider(
            job
            for job in resource.jobs.values()
            if job.tried
            or job.queued
            or job.local.alternatives
            or (job.local.status is running and (job.usage_at is None or job.usage_at < usage_due))
            or not is_at_rest(job, wall, expiry)
        )

    def sweep(self, resource: Resource) -> None:
        """The same, for a resource that has no polls. A long outage must not cost a look at each job every time."""
        around, work = replace(self._circumstances(resource), now=0.0), resource.work
        is_new, work.swept_in = around != work.swept_in, around
        self.reconsider(
            job
            for job in resource.jobs.values()
            if is_new or job.tried or job.local.alternatives or (around.usable and job.local.delegation_due)
        )

    def _think(self) -> None:
        jobs, self._dirty, self._scheduled = self._dirty, {}, False
        situations: dict[Resource, Circumstances] = {}
        newcomers = []
        for job in jobs:
            resource = job.resource
            try:
                around = situations.get(resource) or situations.setdefault(resource, self._circumstances(resource))
                step = self._choose(job, around)
            except Exception as error:
                self._set_aside(job, error)
                continue
            if step is Step.SUBMIT and job.queued != self._queue_for(job, step):
                newcomers.append(job)
            else:
                self._enqueue(job, step)
        # A schedd lists its jobs in no order, and the oldest should get the room at a site.
        for job in sorted(newcomers, key=lambda job: split_id(job.local.id)):
            self._enqueue(job, Step.SUBMIT)
        for resource in situations:
            self._on_work(resource)

    def _set_aside(self, job: TrackedJob, error: Exception) -> None:
        self._enqueue(job, None)
        if job.local.id not in self._isolation.jobs:
            self._tasks.report_bug(error)
            self._isolation.set_aside("choose its next step", {job.local.id: BUG.reason})

    def _enqueue(self, job: TrackedJob, step: Step | None) -> None:
        job.resource.work.enqueue(job, self._queue_for(job, step) if step else None)

    def _queue_for(self, job: TrackedJob, step: Step) -> StepQueue:
        """A job that is set aside, or whose transfer has failed, may hang again. So it waits apart from the others."""
        if job.local.id in self._isolation.jobs:
            return StepQueue(step, "own")
        if step not in TRANSFER_STEPS or step is not job.attempts.failed_step:
            return StepQueue(step)
        return StepQueue(step, "own" if job.attempts.own_failures else "suspect")

    def _circumstances(self, resource: Resource) -> Circumstances:
        site, now = resource.site, self._clock.wall()
        denied = resource.health is Health.DENIED
        silence = self._clock.now() - (site.health.polled_at or site.made_at)
        return Circumstances(
            now,
            usable=resource.health is Health.UP,
            unusable=denied or resource.health is Health.DOWN,
            readable=denied and site.answering and resource.credential.can_read,
            down=resource.health is Health.DOWN,
            silent=not site.answering and silence > site.settings.poll.stale_after,
            answering=site.answering and site.health.polled_at is not None,
            refused_for_long=denied and now - resource.since > self._settings().credentials.hold_after,
            proxy_expiry=resource.proxy_expiry,
            holds=site.kind.holds,
            proves_absence=site.kind.proves_absence,
        )

    def _choose(self, job: TrackedJob, around: Circumstances) -> Step | None:
        if job.busy or job.departed or job.foreign or self.only_owner not in (None, job.local.account):
            return None
        if job.local.unread or (job.local.id in self._isolation.jobs and not _is_removable(job, around)):
            return None
        if job.resource.site.name is NOWHERE and not job.invalid:
            return None  # Its site is over the limit.
        local, tried, now = job.local, job.tried, self._clock.now()
        started_for = START_SETTLES if job.started_at is None else now - job.started_at
        ruled_on = job.ruling is not None and (job.ruling.entered, job.ruling.status) == (local.entered, local.status)
        failing, behind = tried.failed_step if tried else None, unlogged.is_behind(self._store, job)
        around = replace(around, proxy_expiry=job.proxy_expiry) if job.resource.proxies else around
        step = next_step(job, around, started_for, failing, ruled_on, _is_logged(job), behind)
        if not (self._fleet.known or self._may_go_early(job, step)):
            return None
        if step is Step.ADOPT:
            job.inherited = local.plainly_external and job.remote_id is not None
        elif step is None and job.presence is Presence.FOUND:
            job.inherited = False  # The queue has caught up with the site, so the log can't be ahead of it.
        if local.alternatives and self._fleet.known and self.relocation.motive(job, step):
            found = self.relocation.destination(job)
            if isinstance(found, float):
                self._wake(job, now + found)
            elif found:
                step = Step.REQUEST_MOVE
        if (step := step or self._while_idle(job, around, now)) is None:
            if tried:
                tried.rest()
                job.tried = None if tried.is_stale(now) else tried
            return None
        if tried and tried.is_hopeless(step):
            step = Step.HOLD
        if (ready_at := self._ready_at(job, step)) > now:
            self._wake(job, ready_at)
            return None
        return step

    def _may_go_early(self, job: TrackedJob, step: Step | None) -> bool:
        """Other steps may need what only a poll can tell, and no site is polled before all its jobs are known."""
        is_early = job in self._fleet.early and job.resource.early_limit is not None
        return is_early and job.local.awaits_submission and step in (Step.ADOPT, Step.SUBMIT)

    def _while_idle(self, job: TrackedJob, around: Circumstances, now: float) -> Step | None:
        local = job.local
        if local.not_before > around.now:
            self._wake(job, now + local.not_before - around.now)
        reachable = around.usable or around.readable
        if job.presence is not Presence.FOUND or job.ad is None or not reachable or local.intent:
            return None
        if local.status is Status.RUNNING and job.ad.status in STARTED and not job.ad.site_status:
            interval = job.resource.site.settings.poll.usage_interval
            # After a restart they must not all fall due together.
            job.usage_at = job.usage_at or now - zlib.crc32(local.id.encode()) / 2**32 * interval
            if now - job.usage_at > interval:
                return Step.COPY_USAGE
        return None

    def _ready_at(self, job: TrackedJob, step: Step) -> float:
        attempts, ready_at = job.attempts, 0.0
        if step is Step.HOLD and job.resource.health is Health.DENIED and not job.invalid:
            grace = min(RELEASE_GRACE, self._settings().credentials.hold_after)
            ready_at = self._clock.now() + job.local.entered + grace - self._clock.wall()
        elif step is Step.RESTAGE and attempts.last_step is not step and job.ad and job.ad.status is Status.HELD:
            # Removed at that moment, the copy would look like one that had its input and was then lost.
            ready_at = max(attempts.last_at, self._began_at) + INPUT_SETTLES
        elif step is Step.LOOK and attempts.last_step is Step.SUBMIT:
            ready_at = attempts.last_at + SITE_STARTS_IN
        return max(ready_at, attempts.ready_at(step, job.resource.site.settings.poll.interval))

    def _wake(self, job: TrackedJob, at: float) -> None:
        tick = math.ceil(at / TICK)
        if tick not in self._alarms:
            self._alarms[tick] = set()
            delay = tick * TICK - self._clock.now() + 0.002
            asyncio.get_running_loop().call_later(delay, lambda: self.reconsider(self._alarms.pop(tick)))
        self._alarms[tick].add(job)

    def take(self, resource: Resource, queue: StepQueue, most: int) -> dict[TrackedJob, Case]:
        """The next batch, judged afresh."""
        around, cases = self._circumstances(resource), dict[TrackedJob, Case]()
        waiting = resource.work.queues.get(queue, {})
        for job in limits.pick(resource, waiting, most) if queue.step is Step.SUBMIT else list(islice(waiting, most)):
            try:
                fresh = self._choose(job, around)
                if fresh is not queue.step:
                    self._enqueue(job, fresh)
                    continue
                most = min(most, job.attempts.largest_batch(fresh) or most)
                if len(cases) >= most:
                    break
                self._enqueue(job, None)
                cases[job] = self._case(job, fresh, around)
            except Exception as error:
                self._set_aside(job, error)
        return cases

    def _case(self, job: TrackedJob, step: Step, around: Circumstances) -> Case:
        case = case_of(job)
        if step is Step.FLAG:
            case.flags = wanted_flags(job, around)
        elif step is Step.LOSE:
            case.reason = f"{DISAPPEARED}: {job.missing_reason}. Releasing the job submits it afresh."
        elif step is Step.HOLD:
            case.reason = _hold_reason(job, around)
        elif step is Step.REQUEST_MOVE:
            case.reason = self.relocation.motive(job, next_step(job, around)) or ""
            if isinstance(found := self.relocation.destination(job), tuple):
                case.intent = found[0]
                found[1].work.incoming += 1
                if job.ad and job.ad.status is Status.IDLE:
                    job.resource.site.record.add(self._clock.now(), wait=max(around.now - job.ad.entered, 0))
        return case

    def took(self, step: Step, outcome: Outcome) -> None:
        now = self._clock.now()
        for job in outcome.jobs:
            if step in (Step.MIRROR, Step.ENFORCE) and not outcome.failure:
                job.ruling = None  # It was about the job as it was before.
            if step in (Step.MIRROR, Step.COPY_USAGE) and not outcome.failure:
                job.usage_at, poll = now, job.resource.site.settings.poll
                if job in outcome.starting:  # Policy needs the count and the time of its start. The waits double.
                    wait = max(self._clock.wall() - job.local.entered, poll.interval / 2)
                    job.usage_at -= max(poll.usage_interval - wait, 0)
            if "job_submitted" in outcome.announced.get(job, ()):
                job.started_at = now


def _is_logged(job: TrackedJob) -> bool:
    return job.logged is not None and job.logged.is_about(job.local)


def case_of(job: TrackedJob) -> Case:
    resource = job.resource
    return Case(
        job.local,
        job.remote_id,
        job.ad,
        logged=_is_logged(job),
        ruling=job.ruling,
        retry_delay=resource.site.settings.submit.retry_delay,
        proxy_expiry=job.proxy_expiry,
    )


def _is_removable(job: TrackedJob, around: Circumstances) -> bool:
    """Whether its next steps are those of a removal, and need no more than is known of a job that is set aside."""
    can_go = job.remote_id is None or (around.usable and not around.silent)
    return job.local.status is Status.REMOVED and can_go


def _hold_reason(job: TrackedJob, around: Circumstances) -> str:
    if job.invalid:
        return f"{job.invalid}. Correct it with condor_qedit, then release the job."
    site = job.resource.site
    if around.refused_for_long:
        files = job.resource.inspection
        has_none = not job.local.token and (not job.local.proxy or (files and files.problem))
        heading = (has_none and site.kind.proxy_failure) or f"Error connecting to {site.kind.noun} {site.name.schedd}"
        return (
            f"{heading}: for {span(around.now - job.resource.since)}, {job.resource.reason}."
            f" {site.kind.if_denied.removesuffix('.') or 'Renew the credential'}, then release the job."
        )
    tried = job.attempts
    failed = site.kind.output_failure if tried.failed_step is Step.FINISH else site.kind.input_failure
    cause = f"{tried.trouble}. That happened {tried.own_failures} times"
    return f"{failed.format(site=site.name.schedd)}: {cause}. Mend it, then release the job."
