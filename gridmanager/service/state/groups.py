"""The names of the groups, kept to `limits.groups`, since they come from jobs."""

import time

from gridmanager.service.state.fleet import Fleet

RECOUNT_INTERVAL = 3600.0  # Seconds for which a name keeps its place after its last job.


class GroupNames:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._names: dict[str, str] = {}
        self._counted_at = time.monotonic()

    def admit(self, name: str, most: int) -> str | None:
        """The one string that all of the group's jobs share, or None if that would be a group too many."""
        if name not in self._names and len(self._names) >= most:
            if time.monotonic() - self._counted_at > RECOUNT_INTERVAL:
                self.recount()
            if len(self._names) >= most:
                return None
        return self._names.setdefault(name, name)

    def recount(self) -> None:
        self._names = {job.group: job.group for job in self._fleet.jobs.values() if job.group}
        self._counted_at = time.monotonic()
