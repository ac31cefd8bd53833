"""Manage mode's workers. Each serves one resource, a batch at a time, and goes to the back of its lane after each."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.lifecycle import LOCAL_STEPS, TRANSFER_STEPS, Step
from gridmanager.core.pacing import backoff
from gridmanager.core.text import plural
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.listeners import Listener
from gridmanager.service.manage.planner import Planner
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.manage.scans import Scans
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.state.current import CurrentSettings, Mode
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob
from gridmanager.service.tasks import Tasks
from gridmanager.workers.messages import Order, Outcome, Perform

# A resource's lines of work, with how many batches of each may be under way: one slow transfer mustn't stop the rest.
LINES = {
    tuple(step for step in Step if step not in TRANSFER_STEPS): 1,
    (Step.FINISH,): 2,
    (Step.SUBMIT,): 2,
}
BATCH = 2000
SMALL_BATCH = 250  # For transfers, and for steps that may make a call for each job.
SMALL_STEPS = TRANSFER_STEPS | {Step.HOLD, Step.MIRROR, Step.REFRESH_PROXY}
TRANSFERS_PER_SITE = 6
GATHER_FOR = 0.05  # Seconds for which a new worker lets a batch fill.
SWEEP_INTERVAL = 10.0  # Seconds between looks at the jobs of a resource that no poll prompts us to look at.
_NO_PROOF_OF_CURE = (Step.SUBMIT, Step.RESTAGE, Step.LOOK, Step.MARK, Step.ADOPT, Step.RENEW_LEASE)


def _may_be_a_jobs_fault(failure: Failure) -> bool:
    if failure.cause is Cause.CRASHED:
        return not failure.local  # Else this host could not start a child at all.
    return failure.cause in (Cause.REJECTED, Cause.TOO_LARGE)


class Manager(Listener):
    def __init__(
        self,
        tracker: Tracker,
        settings: CurrentSettings,
        mode: Mode,
        calls: Calls,
        store: Facts,
        announcer: Announcer,
        tasks: Tasks,
        relocation: Relocation,
    ) -> None:
        self._tracker, self._settings, self._mode, self._calls = tracker, settings, mode, calls
        self._store, self._announcer, self._tasks = store, announcer, tasks
        self._fleet, self._local_state = tracker.fleet, tracker.local.state
        self.planner = Planner(settings, relocation, on_work=self._staff)
        self._workers: dict[tuple[Resource, tuple[Step, ...]], int] = defaultdict(int)
        self._at_site: dict[asyncio.Task[Any], SiteState] = {}
        self._transfers: dict[SiteState, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(TRANSFERS_PER_SITE))
        self._scans = Scans(tracker.fleet, settings, calls, tasks)
        self._swept_at = 0.0

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        self.planner.reconsider(jobs)

    def site_forgotten(self, site: SiteState) -> None:
        self._transfers.pop(site, None)

    def local_changed(self) -> None:
        self.wake_all()

    @property
    def may_act(self) -> bool:
        return self._local_state.health is Health.UP and self._mode.conflict is None

    def wake_all(self) -> None:
        self.planner.reconsider(self._fleet.jobs.values())

    def stop_all(self) -> None:
        for task in self._at_site:
            task.cancel()

    def sweep(self) -> None:
        """Some steps fall due with time alone."""
        if time.monotonic() - self._swept_at >= min(self._settings().poll.interval, SWEEP_INTERVAL):
            self._swept_at = time.monotonic()
            for resource in self._fleet.resources():
                if resource.health is not Health.UP or not resource.site.answering:
                    self.planner.reconsider(resource.jobs.values())

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        for resource in () if failure else site.resources.values():
            resource.work.incoming = 0

    def resource_changed(self, resource: Resource) -> None:
        resource.work.paused_until = 0.0
        if resource.health is Health.DOWN:
            for task, site in self._at_site.items():
                if site is resource.site and not task.cancelling():
                    task.cancel()  # Every step can be cut off, and these would hang.
        self.planner.reconsider(resource.jobs.values())
        if resource.health is Health.UP:
            for other in self._fleet.resources():
                if other.identity == resource.identity and other is not resource:
                    self._reconsider_blocked(other)

    def _reconsider_blocked(self, resource: Resource) -> None:
        if resource.obstacle():
            self.planner.reconsider(job for job in resource.work.waiting.get(Step.SUBMIT, ()) if job.local.alternatives)

    def _next(self, resource: Resource, steps: tuple[Step, ...]) -> Step | None:
        if self.may_act and resource.work.paused_until <= time.monotonic():
            for step in steps:
                if resource.work.waiting.get(step) and (step is not Step.SUBMIT or not resource.obstacle()):
                    return step
        return None

    def _staff(self, resource: Resource) -> None:
        for steps, most in LINES.items():
            if self._next(resource, steps) and self._workers[resource, steps] < most:
                self._workers[resource, steps] += 1
                self._tasks.spawn(self._work(resource, steps))

    async def _work(self, resource: Resource, steps: tuple[Step, ...]) -> None:
        lanes = self._calls.lanes
        try:
            await asyncio.sleep(GATHER_FOR)
            while self._next(resource, steps):
                if steps[0] in TRANSFER_STEPS:
                    async with self._transfers[resource.site], lanes.transfers.place() as step_aside:
                        await self._serve(resource, steps, step_aside)
                else:
                    async with lanes.actions.place() as step_aside:
                        await self._serve(resource, steps, step_aside)
                await asyncio.sleep(0)  # The planner takes in what came of it.
        finally:
            self._workers[resource, steps] -= 1
            if not self._workers[resource, steps]:
                del self._workers[resource, steps]

    async def _serve(self, resource: Resource, steps: tuple[Step, ...], step_aside: Callable[[], None]) -> None:
        if steps[0] is Step.SUBMIT:
            await self._store.flush()  # So that after a crash we still know to look at this site.
        if not (step := self._next(resource, steps)):
            return
        most = SMALL_BATCH if step in SMALL_STEPS else BATCH
        orders = self.planner.take(resource, step, min(most, resource.room) if step is Step.SUBMIT else most)
        if orders:
            await self.perform(resource, step, orders, step_aside)
        else:
            self._staff(resource)

    async def perform(
        self,
        resource: Resource,
        step: Step,
        orders: dict[TrackedJob, Order],
        step_aside: Callable[[], None] = lambda: None,
    ) -> Outcome | Failure:
        """The jobs must not be busy."""
        submitting = len(orders) if step is Step.SUBMIT else 0
        resource.work.submitting += submitting
        for job in orders:
            job.busy = True
        try:
            if submitting:
                self._staff(resource)
            task = self._tasks.spawn(self._call(resource, step, orders, step_aside))
            if step not in LOCAL_STEPS:
                self._at_site[task] = resource.site
                task.add_done_callback(self._at_site.pop)
            await asyncio.wait([task])
            cut_off = task.cancelled() or task.exception() is not None
            result: Outcome | Failure = Failure(Cause.TIMED_OUT, "it was cut off") if cut_off else task.result()
            if step is not Step.LOOK and not (isinstance(result, Outcome) and result.local):
                # We don't know how far it got. Until we do, its jobs stay busy and keep their room at the site.
                await self._tracker.local.read([job.local.id for job in orders])
        finally:
            resource.work.submitting -= submitting
            for job in orders:
                job.busy = False
        self._take(resource, step, orders, result)
        return result

    async def _call(
        self, resource: Resource, step: Step, orders: dict[TrackedJob, Order], step_aside: Callable[[], None]
    ) -> Outcome | Failure:
        settings = resource.site.settings
        if step is Step.LOOK:
            return Outcome([], {}, await self._tracker.look(resource.site, orders), None, None)
        stranded = [job for job in orders if not (job.local.intent and job.local.intent.kind == "lost")]
        if step is Step.LEAVE_BEHIND and not await self._tracker.stale_copies.remember(stranded):
            return Failure(Cause.REJECTED, "the history database can't record the copies to remove later", local=True)
        expiry = resource.proxy_expiry
        spool = self._local_state.schedd.spool if self._local_state.schedd else None
        request = Perform(step, list(orders.values()), resource.target, settings.submit.retry_delay, expiry, spool)
        timeout = settings.submit.transfer_timeout if step in TRANSFER_STEPS else self._calls.local_timeout
        owner = resource.identity.owner
        return await self._calls.children.call(
            request, owner, None, timeout, answer_scan=partial(self._scans.answer, owner, step_aside)
        )

    def _take(self, resource: Resource, step: Step, jobs: Collection[TrackedJob], result: Outcome | Failure) -> None:
        now = time.monotonic()
        outcome = result if isinstance(result, Outcome) else Outcome([], {}, result, None, None)
        by_id = {job.local.id: job for job in jobs}
        if outcome.remote:
            present = {ad.id for ad in outcome.remote.ads}
            self._tracker.take(resource.site, [job for job in jobs if job.remote_id in present], outcome.remote)
        for note in outcome.notes:
            if job := by_id.get(note.job):
                self._announcer.say_of(job, note.event, note.message, **note.fields)
                if note.event == "job_submitted":
                    job.spooled_at = now
        if outcome.local:
            self._tracker.registry.refresh(outcome.local)
        failure, troubles = outcome.failure, dict(outcome.troubles)
        if failure and _may_be_a_jobs_fault(failure):
            troubles = dict.fromkeys(by_id, failure.reason) | troubles
        elif failure:
            self._set_back(resource, step, failure)
        elif step not in LOCAL_STEPS:
            resource.work.setbacks = 0
        for job in jobs:
            self._account(job, step, troubles.get(job.local.id), failure is None, now)
        for reason in {troubles[job.local.id] for job in jobs if job.local.id in troubles and job.failures == 1}:
            failed = [each for each, why in troubles.items() if why == reason]
            message = f"A step failed for {plural(len(failed), 'job')}, and will be tried again."
            alone = {"job": failed[0]} if len(failed) == 1 else {}
            self._announcer.say_of_resource(resource, "action_failed", message, **alone, step=str(step), reason=reason)
        self.planner.reconsider(jobs)
        if step is Step.SUBMIT:
            self._reconsider_blocked(resource)

    def _account(self, job: TrackedJob, step: Step, trouble: str | None, worked: bool, now: float) -> None:
        job.repeats = job.repeats + 1 if step is job.last_step else 0
        job.last_step, job.last_at = step if worked else None, now
        if step is Step.MIRROR and worked:
            job.usage_at = now
        if step is Step.RESTAGE and worked and job.remote_id is None and job.spooled_at:
            step, trouble, job.spooled_at = Step.SUBMIT, "the site did not keep the job's input", None
        if trouble:
            job.failures = job.failures + 1 if step is job.failed_step else 1
            job.failed_step, job.trouble = step, trouble
            first = job.resource.site.settings.submit.retry_delay
            job.retry_at = now + (min(first, 1.0) if job.failures == 1 else backoff(first, job.failures - 1))
        elif worked and (step not in _NO_PROOF_OF_CURE or job.failed_step is step is not Step.SUBMIT):
            job.failed_step, job.failures, job.trouble = None, 0, None

    def _set_back(self, resource: Resource, step: Step, failure: Failure) -> None:
        """An outage, a refusal or a full site is no fault of the jobs. They wait, and are never held for it here."""
        settings, now = resource.site.settings, time.monotonic()
        resource.work.setbacks += 1
        if failure.cause is Cause.FULL:
            delay = backoff(settings.submit.retry_delay, resource.work.setbacks, settings.poll.interval)
            if now - resource.work.full_until > 10 * settings.poll.interval or not resource.work.full_until:
                self._announcer.say_of_resource(
                    resource, "resource_full", "The site takes no more jobs.", reason=failure.reason
                )
            resource.work.full_until = now + delay
        else:
            delay = backoff(min(settings.submit.retry_delay, 1.0), resource.work.setbacks, settings.ping.max_interval)
            resource.work.paused_until = now + delay
            self._tracker.call_failed(resource, failure)
            both_answer = resource.health is Health.UP and self.may_act and failure.cause is not Cause.REFUSED
            if resource.work.setbacks == 3 and both_answer:
                message = "A step keeps failing although both schedds answer. It will be tried again."
                self._announcer.say_of_resource(
                    resource, "action_failed", message, step=str(step), reason=failure.reason
                )
        asyncio.get_running_loop().call_later(delay + 0.01, self._staff, resource)
