"""Re-reads each resource's credential as its owner, and warns before one runs out."""

import asyncio
from collections import defaultdict

from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.pacing import NEVER
from gridmanager.core.text import iso, plural, span
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import Fleet, Resource
from gridmanager.service.tasks import Rounds
from gridmanager.workers.limiter import Limiter

SHORTEST_TIMEOUT = 20.0  # Seconds. The child gives up on a file that hangs well before.
LONGEST_INTERVAL = 15.0  # Seconds between looks at a file.


class CredentialWatch:
    def __init__(self, runtime: Runtime, fleet: Fleet, listener: Listener) -> None:
        self._settings, self._calls, self._store = runtime.settings, runtime.calls, runtime.store
        self._announcer, self._tasks, self._clock = runtime.announcer, runtime.tasks, runtime.clock
        self._fleet, self._listener = fleet, listener
        self._new: defaultdict[str, list[Resource]] = defaultdict(list)  # By owner.
        # A new resource doesn't wait for the regular look at every owner's files.
        self._limiters = {is_new: Limiter(working=2, most=16, patience=1) for is_new in (True, False)}
        self._busy: set[tuple[str, bool]] = set()
        self._inspected_at: dict[Identity, float] = {}
        self._warned: set[Identity] = set()
        self._all_due = False
        self.rounds = Rounds(self._tasks, self._round)

    @property
    def interval(self) -> float:
        return min(self._settings().poll.interval, LONGEST_INTERVAL)

    def inspect_soon(self) -> None:
        """The regular look at all files. Other rounds look only at those of new resources."""
        self._all_due = True
        self.rounds.hurry()

    def add(self, resource: Resource) -> None:
        self._new[resource.identity.owner].append(resource)
        self.rounds.hurry()

    async def _round(self) -> float:
        for owner in [each for each in self._new if (each, True) not in self._busy]:
            self._start(owner, self._new.pop(owner), is_new=True)
        if self._all_due:
            self._all_due = False
            self._warn()
            for owner, resources in self._by_owner().items():
                if (owner, False) not in self._busy:
                    self._start(owner, resources, is_new=False)
        return NEVER

    def _start(self, owner: str, resources: list[Resource], is_new: bool) -> None:
        """Each owner has a call of their own, so a hung file system delays nobody else."""

        def ended(_: object) -> None:
            self._busy.remove((owner, is_new))
            if owner in self._new:
                self.rounds.hurry()

        self._busy.add((owner, is_new))
        self._tasks.spawn(self.inspect(owner, resources, is_new)).add_done_callback(ended)

    def _by_owner(self) -> dict[str, list[Resource]]:
        groups, resources = defaultdict(list), self._fleet.resources()
        for resource in resources:
            if resource.inspection is None or resource.identity.credential or resource.reason:
                groups[resource.identity.owner].append(resource)
        in_use = {each.identity for each in resources}
        self._warned &= in_use
        self._inspected_at = {each: at for each, at in self._inspected_at.items() if each in in_use}
        return groups

    async def inspect_all(self) -> None:
        await asyncio.gather(*(self.inspect(owner, resources) for owner, resources in self._by_owner().items()))

    async def inspect(self, owner: str, resources: list[Resource], is_urgent: bool = True) -> None:
        # Not all are reached if very many hang, so those that did last time come last, and take turns.
        resources = sorted(resources, key=lambda each: (_hung(each), self._inspected_at.get(each.identity, 0.0)))
        # A file that was good gets a moment to be so again: some frameworks rewrite theirs in place.
        patient = dict.fromkeys((each.identity for each in resources), False)
        patient |= {each.identity: True for each in resources if each.inspection is None or each.credential.is_usable}
        request = Inspect(list(patient), list(patient.values()))
        timeout = max(self._settings().poll.timeout, SHORTEST_TIMEOUT)
        found = await self._calls.children.call(request, owner, self._limiters[is_urgent], timeout, reuse="files")
        if isinstance(found, Failure):
            if found.cause not in (Cause.DENIED, Cause.TIMED_OUT):
                return
            if found.cause is Cause.TIMED_OUT:  # It may be one file's fault, so leave the others as they were.
                resources = [each for each in resources if each.inspection is None]
            found = [Inspection(f"the credential can't be checked: {found.reason}")] * len(patient)
        by_identity = dict(zip(patient, found, strict=False))
        self._inspected_at |= dict.fromkeys(by_identity, self._clock.now())
        for resource in resources:
            if inspection := by_identity.get(resource.identity):
                inspection = inspection.for_one_user() if resource.site.kind.needs_credential else inspection
                if inspection != resource.inspection:
                    self._listener.credential_inspected(resource, inspection)
                    self._warn_of_unusable(resource.identity, inspection)

    def _warn_of_unusable(self, identity: Identity, inspection: Inspection) -> None:
        """Once as it begins, however many sites the pair of files is for."""
        if not inspection.warning:
            self._warned.discard(identity)
        elif identity not in self._warned:
            self._warned.add(identity)
            message = f"Jobs of {identity.owner} name a token and a proxy, and go on with the one that is good."
            fields = {"owner": identity.owner, "credential": identity.credential, "reason": inspection.warning}
            self._announcer.say("credential_unusable", message, **fields)

    def _warn(self) -> None:
        now = self._clock.wall()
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


def _hung(resource: Resource) -> bool:
    return resource.inspection is not None and not resource.inspection.fingerprint
