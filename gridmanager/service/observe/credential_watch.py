"""Re-reads each resource's credential as its owner, and warns before one runs out."""

import asyncio
import time
from collections import defaultdict

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.text import iso, plural, span
from gridmanager.service.context import Context, Rounds, Signal
from gridmanager.service.state import health
from gridmanager.service.state.fleet import Resource
from gridmanager.workers.messages import Inspect

LONGEST_INTERVAL = 15.0  # Seconds between looks at a file.


class CredentialWatch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._busy: set[str] = set()
        self._due_at = 0.0
        self.inspected = Signal[Resource]()
        self.rounds = Rounds(context, self._round)
        context.resource_added.listen(self.rounds.hurry)

    async def _round(self) -> float:
        now = time.monotonic()
        everything = now >= self._due_at
        if everything:
            self._due_at = now + min(self._context.settings.poll.interval, LONGEST_INTERVAL)
            self._warn()
        for owner, resources in self._by_owner(everything).items():
            if owner not in self._busy:  # One owner's hung file system delays nobody else.
                self._busy.add(owner)
                self._context.spawn(self._inspect(owner, resources))
        return self._due_at - now

    def _by_owner(self, everything: bool) -> dict[str, list[Resource]]:
        groups = defaultdict(list)
        for resource in self._context.fleet.resources():
            if resource.inspection is None or (everything and (resource.identity.credential or resource.reason)):
                groups[resource.identity.owner].append(resource)
        return groups

    async def inspect_all(self) -> None:
        await asyncio.gather(*(self._inspect(owner, resources) for owner, resources in self._by_owner(True).items()))

    async def _inspect(self, owner: str, resources: list[Resource]) -> None:
        try:
            inspected = await self.inspect(owner, resources)
        finally:
            self._busy.discard(owner)
        if inspected and self._by_owner(everything=False):
            self.rounds.hurry()

    async def inspect(self, owner: str, resources: list[Resource]) -> bool:
        context = self._context
        # A file that was good gets a moment to be so again: some frameworks rewrite theirs in place.
        patient = {each.identity: each.inspection is None or each.has_credential for each in resources}
        request = Inspect(list(patient), list(patient.values()))
        timeout = context.settings.poll.timeout + 1
        found = await context.children.call(request, owner, context.lanes.chores, timeout, reuse="files")
        if isinstance(found, Failure):
            if found.cause not in (Cause.DENIED, Cause.TIMED_OUT):
                return False
            if found.cause is Cause.TIMED_OUT:  # It may be one file's fault, so leave the others as they were.
                resources = [each for each in resources if each.inspection is None]
            found = [Inspection(f"the credential can't be checked: {found.reason}")] * len(patient)
        by_identity = dict(zip(patient, found, strict=True))
        for resource in resources:
            if (inspection := by_identity[resource.identity]) != resource.inspection:
                resource.inspection = inspection
                health.review(context, resource)
                self.inspected(resource)
        return True

    def _warn(self) -> None:
        context, now = self._context, time.time()
        expiring: dict[tuple[Identity, float], int] = defaultdict(int)
        for resource in context.fleet.resources():
            expiry = resource.expiry
            if expiry and resource.jobs and 0 < expiry - now < context.settings.credentials.warn_before:
                expiring[resource.identity, expiry] += len(resource.jobs)
        for (identity, expiry), jobs in expiring.items():
            if context.is_news("expiring", f"{expiry} {identity.owner} {identity.credential}"):
                context.say(
                    "credential_expiring",
                    f"A credential with {plural(jobs, 'job')} expires in {span(expiry - now)}. Renew it in place.",
                    owner=identity.owner,
                    credential=identity.credential,
                    expires=iso(expiry),
                    jobs=jobs,
                )
        for key in [key for key in context.store.facts("expiring") if float(key.partition(" ")[0]) < now]:
            context.store.drop_fact("expiring", key)
