"""Spells of trouble at a site. One trouble is one incident, however many owners it hits and however it flickers."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import msgspec

Family: TypeAlias = Literal["down", "denied", "drained", "verdict"]

MOST_NAMES = 1000  # Owners, and groups, that one incident lists.


class Trouble(NamedTuple):
    """What is wrong at a site now. `reason` is None if it isn't known yet, as after a restart."""

    kind: str
    since: float
    reason: str | None
    due_to_end: float | None = None
    jobs: int | None = None  # Since it began, where something else counts them.
    partial: bool = False  # A verdict on some owners or groups there, and not on the whole site.


class Incident(msgspec.Struct, omit_defaults=True):
    """Times are in seconds since the epoch. This is a stored format.

    `jobs` counts each affected job once. `newest` is the highest id among them, so that a restart can tell which
    of the jobs that it finds are new.
    """

    resource: str
    site: str
    family: Family
    kind: str
    start: float
    end: float | None = None
    reason: str | None = None
    due_to_end: float | None = None
    partial: bool = False
    jobs: int = 0
    earlier_jobs: int = 0  # Of them, those from before the trouble last came back.
    newest: tuple[int, int] = (0, 0)
    owners: set[str] = set()
    groups: set[str] = set()

    def goes_on(self, trouble: Trouble) -> None:
        """A site that gets better passes through milder verdicts and reasons, which say less of what happened."""
        jobs = self.jobs
        if trouble.jobs is not None:
            self.earlier_jobs = self.earlier_jobs if self.end is None else jobs
            self.jobs = max(jobs, self.earlier_jobs + trouble.jobs)
        is_milder = (trouble.partial, trouble.kind == "flaky") > (self.partial, self.kind == "flaky")
        is_fading = trouble.jobs == jobs - self.earlier_jobs and trouble.kind == self.kind != "stalled"
        if not self.reason or not (is_milder or (is_fading and trouble.partial == self.partial)):
            self.kind, self.reason, self.partial = trouble.kind, trouble.reason or self.reason, trouble.partial
        self.end, self.due_to_end, self.start = None, trouble.due_to_end, min(self.start, trouble.since)

    def close(self, now: float) -> None:
        """A drain may have run out while the service was stopped."""
        self.end = max(min(now, self.due_to_end or now), self.start)

    def takes_in(self, since: float, gap: float) -> bool:
        """Whether a trouble that began then is still this one. A drain is meant, so it doesn't flicker."""
        end = self.end if self.end is not None else self.due_to_end
        return end is None or since <= end + (0 if self.family == "drained" else gap)

    def hits(self, owners: Iterable[str], groups: Iterable[str | None]) -> None:
        for known, names in ((self.owners, owners), (self.groups, groups)):
            known.update(name for name in names if name and len(known) < MOST_NAMES)

    def overlaps(self, since: float, until: float) -> bool:
        return self.start <= until and (self.end is None or self.end >= since)
