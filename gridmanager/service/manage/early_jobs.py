"""Lets the jobs that are submitted during a long first read go to their sites before that is over.

Our own counts are partial until then. So the schedd counts the copies for us, by site and account but not by credential
or group. That may leave a job waiting for which there is room, and never sends one for which there is none.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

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


class _Room:
    """What one count leaves. Each job that is sent takes from it."""

    def __init__(self, copies: dict[str, Counter[tuple[str, Status | None]]], degraded: Collection[str]) -> None:
        self._copies, self._degraded = copies, degraded
        self._limits: dict[tuple[str, str | None], Limit] = {}

    def limits(self, resource: Resource) -> list[Limit]:
        site, account = resource.site, resource.identity.owner
        limits = [self._limits.setdefault((site.key, account), Limit(self._for_account(site, account), REASON))]
        if most := site.settings.submit.site_max_jobs:
            room = most - self._copies[site.key].total()
            limits.append(self._limits.setdefault((site.key, None), Limit(room, REASON)))
        return limits

    def _for_account(self, site: SiteState, account: str) -> int:
        submit, copies = site.settings.submit, self._copies[site.key]
        is_throttled = site.settings.quality.throttle and site.key in self._degraded
        if is_throttled or (submit.max_held and copies[account, Status.HELD] >= submit.max_held):
            return 0
        room = submit.max_jobs - sum(copies[account, status] for status in (*Status, None))
        return min(room, submit.max_idle - copies[account, Status.IDLE]) if submit.max_idle else room


class EarlyJobs(Listener):
    """Writes `Resource.early_limits`. `on_capacity` is told when they may have room."""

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
            resource.early_limits = resource.allowance = None
        self._resources, self._room = set(), None

    def _limit(self, resource: Resource) -> None:
        resource.early_limits = self._room.limits(resource) if self._room else [Limit(0, REASON)]
        resource.allowance = None

    async def _count(self, resources: set[Resource]) -> None:
        """If it fails, the jobs wait for the end of the read."""
        calls, request = self._runtime.calls, CountCopies(self._runtime.settings().our_jobs())
        found = await calls.ask_locally(request, calls.limiters.chores)
        if isinstance(found, Failure) or resources is not self._resources:
            return
        copies: dict[str, Counter[tuple[str, Status | None]]] = defaultdict(Counter)
        for each in found:
            with contextlib.suppress(MalformedError):
                copies[parse_resource(each.grid_resource).key][each.account, each.status] += each.number
        self._room = _Room(copies, last_known_as_degraded(self._runtime.store))
        for resource in resources:
            self._limit(resource)
            self._on_capacity(resource)
