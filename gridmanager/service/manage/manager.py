"""Manage mode's workers. Each line of each resource has its own, so no step and no owner waits for another's."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection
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
from gridmanager.service.manage.planner import Planner
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.manage.setbacks import Setbacks
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.quality import limits
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Line, Resource, SiteState, TrackedJob
from gridmanager.service.tasks import Tasks
from gridmanager.workers.children import Lane

BATCH = 1000  # Jobs, for a step that no site has to bear.
SMALLEST_FETCH = 10  # Jobs. Fewer aren't worth a connection of their own.
GATHER_FOR = 0.05  # Seconds for which a new worker lets a batch fill.
SWEEP_INTERVAL = 10.0  # Seconds between looks at the jobs of a resource that no poll prompts us to look at.
GATHERED = (Line(Step.SUBMIT), Line(Step.FINISH))  # Each of their batches makes the site fork.
# Batches under way in one line.
WORKERS = {Line(Step.SUBMIT): 4, Line(Step.FINISH): 6, Line(Step.SUBMIT, "suspect"): 4, Line(Step.FINISH, "suspect"): 4}


class Room(NamedTuple):
    """How many transfers may be under way. One owner can't take them all, even with files that hang."""

    for_an_owner: int
    for_all: int


AT_A_SITE = {Step.SUBMIT: Room(4, 6), Step.FINISH: Room(6, 8)}
IN_ALL = {Step.SUBMIT: Room(64, 80), Step.FINISH: Room(32, 40)}
FOR_TROUBLE = {step: Room(8, 12) for step in IN_ALL}  # Jobs that may hang take nobody else's room.


class _Places:
    def __init__(self, rooms: dict[Step, Room]) -> None:
        self._rooms = rooms
        self._places: dict[tuple[Step, str | None], asyncio.Semaphore] = {}

    @contextlib.asynccontextmanager
    async def place(self, step: Step, owner: str) -> AsyncIterator[None]:
        room = self._rooms[step]
        own = self._places.setdefault((step, owner), asyncio.Semaphore(room.for_an_owner))
        async with own, self._places.setdefault((step, None), asyncio.Semaphore(room.for_all)):
            yield


class _SiteRoom:
    """One submission is with the site and the next is ready for it. More would only go stale while they wait."""

    def __init__(self) -> None:
        self.transfers = _Places(AT_A_SITE)
        self.uncreated = Lane(working=2, most=AT_A_SITE[Step.SUBMIT].for_all, patience=10)


def _gathering(resource: Resource, line: Line) -> float:
    if (emptied_at := resource.work.emptied_at.get(line)) is None:
        return 0.0
    waiting, interval = len(resource.work.lines[line]), resource.site.settings.poll.interval
    return gathering(waiting, time.monotonic() - emptied_at, interval)


def _is_surely_lost(job: TrackedJob) -> bool:
    intent = job.local.intent
    return intent is not None and intent.kind == "lost" and not intent.force


