"""Makes calls in children, as the right account and with the right deadline."""

from pkgutil import resolve_name
from typing import TypeVar

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.requests import Request
from gridmanager.service.limiters import Limiters
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.fleet import Resource
from gridmanager.workers.children import Children, Session
from gridmanager.workers.limiter import Limiter

T = TypeVar("T")

LOCAL_TIMEOUT = 120.0  # Seconds for a call whose work grows with the local queue, at the least.


def turn_of(resource: Resource) -> str:
    """Whose turn a question takes. One to a site that owners share must not wait behind one owner's other sites."""
    return resource.site.key if len(resource.site.submitters) > 1 else resource.identity.owner


class Calls:
    def __init__(self, children: Children, settings: CurrentSettings) -> None:
        self.children, self.limiters = children, Limiters()
        self._settings = settings

    @property
    def local_timeout(self) -> float:
        return max(self._settings().poll.timeout, LOCAL_TIMEOUT)

    async def ask(
        self, resource: Resource, request: Request[T], limiter: Limiter, reuse: str | None = None
    ) -> T | Failure:
        """One question to a site, as the resource's owner."""
        timeout = resource.site.settings.poll.timeout
        async with limiter.acquire(turn_of(resource)):
            return await self.children.call(request, resource.identity.owner, None, timeout, reuse)

    async def ask_in_shared_child(self, resource: Resource, request: Request[T]) -> T | Failure:
        """That child has a security session with the site already. Conclude nothing from its failure alone."""
        child = self.limiters.shared_child(resource)
        return await self.ask(resource, request, child.limiter, child.name)

    async def ask_in_own_child(self, resource: Resource, request: Request[T], limiter: Limiter) -> T | Failure:
        """In the one that has lately acted for the resource. If its old session may be to blame, a new one is asked."""
        timeout = resource.site.settings.poll.timeout
        async with limiter.acquire(turn_of(resource)), self.own_child(resource) as session:
            found = await session.call(request, timeout)
            if isinstance(found, Failure) and await session.discard() and found.cause is not Cause.TIMED_OUT:
                return await session.call(request, timeout)
            return found

    def own_child(self, resource: Resource) -> Session:
        """A child keeps its security sessions, so one that writes serves a single credential at a single site."""
        fingerprint = resource.inspection.fingerprint if resource.inspection else ""
        return self.children.session(resource.identity.owner, f"{resource.key} {fingerprint}")

    async def heartbeat(self, resource: Resource) -> bool:
        return bool(await resolve_name(resource.site.kind.heartbeat or "")(resource.target))

    async def ask_locally(self, request: Request[T], limiter: Limiter) -> T | Failure:
        return await self.children.call(request, None, limiter, self.local_timeout)
