"""`status` as people read it."""

import time
from collections import Counter, defaultdict
from datetime import datetime
from operator import itemgetter

from gridmanager.cli.drain_tables import drain_text, feed_warnings
from gridmanager.cli.tables import Column, Json, age, origin, table, table_of, wrapped
from gridmanager.core import conditions
from gridmanager.core.text import epoch, left_out, plural, some_of, span
from gridmanager.core.verdicts import BAD, TROUBLED

MOST_GROUPS = 3  # That a remark spells out.
MOST_NAMED = 3  # Owners or groups that share one trouble.
_COUNTS = ("JOBS", "IDLE", "RUN", "HELD", "OTHER")
_OTHER = ("unsubmitted", "finishing", "unknown")


def status(reports: list[Json], by: str = "site", only_trouble: bool = False) -> list[str]:
    """Of one instance, or with `--all` of each. A site that several of them use still has one row."""
    rows = [
        {name: report[name] for name in ("instance", "local_schedd") if name in report} | row
        for report in reports
        for row in report[f"{by}s"]
    ]
    lines = [line for report in reports for line in _about_the_service(report)]
    if by == "site":
        rows = _merged(rows)
    elif only_trouble:
        rows = [row for row in rows if conditions.is_trouble(conditions.of_resource(row), row)] or rows
    states = [row["condition"] if by == "site" else conditions.of_resource(row) for row in rows]
    if any(report["queue_read"] for report in reports):
        lines += [f"No {by} is in trouble."] if only_trouble and not rows else _totals(rows, states, by)
    lines += [line for report in reports for line in _about_the_rest(report)]
    return [*lines, "", *(site_table if by == "site" else resource_table)(rows)] if rows else lines


def _about_the_service(report: Json) -> list[str]:
    local, reading = report["local"], report.get("reading")
    progress = [f"It has read {reading['read']:,} of {reading['total']:,} jobs."] if reading else []
    if not report["queue_read"] and not local["reason"]:
        starting = "The service has just started, and is still reading the local queue."
        return wrapped(" ".join([f"Mode {report['mode']}.", starting, *progress]))
    lines = wrapped(
        f"Mode {report['mode']}. Local schedd {local['schedd'] or ''} is {local['state']}.".replace("  ", " ")
    )
    lines += wrapped(local["reason"], "    ") if local["reason"] else []
    lines += [" ".join(["The service is reading the whole queue again.", *progress])] if reading else []
    return lines + (wrapped(f"No job is being acted on: {report['paused']}") if report["paused"] else [])


def _totals(rows: list[Json], states: list[str], noun: str) -> list[str]:
    found = Counter(states)
    counts = ", ".join(f"{found[state]:,} {state}" for state in conditions.ORDER if found[state])
    jobs = plural(sum(row["jobs"] for row in rows), "job")
    lines = wrapped(f"{jobs} at {plural(len(rows), noun)}{f': {counts}' if counts else ''}.")
    others = [f"{count:,} {name}" for name in _OTHER if (count := sum(row[name] for row in rows))]
    return lines + (wrapped(f"Under OTHER: {', '.join(others)}.") if others else [])


def _about_the_rest(report: Json) -> list[str]:
    lines = []
    for owner, sites in report["failing_owners"].items():
        lines += wrapped(f"The jobs of {owner} go wrong at {plural(sites, 'site')} as they do elsewhere.")
    if report["unserved"]:
        lines += wrapped(f"{plural(report['unserved'], 'more job')} with no usable site: see `gridmanager jobs`.")
    for grid_type, jobs in report.get("other_grid_types", {}).items():
        lines += wrapped(left_out(grid_type, jobs))
    if report["set_aside"]:
        lines += wrapped(f"{plural(report['set_aside'], 'job')} set aside: see `gridmanager jobs`.")
    lines += [line for warning in feed_warnings(report["feeds"]) for line in wrapped(warning)]
    listed = {row["resource"] for row in report["resources"]}
    if others := [each for each in report["drained"] if each not in listed]:
        lines += wrapped(f"Also drained: {', '.join(others)}. See `gridmanager downtimes`.")
    return lines


