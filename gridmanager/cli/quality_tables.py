"""`report`, `diagnose` and drains as people read them."""

import sys
import time
from datetime import datetime

from gridmanager.cli.tables import Column, Json, schedd_of, table_of, wrapped
from gridmanager.core.downtimes import Drain, describe
from gridmanager.core.text import span
from gridmanager.core.times import local_time
from gridmanager.service.api import protocol

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.:-=+*#"
_MARKS = {True: "ok", False: "FAILS", None: "-"}
_COUNTS = {"SENT": "submitted", "OK": "succeeded", "FAIL": "failed", "HELD": "held", "LOST": "missing"}


def _epoch(moment: str | None) -> float | None:
    return datetime.fromisoformat(moment).timestamp() if moment else None


def drain_text(row: Json, now: float) -> str:
    times = _epoch(row["start"]), _epoch(row["until"])
    return describe(Drain("", row.get("owner"), row.get("group"), *times, row["by"], row["reason"]), now)


def drain_result(row: Json, draining: bool, dry_run: bool) -> str:
    now, name = time.time(), row["resource"]
    coming = (_epoch(row["start"]) or 0) > now
    if not row["drained"]:
        if coming:
            return f"{name}: the drain {drain_text(row, now)} {'would be' if dry_run else 'is'} cancelled."
        verb = "is already" if not row["changed"] else "would be" if dry_run else "is now"
        scope = "".join(f" of {kind} {row[kind]}" for kind in ("owner", "group") if row[kind])
        return f"{name} {verb} open to new jobs{scope}."
    if not draining:
        return f"{name} is still drained, as {row['match']}, {drain_text(row, now)}."
    verb = "is already" if not row["changed"] else "would be" if dry_run else "will be" if coming else "is now"
    return f"{name} {verb} drained {drain_text(row, now)}."


def downtimes(rows: list[Json]) -> list[str]:
    if not rows:
        return ["No downtimes."]

    def when(moment: str | None) -> str | None:
        return moment and local_time(_epoch(moment) or 0)

    def remark(row: Json) -> str:
        parts = [f"{kind} {row[kind]}" for kind in ("owner", "group") if row[kind]]
        parts += ["in force"] if row["active"] else [f"in {span((_epoch(row['start']) or 0) - time.time())}"]
        parts += [f"by {row['by']}"] if row["by"] else []
        parts += [f'every "{row["cron"]}"'] if row["cron"] else []
        return ", ".join(parts) + (f": {row['reason']}" if row["reason"] else "")

    columns = [Column("RESOURCE", elastic=True), Column("FROM"), Column("UNTIL")]
    return table_of(
        columns,
        rows,
        lambda row: [_short(row["resource"]), when(row["start"]), when(row["until"]) or "resumed"],
        remark,
    )


def _short(match: str) -> str:
    return match if "*" in match else schedd_of(match)


def report(rows: list[Json], request: protocol.Report) -> list[str]:
    period = f"from {local_time(request.since)} to {local_time(request.until or time.time())}"
    if not rows:
        return [f"Nothing is recorded {period}."]
    key, trends = "resource" if request.by == "site" else request.by, sys.stdout.isatty()
    columns = [Column(request.by.upper(), elastic=True)]
    columns += [Column(title, number=True) for title in (*_COUNTS, "WAIT", "CORE-H", "UP")] + [Column("TREND")] * trends

    def cells(row: Json) -> list[object]:
        wait, up = row["wait_median_seconds"], row["availability"]
        name = schedd_of(row[key]) if request.by == "site" else row[key] or "(none)"
        figures = [
            None if wait is None else span(wait),
            _compact(row["core_hours"]),
            None if up is None else _percent(up),
        ]
        return [name, *(_compact(row[each]) for each in _COUNTS.values()), *figures, *[_trend(row["trend"])] * trends]

    def remark(row: Json) -> str:
        parts = [f"{each['count']:,} x {each['reason']}" for each in row["reasons"][:2]]
        return "; ".join(parts + ([f"{row['removed']:,} removed"] if row["removed"] else []))

    legend = " TREND is the share that went wrong, oldest first." if trends else ""
    return [
        *wrapped(f"Outcomes {period}, worst first.{legend}"),
        "",
        *table_of(columns, rows, cells, remark),
    ]


def _compact(number: float) -> str:
    """At most four characters on a terminal, where a year's counts must fit too."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if sys.stdout.isatty() and number >= (10_000 if unit == "k" else size):
            return f"{int(number / size * 10) / 10}{unit}" if number < 10 * size else f"{int(number / size)}{unit}"
    return f"{number:.1f}" if isinstance(number, float) and number < 99 else f"{number:.0f}"


def _percent(share: float) -> str:
    return f"{int(share * 100)}%"  # Rounded down, so that 100% means no outage.


def _trend(shares: list[float | None]) -> str:
    bars = _BARS if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_BARS
    return "".join(" " if share is None else bars[round(share * (len(bars) - 1))] for share in shares)


def diagnosis(heading: str, stages: list[Json]) -> list[str]:
    lines = wrapped(f"{heading} Tried at {local_time(time.time())}.")
    for each in stages:
        lead = f"{_MARKS[each['ok']]:<6}{each['stage'].replace('_', ' '):<13}"
        lines += wrapped(each["detail"], lead, " " * len(lead))
    return lines
