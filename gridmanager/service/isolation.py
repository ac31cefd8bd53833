"""When a step that many jobs share fails or overruns, finds the jobs at fault and sets them aside.

A job that is set aside stays as it is, in the queue and at its site. Only its lease and its removal go on.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import TypeAlias, TypeVar

from gridmanager.access_point.requests import ReadJobs
from gridmanager.core.failures import BUG, Cause, Failure
from gridmanager.core.jobs import Status
from gridmanager.core.pacing import NEVER, backoff
from gridmanager.core.requests import Request
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet, SetAside

T = TypeVar("T")
Attempt: TypeAlias = Callable[[list[str]], Awaitable[Failure | None]]
"""Takes the step for just these jobs, and passes on what came of it."""

PATIENCE = 10.0  # Seconds for a step, and then...
PER_JOB = 0.001  # ...these for each job,
WALKS = 20  # ...and as long as the schedd now takes to walk its queue so often.
WAYS = 4
MOST_FAILURES = 32  # Of tries among one owner's jobs. Those that then still fail together are all set aside.
FIRST_RETRY, LONGEST_RETRY = 60.0, 900.0  # Seconds.
_FACT = "set_aside"


def may_be_a_jobs_fault(failure: Failure) -> bool:
    return failure.cause in (Cause.CRASHED, Cause.TOO_LARGE, Cause.TIMED_OUT, Cause.CUT_SHORT, Cause.REJECTED)


async def narrow(
    groups: list[list[str]], attempt: Attempt, ways: int = WAYS, most_failures: float = MOST_FAILURES
) -> list[tuple[list[str], Failure]]:
    """Tries groups of jobs that failed together in ever smaller parts. Returns the jobs of each that still fails."""
    failing: list[tuple[list[str], Failure]] = []
    wholes, failures = [groups], 0
    for whole in wholes:
        size = -(-len(whole) // ways) or 1
        parts = [whole[start : start + size] for start in range(0, len(whole), size)]
        jobs = [list(chain.from_iterable(part)) for part in parts]
        for part, its_jobs, failure in zip(parts, jobs, await asyncio.gather(*map(attempt, jobs)), strict=True):
            failures += failure is not None
            if failure and len(part) > 1 and failures <= most_failures and may_be_a_jobs_fault(failure):
                wholes.append(part)
            elif failure:
                failing.append((its_jobs, failure))
    return failing


class Isolation:
    """Writes `Fleet.set_aside`. `on_due` is called when jobs in it can be tried again at once."""

    def __init__(self, runtime: Runtime, fleet: Fleet, on_due: Callable[[], None]) -> None:
        self._clock, self._tasks, self._calls = runtime.clock, runtime.tasks, runtime.calls
        self._settings, self._store, self._announcer = runtime.settings, runtime.store, runtime.announcer
        self._fleet, self._on_due, self.jobs = fleet, on_due, fleet.set_aside
        self._times: dict[str, int] = defaultdict(int)  # How often each job has been set aside.
        self._unnamed: set[str] = set()
        self._searches = asyncio.Semaphore(2)

    async def call(self, request: Request[T], jobs: int, timeout: float, reuse: str | None = None) -> T | Failure:
        """A call to the local schedd, which is cut off if it takes too long for that many jobs.

        A schedd that is slow or silent for everyone gets the whole `timeout`.
        """
        half = (PATIENCE + PER_JOB * jobs) / 2
        call = asyncio.ensure_future(self._calls.children.call(request, None, None, timeout, reuse))
        try:
            if not (await asyncio.wait([call], timeout=half))[0] and 2 * half < timeout:
                began = self._clock.now()
                if not await self._silence():
                    more = half + WALKS * (self._clock.now() - began)
                    if not (await asyncio.wait([call], timeout=more))[0]:
                        return Failure(Cause.TIMED_OUT, "it takes too long", local=True)
            return await call
        except Exception as error:
            self._tasks.report_bug(error)
            return BUG
        finally:
            if call.cancel():
                await asyncio.wait([call])

    async def _silence(self) -> Failure | None:
        """Has the schedd walk its queue for no job."""
        found = await self._calls.children.call(ReadJobs(["0.0"], "true"), None, None, self._settings().poll.timeout)
        return Failure(Cause.REFUSED, found.reason, local=True) if isinstance(found, Failure) else None

    def _checked(self, attempt: Attempt) -> Attempt:
        """A failure is no job's fault unless the schedd answers."""

        async def checked(jobs: list[str]) -> Failure | None:
            failure = await attempt(jobs)
            return await self._silence() or failure if failure and may_be_a_jobs_fault(failure) else failure

        return checked

    async def is_a_jobs_fault(self, failure: Failure, attempt: Attempt) -> bool:
        """Whether the schedd answers, and the step works with no job in it."""
        return may_be_a_jobs_fault(failure) and not await self._silence() and not await attempt([])

    async def find_owners(self, owners: Iterable[list[str]], attempt: Attempt) -> list[tuple[list[str], Failure]]:
        """Takes the step for all owners but those whose jobs it returns."""
        return await narrow(list(owners), self._checked(attempt), most_failures=NEVER)

    async def find_jobs(self, step: str, jobs: list[str], attempt: Attempt) -> list[tuple[list[str], Failure]]:
        """Takes the step for all of one owner's jobs but those that it returns, and sets aside the ones at fault."""
        async with self._searches:
            failing = await narrow([[job] for job in jobs], self._checked(attempt))
        self.blame(step, failing)
        return failing

    def blame(self, step: str, failing: Iterable[tuple[list[str], Failure]]) -> None:
        self.set_aside(step, {job: why.reason for jobs, why in failing if may_be_a_jobs_fault(why) for job in jobs})

    async def search(self, step: str, owners: Mapping[str, list[str]], attempt: Attempt) -> None:
        """Returns as soon as the owners at fault are known. All their jobs wait while the search goes on."""
        others = ([job for job in jobs if job not in self.jobs] for jobs in owners.values())
        for jobs, failure in await self.find_owners(filter(None, others), attempt):
            if may_be_a_jobs_fault(failure):
                self.jobs.update({job: SetAside(step, None, NEVER) for job in jobs if job not in self.jobs})
                self._tasks.spawn(self._clear_suspects(step, jobs, attempt))

    async def _clear_suspects(self, step: str, jobs: list[str], attempt: Attempt) -> None:
        try:
            await self.find_jobs(step, jobs, attempt)
        finally:
            for entry in filter(None, map(self.jobs.get, jobs)):
                entry.retry_at = entry.retry_at if entry.reason else 0.0
            self._on_due()

    def set_aside(self, step: str, reasons: Mapping[str, str]) -> None:
        now = self._clock.now()
        for job, reason in reasons.items():
            self._times[job] += 1
            self.jobs[job] = SetAside(step, reason, now + backoff(FIRST_RETRY, self._times[job], LONGEST_RETRY))
        self._unnamed.update(reasons)
        self._name()

    def _name(self) -> None:
        """A job that spoiled the read which would have shown it to us is named after the next."""
        for job in [self._fleet.jobs[each] for each in sorted(self._unnamed) if each in self._fleet.jobs]:
            self._unnamed.remove(job.local.id)
            entry, key = self.jobs.get(job.local.id), job.local.global_id
            if entry and self._store.facts(_FACT).get(key) != entry.step:
                self._store.set_fact(_FACT, key, entry.step)
                message = "The job is set aside, so that it holds up no others. It will be tried again."
                self._announcer.say_of(job, "job_set_aside", message, step=entry.step, reason=entry.reason)

    def was_read(self, gone: Iterable[str], edited: Iterable[str]) -> None:
        for job in gone:
            self.jobs.pop(job, None)
            self._unnamed.discard(job)
        for job in [each for each in self._times if each not in self._fleet.jobs and each not in self.jobs]:
            del self._times[job]
        for entry in filter(None, map(self.jobs.get, edited)):
            entry.retry_at = 0.0 if entry.reason else entry.retry_at
        self._name()

    def take_due(self) -> list[list[str]]:
        """The jobs to try again, by owner. One that is being removed needs nothing else."""
        now, owners = self._clock.now(), defaultdict(list)
        for name, entry in self.jobs.items():
            if entry.retry_at <= now:
                entry.retry_at, job = now + FIRST_RETRY, self._fleet.jobs.get(name)
                if not (job and entry.reason and job.local.status is Status.REMOVED and not job.local.unread):
                    owners[job and job.local.owner].append(name)
        return list(owners.values())

    def take_back(self, jobs: Collection[str]) -> None:
        for job in jobs:
            self.jobs.pop(job, None)
