"""Manage mode's workers. Each serves one resource, a batch at a time, and goes to the back of its lane after each."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.lifecycle import LOCAL_STEPS, TRANSFER_STEPS, Step
from gridmanager.core.pacing import backoff
from gridmanager.core.text import plural
from gridmanager.service.manage.planner import Planner
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.manage.scans import Scans
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.state.fleet import Health, Resource, SiteState, TrackedJob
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


class Manager:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._context = tracker, tracker.context
        self.planner = Planner(self._context, Relocation(self._context, tracker.registry))
        self._workers: dict[tuple[Resource, tuple[Step, ...]], int] = defaultdict(int)
        self._at_site: dict[asyncio.Task[Any], SiteState] = {}
        self._transfers: dict[SiteState, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(TRANSFERS_PER_SITE))
        self._scans = Scans(self._context)
        self._swept_at = 0.0
        context = self._context
        context.jobs_changed.listen(self.planner.reconsider)
        context.resource_changed.listen(self._resource_changed)
        context.site_polled.listen(self._polled)
        context.site_forgotten.listen(lambda site: self._transfers.pop(site, None))
        context.local_changed.listen(lambda _: self.wake_all())
        self.planner.has_work.listen(self._staff)

    @property
    def may_act(self) -> bool:
        return self._context.local.health is Health.UP and self._context.local.conflict is None

    def wake_all(self) -> None:
        self.planner.reconsider(self._context.fleet.jobs.values())

    def stop_all(self) -> None:
        for task in self._at_site:
            task.cancel()

    def sweep(self) -> None:
        """Some steps fall due with time alone."""
        if time.monotonic() - self._swept_at >= min(self._context.settings.poll.interval, SWEEP_INTERVAL):
            self._swept_at = time.monotonic()
            for resource in self._context.fleet.resources():
                if resource.health is not Health.UP or not resource.site.answering:
                    self.planner.reconsider(resource.jobs.values())

    def _polled(self, site: SiteState) -> None:
        for resource in site.resources.values():
            resource.incoming = 0

    def _resource_changed(self, resource: Resource) -> None:
        resource.paused_until = 0.0
        if resource.health is Health.DOWN:
            for task, site in self._at_site.items():
                if site is resource.site and not task.cancelling():
                    task.cancel()  # Every step can be cut off, and these would hang.
        self.planner.reconsider(resource.jobs.values())
        if resource.health is Health.UP:
            for other in self._context.fleet.resources():
                if other.identity == resource.identity and other is not resource:
                    self._reconsider_blocked(other)

    def _reconsider_blocked(self, resource: Resource) -> None:
        if resource.obstacle():
            self.planner.reconsider(job for job in resource.waiting.get(Step.SUBMIT, ()) if job.local.alternatives)

    def _next(self, resource: Resource, steps: tuple[Step, ...]) -> Step | None:
        if self.may_act and resource.paused_until <= time.monotonic():
            for step in steps:
                if resource.waiting.get(step) and (step is not Step.SUBMIT or not resource.obstacle()):
                    return step
        return None

    def _staff(self, resource: Resource) -> None:
        for steps, most in LINES.items():
            if self._next(resource, steps) and self._workers[resource, steps] < most:
                self._workers[resource, steps] += 1
                self._context.spawn(self._work(resource, steps))

    async def _work(self, resource: Resource, steps: tuple[Step, ...]) -> None:
        lanes = self._context.lanes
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
            await self._context.store.flush()  # So that after a crash we still know to look at this site.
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
        resource.submitting += submitting
        for job in orders:
            job.busy = True
        try:
            if submitting:
                self._staff(resource)
            task = self._context.spawn(self._call(resource, step, orders, step_aside))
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
            resource.submitting -= submitting
            for job in orders:
                job.busy = False
        self._take(resource, step, orders, result)
        return result

    async def _call(
        self, resource: Resource, step: Step, orders: dict[TrackedJob, Order], step_aside: Callable[[], None]
    ) -> Outcome | Failure:
        context, settings = self._context, resource.site.settings
        if step is Step.LOOK:
            return Outcome([], {}, await self._tracker.watchers[resource.site].reconciler.look(orders), None, None)
        stranded = [job for job in orders if not (job.local.intent and job.local.intent.kind == "lost")]
        if step is Step.LEAVE_BEHIND and not await self.remember_copies(stranded):
            return Failure(Cause.REJECTED, "the history database can't record the copies to remove later", local=True)
        expiry = resource.proxy_expiry
        spool = context.local.schedd.spool if context.local.schedd else None
        request = Perform(step, list(orders.values()), resource.target, settings.submit.retry_delay, expiry, spool)
        timeout = settings.submit.transfer_timeout if step in TRANSFER_STEPS else context.local_timeout
        owner = resource.identity.owner
        return await context.children.call(
            request, owner, None, timeout, answer_scan=partial(self._scans.answer, owner, step_aside)
        )

    async def remember_copies(self, jobs: Iterable[TrackedJob]) -> bool:
        """Lists their remote copies for removal, durably, before the jobs let go of them."""
        copies = [(job, job.remote_id) for job in jobs if job.remote_id]
        for job, remote_id in copies:
            job.resource.leftovers[remote_id] = job.local.global_id
            self._context.store.set_fact("leftover", f"{remote_id} {job.resource.key}", job.local.global_id)
        return not copies or await self._context.store.flush()

    def _take(self, resource: Resource, step: Step, jobs: Collection[TrackedJob], result: Outcome | Failure) -> None:
        context, now = self._context, time.monotonic()
        outcome = result if isinstance(result, Outcome) else Outcome([], {}, result, None, None)
        by_id = {job.local.id: job for job in jobs}
        if outcome.remote and (watcher := self._tracker.watchers.get(resource.site)):
            present = {ad.id for ad in outcome.remote.ads}
            watcher.reconciler.take([job for job in jobs if job.remote_id in present], outcome.remote)
        for note in outcome.notes:
            if job := by_id.get(note.job):
                context.say_of(job, note.event, note.message, **note.fields)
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
            resource.setbacks = 0
        for job in jobs:
            self._account(job, step, troubles.get(job.local.id), failure is None, now)
        for reason in {troubles[job.local.id] for job in jobs if job.local.id in troubles and job.failures == 1}:
            failed = [each for each, why in troubles.items() if why == reason]
            message = f"A step failed for {plural(len(failed), 'job')}, and will be tried again."
            alone = {"job": failed[0]} if len(failed) == 1 else {}
            context.say_of_resource(resource, "action_failed", message, **alone, step=str(step), reason=reason)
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
        context, settings, now = self._context, resource.site.settings, time.monotonic()
        resource.setbacks += 1
        if failure.cause is Cause.FULL:
            delay = backoff(settings.submit.retry_delay, resource.setbacks, settings.poll.interval)
            if now - resource.full_until > 10 * settings.poll.interval or not resource.full_until:
                context.say_of_resource(
                    resource, "resource_full", "The site takes no more jobs.", reason=failure.reason
                )
            resource.full_until = now + delay
        else:
            delay = backoff(min(settings.submit.retry_delay, 1.0), resource.setbacks, settings.ping.max_interval)
            resource.paused_until = now + delay
            if failure.local:
                self._tracker.local.rounds.hurry()
            elif watcher := self._tracker.watchers.get(resource.site):
                resource.verify_at = now if failure.cause is Cause.DENIED else resource.verify_at
                watcher.doubt()
            both_answer = resource.health is Health.UP and self.may_act and failure.cause is not Cause.REFUSED
            if resource.setbacks == 3 and both_answer:
                message = "A step keeps failing although both schedds answer. It will be tried again."
                context.say_of_resource(resource, "action_failed", message, step=str(step), reason=failure.reason)
        asyncio.get_running_loop().call_later(delay + 0.01, self._staff, resource)
