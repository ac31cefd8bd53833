"""`report`: outcomes over time, as a table, as JSON or as CSV."""

import time
from collections import defaultdict
from typing import Any

import click
import msgspec

from gridmanager.cli import client, report_table, spreadsheet, tables
from gridmanager.cli.all_instances import Host, with_settings_or_host
from gridmanager.cli.common import json_option, print_json, warn
from gridmanager.cli.filters import period_options, resource_option
from gridmanager.cli.report_table import Line, Report
from gridmanager.cli.tables import Json
from gridmanager.core.text import iso
from gridmanager.report import periods
from gridmanager.report.periods import Row, Summary
from gridmanager.service.api import protocol
from gridmanager.settings.schema import Settings

ORIGIN = ("instance", "local_schedd")


@click.command()
@period_options()
@click.option(
    "--by",
    type=click.Choice(["site", "owner", "group"], case_sensitive=False),
    default="site",
    show_default=True,
    help="What a row is.",
)
@resource_option
@click.option("--owner", metavar="NAME", help="Only this owner's jobs.")
@click.option("--compare", is_flag=True, help="Put the period before beside it.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with the names that the JSON has.")
@json_option
@click.option("--merge", is_flag=True, help="With --all and --json: add up the instances' rows, as the table does.")
@with_settings_or_host
def report(
    asked: Settings | Host, as_csv: bool, as_json: bool, merge: bool, until: float | None, **options: Any
) -> None:
    """Show outcomes over time, worst first."""
    if as_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    request = protocol.Report(until=time.time() if until is None else until, **options)
    everywhere = isinstance(asked, Host)
    answers = asked.rows(request) if isinstance(asked, Host) else client.ask(asked, request)
    if not answers:
        print_json([]) if as_json else None
        return
    found = assemble(answers, request.by, merge or not as_json)
    if not (as_json or as_csv):
        tables.show(report_table.table(found))
        return
    rows = [as_object(found, line, everywhere) for line in found.lines]
    if as_json:
        print_json(rows)
    else:
        spreadsheet.show(as_object(found, found.total, everywhere), rows)
    if found.period.incomplete:
        warn("condor_history is still being read, so these figures lack some older jobs")


def assemble(answers: list[Json], by: periods.By, merge: bool) -> Report:
    """Each answer is one instance's. With `merge`, a site, owner or group has one line however many of them know it."""
    summaries = [msgspec.convert(each["periods"], list[Summary], str_keys=True) for each in answers]
    rows: defaultdict[tuple[int, str], tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    origins: defaultdict[tuple[int, str], dict[int, Json]] = defaultdict(dict)
    for number, (answer, both) in enumerate(zip(answers, summaries, strict=True)):
        for which, summary in enumerate(both):
            for row in summary.rows:
                key = 0 if merge else number, row.key or row.name
                rows[key][which].append(row)
                origins[key][number] = answer
    lines = []
    for key, (now, before) in rows.items():
        like = (now or before)[0]
        lines.append(Line(periods.total(now, like), periods.total(before, like), list(origins[key].values())))
    lines.sort(key=lambda line: periods.worst_first(line.now))
    total = Line(periods.total(line.now for line in lines), periods.total(line.before for line in lines), [])
    total.now.verdict = total.before.verdict = None
    period, *previous = map(_covered, zip(*summaries, strict=True))
    return Report(by, period, next(iter(previous), None), lines, total)


def _covered(summaries: tuple[Summary, ...]) -> Summary:
    """One period of several instances. It is on record, and was watched, only since it was by all."""
    return Summary(
        min(each.since for each in summaries),
        max(each.until for each in summaries),
        [],
        max(each.recorded_since for each in summaries),
        max(each.watched_since for each in summaries),
        any(each.incomplete for each in summaries),
    )


def as_object(found: Report, line: Line, everywhere: bool) -> Json:
    def of(period: Summary, row: Row, whole: Row) -> Json:
        return {"since": iso(period.since), "until": iso(period.until), **periods.figures(row, whole)}

    name = line.now.name or None
    row: Json = {"site": line.now.site, "resource": name} if found.by == "site" else {found.by: name}
    for label in ORIGIN if everywhere else ():
        row[label] = " ".join(each[label] for each in line.origins if each[label]) or None
    row |= of(found.period, line.now, found.total.now)
    row["recorded_since"] = iso(max(found.period.recorded_since, (found.previous or found.period).since))
    if found.previous:
        before = row["previous"] = of(found.previous, line.before, found.total.before)
        if not found.knows_previous:
            before |= {name: None for name, each in before.items() if isinstance(each, int | float)}
    return row
