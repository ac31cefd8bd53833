"""Removes copies that no job wants, such as those that a forced move or `abandon` left at a site that was down."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from gridmanager.core.failures import Failure, is_outage
from gridmanager.core.health import Health
from gridmanager.core.ids import job_of
from gridmanager.core.jobs import DONE
from gridmanager.drivers.requests import Discard
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob

_FACT = "leftover"
WAITED_FOR = 7 * 86400.0  # Seconds. A copy that returns later than this is reported as an orphan.


class StaleCopies:
    def __init__(self, runtime: Runtime, fleet: Fleet, local: LocalQueue, mode: Mode) -> None:
        self._calls, self._store, self._announcer = runtime.calls, runtime.store, runtime.announcer
        self._clock, self._fleet, self._local, self._mode = runtime.clock, fleet, local, mode
        self._stored: defaultdict[str, dict[str, str]] = defaultdict(dict)  # By resource, until that is known again.
        for key, global_id in self._store.facts(_FACT).items():
            remote_id, _, resource_key = key.partition(" ")
            self._stored[resource_key][remote_id] = global_id
        self._denied_since: dict[str, float] = {}

    @property
    def is_manager(self) -> bool:
        """Also in the first moments, before manage mode has made sure that it may act."""
        return self._mode.managing

    @property
    def may_remove(self) -> bool:
        return self._mode.may_act

    async def remember(self, jobs: Iterable[TrackedJob]) -> bool:
        """Lists their remote copies for removal, durably, before the jobs let go of them."""
        return await self.remember_copies((job, job.remote_id) for job in jobs)

    async def remember_copies(self, pairs: Iterable[tuple[TrackedJob, str | None]]) -> bool:
        copies = [(job, remote_id) for job, remote_id in pairs if remote_id]
        for job, remote_id in copies:
            self._list(job.resource, remote_id, job.local.global_id)
        return not copies or await self._store.flush()

    async def cancel(self, resource: Resource, copies: dict[str, str]) -> None:
        """Takes global ids by remote id. What the site doesn't remove now stays listed."""
        for remote_id, global_id in copies.items():
            self._list(resource, remote_id, global_id)
        await self.sweep(resource, copies)

    def _list(self, resource: Resource, remote_id: str, global_id: str) -> None:
        resource.stale_copies[remote_id] = global_id
        self._store.set_fact(_FACT, _key(resource, remote_id), global_id)

    def recall(self, resource: Resource) -> None:
        """Takes up what an earlier run listed for this resource."""
        resource.stale_copies |= self._stored.pop(resource.key, {})

    async def discard(self, resource: Resource, copies: dict[str, str | None], reason: str) -> list[str]:
        """Takes global ids by remote id, and returns the remote ids that are gone now."""
        if not copies or resource.health is not Health.UP or not self.may_remove:
            return []
        request = Discard(resource.target, sorted(resource.submitters), copies, reason)
        gone = await self._calls.ask(resource, request, self._calls.limiters.actions)
        problem = None
        if isinstance(gone, Failure):
            problem, gone = None if is_outage(gone) else gone.reason, []
        elif len(gone) < len(copies):
            problem = "the site refused; the credential may now map to another account"
        resource.site.removed(gone)
        step = f"remove unwanted copies of {resource.identity.owner} at {resource.site.name.schedd}"
        self._announcer.chore_done(step, problem, "They may still run there.")
        return gone

    async def sweep(self, resource: Resource, shown: Collection[str]) -> None:
        """`shown` are in the last poll. Where a site may deny having a copy, one that isn't is waited for."""
        copies, now = dict(resource.stale_copies), self._clock.now()
        for remote_id in () if resource.site.kind.proves_absence else copies.keys() - shown:
            del copies[remote_id]
            if now - self._denied_since.setdefault(_key(resource, remote_id), now) > WAITED_FOR:
                self._forget(resource, remote_id)
        if not self.may_remove or not copies:
            return
        jobs = map(self._fleet.job_behind, copies.values())
        if not await self._local.read([job.local.id for job in jobs if job]):
            return
        unwanted: dict[str, str | None] = {
            remote_id: global_id
            for remote_id, global_id in copies.items()
            if not _may_want(self._fleet.job_behind(global_id), resource, remote_id)
        }
        for remote_id in await self.discard(resource, unwanted, "its job has moved on"):
            job = job_of(copies[remote_id])
            self._forget(resource, remote_id)
            message = "The copy that was left at the site is gone."
            self._announcer.say_of_resource(resource, "copy_removed", message, job=job, remote_id=remote_id)

    def give_up(self, site: SiteState) -> None:
        for resource in site.resources.values():
            for remote_id in list(resource.stale_copies):
                self._forget(resource, remote_id)

    def _forget(self, resource: Resource, remote_id: str) -> None:
        resource.stale_copies.pop(remote_id, None)
        self._denied_since.pop(_key(resource, remote_id), None)
        self._store.drop_fact(_FACT, _key(resource, remote_id))


def _key(resource: Resource, remote_id: str) -> str:
    return f"{remote_id} {resource.key}"


def _may_want(job: TrackedJob | None, resource: Resource, remote_id: str) -> bool:
    """A copy is listed before its job lets go of it, and the move may have been dropped since."""
    if job is None or job.local.managed == DONE or job.resource.site is not resource.site:
        return False
    return job.busy or job.remote_id == remote_id