def _counts(row: Json) -> list[int]:
    return [row["jobs"], row["idle"], row["running"], row["held"], sum(row[name] for name in _OTHER)]


def _strays(row: Json) -> list[str]:
    missing = [f"{row['missing']:,} missing"] if row["missing"] else []
    return missing + ([plural(row["orphans"], "orphan")] if row["orphans"] else [])


def _site_order(row: Json) -> tuple[object, ...]:
    return (
        *conditions.order(row["condition"], row),
        row["reason"] or "",
        row["reason"] and (row["since"][:16], -_minutes_since(row["since"])),
        row["site"],
    )


def _merged(rows: list[Json]) -> list[Json]:
    """Each site as the instance that is worst off sees it, with the jobs of all."""
    by_site = defaultdict(list)
    for row in sorted(rows, key=_site_order):
        by_site[row["site"].lower(), _which(row).lower()].append(row)
    merged = []
    for alike in by_site.values():
        counted = ("jobs", *conditions.PHASES, "missing", "orphans")
        waits = [each["oldest_idle_seconds"] for each in alike if each["oldest_idle_seconds"] is not None]
        seen_by = [name for each in alike if each["condition"] == alike[0]["condition"] for name in origin(each)]
        merged.append(
            alike[0]
            | {name: sum(each[name] for each in alike) for name in counted}
            | {"oldest_idle_seconds": max(waits, default=None), "seen_by": seen_by if len(seen_by) < len(alike) else []}
        )
    return merged


def site_table(sites: list[Json]) -> list[str]:
    namesakes = Counter(row["site"] for row in sites)
    columns = [Column("SITE", whole=True), Column("STATE")]
    columns += [Column(title, number=True) for title in (*_COUNTS, "WAIT")]
    rows = []
    for row in sorted(sites, key=_site_order):
        wait = None if row["oldest_idle_seconds"] is None else span(row["oldest_idle_seconds"])
        remarks = ([_which(row)] if namesakes[row["site"]] > 1 else []) + _site_remarks(row)
        rows.append(([row["site"], row["condition"], *_counts(row), wait], remarks))
    return table(columns, rows)


def _minutes_since(moment: str) -> float:
    return (time.time() - epoch(moment)) // 60


def _since(moment: str) -> str:
    """In the host's zone, and to the minute, so that sites with one trouble can share a remark."""
    then = datetime.fromisoformat(moment).astimezone()
    minutes = _minutes_since(moment)
    day = "" if then.date() == datetime.now().date() else f"{then:%b} {then.day} "
    return f"since {day}{then:%H:%M}{f' ({span(60 * minutes)})' if minutes > 0 else ''}"


def _site_remarks(row: Json) -> list[str]:
    def named(what: str) -> str:
        return "" if what == row["condition"] else f"{what} "

    remarks = [f"drained {drain_text(row['drain'], time.time())}"] if row["drain"] else []
    remarks += [f"announced ({each['severity']}, no drain) {drain_text(each, time.time())}" for each in row["notices"]]
    if row["reason"] and row["jobs"]:
        since = "" if row["state"] == "up" else f"{named(row['state'])}{_since(row['since'])}: "
        remarks.append(f"{since}{row['reason']}")
    if row["verdict"] in BAD:
        throttled = ", and throttled" if row["throttled"] else ""
        remarks.append(f"{named(row['verdict'])}{_since(row['verdict_since'])}{throttled}: {row['verdict_reason']}")
    elif row["suspicion"]:
        remarks.append(f"{row['suspicion']}; jobs elsewhere have yet to show whose fault that is")
    elif row["condition"] == "waiting":
        remarks.append(f"{_since(row['no_start_since'])}: jobs wait, and none has started")
    remarks += _troubles(row["troubles"])
    remarks += [f"commonest cause: {row['cause']}"] if row.get("cause") else []
    remarks += [", ".join(strays)] if (strays := _strays(row)) else []
    if row.get("seen_by") and remarks:
        remarks.append(f"as seen from {some_of(row['seen_by'], MOST_NAMED)}")
    return remarks


