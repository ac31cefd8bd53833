"""Gathers the plans of all sites and owners, and hands them to the one writer a round at a time."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from gridmanager.access_point.requests import JobPlan, Write, Written
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.plans.changes import Set
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet

ROUND = 4000  # Plain jobs. Batches of up to SMALL may join a full round, so that news never waits behind a mass change.
SMALL = 150
FEW_VALUES = 5
LARGEST_ROUND = 5000
WHOLE_AD = 3  # How many jobs one counts as if its whole ad is read.
WALK_PER_JOB = 1.3e-6  # Seconds that the schedd takes to pass over one job.
REST_PER_WALK = 4  # The schedd walks for a fifth of the time at most, unless changes pile up.
LONGEST_REST = 2.0
PAUSED = Failure(Cause.CUT_SHORT, "no job may be acted on now", local=True)


def _weight(plan: JobPlan) -> int:
    """A job's usage has values of its own, each of which takes a transaction."""
    usage = sum(
        len(change.values) for change in plan.changes if isinstance(change, Set) and len(change.values) > FEW_VALUES
    )
    return (WHOLE_AD if plan.whole_ad else 1) + usage // 2


@dataclass(eq=False)
class _Waiting:
    plans: list[JobPlan]
    polled: dict[int, list[str]]
    done: asyncio.Future[Written | Failure] = field(default_factory=asyncio.Future)

    @property
    def weight(self) -> int:
        return sum(map(_weight, self.plans))


class Writer:
    def __init__(self, runtime: Runtime, fleet: Fleet, may_act: Callable[[], bool]) -> None:
        self._tasks, self._calls, self._fleet = runtime.tasks, runtime.calls, fleet
        self._may_act = may_act
        self._waiting: list[_Waiting] = []
        self._running = False

    async def write(self, plans: list[JobPlan]) -> Written | Failure:
        """The reply covers the whole round. After a failure, any of the changes may have been made."""
        return await self._join(_Waiting(plans, {}))

    async def freshen(self, polled: dict[int, list[str]]) -> bool:
        """Records on jobs when their site last gave news of them."""
        return not isinstance(await self._join(_Waiting([], polled)), Failure)

    async def _join(self, waiting: _Waiting) -> Written | Failure:
        self._waiting.append(waiting)
        if not self._running:
            self._running = True
            self._tasks.spawn(self._keep_writing(), spared=True)
        return await asyncio.shield(waiting.done)

    async def _keep_writing(self) -> None:
        try:
            while self._waiting:
                if rest := await self._serve(self._next_round()):
                    await asyncio.sleep(rest)
        finally:
            self._running = False

    async def _serve(self, joined: list[_Waiting]) -> float:
        """Returns for how long the schedd is to rest."""
        backlog, result = bool(self._waiting), await self._round(joined)
        for each in joined:
            each.done.set_result(result)
        if backlog or self._tasks.stopping or isinstance(result, Failure) or not any(each.plans for each in joined):
            return 0.0
        reading = 2 * len(self._fleet.jobs) * WALK_PER_JOB
        return min((reading + result.walking) * REST_PER_WALK, LONGEST_REST)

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

    async def _round(self, joined: list[_Waiting]) -> Written | Failure:
        if not self._may_act():
            return PAUSED
        polled = [pair for each in joined for pair in each.polled.items()]
        request = Write([plan for each in joined for plan in each.plans], polled)
        try:
            result = await self._calls.children.call(request, None, None, self._calls.local_timeout, reuse="local")
        except Exception as error:  # Every step waits here, so none may be left without an answer.
            self._tasks.report_bug(error)
            result = Failure(Cause.CRASHED, "the service met a bug of its own")
        return Failure(result.cause, result.reason, local=True) if isinstance(result, Failure) else result
