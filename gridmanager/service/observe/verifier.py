"""Asks one site whether it accepts each resource's credential.

A poll uses one credential, and a good poll doesn't prove that even that one could submit.
"""

import asyncio
import time

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.pacing import NEVER
from gridmanager.drivers.requests import Ping
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.state.health import HealthReporter
from gridmanager.workers.children import Lane

MOST_VERIFYING = 4  # At one site, so that a frozen one with many credentials leaves room for the others.


class Verifier:
    def __init__(
        self, site: SiteState, client: SiteClient, mode: Mode, credentials: CredentialWatch, reporter: HealthReporter
    ) -> None:
        self._site, self._client, self._mode = site, client, mode
        self._credentials, self._reporter = credentials, reporter
        self._verifying: set[Resource] = set()

    def _due_at(self) -> dict[Resource, float]:
        waiting = (each for each in self._site.resources.values() if each not in self._verifying)
        return {each: each.verification.due_at(each.inspection) for each in waiting}

    def take_due(self, now: float) -> list[Resource]:
        """The caller must `verify` each."""
        due = [each for each, at in self._due_at().items() if at <= now]
        del due[max(MOST_VERIFYING - len(self._verifying), 0) :]
        self._verifying.update(due)
        return due

    def next_due(self, now: float) -> float:
        return min((at for at in self._due_at().values() if at > now), default=NEVER)

    async def verify_all(self) -> None:
        await asyncio.gather(*(self.verify(each) for each, at in self._due_at().items() if at < NEVER))

    async def is_to_blame(self, resource: Resource, failure: Failure) -> bool:
        """Whether a poll failed because of the credential that it used."""
        if failure.cause is Cause.DENIED:
            refused = resource.verification.reads_refused = await self._refused(resource, failure)
            return refused
        if not (resource.identity.credential and resource.has_credential):
            return False
        # A call may hang on a file that has gone bad since it was inspected.
        await self._credentials.inspect(resource.identity.owner, [resource])
        return not resource.has_credential

    async def _ask(self, resource: Resource, lane: Lane) -> Failure | None:
        write = self._mode.managing or resource.identity.credential is not None
        return await self._client.ask(resource, Ping(resource.target, write), lane)

    async def verify(self, resource: Resource) -> None:
        self._verifying.add(resource)
        try:
            fingerprint = resource.inspection.fingerprint if resource.inspection else ""
            if not (failure := await self._ask(resource, self._client.lanes.checks)):
                resource.verification.accept(fingerprint)
                self._reporter.review(resource)
            elif failure.cause is not Cause.DENIED or not await self._refused(resource, failure):
                resource.verification.ask_again(time.monotonic() + self._site.settings.ping.interval)
                resource.verification.distrusts = failure.cause is Cause.UNTRUSTED
                if not failure.local:
                    self._site.health.call_failed()
        finally:
            self._verifying.discard(resource)

    async def _refused(self, resource: Resource, failure: Failure) -> bool:
        """Whether the refusal stands. A token caught mid-rewrite and a dying site look the same at first."""
        if failure.local or not resource.verification.refusal:
            await self._credentials.inspect(resource.identity.owner, [resource])
            if not resource.has_credential:
                return True
            again = await self._ask(resource, self._client.lanes.pings)
            # Here, a file can be bad for a moment. An owner whom we can't serve stays so.
            if not again or again.cause is not Cause.DENIED or (again.local and resource.identity.credential):
                return False
            failure = again
        ping = self._site.settings.ping
        now = time.monotonic()
        resource.verification.refuse(failure.reason, now, ping.interval, ping.max_interval, by_site=not failure.local)
        self._reporter.review(resource)
        return True