def _troubles(troubles: list[Json]) -> list[str]:
    """Those of one kind share a line, which gives the reason of the oldest."""
    kinds = defaultdict(list)
    for each in sorted(troubles, key=lambda each: (conditions.ORDER.index(each["what"]), each["since"] or "")):
        kinds[each["what"]].append(each)
    lines = []
    for what, alike in kinds.items():
        first = alike[0]
        since, reason = f" {_since(first['since'])}" if first["since"] else "", first["reason"]
        whose = some_of(map(_whose, alike), MOST_NAMED)
        lines.append(f"{'polls fail' if what == 'up' else what} for {whose}{since}")
        lines[-1] += f": {reason}" if reason else ""
    return lines


def _whose(trouble: Json) -> str:
    if trouble["group"]:
        return f"group {trouble['group']}"
    credential = trouble["credential"]
    is_said = not credential or credential in str(trouble["reason"])
    return str(trouble["owner"]) if is_said else f"{trouble['owner']} with {credential}"


def resource_table(resources: list[Json]) -> list[str]:
    ages: dict[str | None, list[str | None]] = defaultdict(list)
    for row in sorted(resources, key=itemgetter("since")):
        if row["jobs"]:
            ages[row["reason"]].append(age(row["since"]))
    siblings = Counter((row.get("instance"), row["schedd"], row["owner"]) for row in resources)
    namesakes = Counter(schedd for schedd, _ in {(row["schedd"], _which(row)) for row in resources})

    def remark(row: Json) -> str:
        """The same for all rows with one reason, so that they can share it."""
        parts = [_which(row)] if namesakes[row["schedd"]] > 1 else []
        alike = siblings[row.get("instance"), row["schedd"], row["owner"]] > namesakes[row["schedd"]]
        if alike and str(row["credential"]) not in str(row["reason"]):
            parts.append(f"credential {row['credential'] or 'none'}")
        if row["reason"] and row["jobs"]:
            oldest, newest = ages[row["reason"]][0], ages[row["reason"]][-1]
            parts.append(f"{row['reason']} (for {oldest if oldest == newest else f'{newest} to {oldest}'})")
        return "; ".join(parts + _strays(row) + _judgements(row))

    columns = [Column("SITE", whole=True), Column("OWNER", elastic=True), Column("STATE")]
    columns += [Column(title, number=True) for title in (*_COUNTS, "FAILED")]
    return table_of(
        columns,
        sorted(resources, key=lambda row: conditions.order(conditions.of_resource(row), row)),
        lambda row: [row["schedd"], row["owner"], conditions.of_resource(row), *_counts(row), row["failed"]],
        remark,
    )


def _which(row: Json) -> str:
    """What tells a site from another of its name."""
    return f"pool {row['pool']}" if row["pool"] else str(row["resource"])


def _judgements(row: Json) -> list[str]:
    now = time.time()
    parts = [f"drained {drain_text(row['drain'], now)}"] if row["drain"] else []
    groups = [each for each in row["groups"] if each["verdict"] in BAD or each["drain"] != row["drain"]]
    if row["verdict"] in TROUBLED and not any(each["verdict"] == row["verdict"] for each in groups):
        parts.append(_verdict(row))
    for each in groups[:MOST_GROUPS]:
        what = [_verdict(each)] if each["verdict"] in BAD else []
        what += [f"drained {drain_text(each['drain'], now)}"] if each["drain"] != row["drain"] else []
        parts.append(f"group {each['group']} is {', and '.join(what)}")
    return parts + ([f"and {plural(len(groups) - MOST_GROUPS, 'more group')}"] if len(groups) > MOST_GROUPS else [])


def _verdict(judged: Json) -> str:
    return f"{judged['verdict']}{' and throttled' if judged['throttled'] else ''}: {judged['verdict_reason']}"
