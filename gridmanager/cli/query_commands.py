"""`status`, `jobs`, `why` and `history`: the commands that read from the daemon."""

import os
import shutil
import sys
import time
from collections.abc import Callable

import click

from gridmanager.cli import client, status_table, tables
from gridmanager.cli.all_instances import Host, show_rows, with_settings_or_host
from gridmanager.cli.common import json_option, print_json, print_json_text, warn, with_settings
from gridmanager.cli.filters import resource_option
from gridmanager.core.jobs import Status
from gridmanager.core.text import plural
from gridmanager.core.tracking import State
from gridmanager.service.api import protocol
from gridmanager.settings.schema import Settings

MOST_SHOWN = 20  # Jobs of a cluster that `why` and `history` spell out.
WATCH_INTERVAL = 2.0
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


@click.command()
@click.option("--by", type=click.Choice(["site", "resource"]), default="site", help="A row for each. Default: site.")
@click.option("--trouble", is_flag=True, help="Only the sites that are in trouble.")
@resource_option
@click.option("--owner", metavar="NAME", help="Only this owner's jobs.")
@click.option("--watch", is_flag=True, help="Keep it live until Ctrl-C.")
@json_option
@with_settings_or_host
def status(
    asked: Settings | Host, by: str, trouble: bool, resource: str | None, owner: str | None, watch: bool, as_json: bool
) -> None:
    """Show one row for each site, trouble first."""
    request = protocol.Status(resource, owner, trouble)
    while True:
        reports, problems = _look(asked, request, watch)
        lines = [] if as_json else status_table.status(reports, by, trouble)
        if watch:
            lines = [*(line for each in problems for line in tables.wrapped(each)), *lines]
        if as_json:
            for problem in problems if watch else ():
                warn(problem)
            for each in [reports] if isinstance(asked, Host) else reports:
                print_json(each)
        elif watch and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            _redraw(lines)
        else:
            tables.show([*lines, ""] if watch else lines)
        if not watch:
            return
        sys.stdout.flush()
        time.sleep(WATCH_INTERVAL)


def _look(asked: Settings | Host, request: protocol.Status, watch: bool) -> tuple[list[tables.Json], list[str]]:
    """The status of each instance, and what stood in the way."""
    if isinstance(asked, Host):
        return asked.statuses(request), asked.problems()
    try:
        return [client.ask(asked, request, timeout=30)], []
    except client.NoDaemonError as error:
        if not watch:
            raise
        return [], [str(error)]


def _redraw(lines: list[str]) -> None:
    """Overwrites the screen line by line, which doesn't flicker as clearing it does."""
    room = max(shutil.get_terminal_size().lines - 2, 1)
    more = f"... and {len(lines) - room:,} more lines. " if len(lines) > room else ""
    footer = f"{more}As of {time.strftime('%H:%M:%S')}; Ctrl-C ends."
    print(_HOME + "".join(f"{_CLEAR_LINE}{line}\n" for line in [*lines[:room], footer]), end=_CLEAR_BELOW)


@click.command()
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice([*map(str, State)], case_sensitive=False),
    metavar="STATE",
    help=f"One of {', '.join(State)}. May be repeated.",
)
@resource_option
@click.option("--owner", metavar="NAME", help="The jobs' owner.")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([each.name.lower() for each in Status], case_sensitive=False),
    metavar="STATUS",
    help="In the local queue or at the site, such as idle, running or held. May be repeated.",
)
@click.option("--group", metavar="NAME", help="The jobs' value of group_by.")
@click.option("--reason", metavar="TEXT", help="Only those whose reason has this text in it, in any letter case.")
@click.option("--ids", is_flag=True, help="Print only the ids, one a line, as for `xargs -r condor_release`.")
@json_option
@with_settings_or_host
def jobs(
    asked: Settings | Host,
    states: tuple[str, ...],
    resource: str | None,
    owner: str | None,
    statuses: tuple[str, ...],
    group: str | None,
    reason: str | None,
    ids: bool,
    as_json: bool,
) -> None:
    """Show one row per job, trouble first."""
    request = protocol.Jobs(list(states), resource, owner, [each.upper() for each in statuses], group, reason)
    if reason is not None and not reason.strip():
        raise click.BadParameter("it is empty, and would match every reason", param_hint="'--reason'")
    if ids and as_json:
        raise click.UsageError("Give either --ids or --json.")
    if ids:
        if isinstance(asked, Host):
            raise click.UsageError("--ids takes no --all, since each schedd has its own job 12.3. Use --config.")
        sys.stdout.writelines(f"{row['id']}\n" for row in client.ask(asked, request))
    elif as_json and isinstance(asked, Settings):
        print_json_text(client.ask_for_text(asked, request))  # It may be tens of megabytes.
    else:
        show_rows(asked, request, as_json, tables.jobs)


def _show_each(found: tables.Json, as_json: bool, describe: Callable[[tables.Json], list[str]]) -> None:
    if as_json:
        print_json(found["jobs"])
        return
    print("\n\n".join("\n".join(describe(each)) for each in found["jobs"]), flush=True)
    if rest := found["total"] - len(found["jobs"]):
        warn(f"{plural(rest, 'more job')} not shown; name one, or use --json")


@click.command()
@click.argument("job")
@json_option
@with_settings
def why(settings: Settings, job: str, as_json: bool) -> None:
    """Say where JOB is, what it waits for, and what to do.

    JOB is an id such as 12.3, or a cluster such as 12.
    """
    _show_each(client.ask(settings, protocol.Why(job, None if as_json else MOST_SHOWN)), as_json, tables.why)


@click.command()
@click.argument("job")
@json_option
@with_settings
def history(settings: Settings, job: str, as_json: bool) -> None:
    """Show JOB's transitions and attempts, also after it has left the queue."""
    _show_each(client.ask(settings, protocol.History(job, None if as_json else MOST_SHOWN)), as_json, tables.history)
