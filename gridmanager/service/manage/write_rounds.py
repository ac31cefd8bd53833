"""Gathers the plans of all sites and owners, and hands them to the one writer a round at a time."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gridmanager.access_point.requests import JobPlan, Write, Written
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import Status
from gridmanager.core.plans.changes import Set
from gridmanager.service.isolation import Isolation, may_be_a_jobs_fault
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.fleet import Fleet

ROUND = 4000  # Plain jobs. Batches of up to SMALL may join a full round, so that news never waits behind a mass change.
SMALL = 150
FEW_VALUES = 5
LARGEST_ROUND = 5000
WHOLE_AD = 3  # How many jobs one counts as if its whole ad is read.
WALK_PER_JOB = 1.3e-6  # Seconds that the schedd takes to pass over one job.
REST_PER_WALK = 4  # The schedd walks for a fifth of the time at most, unless changes pile up.
LONGEST_REST = 2.0
GATHER_PER_WALK, LONGEST_GATHERING = 8, 0.25  # News comes from many sites at once, and should share its walks.
SLOWER_THAN_A_READ = 10
STEP = "change it"
PAUSED = Failure(Cause.CUT_SHORT, "no job may be acted on now", local=True)


def _weight(plan: JobPlan) -> int:
    """A job's usage has values of its own, each of which takes a transaction."""
    usage = sum(
        len(change.values) for change in plan.changes if isinstance(change, Set) and len(change.values) > FEW_VALUES
    )
    return (WHOLE_AD if plan.whole_ad else 1) + usage // 2


def _needs_little(plan: JobPlan) -> bool:
    """Whether what can safely be read of any job is enough: so for a removal, or a lease."""
    return not plan.whole_ad and (plan.local.status is Status.REMOVED or not (plan.checked or plan.logs))


def _walks(plan: JobPlan) -> bool:
    """Whether it is likely to make the schedd walk its queue."""
    return plan.whole_ad or not all(isinstance(change, Set) for change in plan.changes)


@dataclass(eq=False)
class _Waiting:
    plans: list[JobPlan]
    polled: dict[int, list[str]]
    done: asyncio.Future[Written | Failure] = field(default_factory=asyncio.Future)

    @property
    def weight(self) -> int:
        return sum(map(_weight, self.plans))


