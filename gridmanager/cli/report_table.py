"""`report` as people read it."""

import sys
from collections import Counter
from typing import NamedTuple

from gridmanager.cli import wide_table
from gridmanager.cli.tables import Json, wrapped
from gridmanager.core.text import plural
from gridmanager.core.times import short_period, short_time
from gridmanager.core.totals import Totals
from gridmanager.report import periods
from gridmanager.report.periods import Row, Summary

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.:-=+*#"
_COUNTS = {"SENT": "submitted", "OK": "succeeded", "FAIL": "failed", "HELD": "held", "LOST": "missing"}
_COMPARED = ("SENT", "OK", "BAD", "WAIT", "START", "CORE-H", "UP")
_LEGEND = (
    "BAD is the share of outcomes that count against a site. WAIT is the median wait at the site, and START the median "
    "time from condor_submit to the start."
)


class Line(NamedTuple):
    """`origins` are the answers of the instances that had a part in it."""

    now: Row
    before: Row
    origins: list[Json]


class Report(NamedTuple):
    by: periods.By
    period: Summary
    previous: Summary | None
    lines: list[Line]
    total: Line

    @property
    def knows_previous(self) -> bool:
        """Whether anything is on record of the period before."""
        before = self.previous
        return bool(before and (before.recorded_since < before.until or self.total.before.totals != Totals()))


def table(found: Report) -> list[str]:
    period = short_period(found.period.since, found.period.until)
    if not found.lines:
        return wrapped(" ".join([f"Nothing is recorded {period}.", *_coverage(found)]))
    heading = f"Outcomes {period}, worst first."
    if found.previous:
        before = short_period(found.previous.since, found.previous.until)
        heading += f" WAS is the figure on its left for the period before, {before}."
    schedds = {
        each["local_schedd"] or each["instance"] for line in found.lines for each in line.origins if "instance" in each
    }
    heading += f" They are added up over {', '.join(sorted(schedds))}." if schedds else ""

    lines, clashes = [*found.lines, found.total], Counter(line.now.site for line in found.lines)
    names = [(row.site if clashes[row.site] == 1 else None) or row.name or "(none)" for row, _, _ in found.lines]
    cells = [_cells(found, line) for line in lines]
    spare = ["OK", "UP", "WAIT"] if found.previous else ["TREND", "SHARE", "UP"]
    layout = wide_table.fit(found.by.upper(), [*names, "Total"], cells, spare)
    remarks = [_remark(line.now, "UP" in layout.keys) for line in found.lines]
    legend = _LEGEND + " SHARE is that of all core-hours." * ("SHARE" in layout.keys)
    legend += " TREND is BAD over time, oldest first." * ("TREND" in layout.keys)
    removed = found.total.now.totals.removed
    body = layout.lines([*remarks, f"{removed:,} removed" if removed else ""])
    return [*wrapped(" ".join([heading, *_coverage(found)])), "", *body, "", *wrapped(legend)]


def _coverage(found: Report) -> list[str]:
    period, since, sentences = found.period, (found.previous or found.period).since, []
    if period.recorded_since > since:
        sentences.append(f"The records are complete only from {short_time(period.recorded_since)}.")
    if period.incomplete:
        sentences.append("condor_history is still being read for older jobs.")
    if period.watched_since > max(since, period.recorded_since):
        sentences.append(
            f"Up to {short_time(period.watched_since)} the figures are from condor_history, which shows no holds, "
            "losses, retries, outages or waits at the site."
        )
    return sentences


def _cells(found: Report, line: Line) -> dict[str, str]:
    now = _figures(line.now, found.total.now)
    if not found.previous:
        return now
    before, cells = _figures(line.before, found.total.before), dict[str, str]()
    for title in _COMPARED:
        cells |= {title: now[title], f"{title} was": before[title] if found.knows_previous else "-"}
    return cells


def _figures(row: Row, whole: Row) -> dict[str, str]:
    figures = periods.figures(row, whole)
    cells = {title: _compact(figures[name]) for title, name in _COUNTS.items()}
    cells["BAD"] = _percent(figures["bad_share"])
    cells["WAIT"], cells["START"] = _wait(figures["wait_median_seconds"]), _wait(figures["total_wait_median_seconds"])
    cells["CORE-H"], cells["SHARE"] = _compact(figures["core_hours"]), _percent(figures["core_share"])
    cells["UP"] = _percent(figures["availability"])
    if sys.stdout.isatty() and sum(map(bool, whole.judged)) > 1:
        cells["TREND"] = _trend(figures["trend"], len(whole.judged))
    return cells


def _remark(row: Row, has_up: bool) -> str:
    totals, parts = row.totals, [row.verdict] if row.verdict else []
    if periods.none_started(totals):
        parts.append(f"{plural(totals.submitted, 'job')} sent, and none started")
    if not has_up and totals.up_seconds < totals.watched_seconds:
        parts.append(f"up {_percent(totals.up_seconds / totals.watched_seconds)} of the time")
    parts += [f"{count:,} x {reason}" for reason, count in Counter(totals.reasons).most_common(2)]
    parts += [f"{totals.removed:,} removed"] if totals.removed else []
    is_new = row.cause and not any(reason[:40] == row.cause[:40] for reason in totals.reasons)
    return "; ".join(parts + ([f"commonest cause: {row.cause}"] if is_new else []))


def _compact(number: float) -> str:
    """At most four characters on a terminal, where a year's counts must fit too."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if sys.stdout.isatty() and number >= (10_000 if unit == "k" else size):
            return f"{int(number / size * 10) / 10}{unit}" if number < 10 * size else f"{int(number / size)}{unit}"
    return f"{number:.1f}" if isinstance(number, float) and number < 99 else f"{number:.0f}"


def _percent(share: float | None) -> str:
    """0% means none, and 100% all."""
    if share is None:
        return "-"
    return "<1%" if 0 < share < 0.01 else f"{min(round(share * 100), 99 if share < 1 else 100)}%"


def _wait(seconds: float | None) -> str:
    """In one unit: a median is only good to 5 %."""
    if seconds is None:
        return "-"
    for size, unit in ((86400, "d"), (3600, "h")):
        if seconds >= 1.65 * size:
            return f"{seconds / size:.{int(seconds < 9.9 * size)}f}{unit}"
    return f"{seconds / 60:.0f}m" if seconds >= 99 else f"{seconds:.0f}s"


def _trend(shares: list[float | None], length: int) -> str:
    bars = _BARS if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_BARS
    return "".join(" " if share is None else bars[round(share * (len(bars) - 1))] for share in shares).rjust(length)
