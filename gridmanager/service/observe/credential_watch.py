"""Re-reads each resource's credential as its owner, and warns before one runs out."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.pacing import NEVER
from gridmanager.core.text import iso, plural, span
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.facts import Facts, is_news
from gridmanager.service.state.fleet import Fleet, Resource
from gridmanager.service.tasks import Rounds, Tasks

LONGEST_INTERVAL = 15.0  # Seconds between looks at a file.


class CredentialWatch:
    def __init__(
        self,
        fleet: Fleet,
        settings: CurrentSettings,
        calls: Calls,
        store: Facts,
        announcer: Announcer,
        tasks: Tasks,
        on_change: Callable[[Resource], None],
    ) -> None:
        self._fleet, self._settings, self._calls, self._store = fleet, settings, calls, store
        self._announcer, self._tasks, self._on_change = announcer, tasks, on_change
        self._busy: set[str] = set()
        self._warned: set[Identity] = set()
        self._all_due = True
        self.rounds = Rounds(tasks, self._round)

    @property
    def interval(self) -> float:
        return min(self._settings().poll.interval, LONGEST_INTERVAL)

    def inspect_soon(self) -> None:
        """The regular look at all files. Other rounds look only at those of new resources."""
        self._all_due = True
        self.rounds.hurry()

    async def _round(self) -> float:
        everything, self._all_due = self._all_due, False
        if everything:
            self._warn()
        for owner, resources in self._by_owner(everything).items():
            if owner not in self._busy:  # One owner's hung file system delays nobody else.
                self._busy.add(owner)
                self._tasks.spawn(self._inspect(owner, resources))
        return NEVER

    def _by_owner(self, everything: bool) -> dict[str, list[Resource]]:
        groups = defaultdict(list)
        for resource in self._fleet.resources():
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
        # A file that was good gets a moment to be so again: some frameworks rewrite theirs in place.
        patient = dict.fromkeys((each.identity for each in resources), False)
        patient |= {each.identity: True for each in resources if each.inspection is None or each.has_credential}
        request = Inspect(list(patient), list(patient.values()))
        timeout = self._settings().poll.timeout + 1
        found = await self._calls.children.call(request, owner, self._calls.lanes.chores, timeout, reuse="files")
        if isinstance(found, Failure):
            if found.cause not in (Cause.DENIED, Cause.TIMED_OUT):
                return False
            if found.cause is Cause.TIMED_OUT:  # It may be one file's fault, so leave the others as they were.
                resources = [each for each in resources if each.inspection is None]
            found = [Inspection(f"the credential can't be checked: {found.reason}")] * len(patient)
        by_identity = dict(zip(patient, found, strict=True))
        for resource in resources:
            inspection = by_identity[resource.identity]
            inspection = inspection.for_one_user() if resource.site.kind.view_of else inspection
            if inspection != resource.inspection:
                resource.inspection = inspection
                self._on_change(resource)
                self._warn_of_unusable(resource.identity, inspection)
        return True

    def _warn_of_unusable(self, identity: Identity, inspection: Inspection) -> None:
        """Once for each spell, however many sites the pair of files is for."""
        if not inspection.warning:
            self._warned.discard(identity)
        elif identity not in self._warned:
            self._warned = {each.identity for each in self._fleet.resources()} & self._warned | {identity}
            message = f"Jobs of {identity.owner} name a token and a proxy, and go on with the one that is good."
            fields = {"owner": identity.owner, "credential": identity.credential, "reason": inspection.warning}
            self._announcer.say("credential_unusable", message, **fields)

    def _warn(self) -> None:
        now = time.time()
        expiring: dict[tuple[Identity, float], int] = defaultdict(int)
        for resource in self._fleet.resources():
            expiry = resource.expiry
            if expiry and resource.jobs and 0 < expiry - now < self._settings().credentials.warn_before:
                expiring[resource.identity, expiry] += len(resource.jobs)
        for (identity, expiry), jobs in expiring.items():
            if is_news(self._store, "expiring", f"{expiry} {identity.owner} {identity.credential}"):
                self._announcer.say(
                    "credential_expiring",
                    f"A credential with {plural(jobs, 'job')} expires in {span(expiry - now)}. Renew it in place.",
                    owner=identity.owner,
                    credential=identity.credential,
                    expires=iso(expiry),
                    jobs=jobs,
                )
        for key in [key for key in self._store.facts("expiring") if float(key.partition(" ")[0]) < now]:
            self._store.drop_fact("expiring", key)
