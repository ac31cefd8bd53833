"""`status` as people read it."""

import time
from collections import Counter, defaultdict
from operator import itemgetter

from gridmanager.cli.quality_tables import drain_text
from gridmanager.cli.tables import Column, Json, age, table_of, urgency, wrapped
from gridmanager.core.text import plural
from gridmanager.core.verdicts import DEGRADED, TROUBLED

MOST_GROUPS = 3  # That a remark spells out.
_NUMBERS = {"JOBS": "jobs", "IDLE": "idle", "RUN": "running", "HELD": "held", "FAILED": "failed"}


def status(report: Json) -> list[str]:
    return _with_table(_summary(report), report["resources"])


def host_status(reports: list[Json]) -> list[str]:
    labelled = [
        {"instance": report["instance"], "local_schedd": report["local_schedd"], **row}
        for report in reports
        for row in report["resources"]
    ]
    return _with_table([line for report in reports for line in _summary(report)], labelled)


def _with_table(summary: list[str], resources: list[Json]) -> list[str]:
    return [*summary, "", *resource_table(resources)] if resources else summary


def _summary(report: Json) -> list[str]:
    local, resources = report["local"], report["resources"]
    states = Counter(map(_state, resources))
    counts = ", ".join(f"{states[state]:,} {state}" for state in sorted(states, key=urgency))
    jobs = sum(row["jobs"] for row in resources)
    lines = wrapped(
        f"Mode {report['mode']}. Local schedd {local['schedd'] or ''} is {local['state']}.".replace("  ", " ")
    )
    lines += wrapped(local["reason"], "    ") if local["reason"] else []
    lines += wrapped(f"No job is being acted on: {report['paused']}") if report["paused"] else []
    lines += wrapped(f"{plural(jobs, 'job')} at {plural(len(resources), 'resource')}{f': {counts}' if counts else ''}.")
    if report["unserved"]:
        lines += wrapped(f"{plural(report['unserved'], 'more job')} with no usable site: see `gridmanager jobs`.")
    if report["set_aside"]:
        lines += wrapped(f"{plural(report['set_aside'], 'job')} set aside: see `gridmanager jobs`.")
    listed = {row["resource"] for row in resources}
    if others := [each for each in report["drained"] if each not in listed]:
        lines += wrapped(f"Also drained: {', '.join(others)}. See `gridmanager downtimes`.")
    return lines


def _state(row: Json) -> str:
    """A black hole is often empty, so a verdict shows whether or not jobs are left. Nothing else does."""
    if row["state"] != "up":
        return str(row["state"]) if row["jobs"] else "unused"
    if row["drained"]:
        return "drained"
    if row["verdict"] in TROUBLED:
        return str(row["verdict"])
    return "degraded" if any(each["verdict"] in DEGRADED for each in row["groups"]) else "up"


def _order(row: Json) -> tuple[object, ...]:
    state = _state(row)
    if not row["jobs"]:
        return urgency("up"), True, urgency(state), -row["orphans"]
    troubles = (-row["missing"], not row["reason"], -row["held"], -row["orphans"])
    return urgency(state), not (any(troubles[::2]) or row["reason"] or row["orphans"]), urgency("up"), *troubles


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
        parts += [f"{row['missing']:,} missing"] if row["missing"] else []
        parts += [plural(row["orphans"], "orphan")] if row["orphans"] else []
        return "; ".join(parts + _judgements(row))

    columns = [Column("SCHEDD", elastic=True), Column("OWNER", elastic=True), Column("STATE")]
    columns += [Column(title, number=True) for title in _NUMBERS]
    return table_of(
        columns,
        sorted(resources, key=_order),
        lambda row: [row["schedd"], row["owner"], _state(row), *map(row.get, _NUMBERS.values())],
        remark,
    )


def _which(row: Json) -> str:
    """What tells a site from another of its name."""
    return f"pool {row['pool']}" if row["pool"] else str(row["resource"])


def _judgements(row: Json) -> list[str]:
    now = time.time()
    parts = [f"drained {drain_text(row['drain'], now)}"] if row["drain"] else []
    groups = [each for each in row["groups"] if each["verdict"] in DEGRADED or each["drain"] != row["drain"]]
    if row["verdict"] in TROUBLED and not any(each["verdict"] == row["verdict"] for each in groups):
        parts.append(_verdict(row))
    for each in groups[:MOST_GROUPS]:
        what = [_verdict(each)] if each["verdict"] in DEGRADED else []
        what += [f"drained {drain_text(each['drain'], now)}"] if each["drain"] != row["drain"] else []
        parts.append(f"group {each['group']} is {', and '.join(what)}")
    return parts + ([f"and {plural(len(groups) - MOST_GROUPS, 'more group')}"] if len(groups) > MOST_GROUPS else [])


def _verdict(judged: Json) -> str:
    return f"{judged['verdict']}{' and throttled' if judged['throttled'] else ''}: {judged['verdict_reason']}"
