"""Finds one site's address, and whether the site is alive."""

import random
import time

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.ids import Site
from gridmanager.core.polling import PollSchedule
from gridmanager.drivers import GRID_TYPES
from gridmanager.drivers.requests import Ping
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.state.health import HealthReporter


class Pinger:
    def __init__(
        self, site: SiteState, schedule: PollSchedule, client: SiteClient, store: Facts, reporter: HealthReporter
    ) -> None:
        self._site, self._client, self._store, self._reporter = site, client, store, reporter
        self._schedule = schedule

    async def ping(self) -> None:
        site, health = self._site, self._site.health
        usable = [each for each in site.resources.values() if each.has_credential]
        distrustful = next((each for each in usable if each.verification.distrusts), None)
        if (resource := distrustful or site.polling_resource() or next(iter(usable), None)) is None:
            return
        was_down, old_address, asked_at = health.outage is not None, health.address, time.monotonic()
        if failure := await self._reach(resource):
            ping = site.settings.ping
            health.ping_failed(failure, asked_at, time.monotonic(), ping.interval, ping.max_interval, random.random())
            if failure.cause is Cause.DENIED and not failure.local:
                self._directory_refuses(resource, failure)
            else:
                self._client.knocker.await_return()
        else:
            resource.verification.distrusts = False
            health.ping_answered()
            if was_down or health.address != old_address:
                self._schedule.poll_by(0.0)
        self._reporter.review_site(site)

    def _directory_refuses(self, resource: Resource, failure: Failure) -> None:
        site, verification = self._site, resource.verification
        verification.refuse(failure.reason, time.monotonic(), site.settings.ping.interval, site.settings.ping.interval)
        verification.reads_refused, verification.distrusts = True, False
        if site.polling_resource():  # It may take another credential.
            site.health.call_failed()

    async def _reach(self, resource: Resource) -> Failure | None:
        """Tries the address that worked before the directory, which may be down while the site is up."""
        health, asked_at = self._site.health, time.monotonic()
        failure = None
        if health.address and not (failure := await self._ping_once(resource)):
            return None
        lanes = self._client.lanes
        found = await self._client.locate(resource, lanes.lookups if failure else lanes.pings)
        found = found or self._site.key
        if not isinstance(found, Failure) and found != health.address:
            health.moved(found)
            self._client.knocker.reset()
            self._store.set_fact("address", self._site.key, found)
            failure = await self._ping_once(resource)
        if failure and health.is_only_busy(failure, asked_at):
            return None
        return _likeliest(self._site.name, failure, found) if isinstance(found, Failure) else failure

    async def _ping_once(self, resource: Resource) -> Failure | None:
        request = Ping(resource.target, write=resource.verification.distrusts and resource.has_credential)
        failure = await self._client.ask(resource, request, self._client.lanes.pings)
        if failure and failure.cause is Cause.DENIED and not failure.local:
            # It is alive, unless this is another site at a stale address, which the directory will tell.
            found = await self._client.locate(resource, self._client.lanes.pings)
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
