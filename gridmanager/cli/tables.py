"""Results as people read them. Text from jobs and sites is never taken for markup."""

import os
import shutil
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import click

from gridmanager.core.text import plural, printable, span

Json = dict[str, Any]

COLOURS = {"down": "red", "denied": "red", "missing": "red", "invalid": "red", "unknown": "yellow", "drained": "yellow"}
TROUBLE_FIRST = ("down", "denied", "missing", "invalid", "unknown")
NARROWEST = 10  # Columns of text that an elastic cell keeps.


@dataclass(frozen=True)
class Column:
    """An `elastic` one gives up width when the terminal is narrow. A `number` is set to the right."""

    title: str
    elastic: bool = False
    number: bool = False


def _width() -> int:
    """A pipe gets every character, so that grep finds it."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else 10_000


def _coloured(cell: str) -> str:
    colour = COLOURS.get(cell.strip())
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(cell, fg=colour) if colour and wanted else cell


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    hanging = indent if hanging is None else hanging
    return textwrap.wrap(
        printable(text), _width(), initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )


def table(columns: Sequence[Column], rows: Iterable[tuple[Sequence[object], str | None]]) -> list[str]:
    """Each row is its cells, and a remark that goes on lines of its own below."""
    shown = [([column.title for column in columns], None)] + [
        (["-" if cell is None else printable(str(cell)) for cell in cells], remark) for cells, remark in rows
    ]
    widths = [max(len(cells[place]) for cells, _ in shown) for place in range(len(columns))]
    elastic = [place for place, column in enumerate(columns) if column.elastic]
    excess = sum(widths) + 2 * (len(widths) - 1) - _width()
    while excess > 0 and elastic and widths[widest := max(elastic, key=widths.__getitem__)] > NARROWEST:
        widths[widest] -= 1
        excess -= 1
    lines = []
    for cells, remark in shown:
        fitted = (
            (cell.rjust(width) if column.number else cell.ljust(width))
            if len(cell) <= width
            else cell[: width - 1] + "~"
            for cell, width, column in zip(cells, widths, columns, strict=True)
        )
        lines.append("  ".join(map(_coloured, fitted)).rstrip())
        lines += wrapped(remark, "    ") if remark else []
    return lines


def _age(moment: str | None) -> str | None:
    return moment and span(time.time() - datetime.fromisoformat(moment).timestamp())


def _schedd(resource: str) -> str:
    words = resource.split()
    return words[1] if len(words) > 1 else resource


def _urgency(state: str) -> int:
    return TROUBLE_FIRST.index(state) if state in TROUBLE_FIRST else len(TROUBLE_FIRST)


def status(report: Json) -> list[str]:
    local, resources = report["local"], report["resources"]
    states = Counter(row["state"] for row in resources)
    counts = ", ".join(f"{states[state]:,} {state}" for state in sorted(states, key=_urgency))
    jobs = sum(row["jobs"] for row in resources)
    lines = wrapped(
        f"Mode {report['mode']}. Local schedd {local['schedd'] or ''} is {local['state']}.".replace("  ", " ")
    )
    lines += wrapped(local["reason"], "    ") if local["reason"] else []
    lines += wrapped(f"No job is being acted on: {report['paused']}") if report["paused"] else []
    lines += wrapped(f"{plural(jobs, 'job')} at {plural(len(resources), 'resource')}{f': {counts}' if counts else ''}.")
    if report["unserved"]:
        lines += wrapped(f"{plural(report['unserved'], 'more job')} with no usable site: see `gridmanager jobs`.")
    listed = {row["resource"] for row in resources}
    if idle := [each for each in report["drained"] if each not in listed]:
        lines += wrapped(f"Drained, with no jobs: {', '.join(idle)}.")
    return [*lines, "", *resource_table(resources)] if resources else lines


def resource_table(resources: list[Json]) -> list[str]:
    def order(row: Json) -> tuple[object, ...]:
        return _urgency(row["state"]), -row["missing"], not row["reason"], -row["orphans"], not row["drained"]

    def remark(row: Json) -> str | None:
        drained = "drained; " if row["drained"] and row["state"] != "up" else ""
        return f"{drained}for {_age(row['since'])}: {row['reason']}" if row["reason"] else drained[:-2]

    numbers = ("jobs", "running", "missing", "orphans")
    columns = [Column("SCHEDD", elastic=True), Column("OWNER", elastic=True), Column("STATE")]
    columns += [Column(title, number=True) for title in ("JOBS", "RUN", "MISSING", "ORPHANS", "POLLED")]
    rows = []
    for row in sorted(resources, key=order):
        state = "drained" if row["drained"] and row["state"] == "up" else row["state"]
        rows.append(([row["schedd"], row["owner"], state, *map(row.get, numbers), _age(row["last_poll"])], remark(row)))
    return table(columns, rows)


def jobs(rows: list[Json]) -> list[str]:
    if not rows:
        return ["No jobs."]
    columns = [Column("JOB"), Column("OWNER", elastic=True), Column("SCHEDD", elastic=True), Column("AS")]
    columns += [Column("LOCAL"), Column("REMOTE", elastic=True), Column("STATE")]
    names = ("remote_id", "local_status", "remote_status", "state")
    return table(
        columns,
        (
            ([row["id"], row["owner"], _schedd(row["resource"]), *map(row.get, names)], row["reason"])
            for row in sorted(rows, key=lambda row: _urgency(row["state"]))
        ),
    )


def why(explanation: Json) -> list[str]:
    lines = [line for sentence in explanation["sentences"] for line in wrapped(sentence, "", "  ")]
    if explanation["candidates"]:
        lines.append("The sites that it lists:")
        for each in explanation["candidates"]:
            lines += wrapped(f"{each['resource']}: {each['reason']}", "  - ", "    ")
    return lines + wrapped(f"What to do: {explanation['advice']}", "", "  ")


def history(life: Json) -> list[str]:
    if not life["events"]:
        return [f"Job {life['id']}: nothing is recorded. It has not changed since the history began, or was pruned."]
    lines = [f"Job {life['id']} (times in UTC)"]
    for event in life["events"]:
        details = "".join(f" {name.title()}: {event[name]}" for name in ("by", "reason") if event.get(name))
        when = event["time"][:19].replace("T", " ")
        lines += wrapped(f"{when}  {event['message']}{details}", "", " " * 21)
    phases = list(life["seconds"])
    columns = [Column("TRY"), Column("SCHEDD", elastic=True), Column("AS")]
    columns += [Column(phase.upper(), number=True) for phase in phases]
    rows = [
        (
            [number, _schedd(each["resource"] or "-"), each["remote_id"], *(span(each["seconds"][p]) for p in phases)],
            None,
        )
        for number, each in enumerate(life["attempts"], 1)
    ]
    if len(rows) > 1:
        rows.append((["all", "", "", *(span(life["seconds"][phase]) for phase in phases)], None))
    return [*lines, "", *table(columns, rows)]


def orphans(rows: list[Json]) -> list[str]:
    if not rows:
        return ["No orphans."]
    columns = [Column("SCHEDD", elastic=True), Column("AS"), Column("STATUS"), Column("WAS", elastic=True)]
    return table(
        columns,
        (
            ([_schedd(row["resource"]), row["remote_id"], row["remote_status"], row["global_id"]], row["reason"])
            for row in rows
        ),
    )


def show(lines: Iterable[str]) -> None:
    print("\n".join(lines))
