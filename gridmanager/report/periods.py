"""`report`: the totals of a period, by site, owner or group. The rows of several instances can be added up."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from gridmanager.core.totals import Scope, Totals

By: TypeAlias = Literal["site", "owner", "group"]

HOUR = 3600
TREND_STEPS = 12
MOST_REASONS = 5
SENT_REASONS = 50  # For each row, so that the commonest over several instances are among them.
COUNTS = ("submitted", "succeeded", "failed", "held", "missing", "removed")
UNSTARTED = 0.25  # A row whose jobs were sent and have not started ranks like one with this bad share.
_HIDDEN_BY_COUNTS = ("black_hole", "stalled")  # Such a site has no bad outcomes to show. The worse comes last.


class Period(NamedTuple):
    """Hours since the epoch, from `first` up to `end`."""

    first: int
    end: int

    @classmethod
    def touching(cls, since: float, until: float) -> "Period":
        first = int(since // HOUR)
        return cls(first, max(math.ceil(until / HOUR), first + 1))

    def before(self) -> "Period":
        return Period(2 * self.first - self.end, self.first)

    def slots(self, step: int) -> Callable[[int], int]:
        """Maps an hour to its place in a trend. No stored row straddles a multiple of `step`."""
        origin = self.first // step
        steps = (self.end - 1) // step - origin + 1
        return lambda hour: (hour // step - origin) * min(steps, TREND_STEPS) // steps


class Row(msgspec.Struct):
    """`name` is a GridResource, an owner or a group. `judged` and `blamed` have a count for each step of the trend.

    A site's row also has its short name, a `key` that all of its spellings share, and its bad verdict at the end.
    """

    name: str
    totals: Totals = msgspec.field(default_factory=Totals)
    judged: list[int] = []
    blamed: list[int] = []
    key: str | None = None
    site: str | None = None
    verdict: str | None = None
    causes: dict[str, int] = {}  # Of the failures that the caller may see.

    def add(self, other: "Row") -> None:
        self.totals.add(other.totals)
        self.judged, self.blamed = _sums(self.judged, other.judged), _sums(self.blamed, other.blamed)
        self.causes = dict(Counter(self.causes) + Counter(other.causes))
        self.verdict = max(self.verdict, other.verdict, key=lambda each: (_gravity(each), bool(each)))

    @property
    def cause(self) -> str | None:
        return max(self.causes, key=self.causes.__getitem__, default=None)


class Summary(msgspec.Struct):
    """One instance's rows from `since` to `until`, which are in seconds since the epoch like the other times.

    It has no figures from before `recorded_since`, and those from before `watched_since` are from condor_history.
    """

    since: float
    until: float
    rows: list[Row]
    recorded_since: float = 0.0
    watched_since: float = 0.0
    incomplete: bool = False  # condor_history is still being read.


def _sums(some: list[int], others: list[int]) -> list[int]:
    """An instance that keeps its totals for less long has only the latest steps."""
    return [a + b for a, b in zip_longest(reversed(some), reversed(others), fillvalue=0)][::-1]


def _gravity(verdict: str | None) -> int:
    return _HIDDEN_BY_COUNTS.index(verdict) + 1 if verdict in _HIDDEN_BY_COUNTS else 0


def summarize(
    stored: Iterable[tuple[int, Scope, Totals]], period: Period, step: int, by: By, wanted: Callable[[Scope], bool]
) -> list[Row]:
    """A site that was only watched has a row too, for its availability."""
    rows: dict[str, Row] = {}
    watched: defaultdict[str, Totals] = defaultdict(Totals)
    chosen: dict[Scope, Row | None] = {}
    slot_of, column = period.slots(step), ("site", "owner", "group").index(by)
    length = slot_of(period.end - 1) + 1
    for hour, place, totals in stored:
        if place not in chosen:
            name, counted = place[column], wanted(place) and (place.owner or by == "site")
            chosen[place] = rows.setdefault(name, Row(name, Totals(), [0] * length, [0] * length)) if counted else None
        if not place.owner:
            watched[place.resource].add(totals)
        elif row := chosen[place]:
            row.totals.add(totals)
            row.judged[slot := slot_of(hour)] += totals.judged
            row.blamed[slot] += totals.blamed
    for name, site in {(row.name, place.resource) for place, row in chosen.items() if row}:
        rows[name].totals.add(watched[site])
    for row in rows.values():
        row.totals.reasons = dict(Counter(row.totals.reasons).most_common(SENT_REASONS))
    return list(rows.values())


def total(rows: Iterable[Row], like: Row | None = None) -> Row:
    """Their sum, under the names of `like`."""
    found = Row(like.name, key=like.key, site=like.site) if like else Row("")
    for row in rows:
        found.add(row)
    return found


def none_started(totals: Totals) -> bool:
    signs_of_life = (totals.waits, totals.total_waits, totals.judged, totals.core_seconds)
    return totals.submitted > 0 and not any(signs_of_life)


def worst_first(row: Row) -> tuple[int, float, str]:
    """A sort key. Shares are shaded, so that 1 of 1 doesn't outrank 900 of 1,000."""
    totals = row.totals
    bad = totals.blamed / (totals.judged + 1)
    down = (totals.watched_seconds - totals.up_seconds) / (totals.watched_seconds + HOUR / 4)
    waiting = UNSTARTED * totals.submitted / (totals.submitted + 1) if none_started(totals) else 0
    return -_gravity(row.verdict), -max(bad, down, waiting), row.name


def figures(row: Row, whole: Row) -> dict[str, Any]:
    """As the JSON has them. `whole` is the sum of all rows."""
    totals = row.totals
    return {
        **{name: getattr(totals, name) for name in COUNTS},
        "bad_share": _share(totals.blamed, totals.judged),
        "core_hours": round(totals.core_seconds / HOUR, 4),
        "core_share": _share(totals.core_seconds, whole.totals.core_seconds),
        "cpu_hours": round(totals.cpu_seconds / HOUR, 4),
        "wait_median_seconds": totals.median_wait,
        "total_wait_median_seconds": totals.median_total_wait,
        "availability": _share(totals.up_seconds, totals.watched_seconds),
        "verdict": row.verdict,
        "reasons": [{"reason": text, "count": n} for text, n in Counter(totals.reasons).most_common(MOST_REASONS)],
        "cause": row.cause,
        "trend": list(map(_share, row.blamed, row.judged)),
    }


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None
