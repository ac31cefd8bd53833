"""Outcomes added up. Sums of totals are totals, so an hour's and a year's have one form."""

import math
from collections import Counter
from typing import NamedTuple

import msgspec

from gridmanager.core.outcomes import Evidence, Outcome

MOST_REASONS = 12  # In one stored row.
_STEPS = 8  # Of the waits' histogram, to each doubling. A median is then off by under 5 %.


class Scope(NamedTuple):
    """Whose outcomes they are, and where. A site's availability is kept under no owner."""

    resource: str
    owner: str = ""
    group: str = ""


class Totals(msgspec.Struct, array_like=True, gc=False):
    """`judged` outcomes say something of the site, and `blamed` ones speak against it. This is a stored format."""

    up_seconds: float = 0
    watched_seconds: float = 0
    submitted: int = 0
    succeeded: int = 0
    failed: int = 0
    held: int = 0
    missing: int = 0
    removed: int = 0
    judged: int = 0
    blamed: int = 0
    core_seconds: float = 0
    cpu_seconds: float = 0
    waits: dict[int, int] = {}
    reasons: dict[str, int] = {}
    total_waits: dict[int, int] = {}  # From condor_submit.

    def count(self, outcome: Outcome, queued: float = 0) -> None:
        """`queued` is when the job was given to condor_submit, if that is known."""
        if outcome.count:
            setattr(self, outcome.count, getattr(self, outcome.count) + 1)
        self.judged += outcome.evidence is not None
        self.blamed += outcome.evidence in (Evidence.FAILED, Evidence.HELD)
        self.core_seconds += round(outcome.core_seconds)
        self.cpu_seconds += round(outcome.cpu_seconds)
        if outcome.wait is not None:
            _note(self.waits, outcome.wait)
        if outcome.started and queued:
            _note(self.total_waits, max(outcome.time - queued, outcome.wait or 0))
        if outcome.reason:
            self.reasons[outcome.reason] = self.reasons.get(outcome.reason, 0) + 1

    def add(self, other: "Totals") -> None:
        self.up_seconds += other.up_seconds
        self.watched_seconds += other.watched_seconds
        self.submitted += other.submitted
        self.succeeded += other.succeeded
        self.failed += other.failed
        self.held += other.held
        self.missing += other.missing
        self.removed += other.removed
        self.judged += other.judged
        self.blamed += other.blamed
        self.core_seconds += other.core_seconds
        self.cpu_seconds += other.cpu_seconds
        for waits, more in ((self.waits, other.waits), (self.total_waits, other.total_waits)):
            for step, count in more.items():
                waits[step] = waits.get(step, 0) + count
        reasons = self.reasons
        for reason, count in other.reasons.items():
            reasons[reason] = reasons.get(reason, 0) + count

    def absorb(self, news: "Totals") -> None:
        """Adds, within a bound. The rarest old reasons make room, or a new one could never become common."""
        self.add(news)
        if len(self.reasons) > MOST_REASONS:
            fresh = dict(Counter(news.reasons).most_common(MOST_REASONS // 3))
            ranked = sorted(self.reasons.items(), key=lambda item: (item[0] not in fresh, -item[1]))
            self.reasons = dict(ranked[:MOST_REASONS])

    @property
    def median_wait(self) -> float | None:
        return _median(self.waits)

    @property
    def median_total_wait(self) -> float | None:
        return _median(self.total_waits)


def _note(waits: dict[int, int], seconds: float) -> None:
    step = round(math.log2(1 + seconds) * _STEPS)
    waits[step] = waits.get(step, 0) + 1


def _median(waits: dict[int, int]) -> float | None:
    rest = sum(waits.values()) / 2
    for step in sorted(waits):
        if (rest := rest - waits[step]) <= 0:
            return round(float(2 ** (step / _STEPS)) - 1, 1)
    return None
