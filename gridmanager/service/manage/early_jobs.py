"""Lets the jobs that are submitted during a long first read go to their sites before that is over.

Our own counts are partial until then. So the schedd counts the copies for us, by site and account but not by credential
or group. That may leave a job waiting for which there is room. A copy counts at the site that its job now names.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import TypeAlias

from gridmanager.access_point.requests import CountCopies
from gridmanager.core.admission import Limit
from gridmanager.core.failures import Failure
from gridmanager.core.ids import MalformedError
from gridmanager.core.jobs import Status
from gridmanager.drivers import parse_resource
from gridmanager.service.listeners import Listener
from gridmanager.service.quality.judge import last_known_as_degraded
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob

REASON = "waiting until the local queue has been read"
_ANYWHERE = ""

Counts: TypeAlias = Counter[tuple[str, str, Status | None]]  # By a site's key, an account and a status.


class _Room:
    """What one count leaves. Each job that is sent takes from it."""

    def __init__(self, copies: Counts, degraded: Collection[str]) -> None:
        self._copies, self._degraded = copies, degraded
        self._limits: dict[tuple[str, str], Limit] = {}

    def limit(self, site: SiteState, account: str) -> Limit:
        return self._limits.setdefault((site.key, account), Limit(self._room(site, account), REASON))

    def _room(self, site: SiteState, account: str) -> int:
        """A fair share of `site_max_jobs` would take the other owners' waiting jobs, which are still unread."""

        def count(*statuses: Status | None) -> int:
            return sum(self._copies[key, account, each] for key in (site.key, _ANYWHERE) for each in statuses)

        submit, is_throttled = site.settings.submit, site.settings.quality.throttle and site.key in self._degraded
        if is_throttled or submit.site_max_jobs or (submit.max_held and count(Status.HELD) >= submit.max_held):
            return 0
        room = submit.max_jobs - count(*Status, None)
        return min(room, submit.max_idle - count(Status.IDLE)) if submit.max_idle else room


class EarlyJobs(Listener):
    """Writes `Resource.early_limit`. `on_capacity` is told when they may have room."""

    def __init__(self, runtime: Runtime, fleet: Fleet, on_capacity: Callable[[Resource], None]) -> None:
        self._runtime, self._fleet, self._on_capacity = runtime, fleet, on_capacity
        self._resources: set[Resource] = set()  # Those of this attempt at the read.
        self._room: _Room | None = None

    def jobs_came_early(self, jobs: Collection[TrackedJob]) -> None:
        if not self._resources:
            self._runtime.tasks.spawn(self._count(self._resources))
        for resource in {job.resource for job in jobs} - self._resources:
            self._resources.add(resource)
            self._limit(resource)

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        self.local_changed()

    def local_changed(self) -> None:
        """The read is over, or has failed."""
        for resource in self._resources:
            resource.early_limit = resource.allowance = None
        self._resources, self._room = set(), None

    def _limit(self, resource: Resource) -> None:
        room = self._room
        resource.early_limit = room.limit(resource.site, resource.identity.owner) if room else Limit(0, REASON)
        resource.allowance = None

    async def _count(self, resources: set[Resource]) -> None:
        """If it fails, the jobs wait for the end of the read."""
        calls, request = self._runtime.calls, CountCopies(self._runtime.settings().our_jobs())
        copies: Counts = Counter()
        for resource in self._fleet.resources():  # An earlier attempt at the read may have left a batch on its way.
            copies[resource.site.key, resource.identity.owner, Status.IDLE] += len(resource.work.submitting)
        found = await calls.ask_locally(request, calls.limiters.chores)
        if isinstance(found, Failure) or resources is not self._resources:
            return
        for each in found:
            with contextlib.suppress(MalformedError):
                site = parse_resource(each.grid_resource).key if each.grid_resource else _ANYWHERE
                copies[site, each.account, each.status] += each.number
        self._room = _Room(copies, last_known_as_degraded(self._runtime.store))
        for resource in resources:
            self._limit(resource)
            self._on_capacity(resource)
