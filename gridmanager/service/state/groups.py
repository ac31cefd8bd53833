"""The names of the groups, kept to `limits.groups`, since they come from jobs."""

from gridmanager.core.fairness import Quota
from gridmanager.service.clock import Clock
from gridmanager.service.state.fleet import Fleet

RECOUNT_INTERVAL = 60.0  # Seconds. At the limit, names that no job has any more lose their place this often.


class GroupNames:
    def __init__(self, fleet: Fleet, clock: Clock) -> None:
        self._fleet, self._clock = fleet, clock
        self.recount()

    def admit(self, name: str, owner: str, most: int) -> str | None:
        """The one string that all of the group's jobs share, or None if that would be a group too many."""
        if name not in self._names and not self._quota.admits(owner, most):
            if self._clock.now() - self._counted_at > RECOUNT_INTERVAL:
                self.recount()
            if not self._quota.admits(owner, most):
                return None
        return self._add(name, owner)

    def _add(self, name: str, owner: str) -> str:
        if name not in self._names:
            self._quota.add(owner)
        return self._names.setdefault(name, name)

    def recount(self) -> None:
        self._names: dict[str, str] = {}
        self._quota, self._counted_at = Quota(), self._clock.now()
        for job in self._fleet.jobs.values():
            if job.group:
                self._add(job.group, job.local.account)
