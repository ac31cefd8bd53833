"""`diagnose` and drains as people read them."""

import time
from datetime import datetime

from gridmanager.cli.tables import Column, Json, schedd_of, table_of, wrapped
from gridmanager.core.downtimes import Drain, describe
from gridmanager.core.text import span
from gridmanager.core.times import local_time

_MARKS = {True: "ok", False: "FAILS", None: "-"}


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


def diagnosis(heading: str, stages: list[Json]) -> list[str]:
    lines = wrapped(f"{heading} Tried at {local_time(time.time())}.")
    for each in stages:
        lead = f"{_MARKS[each['ok']]:<6}{each['stage'].replace('_', ' '):<13}"
        lines += wrapped(each["detail"], lead, " " * len(lead))
    return lines
