"""Manage mode's workers. Each queue of each resource has its own, so no step and no owner waits for another's."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from gridmanager.core.batches import gathering, share
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.facts import Action, Case
from gridmanager.core.plans.steps import STAGES
from gridmanager.service.listeners import Listener
from gridmanager.service.manage.batch import Outcome, Performer
from gridmanager.service.manage.failed_steps import FailedSteps
from gridmanager.service.manage.planner import Planner
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.quality import limits
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, StepQueue, TrackedJob
from gridmanager.workers.limiter import FairSemaphore, Limiter

BATCH = 1000  # Jobs, for a step that no site has to bear.
SMALLEST_FETCH = 10  # Jobs. Fewer aren't worth a connection of their own.
GATHER_FOR = 0.05  # Seconds for which a new worker lets a batch fill.
SWEEP_INTERVAL = 10.0  # Seconds between looks at the jobs of a resource that no poll prompts us to look at.
GATHERED = (StepQueue(Step.SUBMIT), StepQueue(Step.FINISH))  # Each of their batches makes the site fork.
# Batches under way in one queue.
WORKERS = {
    StepQueue(Step.SUBMIT): 4,
    StepQueue(Step.FINISH): 6,
    StepQueue(Step.SUBMIT, "suspect"): 4,
    StepQueue(Step.FINISH, "suspect"): 4,
}


class Capacity(NamedTuple):
    """How many transfers may be under way. One owner can't take them all, even with files that hang."""

    for_an_owner: int
    for_all: int


AT_A_SITE = {Step.SUBMIT: Capacity(4, 8), Step.FINISH: Capacity(6, 8)}
IN_ALL = {Step.SUBMIT: Capacity(64, 80), Step.FINISH: Capacity(32, 40)}
FOR_TROUBLE = {step: Capacity(8, 12) for step in IN_ALL}  # Jobs that may hang take nobody else's room.


def _places(capacities: dict[Step, Capacity]) -> dict[Step, FairSemaphore]:
    return {step: FairSemaphore(*capacity) for step, capacity in capacities.items()}


class _SiteCapacity:
    """One of an owner's submissions is with the site and the next is ready. More would only go stale as they wait.

    Small ones take longer to get ready than to make, so several owners together may have twice as many.
    """

    def __init__(self) -> None:
        most = AT_A_SITE[Step.SUBMIT].for_an_owner
        self.transfers = _places(AT_A_SITE)
        self.uncreated = Limiter(working=4, most=2 * most, patience=10)
        self.owners_uncreated: dict[str, Limiter] = defaultdict(lambda: Limiter(working=2, most=most, patience=10))


def _gathering(resource: Resource, queue: StepQueue) -> float:
    if (emptied_at := resource.work.emptied_at.get(queue)) is None:
        return 0.0
    waiting, interval = len(resource.work.queues[queue]), resource.site.settings.poll.interval
    return gathering(waiting, resource.site.clock.now() - emptied_at, interval)


def _is_surely_lost(job: TrackedJob) -> bool:
    intent = job.local.intent
    return intent is not None and intent.kind == "lost" and not intent.force


