"""`failures` and `tail`: why jobs go wrong, in their own words."""

import os
import sys
import time
from datetime import datetime
from typing import Any

import click

from gridmanager.cli import client, tables
from gridmanager.cli.all_instances import Host, show_rows, with_settings_or_host
from gridmanager.cli.common import json_option, print_json, warn, with_settings
from gridmanager.cli.filters import period_options, resource_option
from gridmanager.cli.tables import Column, Json, wrapped
from gridmanager.core.text import plural, printable, some_of, span
from gridmanager.core.times import short_period
from gridmanager.service.api import protocol
from gridmanager.settings.schema import Settings

MOST_CAUSES = 20  # That are spelled out.
MOST_JOBS = 3
MOST_NAMES = 4  # Of sites or of owners.


@click.command()
@resource_option
@click.option("--owner", metavar="NAME", help="Only this owner's jobs.")
@click.option("--group", metavar="NAME", help="Only jobs with this value of group_by.")
@json_option
@period_options("24h")
@with_settings_or_host
def failures(asked: Settings | Host, as_json: bool, **options: Any) -> None:
    """Show why attempts failed or were held, the commonest cause first.

    Operators see everyone's jobs, and others see their own.
    """
    request = protocol.Failures(**options)
    show_rows(asked, request, as_json, lambda rows: _described(_merged(rows), request), _commonest_first)


def _commonest_first(row: Json) -> int:
    return -int(row["count"])


def _merged(rows: list[Json]) -> list[Json]:
    """A cause that several instances know has one entry, with the samples of the one that knows it best."""
    merged: dict[str, Json] = {}
    for row in rows:
        if (first := merged.setdefault(row["cause"], row)) is not row:
            first["count"] += row["count"]
            for name in ("sites", "owners"):
                first[name] = list(dict.fromkeys(first[name] + row[name]))
            nodes = {(each["site"], each["node"]): each for each in row["nodes"]}
            for each in first["nodes"]:
                each["count"] += nodes.pop((each["site"], each["node"]), {"count": 0})["count"]
            first["nodes"] += nodes.values()
    return sorted(merged.values(), key=_commonest_first)


def _described(rows: list[Json], request: protocol.Failures) -> list[str]:
    period = short_period(request.since, request.until or time.time())
    whose = " Only operators see other owners' jobs." if os.geteuid() else ""
    if not rows:
        return wrapped(f"No attempt{' that you may see' * bool(whose)} failed or was held {period}.{whose}")
    lines = wrapped(f"{plural(sum(row['count'] for row in rows), 'attempt')} went wrong {period}.{whose}")
    for row in rows[:MOST_CAUSES]:
        lines += ["", *wrapped(row["cause"], f"{row['count']:,} x ", "    ")]
        outcome = "" if row["source"] == "exit" else f"{row['outcome'].capitalize()}. "
        origin = "".join(f". The jobs below are in the queue of {each}" for each in tables.origin(row))
        sites, owners = some_of(row["sites"], MOST_NAMES), some_of(row["owners"], MOST_NAMES)
        lines += wrapped(f"{outcome}At {sites}, for {owners}{origin}.", "    ")
        if row["nodes"]:
            lines += wrapped(nodes_text(row, with_sites=len(row["sites"]) > 1), "    ")
        lines += sample_table(row["jobs"][:MOST_JOBS], ours=True)
    if rest := rows[MOST_CAUSES:]:
        lines += ["", f"{plural(len(rest), 'rarer cause')} not shown; narrow it down, or use --json."]
    return lines


def nodes_text(row: Json, with_sites: bool = False) -> str:
    places = (f"{each['count']:,} on {each['node']}" + f" at {each['site']}" * with_sites for each in row["nodes"])
    return f"Of these {row['count']:,}, there were {' and '.join(places)}."


def sample_table(jobs: list[Json], ours: bool) -> list[str]:
    """No id is ever cut short, since a site needs all of it."""
    columns = [*[Column("    JOB")] * ours, Column("ID AT SITE" if ours else "    ID AT SITE")]
    columns += [Column(f"TIME ({time.strftime('%Z')})"), Column("RAN", number=True), Column("NODE")]

    def cells(job: Json) -> list[object]:
        first, *rest = [*[job["job"]] * ours, job["remote_id"] or "-"]
        when = datetime.fromisoformat(job["time"]).astimezone().strftime("%Y-%m-%d %H:%M:%S")
        return [
            f"    {first}",
            *rest,
            when,
            None if job["run_seconds"] is None else span(job["run_seconds"]),
            job["node"],
        ]

    return tables.table(columns, ((cells(job), None) for job in jobs))


@click.command()
@click.argument("job")
@click.option("--stdout", is_flag=True, help="Its stdout instead.")
@click.option("-n", "--lines", type=click.IntRange(min=1), default=40, show_default=True, help="How many lines.")
@json_option
@with_settings
def tail(settings: Settings, job: str, stdout: bool, lines: int, as_json: bool) -> None:
    """Show the end of JOB's stderr, also while it runs if its site allows that.

    Only its owner and operators may. Anything that looks like a token or a key is blanked.
    """
    found = client.ask(settings, protocol.Tail(job, stdout))
    last = found["text"].removesuffix("\n").split("\n")[-lines:] if found["text"] else []
    if as_json:
        print_json({**found, "text": "".join(f"{line}\n" for line in last)})
        return
    for line in last:
        print("\t".join(map(printable, line.split("\t"))))
    sys.stdout.flush()
    if not last:
        warn(f"the {found['stream']} of job {found['job']} is empty{' so far' * (found['source'] == 'site')}")
    elif found["source"] == "earlier_run":
        warn(f"job {found['job']} is at no site now, so this is from an earlier run")
