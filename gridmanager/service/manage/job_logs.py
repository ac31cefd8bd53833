"""Has events written to jobs' event logs, as their owners, and knows whose logs may lack one.

A job is noted in the database before a change that has an event, and the note is dropped once that is written. The logs
of a job that still has its note are searched, and get what they lack. No other log is read.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gridmanager.access_point.requests import GLOBAL_LOG, LogEntry, LogEvents, LogFailure, Written
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import EXTERNAL, Status
from gridmanager.core.plans.changes import OWED, Kind, Plan
from gridmanager.core.plans.log_state import CopyAge
from gridmanager.core.text import plural
from gridmanager.service.isolation import PATIENCE, Isolation, may_be_a_jobs_fault, narrow
from gridmanager.service.runtime import Runtime
from gridmanager.service.state import unlogged
from gridmanager.service.state.fleet import Logged, Resource, TrackedJob
from gridmanager.workers.limiter import Limiter

PER_FILE = 0.05  # Seconds, beyond the patience for any step. Each may have to be synced.
REACH = 2**26  # Bytes from the end of a log that a first search reads. One that must go further is given more time.
SEARCH_TAKES = 2.0  # Seconds for that.
SLOWEST_SEARCH = 5e6  # Bytes a second.
WAYS = 8
LOGGED_EARLY = {Kind.EXECUTE, Kind.EVICTED}  # By stock, before it tells the schedd.


class JobLogs:
    def __init__(self, runtime: Runtime, isolation: Isolation) -> None:
        self._announcer, self._calls, self._isolation = runtime.announcer, runtime.calls, isolation
        self._settings, self._store = runtime.settings, runtime.store
        # One owner's hung file system delays nobody else, and only briefly that owner's other logs.
        self._limiters: dict[str, Limiter] = defaultdict(lambda: Limiter(working=1, most=WAYS, patience=1))

    async def before_writing(self, plans: Mapping[TrackedJob, Plan]) -> None:
        """The plans go ahead even if the database fails."""
        noted = {job: plan for job, plan in plans.items() if plan.events or plan.later_events}
        for job, plan in noted.items():
            kinds = [*plan.events, *plan.later_events]
            unlogged.note(self._store, job.local, kinds, new_copy=Kind.GRID_SUBMIT in plan.later_events)
        if any(plan.changes for plan in noted.values()):
            await self._store.flush()

    async def log(
        self,
        resource: Resource,
        plans: Mapping[TrackedJob, Plan],
        behind: Collection[TrackedJob],
        written: Written,
    ) -> dict[TrackedJob, str]:
        """Logs the events of plans that were made, and all that is lacking for the jobs that were `behind`.

        Returns why each job must wait, whose plan was only to log or whose status calls for an event.
        """
        # Their copies are surely not logged. From here until they are, only a search could tell, so this comes last.
        if new := {job for job in plans if unlogged.take_new_copy(self._store, job.local)}:
            await self._store.flush()
        entries, moved_on = dict[str, LogEntry](), set()
        for job, plan in plans.items():
            view, kinds = written.jobs[job.local.id], plan.events
            if any(kind in OWED.values() and (view.status, kind) not in OWED.items() for kind in kinds):
                kinds = [kind for kind in kinds if kind not in OWED.values()]
                moved_on.add(job)
            if ad := written.ads.get(job.local.id) if job.local.id in written.logs else None:
                if job in behind:
                    age = CopyAge.UNLOGGED if job in new else unlogged.copy_age(self._store, view)
                    expected = unlogged.expected(self._store, view)
                    entries[job.local.id] = LogEntry(job.local.id, ad, expected, view, copy_age=age)
                elif (
                    plan.unless_logged
                    or (job.inherited and {*kinds} & LOGGED_EARLY)
                    or job.local.id in written.forced_out
                ):
                    entries[job.local.id] = LogEntry(job.local.id, ad, kinds, view, recent=True)
                elif kinds:
                    entries[job.local.id] = LogEntry(job.local.id, ad, kinds)
        failures = await self._write(resource.identity.owner, entries, written)
        troubles: dict[TrackedJob, str] = {}
        lost: dict[str, list[TrackedJob]] = defaultdict(list)
        for job, plan in plans.items():
            view, failure = written.jobs[job.local.id], failures.get(job.local.id)
            if failure and not failure.hopeless:
                unlogged.note(self._store, view, plan.events)
                if view.status in OWED or not plan.changes:
                    troubles[job] = failure.reason
                continue
            if failure:
                lost[failure.reason].append(job)
            if job not in moved_on:
                unlogged.clear(self._store, view)
                # A search also writes the event that the job's status calls for.
                was_searched = job in behind or ((entry := entries.get(job.local.id)) and entry.local)
                if was_searched or any(kind in OWED.values() for kind in plan.events):
                    is_owed = view.status in OWED and (view.status is not Status.HELD or view.managed == EXTERNAL)
                    unlogged.set_logged(self._store, job, Logged(view.status, view.entered) if is_owed else None)
        for reason, jobs in lost.items():
            message = f"Could not write to the event log of {plural(len(jobs), 'job')}."
            alone = {"job": jobs[0].local.id} if len(jobs) == 1 else {}
            self._announcer.say_of_resource(resource, "action_failed", message, **alone, step="log", reason=reason)
        return troubles

    async def _write(self, account: str, by_job: dict[str, LogEntry], written: Written) -> dict[str, LogFailure]:
        """Returns what went wrong, by job. After a call that was cut off, it turns the entries into searches."""
        logs = written.logs
        failures: dict[str, LogFailure] = {}

        async def attempt(jobs: list[str]) -> Failure | None:
            some, files = [by_job[job] for job in jobs], len({logs.get(job) for job in jobs})
            found = await self._call(account, some, files)
            if not isinstance(found, Failure) and (
                far := {job: each for job, each in found.items() if each.unsearched}
            ):
                size = sum({each.reason: each.unsearched for each in far.values()}.values())
                more = await self._call(account, [by_job[job] for job in far], files, size)
                found = more if isinstance(more, Failure) else {job: found[job] for job in found.keys() - far} | more
            if isinstance(found, Failure):
                return found
            failures.update(found)
            return None

        if not by_job or not (failure := await attempt(list(by_job))):
            return failures
        failing = [(list(by_job), failure)]
        if may_be_a_jobs_fault(failure) and not await attempt([]):
            files = defaultdict(list)  # Any of the events may have been written.
            for job, entry in by_job.items():
                view = written.jobs[job]
                by_job[job] = replace(entry, local=view, copy_age=unlogged.copy_age(self._store, view))
                files[logs.get(job)].append(job)
            failing = [
                ([job], replace(why, reason=f"{logs.get(job) or 'EVENT_LOG'}: {why.reason}"))
                for jobs, why in await narrow(list(files.values()), attempt, WAYS)
                for job in jobs
            ]
            self._isolation.blame("write its event log", failing)
        return failures | {job: LogFailure(why.reason) for jobs, why in failing for job in jobs}

    async def _call(
        self, account: str, entries: list[LogEntry], files: int, to_search: int = 0
    ) -> dict[str, LogFailure] | Failure:
        """`to_search` is the size of logs that may have to be read whole."""
        timeout = min(self._settings().poll.timeout, PATIENCE) + PER_FILE * files + to_search / SLOWEST_SEARCH
        timeout += SEARCH_TAKES * min(files, WAYS, sum(entry.local is not None for entry in entries))
        request = LogEvents(entries, None if to_search else REACH)
        found = await self._calls.children.call(request, account, self._limiters[account], timeout, "logs")
        if found is None:  # Only a new child can open the global log, which has been rotated.
            found = await self._calls.children.call(request, account, self._limiters[account], timeout)
        if found is None:
            return Failure(Cause.REFUSED, "the global event log keeps being rotated")
        if isinstance(found, dict):
            shared = found.pop(GLOBAL_LOG, None)
            trouble = shared.reason if shared else None
            self._announcer.chore_done("write to EVENT_LOG", trouble, "Jobs' own logs are not affected.")
        return found
