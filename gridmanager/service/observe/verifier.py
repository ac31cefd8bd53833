"""Asks one site whether it accepts each resource's credential.

A poll uses one credential, and a good poll doesn't prove that even that one could submit.
"""

import asyncio
import math
import time

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.pacing import backoff
from gridmanager.service.context import Context, Signal
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.state import health
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.workers.messages import Ping

MOST_VERIFYING = 4  # At one site, so that a frozen one with many credentials leaves room for the others.


class Verifier:
    def __init__(self, context: Context, site: SiteState, credentials: CredentialWatch) -> None:
        self._context, self._site, self._credentials = context, site, credentials
        self._verifying: set[Resource] = set()
        self.finished = Signal[None]()
        self.unreachable = Signal[None]()

    @property
    def busy(self) -> bool:
        return bool(self._verifying)

    def start_due(self, now: float) -> float:
        """Returns when the next falls due."""
        for resource in self._unverified(now)[: max(MOST_VERIFYING - len(self._verifying), 0)]:
            self._verifying.add(resource)
            self._context.spawn(self._verify(resource))
        waiting = (each.verify_at for each in self._site.resources.values() if each not in self._verifying)
        return min((at for at in waiting if at and at > now), default=math.inf)

    async def verify_all(self) -> None:
        await asyncio.gather(*map(self._verify, self._unverified(math.inf)))

    async def is_to_blame(self, speaker: Resource, failure: Failure) -> bool:
        """Whether a poll failed because of the credential that it used."""
        if failure.cause is Cause.DENIED:
            return await self._refused(speaker, failure)
        if speaker.identity.credential:  # The bindings may hang on a file that has gone bad since it was inspected.
            await self._credentials.inspect(speaker.identity.owner, [speaker])
        return not speaker.has_credential

    def _question(self, resource: Resource) -> Ping:
        return Ping(resource.target, write=self._context.managing or resource.identity.credential is not None)

    def _unverified(self, now: float) -> list[Resource]:
        return [
            each
            for each in self._site.resources.values()
            if each.inspection and each.has_credential and each not in self._verifying
            if (each.verify_at <= now if each.verify_at else each.verified != each.inspection.fingerprint)
        ]

    async def _verify(self, resource: Resource) -> None:
        context = self._context
        self._verifying.add(resource)
        try:
            fingerprint = resource.inspection.fingerprint if resource.inspection else ""
            result = await context.ask(resource, self._question(resource), context.lanes.checks)
            if not isinstance(result, Failure):
                resource.verified, resource.refusal, resource.refusals, resource.verify_at = fingerprint, None, 0, None
                health.review(context, resource)
            elif result.cause is not Cause.DENIED or not await self._refused(resource, result):
                resource.verify_at = time.monotonic() + self._site.settings.ping.interval
                if not result.local:
                    self.unreachable(None)
        finally:
            self._verifying.discard(resource)
            self.finished(None)

    async def _refused(self, resource: Resource, failure: Failure) -> bool:
        """Whether the refusal stands. A token caught mid-rewrite and a dying schedd look the same at first."""
        context = self._context
        if failure.local or not resource.refusal:
            await self._credentials.inspect(resource.identity.owner, [resource])
            if not resource.has_credential:
                return True
            again = await context.ask(resource, self._question(resource), context.lanes.pings)
            if not isinstance(again, Failure) or again.cause is not Cause.DENIED or again.local:
                return False
            failure = again
        ping = self._site.settings.ping
        resource.refusal, resource.refusals = f"the site refuses it: {failure.reason}", resource.refusals + 1
        resource.verify_at = time.monotonic() + backoff(ping.interval, resource.refusals, ping.max_interval)
        health.review(context, resource)
        return True
