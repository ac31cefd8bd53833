"""Has events written to jobs' event logs, as their owners."""

from collections import defaultdict

from gridmanager.access_point.requests import GLOBAL_LOG, LogEntry, LogEvents, LogFailure
from gridmanager.service.runtime import Runtime
from gridmanager.workers.lane import Lane


class JobLogs:
    def __init__(self, runtime: Runtime) -> None:
        self._settings, self._announcer, self._calls = runtime.settings, runtime.announcer, runtime.calls
        # One owner's hung file system delays nobody else, and only briefly that owner's other logs.
        self._lanes: dict[str, Lane] = defaultdict(lambda: Lane(working=1, most=8, patience=1))

    async def write(self, account: str, entries: list[LogEntry]) -> dict[str, LogFailure]:
        """Returns what went wrong, by job."""
        if not entries:
            return {}
        timeout = self._settings().poll.timeout
        found = await self._calls.children.call(LogEvents(entries), account, self._lanes[account], timeout, "logs")
        if found is None:  # Only a new child can open the global log, which has been rotated.
            found = await self._calls.children.call(LogEvents(entries), account, self._lanes[account], timeout)
        if isinstance(found, dict):
            shared = found.pop(GLOBAL_LOG, None)
            trouble = shared.reason if shared else None
            self._announcer.chore_done("write to EVENT_LOG", trouble, "Jobs' own logs are not affected.")
            return found
        reason = found.reason if found else "the global event log keeps being rotated"
        return {entry.job: LogFailure(reason) for entry in entries}
