"""`incidents`: periods of trouble at the sites."""

import time
from typing import Any

import click

from gridmanager.cli import tables, wide_table
from gridmanager.cli.all_instances import Host, show_rows, with_settings_or_host
from gridmanager.cli.common import json_option
from gridmanager.cli.filters import period_options, resource_option
from gridmanager.cli.tables import Json
from gridmanager.core.text import epoch, plural, span
from gridmanager.core.times import short_period, short_time
from gridmanager.service.api import protocol
from gridmanager.settings.schema import Settings


@click.command()
@period_options()
@resource_option
@click.option("--owner", metavar="NAME", help="Only those that affected this owner's jobs.")
@click.option("--group", metavar="NAME", help="Only those that affected jobs with this value of group_by.")
@json_option
@with_settings_or_host
def incidents(asked: Settings | Host, as_json: bool, **options: Any) -> None:
    """List the periods in which sites were down, denied, drained or doing badly."""
    request = protocol.Incidents(**options)
    show_rows(asked, request, as_json, lambda rows: table(rows, request, time.time()), lambda row: row["start"])


def table(rows: list[Json], request: protocol.Incidents, now: float) -> list[str]:
    period = short_period(request.since, min(request.until or now, now))
    if not rows:
        return tables.wrapped(f"No incident is recorded {period}.")
    rows = merged(rows)
    lasting = sum(row["end"] is None for row in rows)
    heading = f"{plural(len(rows), 'incident')} {period}, oldest first."
    heading += f" {lasting:,} {'is' if lasting == 1 else 'are'} not over." if lasting else ""

    def cells(row: Json) -> dict[str, str]:
        start, end = epoch(row["start"]), row["end"] and epoch(row["end"])
        same_day = end and short_time(start, "%F") == short_time(end, "%F")
        return {
            "WHAT": row["kind"],
            "FROM": short_time(start, "%m-%d %H:%M"),
            "TO": short_time(end, "%H:%M" if same_day else "%m-%d %H:%M") if end else "now",
            "FOR": span((end or now) - start),
            "JOBS": str(row["jobs"]),
        }

    layout = wide_table.fit("SITE", [row["site"] for row in rows], list(map(cells, rows)), spare=[])
    return [*tables.wrapped(heading), "", *layout.lines([row["reason"] or "" for row in rows])]


def merged(rows: list[Json]) -> list[Json]:
    """Several instances see the same trouble. The rows come oldest first."""
    found: list[Json] = []
    latest: dict[tuple[str, str], Json] = {}
    for row in rows:
        key = row["resource"].lower(), row["kind"]
        same = latest.get(key) if "instance" in row else None
        if same and (same["end"] is None or row["start"] <= same["end"]):
            same["end"] = same["end"] and row["end"] and max(same["end"], row["end"])
            same["jobs"] += row["jobs"]
        else:
            latest[key] = dict(row)
            found.append(latest[key])
    return found
