"""Finds one site's address, and whether the site is alive."""

import random
import time

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.ids import Site
from gridmanager.drivers import GRID_TYPES
from gridmanager.service.calls import Calls
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.state.health import HealthReporter
from gridmanager.workers.messages import Locate, Ping


class Pinger:
    def __init__(self, site: SiteState, calls: Calls, store: Facts, reporter: HealthReporter) -> None:
        self._site, self._calls, self._store, self._reporter = site, calls, store, reporter

    async def ping(self) -> bool:
        """Returns whether the site has come back or moved, which calls for a poll."""
        site, health = self._site, self._site.health
        usable = (each for each in site.resources.values() if each.has_credential)
        if (resource := site.polling_resource() or next(usable, None)) is None:
            return False
        was_down, old_address = health.outage is not None, health.address
        if failure := await self._reach(resource):
            settings = site.settings.ping
            health.ping_failed(failure, time.monotonic(), settings.interval, settings.max_interval, random.random())
        else:
            health.ping_answered()
        self._reporter.review_site(site)
        return failure is None and (was_down or health.address != old_address)

    async def _reach(self, resource: Resource) -> Failure | None:
        """Tries the address that worked before the directory, which may be down while the site is up."""
        health, asked_at = self._site.health, time.monotonic()
        failure = None
        if health.address and not (failure := await self._ping_once(resource)):
            return None
        found = await self._locate(resource)
        if not isinstance(found, Failure) and found != health.address:
            health.moved(found)
            self._store.set_fact("address", self._site.key, found)
            failure = await self._ping_once(resource)
        if failure and health.is_only_busy(failure, asked_at):
            return None
        return _likeliest(self._site.name, failure, found) if isinstance(found, Failure) else failure

    async def _locate(self, resource: Resource) -> str | Failure:
        return await self._calls.ask(resource, Locate(resource.target), self._calls.lanes.pings)

    async def _ping_once(self, resource: Resource) -> Failure | None:
        failure = await self._calls.ask(resource, Ping(resource.target), self._calls.lanes.pings)
        if failure and failure.cause is Cause.DENIED and not failure.local:
            # It is alive, unless this is another site at a stale address, which the directory will tell.
            found = await self._locate(resource)
            if isinstance(found, Failure) or found == self._site.health.address:
                return None
        return failure


def _likeliest(site: Site, direct: Failure | None, directory: Failure) -> Failure:
    """The cause to report when the site's last address fails, or there is none, and its directory gives no other."""
    if directory.cause is Cause.NOT_LISTED or directory.local:
        return directory
    if directory.cause is Cause.TIMED_OUT:
        name = GRID_TYPES[site.grid_type].directory
        directory = Failure(Cause.NO_DIRECTORY, f"its {name} does not answer ({directory.reason})")
    return Failure(direct.cause, f"{direct.reason}, and {directory.reason}") if direct else directory