class Writer:
    def __init__(
        self, runtime: Runtime, fleet: Fleet, isolation: Isolation, local: LocalState, may_act: Callable[[], bool]
    ) -> None:
        self._tasks, self._calls, self._fleet = runtime.tasks, runtime.calls, fleet
        self._isolation, self._local, self._may_act = isolation, local, may_act
        self._apart = asyncio.Semaphore(2)
        self._waiting: list[_Waiting] = []
        self._running = False

    async def write(self, plans: list[JobPlan]) -> Written | Failure:
        """The reply covers the whole round. After a failure, any of the changes may have been made."""
        waiting = _Waiting(plans, {})
        for plan in plans if self._isolation.jobs else ():
            plan.set_aside = plan.local.id in self._isolation.jobs and _needs_little(plan)
        if not any(plan.set_aside for plan in plans):
            return await self._join(waiting)
        self._tasks.spawn(self._serve_apart(waiting), shielded=True)
        return await asyncio.shield(waiting.done)

    async def freshen(self, polled: dict[int, list[str]]) -> bool:
        """Records on jobs when their site last gave news of them."""
        return not isinstance(await self._join(_Waiting([], polled)), Failure)

    async def _join(self, waiting: _Waiting) -> Written | Failure:
        self._waiting.append(waiting)
        if not self._running:
            self._running = True
            self._tasks.spawn(self._keep_writing(), shielded=True)
        return await asyncio.shield(waiting.done)

    async def _keep_writing(self) -> None:
        try:
            rest = 0.0
            while self._waiting:
                if not rest and (gathering := self._gathering()):
                    await asyncio.sleep(gathering)
                if rest := await self._serve(self._next_round()):
                    await asyncio.sleep(rest)
        finally:
            self._running = False

    def _gathering(self) -> float:
        """For how long a small round that will walk waits for company."""
        plans = [plan for each in self._waiting for plan in each.plans]
        if self._tasks.stopping or len(plans) > SMALL or not any(map(_walks, plans)):
            return 0.0
        return min(len(self._fleet.jobs) * WALK_PER_JOB * GATHER_PER_WALK, LONGEST_GATHERING)

    async def _serve(self, joined: list[_Waiting]) -> float:
        """Returns for how long the schedd is to rest."""
        plans = [plan for each in joined for plan in each.plans]
        polled = [pair for each in joined for pair in each.polled.items()]
        request = Write(plans, polled, self._local.schedd.journal if self._local.schedd else None)
        backlog, result = bool(self._waiting), await self._round(request, reuse="writer")
        if isinstance(result, Failure) and plans and result is not PAUSED:
            self._tasks.spawn(self._serve_in_parts(joined, result), shielded=True)
        else:
            for each in joined:
                each.done.set_result(result)
        if backlog or self._tasks.stopping or isinstance(result, Failure) or not any(each.plans for each in joined):
            return 0.0
        reading = result.reads * len(self._fleet.jobs) * WALK_PER_JOB
        return min((reading + result.walking) * REST_PER_WALK, LONGEST_REST)

    async def _serve_apart(self, waiting: _Waiting) -> None:
        """A job that is set aside shares no round with other batches."""
        async with self._apart:
            await self._serve([waiting])

    async def _serve_in_parts(self, joined: list[_Waiting], failure: Failure) -> None:
        """Each plan can be taken up again, as after a crash. A batch has its answer as soon as all its jobs have."""
        batches = {plan.local.id: (plan, each) for each in joined for plan in each.plans}
        left = {each: len(each.plans) for each in joined}
        whole = Written(0.0, {}, set(), {}, {}, {}, 0.0, pieced=True)

        def settle(jobs: list[str]) -> None:
            for _, batch in (batches[job] for job in jobs):
                left[batch] -= 1
                if not left[batch]:
                    batch.done.set_result(whole)

        async def attempt(jobs: list[str]) -> Failure | None:
            part = await self._round(Write([batches[job][0] for job in jobs]))
            if isinstance(part, Failure):
                return Failure(Cause.REFUSED, part.reason) if part is PAUSED else part  # A pause is no job's fault.
            whole.add(part)
            settle(jobs)
            return None

        try:
            if await self._isolation.is_a_jobs_fault(failure, attempt):
                owners = defaultdict(list)
                for job, (plan, _) in batches.items():
                    owners[plan.local.owner].append(job)
                for suspects, why in await self._isolation.find_owners(owners.values(), attempt):
                    failing = (
                        await self._isolation.find_jobs(STEP, suspects, attempt) if may_be_a_jobs_fault(why) else []
                    )
                    for jobs, own in failing:
                        if may_be_a_jobs_fault(own):
                            whole.troubles.update(dict.fromkeys(jobs, own.reason))
                            settle(jobs)
        finally:  # Every step waits here, so none may be left without an answer.
            for each in joined:
                if not each.done.done():
                    each.done.set_result(failure)

    def _next_round(self) -> list[_Waiting]:
        joined: list[_Waiting] = []
        later, total, jobs = [], 0, set[str]()
        for each in self._waiting:
            weight, its_jobs = each.weight, {plan.local.id for plan in each.plans}
            fits = not joined or total + weight <= (LARGEST_ROUND if weight <= SMALL else ROUND)
            if fits and jobs.isdisjoint(its_jobs):  # A job's lease may be renewed while it takes a step.
                joined.append(each)
                jobs |= its_jobs
                total += weight
            else:
                later.append(each)
        self._waiting = later
        return joined

    async def _round(self, request: Write, reuse: str | None = None) -> Written | Failure:
        if not self._may_act():
            return PAUSED
        work = SLOWER_THAN_A_READ * sum(map(_weight, request.plans)) + sum(len(ids) for _, ids in request.polled)
        result = await self._isolation.call(request, work, self._calls.local_timeout, reuse)
        return Failure(result.cause, result.reason, local=True) if isinstance(result, Failure) else result