class Manager(Listener):
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        local: LocalQueue,
        may_act: Callable[[], bool],
        performer: Performer,
        relocation: Relocation,
    ) -> None:
        self._settings, self._store, self._tasks = runtime.settings, runtime.store, runtime.tasks
        self._clock, self._fleet, self._local, self.may_act = runtime.clock, fleet, local, may_act
        self._performer, self._loops, self.permissions = performer, performer.loops, performer.permissions
        self._failed_steps = FailedSteps(runtime, local.state, self._loops.call_failed)
        self.planner = Planner(runtime, fleet, local.isolation, relocation, may_act, on_work=self._start_workers)
        self._capacities: dict[SiteState, _SiteCapacity] = defaultdict(_SiteCapacity)
        self._transfers, self._troubled = _places(IN_ALL), _places(FOR_TROUBLE)
        self._swept_at = 0.0

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        self.planner.reconsider(jobs)

    def jobs_came_early(self, jobs: Collection[TrackedJob]) -> None:
        self.planner.reconsider(jobs)

    def site_forgotten(self, site: SiteState) -> None:
        self._capacities.pop(site, None)
        self._performer.sites.forget(site)

    def local_changed(self) -> None:
        self.wake_all()

    def wake_all(self) -> None:
        for resource in self._fleet.resources():
            resource.work.paused_until.clear()
        self.planner.reconsider(self._fleet.jobs.values())

    def sweep(self) -> None:
        """Some steps fall due with time alone."""
        is_due = self._clock.now() - self._swept_at >= min(self._settings().poll.interval, SWEEP_INTERVAL)
        if is_due and self._fleet.known and self.may_act():
            self._swept_at = self._clock.now()
            for resource in self._fleet.resources():
                if resource.health is not Health.UP or not resource.site.answering:
                    self.planner.sweep(resource)

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        for resource in () if failure else site.resources.values():
            resource.work.incoming = 0
            self.planner.polled(resource)

    def resource_changed(self, resource: Resource) -> None:
        resource.work.paused_until.clear()
        self.planner.reconsider(resource.jobs.values())
        if resource.health is Health.UP:
            for other in self._fleet.by_identity.get(resource.identity, ()):
                if other is not resource:
                    self._reconsider_blocked(other)

    def _reconsider_blocked(self, resource: Resource) -> None:
        if resource.obstacle() or limits.is_limited(resource):
            self.planner.reconsider(job for job in resource.work.to_submit if job.local.alternatives)

    def limits_changed(self, resource: Resource) -> None:
        self._reconsider_blocked(resource)
        self._start_workers(resource)

    def _has_work(self, resource: Resource, queue: StepQueue) -> bool:
        work = resource.work
        if not work.queues.get(queue) or not self.may_act() or work.paused_until.get(queue.step, 0) > self._clock.now():
            return False
        if _gathering(resource, queue):
            return False
        return queue.step is not Step.SUBMIT or limits.has_capacity(resource, work.queues[queue])

    def _start_workers(self, resource: Resource) -> None:
        for queue in resource.work.queues:
            if self._has_work(resource, queue) and resource.work.workers[queue] < WORKERS.get(queue, 1):
                resource.work.workers[queue] += 1
                self._tasks.spawn(self._work(resource, queue))

    async def _work(self, resource: Resource, queue: StepQueue) -> None:
        try:
            await asyncio.sleep(GATHER_FOR)
            while self._has_work(resource, queue):
                await self._serve(resource, queue)
                await asyncio.sleep(0)  # The planner takes in what came of it.
        finally:
            resource.work.workers[queue] -= 1

    async def _serve(self, resource: Resource, queue: StepQueue) -> None:
        """Waits for room, and only then picks the batch. A fetch gives its room back before its results are written."""
        step, owner, capacity = queue.step, resource.identity.owner, self._capacities[resource.site]
        async with contextlib.AsyncExitStack() as held:
            places: dict[Action, list[Callable[[], None]]] = defaultdict(list)  # By the last call that needs them.

            async def take(place: FairSemaphore | Limiter, until: Action = Action.FETCH_OUTPUT) -> None:
                places[until].append(await held.enter_async_context(place.acquire(owner)))

            def after_call(action: Action) -> None:
                for give_up in places.pop(action, ()):
                    give_up()

            if queue.trouble and step in FOR_TROUBLE:
                await take(self._troubled[step])
            elif step in IN_ALL:
                await take(capacity.transfers[step])
                if step is Step.SUBMIT:
                    await take(capacity.owners_uncreated[owner], until=Action.CREATE)
                    await take(capacity.uncreated, until=Action.CREATE)
                await take(self._transfers[step])
            if step is Step.SUBMIT:
                await self._store.flush()  # So that after a crash we still know to look at this site.
            if self._has_work(resource, queue) and (
                cases := self.planner.take(resource, queue, self._size(resource, queue))
            ):
                self._let_gather(resource, queue)
                self._start_workers(resource)
                await self.perform(resource, step, cases, after_call)
            else:
                self._start_workers(resource)

    def _let_gather(self, resource: Resource, queue: StepQueue) -> None:
        work = resource.work
        if queue in GATHERED and not work.queues[queue]:
            work.emptied_at[queue] = self._clock.now()
            asyncio.get_running_loop().call_later(_gathering(resource, queue) + 0.01, self._start_workers, resource)
        else:
            work.emptied_at.pop(queue, None)

    def _size(self, resource: Resource, queue: StepQueue) -> int:
        sites, stages = self._performer.sites, STAGES.get(queue.step, ())
        sizes = (sites.size(resource, stage.action) for stage in stages if stage.action)
        size = min(filter(None, sizes), default=BATCH)
        if queue.step is Step.FINISH:
            idle = max(WORKERS[StepQueue(Step.FINISH)] - resource.work.fetching, 1)
            return share(len(resource.work.queues[queue]), idle, size, SMALLEST_FETCH)
        return min(size, resource.capacity) if queue.step is Step.SUBMIT else size

    async def perform(
        self,
        resource: Resource,
        step: Step,
        cases: dict[TrackedJob, Case],
        after_call: Callable[[Action], None] = lambda _: None,
    ) -> Outcome:
        """The jobs must not be busy."""
        submitting, fetching = cases if step is Step.SUBMIT else {}, step is Step.FINISH
        resource.work.submitting.update(submitting)
        resource.work.fetching += fetching
        for job in cases:
            job.busy = True
        try:
            outcome = await self._outcome(resource, step, cases, after_call)
            if outcome.unsure:  # Until we know how far it got, its jobs stay busy and keep their room at the site.
                await self._local.read([job.local.id for job in cases])
        finally:
            resource.work.submitting.difference_update(submitting)
            resource.work.fetching -= fetching
            for job in cases:
                job.busy = False
        self.planner.took(step, outcome)
        if (rest := self._failed_steps.account(resource, step, outcome)) is not None:
            asyncio.get_running_loop().call_later(rest + 0.01, self._start_workers, resource)
        self.planner.reconsider(cases)
        if step is Step.SUBMIT:
            self._reconsider_blocked(resource)
        return outcome

    async def _outcome(
        self, resource: Resource, step: Step, cases: dict[TrackedJob, Case], after_call: Callable[[Action], None]
    ) -> Outcome:
        jobs = list(cases)
        if step is Step.LOOK:
            return Outcome(jobs, failure=await self._loops.look(resource.site, jobs))
        if isinstance(obstacles := await self.permissions.obstacles(step, cases), Failure):
            return Outcome(jobs, failure=obstacles)
        if obstacles and step is Step.REQUEST_MOVE:  # Here and below, the other jobs take the step in the next batch.
            return Outcome(list(obstacles), obstacles)
        if obstacles:
            step, cases = Step.REFUSE_INTENT, {job: replace(cases[job], reason=why) for job, why in obstacles.items()}
        stranded = [job for job in jobs if not _is_surely_lost(job)]
        if step is Step.LEAVE_BEHIND and not await self._loops.stale_copies.remember(stranded):
            reason = "the history database can't record the copies to remove later"
            return Outcome(jobs, failure=Failure(Cause.REJECTED, reason, local=True))
        try:
            return await self._performer.perform(resource, step, cases, after_call)
        except Exception as error:
            self._tasks.report_bug(error)
            return Outcome(
                jobs, failure=Failure(Cause.CRASHED, "the service met a bug of its own"), cut_off=jobs, unsure=True
            )
