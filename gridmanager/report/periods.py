"""`report`: the totals of a period, by site, owner or group."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from gridmanager.core.totals import Scope, Totals

By: TypeAlias = Literal["site", "owner", "group"]

TREND_STEPS = 12
MOST_REASONS = 5
_COUNTS = ("submitted", "succeeded", "failed", "held", "missing", "removed")


@dataclass(frozen=True)
class Period:
    """Hours since the epoch, from `first` up to `end`. No stored row straddles a multiple of `step`."""

    first: int
    end: int
    step: int

    def slots(self) -> Callable[[int], int]:
        """Maps an hour to its place in a trend."""
        origin = self.first // self.step
        steps = (self.end - 1) // self.step - origin + 1
        return lambda hour: (hour // self.step - origin) * min(steps, TREND_STEPS) // steps


@dataclass
class _Row:
    totals: Totals = field(default_factory=Totals)
    sites: set[str] = field(default_factory=set)
    judged: list[int] = field(default_factory=lambda: [0] * TREND_STEPS)
    blamed: list[int] = field(default_factory=lambda: [0] * TREND_STEPS)


def summarize(
    stored: Iterable[tuple[int, Scope, Totals]], period: Period, by: By, wanted: Callable[[Scope], bool]
) -> list[dict[str, Any]]:
    """The worst first. A site that was only watched has a row too, for its availability."""
    rows: defaultdict[str, _Row] = defaultdict(_Row)
    watched: defaultdict[str, Totals] = defaultdict(Totals)
    chosen: dict[Scope, _Row | None] = {}
    slot_of, column = period.slots(), ("site", "owner", "group").index(by)
    for hour, place, totals in stored:
        if place not in chosen:
            counted = wanted(place) and (place.owner or by == "site")
            chosen[place] = rows[place[column]] if counted else None
            if counted:
                rows[place[column]].sites.add(place.resource)
        if not place.owner:
            watched[place.resource].add(totals)
        elif row := chosen[place]:
            row.totals.add(totals)
            row.judged[slot := slot_of(hour)] += totals.judged
            row.blamed[slot] += totals.blamed
    length = slot_of(period.end - 1) + 1
    key = "resource" if by == "site" else by
    described = [
        (_badness(row.totals), {key: name or None, **_describe(row, [watched[site] for site in row.sites], length)})
        for name, row in sorted(rows.items())
    ]
    described.sort(key=lambda pair: (-pair[0], 1 if pair[1]["availability"] is None else pair[1]["availability"]))
    return [row for _, row in described]


def _badness(totals: Totals) -> float:
    """The share that went wrong, shaded so that 1 of 1 doesn't outrank 900 of 1,000."""
    return totals.blamed / (totals.judged + 1)


def _describe(row: _Row, sites: list[Totals], length: int) -> dict[str, Any]:
    totals, watched = row.totals, sum(site.watched_seconds for site in sites)
    return {
        **{name: getattr(totals, name) for name in _COUNTS},
        "core_hours": round(totals.core_seconds / 3600, 4),
        "cpu_hours": round(totals.cpu_seconds / 3600, 4),
        "wait_median_seconds": totals.median_wait,
        "availability": round(sum(site.up_seconds for site in sites) / watched, 4) if watched else None,
        "reasons": [{"reason": text, "count": n} for text, n in Counter(totals.reasons).most_common(MOST_REASONS)],
        "bad_share": round(totals.blamed / totals.judged, 4) if totals.judged else None,
        "trend": [round(bad / n, 4) if n else None for bad, n in zip(row.blamed[:length], row.judged, strict=False)],
    }
