"""The credentials that jobs name for one site: what the site makes of each, and which one a shared call uses."""

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.fairness import FairQueue
from gridmanager.core.health import Health
from gridmanager.core.pacing import NEVER, backoff
from gridmanager.core.site.reachability import Reachability

AT_ONCE = (3, 4)  # Verifications for one owner and for all, so that a frozen site leaves room for the others.

_Rank: TypeAlias = tuple[bool, float, float, bool]


@dataclass(slots=True, eq=False)
class Credential:
    """`view` is the poll that it can make, if any. `accepted` is the fingerprint of the last that the site took.

    A view is what the owner's file claims, so it proves nothing unless it is also the `accepted_view`.

    A site may let anyone read, so queries go on until they are refused themselves. For the same reason, only a ping
    that presents the credential shows whether a certificate that it `distrusts` has been mended.
    """

    identity: Identity
    inspection: Inspection | None = None
    view: str | None = None
    accepted: str | None = None
    accepted_view: str | None = None
    refusal: str | None = None
    trouble: Failure | None = None  # Of calls with it, which fail while those of other owners don't.
    failures: int = 0  # Of verifications, in a row.
    again_at: float | None = None
    failed_at: float = -NEVER
    reads_refused: bool = False
    distrusts: bool = False

    @property
    def owner(self) -> str:
        return self.identity.owner

    @property
    def is_usable(self) -> bool:
        return self.inspection is not None and self.inspection.problem is None

    @property
    def can_read(self) -> bool:
        return self.view is not None and not self.reads_refused

    @property
    def due_at(self) -> float:
        """When the site is next to be asked about it."""
        if self.inspection is None or self.inspection.problem:
            return NEVER
        if self.again_at is not None:
            return self.again_at
        return NEVER if self.accepted == self.inspection.fingerprint else 0.0

    def accept(self, fingerprint: str, view: str) -> None:
        self.accepted_view = view
        self.accepted, self.refusal, self.trouble, self.failures, self.again_at = fingerprint, None, None, 0, None
        self.reads_refused, self.distrusts, self.failed_at = False, False, -NEVER

    def refuse(self, reason: str, now: float, first: float, longest: float, by_site: bool = True) -> None:
        self.refusal = f"the site refuses it: {reason}" if by_site else reason
        if by_site:  # It has answered, so whatever kept the calls from it is over.
            self.trouble = None
        self.back_off(now, first, longest)

    def back_off(self, now: float, first: float, longest: float) -> None:
        self.failures += 1
        self.again_at = now + backoff(first, self.failures, longest)

    def replace(self, inspection: Inspection, view: str | None, now: float) -> None:
        """A new credential need not sit out the old one's back-off."""
        self.inspection, self.view, self.reads_refused = inspection, view, False
        if self.again_at is not None:
            self.again_at = now


def judge(credential: Credential, site: Reachability) -> tuple[Health, str | None]:
    """A resource's health, and the reason to give."""
    inspection = credential.inspection
    if inspection and inspection.problem:
        return Health.DENIED, inspection.problem
    if outage := outage_of(credential, site):
        return Health.DOWN, outage.reason
    if credential.refusal:
        return Health.DENIED, credential.refusal
    trouble = credential.trouble
    reason = f"calls with its credential fail, while the site answers others: {trouble.reason}" if trouble else None
    if site.reached and credential.accepted is not None:
        if site.poll_failure:
            return Health.UP, f"polls fail: {site.poll_failure.reason}"
        return Health.UP, reason or (inspection.warning if inspection else None)
    return Health.UNKNOWN, reason


def outage_of(credential: Credential, site: Reachability) -> Failure | None:
    """A site whose certificate we can't verify is down only for those who need that."""
    trouble = credential.trouble
    return site.outage or (trouble if trouble and trouble.cause is Cause.UNTRUSTED else None)


