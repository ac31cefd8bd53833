"""Has events written to jobs' event logs, as their owners."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from gridmanager.access_point.requests import GLOBAL_LOG, LogEntry, LogEvents, LogFailure
from gridmanager.core.failures import Cause, Failure
from gridmanager.service.isolation import PATIENCE, Isolation, may_be_a_jobs_fault, narrow
from gridmanager.service.runtime import Runtime
from gridmanager.workers.limiter import Limiter

PER_FILE = 0.05  # Seconds, beyond the patience for any step. Each may have to be synced.
SEARCH_TAKES = 2.0  # Seconds more for a log that must be searched. It may be a very large one.
WAYS = 8


class JobLogs:
    def __init__(self, runtime: Runtime, isolation: Isolation) -> None:
        self._announcer, self._calls, self._isolation = runtime.announcer, runtime.calls, isolation
        self._settings = runtime.settings
        # One owner's hung file system delays nobody else, and only briefly that owner's other logs.
        self._limiters: dict[str, Limiter] = defaultdict(lambda: Limiter(working=1, most=WAYS, patience=1))

    async def write(self, account: str, entries: list[LogEntry], logs: Mapping[str, str]) -> dict[str, LogFailure]:
        """Returns what went wrong, by job. `logs` names the files of each."""
        by_job = {entry.job: entry for entry in entries}
        failures: dict[str, LogFailure] = {}

        async def attempt(jobs: list[str]) -> Failure | None:
            found = await self._call(account, [by_job[job] for job in jobs], len({logs.get(job) for job in jobs}))
            if isinstance(found, Failure):
                return found
            failures.update(found)
            return None

        if not entries or not (failure := await attempt(list(by_job))):
            return failures
        failing = [(list(by_job), failure)]
        if may_be_a_jobs_fault(failure) and not await attempt([]):
            files = defaultdict(list)
            for entry in entries:
                by_job[entry.job] = replace(entry, once=entry.kinds)  # Any of them may have been written.
                files[logs.get(entry.job)].append(entry.job)
            failing = [
                ([job], replace(why, reason=f"{logs.get(job) or 'EVENT_LOG'}: {why.reason}"))
                for jobs, why in await narrow(list(files.values()), attempt, WAYS)
                for job in jobs
            ]
            self._isolation.blame("write its event log", failing)
        return failures | {job: LogFailure(why.reason) for jobs, why in failing for job in jobs}

    async def _call(self, account: str, entries: list[LogEntry], files: int) -> dict[str, LogFailure] | Failure:
        timeout = min(self._settings().poll.timeout, PATIENCE) + PER_FILE * files
        timeout += SEARCH_TAKES * min(files, WAYS, sum(len(entry.once) for entry in entries))
        found = await self._calls.children.call(LogEvents(entries), account, self._limiters[account], timeout, "logs")
        if found is None:  # Only a new child can open the global log, which has been rotated.
            found = await self._calls.children.call(LogEvents(entries), account, self._limiters[account], timeout)
        if found is None:
            return Failure(Cause.REFUSED, "the global event log keeps being rotated")
        if isinstance(found, dict):
            shared = found.pop(GLOBAL_LOG, None)
            trouble = shared.reason if shared else None
            self._announcer.chore_done("write to EVENT_LOG", trouble, "Jobs' own logs are not affected.")
        return found
