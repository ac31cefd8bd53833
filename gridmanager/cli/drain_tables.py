"""Drains and announced downtimes as people read them."""

import time
from datetime import datetime

from gridmanager.cli.tables import Column, Json, age, schedd_of, table_of, wrapped
from gridmanager.core.downtimes import Drain, describe
from gridmanager.core.text import epoch, span


def _epoch(moment: str | None) -> float | None:
    return epoch(moment) if moment else None


def drain_text(row: Json, now: float) -> str:
    times = _epoch(row["start"]), _epoch(row["until"])
    return describe(Drain("", row.get("owner"), row.get("group"), *times, row["by"], row["reason"]), now)


def result(row: Json, draining: bool, dry_run: bool) -> str:
    now, name = time.time(), row["resource"]
    coming, which = (_epoch(row["start"]) or 0) > now, f"{drain_text(row, now)} (id {row['id']})"
    verb = "is already" if not row["changed"] else "would be" if dry_run else "will be" if coming else "is now"
    if draining:
        return f"{name} {verb} drained {which}."
    if row["drained"]:
        return f"{name} is still drained, as {row['match']}, {which}."
    ended = f"{'would be' if dry_run else 'is'} {'overridden' if row['feed'] else 'cancelled'}"
    if coming:
        return f"{name}: the drain {which} {ended if row['changed'] else 'stops no jobs as it is'}."
    scope = "".join(f" of {kind} {row[kind]}" for kind in ("owner", "group") if row[kind])
    override = f" The outage announced {which} {ended}." if row["feed"] and row["changed"] else ""
    return f"{name} {verb} open to new jobs{scope}.{override}"


def warnings(rows: list[Json]) -> list[str]:
    """What a person who has just given these drains may not expect."""
    idle = {row["match"] for row in rows} - {row["match"] for row in rows if row["matched"]}
    found = [f"warning: {each!r} matches no site now. The drain holds for any that comes." for each in sorted(idle)]
    for instance in dict.fromkeys(row.get("instance") for row in rows if not row["enforced"]):
        who = f"instance {instance}" if instance else "the service"
        found.append(f"warning: {who} is in observe mode, so the drain quiets alerts and stops no job.")
    return found


def feed_warnings(feeds: list[Json]) -> list[str]:
    def copy(feed: Json) -> str:
        return f"Its copy from {age(feed['last_read'])} ago is in force" if feed["last_read"] else "It was never read"

    failing = {feed["source"]: feed for feed in feeds if feed["problem"]}
    return [f"The feed {source} can't be read: {feed['problem']}. {copy(feed)}." for source, feed in failing.items()]


def downtimes(rows: list[Json]) -> list[str]:
    """Most of a feed is about hosts that have no jobs of ours, so those come last."""
    ours = [row for row in rows if row["sites"] or not row["feed"]]
    others = [row for row in rows if row["feed"] and not row["sites"]]
    lines = _table(ours) if ours else ["No downtimes at sites with jobs." if others else "No downtimes."]
    return [*lines, "", *wrapped("Announced for hosts that have no jobs now:"), *_table(others)] if others else lines


def _table(rows: list[Json]) -> list[str]:
    def when(moment: str | None) -> str | None:
        return moment and f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"

    def cells(row: Json) -> list[object]:
        name = row["resource"] if "*" in row["resource"] else schedd_of(row["resource"])
        return [row["id"], name, when(row["start"]), when(row["until"]) or "resumed"]

    zone = time.strftime("%Z")
    columns = [Column("ID"), Column("SITE", elastic=True), Column(f"FROM ({zone})"), Column("UNTIL")]
    return table_of(columns, rows, cells, _remark)


def _remark(row: Json) -> str:
    parts = [f"{kind} {row[kind]}" for kind in ("owner", "group") if row[kind]]
    wait = (_epoch(row["start"]) or 0) - time.time()
    parts.append("in force" if row["active"] else f"in {span(wait)}" if wait > 0 else "under way")
    if row["feed"]:
        parts.append(f"{row['severity']} in {row['by']} ({row['feed_id']})")
        parts += [] if row["drains"] else [f"overridden {row['overridden']}" if row["overridden"] else "only shown"]
    elif row["by"]:
        parts.append(f"by {row['by']}")
    parts += [f'every "{row["cron"]}"'] if row["cron"] else []
    return ", ".join(parts) + (f": {row['reason']}" if row["reason"] else "")