class Credentials:
    """An owner can bring thousands, so a change to one takes no pass over the others. Call `changed` after each."""

    def __init__(self) -> None:
        self.to_verify: FairQueue[Credential] = FairQueue(*AT_ONCE)
        self._all: dict[Credential, str | None] = {}  # With the view under which it is listed.
        self._views: dict[str, dict[str, dict[Credential, None]]] = {}  # By view, and then by owner.
        self._readers: dict[str | None, tuple[_Rank, Credential] | None] = {}  # A cache.
        self._owner_failed_at: dict[str, float] = {}
        self._later: list[tuple[float, int, Credential]] = []  # A heap. Entries may be out of date.
        self._numbers = itertools.count()
        self._first_owner: str | None = None
        self.is_shared = False  # Whether it has ever had a second owner, whose copies may still be there.

    def __iter__(self) -> Iterator[Credential]:
        return iter(self._all)

    def __contains__(self, credential: Credential) -> bool:
        return credential in self._all

    @property
    def views(self) -> Collection[str]:
        return self._views.keys()

    def owners(self, view: str) -> Collection[str]:
        return self._views.get(view, {}).keys()

    def of_view(self, view: str) -> Iterable[Credential]:
        return itertools.chain(*self._views.get(view, {}).values())

    def is_held_by(self, owner: str, view: str) -> bool:
        """Whether the site has taken a credential of the owner in that view, which it may since have renewed."""
        return not view or any(each.accepted_view == view and not each.refusal for each in self._theirs(owner, view))

    def _theirs(self, owner: str, view: str) -> Iterable[Credential]:
        return self._views.get(view, {}).get(owner, ())

    def add(self, credential: Credential) -> None:
        self._all[credential], self._first_owner = None, self._first_owner or credential.owner
        self.is_shared |= credential.owner != self._first_owner

    def remove(self, credential: Credential) -> None:
        credential.inspection = credential.view = None
        self.changed(credential)
        del self._all[credential]
        self.to_verify.remove(credential.owner, credential)

    def changed(self, credential: Credential) -> None:
        old, new, owner = self._all[credential], credential.view, credential.owner
        if old is not None and old != new:
            owners = self._views[old]
            del owners[owner][credential]
            if not owners[owner]:
                del owners[owner]
            if not owners:
                del self._views[old]
                self._readers.pop(old, None)
        if new is not None:
            self._views.setdefault(new, {}).setdefault(owner, {})[credential] = None
        self._all[credential], rank = new, self._rank(credential)
        for view in {old, new, None} & self._readers.keys():
            best, fits = self._readers[view], credential.can_read and view in (None, new)
            if fits and (best is None or rank < best[0]):
                self._readers[view] = rank, credential
            elif best and best[1] is credential and not (fits and rank == best[0]):
                del self._readers[view]
        if credential.due_at < NEVER:
            heapq.heappush(self._later, (credential.due_at, next(self._numbers), credential))

    def suspect(self, credential: Credential, now: float) -> None:
        """A call with it has failed. Shared calls go to the owner whose last failure is longest ago."""
        credential.failed_at = self._owner_failed_at[credential.owner] = now
        self._rank_afresh(credential.owner)

    def acquit(self, owner: str) -> None:
        """A call of theirs has been answered."""
        if self._owner_failed_at.pop(owner, None) is not None:
            self._rank_afresh(owner)

    def _rank_afresh(self, owner: str) -> None:
        self._readers = {view: best for view, best in self._readers.items() if not best or best[1].owner != owner}

    def _rank(self, each: Credential) -> _Rank:
        no_good = not each.is_usable or each.refusal is not None
        return no_good, self._owner_failed_at.get(each.owner, -NEVER), each.failed_at, each.accepted is None

    def reader(self, view: str | None = None) -> Credential | None:
        """The credential for queries in that view, or in any. It stays so until another is better."""
        if view is not None and view not in self._views:
            return None
        if view not in self._readers:
            some = self._all if view is None else self.of_view(view)
            found = min((each for each in some if each.can_read), key=self._order, default=None)
            self._readers[view] = (self._rank(found), found) if found else None
        best = self._readers[view]
        return best and best[1]

    def reader_for(self, view: str, owner: str | None) -> Credential | None:
        """The credential for a query about one owner's jobs, or all. Only one who holds the view may use another's."""
        if owner is None or self.is_held_by(owner, view):
            return self.reader(view)
        return min((each for each in self._theirs(owner, view) if each.can_read), key=self._order, default=None)

    def _order(self, each: Credential) -> tuple[_Rank, str]:
        return self._rank(each), each.owner

    def for_ping(self) -> Credential | None:
        """One that can read, if possible. Of that owner's, one that distrusts the site shows more than the others."""
        chosen = self.reader() or min((each for each in self._all if each.is_usable), key=self._order, default=None)
        theirs = (each for each in self._all if chosen and each.owner == chosen.owner)
        return next((each for each in theirs if each.distrusts and each.is_usable and not each.trouble), chosen)

    @property
    def next_due_at(self) -> float:
        return self._later[0][0] if self._later else NEVER

    def queue_due(self, until: float) -> None:
        while self._later and self._later[0][0] <= until:
            due_at, _, credential = heapq.heappop(self._later)
            if credential.due_at == due_at:
                self.to_verify.add(credential.owner, credential)
