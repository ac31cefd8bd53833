"""Notices renewed proxies at sites that take no credential, where one resource's jobs can each have their own."""

from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import Failure
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource, SiteState

REST_PER_FILE = 0.05  # Seconds. The 10,000 pilots of a full CE are looked at every 8 minutes.


class ProxyWatch(Listener):
    def __init__(self, runtime: Runtime, listener: Listener) -> None:
        self._clock, self._calls, self._tasks, self._listener = runtime.clock, runtime.calls, runtime.tasks, listener
        self._due_at: dict[Resource, float] = {}
        self._asking: set[Resource] = set()

    def resource_forgotten(self, resource: Resource) -> None:
        self._due_at.pop(resource, None)

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        for resource in () if failure or site.kind.takes_credentials else site.resources.values():
            if resource not in self._asking and self._due_at.get(resource, 0.0) <= self._clock.now():
                paths = {job.local.proxy for job in resource.jobs.values() if job.remote_id and job.local.proxy}
                self._due_at[resource] = self._clock.now() + REST_PER_FILE * len(paths)
                if paths or resource.proxies:
                    self._asking.add(resource)
                    self._tasks.spawn(self._inspect(resource, sorted(paths)))

    async def _inspect(self, resource: Resource, paths: list[str]) -> None:
        """A file that is no good is not sent. The job goes on with the one that it has."""
        calls, owner = self._calls, resource.identity.owner
        request = Inspect([Identity(owner, proxy=path) for path in paths], [False] * len(paths))
        try:
            found = await calls.children.call(request, owner, calls.limiters.checks, calls.local_timeout, "files")
        finally:
            self._asking.remove(resource)
        if isinstance(found, Failure):
            return
        pairs, before = zip(paths, found, strict=False), resource.proxies
        now = resource.proxies = {
            path: each.proxy_expiry for path, each in pairs if each.proxy_expiry and not each.problem
        }
        jobs = resource.jobs.values()
        self._listener.jobs_changed([job for job in jobs if now.get(job.local.proxy) != before.get(job.local.proxy)])