class Manager(Listener):
    def __init__(
        self,
        tracker: Tracker,
        settings: CurrentSettings,
        may_act: Callable[[], bool],
        performer: Performer,
        setbacks: Setbacks,
        relocation: Relocation,
        store: Facts,
        tasks: Tasks,
    ) -> None:
        self._tracker, self._fleet, self._settings, self.may_act = tracker, tracker.fleet, settings, may_act
        self._performer, self._setbacks, self._store, self._tasks = performer, setbacks, store, tasks
        self.permissions = performer.permissions
        self.planner = Planner(settings, relocation, on_work=self._staff)
        self._workers: Counter[tuple[Resource, Line]] = Counter()
        self._fetching: Counter[Resource] = Counter()
        self._rooms: dict[SiteState, _SiteRoom] = defaultdict(_SiteRoom)
        self._transfers, self._troubled = _Places(IN_ALL), _Places(FOR_TROUBLE)
        self._swept_at = 0.0

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        self.planner.reconsider(jobs)

    def site_forgotten(self, site: SiteState) -> None:
        self._rooms.pop(site, None)
        self._performer.sites.forget(site)

    def local_changed(self) -> None:
        self.wake_all()

    def wake_all(self) -> None:
        for resource in self._fleet.resources():
            resource.work.paused_until.clear()
        self.planner.reconsider(self._fleet.jobs.values())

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
            self.planner.polled(resource)

    def resource_changed(self, resource: Resource) -> None:
        resource.work.paused_until.clear()
        self.planner.reconsider(resource.jobs.values())
        if resource.health is Health.UP:
            for other in self._fleet.resources():
                if other.identity == resource.identity and other is not resource:
                    self._reconsider_blocked(other)

    def _reconsider_blocked(self, resource: Resource) -> None:
        if resource.obstacle() or limits.is_limited(resource):
            self.planner.reconsider(job for job in resource.work.to_submit if job.local.alternatives)

    def limits_changed(self, resource: Resource) -> None:
        self._reconsider_blocked(resource)
        self._staff(resource)

    def _has_work(self, resource: Resource, line: Line) -> bool:
        work = resource.work
        if not work.lines.get(line) or not self.may_act() or work.paused_until.get(line.step, 0) > time.monotonic():
            return False
        if _gathering(resource, line):
            return False
        return line.step is not Step.SUBMIT or limits.has_room(resource, work.lines[line])

    def _staff(self, resource: Resource) -> None:
        for line in resource.work.lines:
            if self._has_work(resource, line) and self._workers[resource, line] < WORKERS.get(line, 1):
                self._workers[resource, line] += 1
                self._tasks.spawn(self._work(resource, line))

    async def _work(self, resource: Resource, line: Line) -> None:
        try:
            await asyncio.sleep(GATHER_FOR)
            while self._has_work(resource, line):
                await self._serve(resource, line)
                await asyncio.sleep(0)  # The planner takes in what came of it.
        finally:
            self._workers -= Counter([(resource, line)])

    async def _serve(self, resource: Resource, line: Line) -> None:
        """Waits for room, and only then picks the batch."""
        step, owner, room = line.step, resource.identity.owner, self._rooms[resource.site]
        async with contextlib.AsyncExitStack() as held:
            created: Callable[[], None] = lambda: None  # noqa: E731
            if line.trouble:
                await held.enter_async_context(self._troubled.place(step, owner))
            elif step in IN_ALL:
                await held.enter_async_context(room.transfers.place(step, owner))
                if step is Step.SUBMIT:
                    created = await held.enter_async_context(room.uncreated.place())
                await held.enter_async_context(self._transfers.place(step, owner))
            if step is Step.SUBMIT:
                await self._store.flush()  # So that after a crash we still know to look at this site.
            if self._has_work(resource, line) and (
                cases := self.planner.take(resource, line, self._size(resource, line))
            ):
                self._let_gather(resource, line)
                self._staff(resource)
                await self.perform(resource, step, cases, lambda action: created() if action is Action.CREATE else None)
            else:
                self._staff(resource)

    def _let_gather(self, resource: Resource, line: Line) -> None:
        work = resource.work
        if line in GATHERED and not work.lines[line]:
            work.emptied_at[line] = time.monotonic()
            asyncio.get_running_loop().call_later(_gathering(resource, line) + 0.01, self._staff, resource)
        else:
            work.emptied_at.pop(line, None)

    def _size(self, resource: Resource, line: Line) -> int:
        sites, stages = self._performer.sites, STAGES.get(line.step, ())
        sizes = (sites.size(resource.site, stage.action) for stage in stages if stage.action)
        size = min(filter(None, sizes), default=BATCH)
        if line.step is Step.FINISH:
            idle = max(WORKERS[Line(Step.FINISH)] - self._fetching[resource], 1)
            return share(len(resource.work.lines[line]), idle, size, SMALLEST_FETCH)
        return min(size, resource.room) if line.step is Step.SUBMIT else size

    async def perform(
        self,
        resource: Resource,
        step: Step,
        cases: dict[TrackedJob, Case],
        after_call: Callable[[Action], None] = lambda _: None,
    ) -> Outcome:
        """The jobs must not be busy."""
        submitting, fetching = cases if step is Step.SUBMIT else {}, Counter({resource: int(step is Step.FINISH)})
        resource.work.submitting.update(submitting)
        self._fetching += fetching
        for job in cases:
            job.busy = True
        try:
            outcome = await self._outcome(resource, step, cases, after_call)
            if outcome.unsure:  # Until we know how far it got, its jobs stay busy and keep their room at the site.
                await self._tracker.local.read([job.local.id for job in cases])
        finally:
            resource.work.submitting.difference_update(submitting)
            self._fetching -= fetching
            for job in cases:
                job.busy = False
        self.planner.took(step, outcome)
        if (rest := self._setbacks.account(resource, step, outcome)) is not None:
            asyncio.get_running_loop().call_later(rest + 0.01, self._staff, resource)
        self.planner.reconsider(cases)
        if step is Step.SUBMIT:
            self._reconsider_blocked(resource)
        return outcome

    async def _outcome(
        self, resource: Resource, step: Step, cases: dict[TrackedJob, Case], after_call: Callable[[Action], None]
    ) -> Outcome:
        jobs = list(cases)
        if step is Step.LOOK:
            return Outcome(jobs, failure=await self._tracker.look(resource.site, jobs))
        if isinstance(obstacles := await self.permissions.obstacles(step, cases), Failure):
            return Outcome(jobs, failure=obstacles)
        if obstacles and step is Step.REQUEST_MOVE:  # Here and below, the other jobs take the step in the next batch.
            return Outcome(list(obstacles), obstacles)
        if obstacles:
            step, cases = Step.REFUSE_INTENT, {job: replace(cases[job], reason=why) for job, why in obstacles.items()}
        stranded = [job for job in jobs if not _is_surely_lost(job)]
        if step is Step.LEAVE_BEHIND and not await self._tracker.stale_copies.remember(stranded):
            reason = "the history database can't record the copies to remove later"
            return Outcome(jobs, failure=Failure(Cause.REJECTED, reason, local=True))
        try:
            return await self._performer.perform(resource, step, cases, after_call)
        except Exception as error:
            self._tasks.report_bug(error)
            return Outcome(
                jobs, failure=Failure(Cause.CRASHED, "the service met a bug of its own"), cut_off=jobs, unsure=True
            )
