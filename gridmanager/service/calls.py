"""Makes calls in children, as the right account and with the right deadline."""

from typing import TypeVar

from gridmanager.core.failures import Failure
from gridmanager.core.requests import Request
from gridmanager.service.lanes import Lanes
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.fleet import Resource
from gridmanager.workers.children import Children, Lane

T = TypeVar("T")

LOCAL_TIMEOUT = 120.0  # Seconds for a call whose work grows with the local queue, at the least.


class Calls:
    def __init__(self, children: Children, settings: CurrentSettings) -> None:
        self.children, self.lanes = children, Lanes()
        self._settings = settings

    @property
    def local_timeout(self) -> float:
        return max(self._settings().poll.timeout, LOCAL_TIMEOUT)

    async def ask(
        self, resource: Resource, request: Request[T], lane: Lane | None, reuse: str | None = None
    ) -> T | Failure:
        """One question to a site, as the resource's owner."""
        timeout = resource.site.settings.poll.timeout
        return await self.children.call(request, resource.identity.owner, lane, timeout, reuse)

    async def ask_locally(self, request: Request[T], lane: Lane) -> T | Failure:
        return await self.children.call(request, None, lane, self.local_timeout)
