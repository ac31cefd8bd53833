"""Asks the local schedd, at its own PERIODIC_EXPR_INTERVAL, for which of our jobs periodic policy has fired."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Collection
from functools import partial

from gridmanager.access_point.requests import ApplyPolicy, ListOwners, ReadPolicy
from gridmanager.core.edit_rules import EditRules
from gridmanager.core.failures import Failure, is_outage
from gridmanager.core.plans.facts import Ruling
from gridmanager.core.policy import SystemPolicy
from gridmanager.service.isolation import Isolation
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.fleet import Fleet, TrackedJob
from gridmanager.service.tasks import Rounds

STEP = "apply periodic policy"
REREAD_AFTER = 5.0  # Seconds. The schedd's settings change with condor_reconfig, of which nobody tells us.
FRESH_FOR = 0.2  # Seconds for which the batches of a mass move share one read of them.
SMALL_QUEUE = 2000  # Jobs. A child that has passed over more may have grown.
LONGEST_REST = 60.0  # Seconds between looks at those settings.
LARGEST_SHARE = 0.05  # Of the time, that passes may take.


class PolicyPass:
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        isolation: Isolation,
        local_state: LocalState,
        may_act: Callable[[], bool],
        on_rulings: Callable[[Collection[TrackedJob]], None],
    ) -> None:
        self._clock, self._timetable, self._settings = runtime.clock, runtime.timetable, runtime.settings
        self._announcer, self._calls, self._fleet = runtime.announcer, runtime.calls, fleet
        self._local_state, self._may_act, self._on_rulings = local_state, may_act, on_rulings
        self._isolation = isolation
        self._policy: SystemPolicy | None = None
        self._read_at = self._fresh_at = 0.0
        self._reading = asyncio.Lock()
        self._due = False
        self._rests_until = 0.0
        self._took = deque([0.0], maxlen=5)  # The quickest counts: a pass may have waited for a schedd that hung.
        self._ruled: list[TrackedJob] = []
        self._passes = itertools.count()
        self.rounds = Rounds(runtime.tasks, self._round)

    def policy(self) -> SystemPolicy:
        schedd = self._local_state.schedd
        return self._policy or (schedd.policy if schedd else SystemPolicy())

    async def read_edit_rules(self) -> EditRules | Failure:
        """As the schedd has them now. They come with the rest of its policy."""
        async with self._reading:
            if self._clock.now() - self._fresh_at > FRESH_FOR:
                found = await self._calls.children.call(ReadPolicy(), None, None, self._calls.local_timeout, "local")
                if isinstance(found, Failure):
                    return Failure(found.cause, found.reason, local=True)
                self._policy, self._fleet.edit_rules, self._fresh_at = found, found.edits, self._clock.now()
        return self._fleet.edit_rules

    async def _round(self) -> float:
        now = self._clock.now()
        if not self._may_act():
            self._policy = None
            return min(self._settings().local.interval, 1.0)
        if now - self._read_at > REREAD_AFTER:
            self._read_at = now
            await self.read_edit_rules()
        interval = self.policy().interval
        if interval <= 0:
            self._timetable.cancel("policy")
            return LONGEST_REST
        # The first pass waits an interval, in which the jobs catch up with what happened while nobody looked.
        self._timetable.every(interval, "policy", self._fall_due)
        if self._due and now >= self._rests_until:
            self._due = False
            if await self._pass():
                self._took.append(self._clock.now() - now)
                self._rests_until = now + min(self._took) / LARGEST_SHARE
        return min(self._rests_until - self._clock.now(), LONGEST_REST) if self._due else LONGEST_REST

    def _fall_due(self) -> None:
        self._due = True
        self.rounds.hurry()

    async def _pass(self) -> bool:
        """False if it had to look for a job at fault, so that its time says nothing of the next one's."""
        apply = partial(self._apply, next(self._passes))
        failure = await apply(None)
        searches = failure is not None and await self._isolation.is_a_jobs_fault(failure, apply)
        if searches:
            owners = await self._calls.children.call(ListOwners(), None, None, self._calls.local_timeout)
            if not isinstance(owners, Failure):
                await self._isolation.search(STEP, owners, apply)
                failure = await apply(None)
        reason = failure.reason if failure and not is_outage(failure) else None
        self._announcer.chore_done(STEP, reason, "It holds and removes no job until this works.")
        return not searches or failure is not None

    async def _apply(self, number: int, only: list[str] | None) -> Failure | None:
        """To all jobs that are not set aside. With `only`, it just tries whether that works for these."""
        set_aside, jobs = list(self._isolation.jobs) if only is None else [], len(only or self._fleet.jobs)
        request = ApplyPolicy(self._settings().our_jobs(), self.policy(), number, set_aside, only)
        reuse = "local" if only is None and jobs < SMALL_QUEUE else None
        found = await self._isolation.call(request, jobs, self._calls.local_timeout, reuse)
        if isinstance(found, Failure):
            return found
        if only is None:
            self._isolation.set_aside(STEP, {job: why for job, why in found.items() if isinstance(why, str)})
            self._rule({job: ruling for job, ruling in found.items() if isinstance(ruling, Ruling)})
        return None

    def _rule(self, rulings: dict[str, Ruling]) -> None:
        for job in self._ruled:
            job.ruling = None
        self._ruled = list(filter(None, map(self._fleet.jobs.get, rulings)))
        for job in self._ruled:
            job.ruling = rulings[job.local.id]
        self._on_rulings(self._ruled)
