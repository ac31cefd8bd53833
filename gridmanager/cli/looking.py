"""The commands that read from the daemon."""

import json
import shutil
import sys
import time

import click

from gridmanager.cli import client, tables
from gridmanager.cli.common import json_option, print_json, warn, with_settings
from gridmanager.core.tracking import State
from gridmanager.service import protocol
from gridmanager.service.protocol import Exit
from gridmanager.service.settings import Settings

MOST_SHOWN = 20  # Jobs of a cluster that `why` and `history` spell out.
WATCH_INTERVAL = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


@click.command()
@click.option("--watch", is_flag=True, help="Keep it live until Ctrl-C.")
@json_option
@with_settings
def status(settings: Settings, watch: bool, as_json: bool) -> None:
    """Show one row per resource, trouble first."""
    while True:
        try:
            report = client.ask(settings, protocol.Status(), timeout=30)
            lines = tables.status(report)
        except client.NoDaemonError as error:
            if not watch:
                raise
            report, lines = None, tables.wrapped(str(error))
        if as_json:
            print_json(report) if report else warn(" ".join(lines))
        elif watch and sys.stdout.isatty():
            room = shutil.get_terminal_size().lines - 1
            if len(lines) > room:
                lines[room - 1 :] = [f"... and {len(lines) - room + 1} more lines"]
            print(_CLEAR_SCREEN + "\n".join(lines))
        else:
            tables.show([*lines, ""] if watch else lines)
        if not watch:
            return
        sys.stdout.flush()
        time.sleep(WATCH_INTERVAL)


@click.command()
@click.option("--state", "states", multiple=True, type=click.Choice([*map(str, State)], case_sensitive=False))
@click.option("--resource", metavar="RESOURCE", help="A remote schedd's name, or a whole GridResource.")
@click.option("--owner", metavar="NAME")
@json_option
@with_settings
def jobs(settings: Settings, states: tuple[str, ...], resource: str | None, owner: str | None, as_json: bool) -> None:
    """Show one row per job, trouble first."""
    rows = client.ask(settings, protocol.Jobs(list(states), resource, owner))
    print_json(rows) if as_json else tables.show(tables.jobs(rows))


def _show_each(blocks: list[list[str]], total: int) -> None:
    print("\n\n".join("\n".join(block) for block in blocks))
    if total > len(blocks):
        warn(f"{total - len(blocks):,} more jobs are not shown; name one, or use --json")


@click.command()
@click.argument("job")
@json_option
@with_settings
def why(settings: Settings, job: str, as_json: bool) -> None:
    """Say where JOB is, what it waits for, and what to do.

    JOB is an id such as 12.3, or a cluster such as 12.
    """
    found = client.ask(settings, protocol.Why(job))
    print_json(found) if as_json else _show_each([tables.why(each) for each in found[:MOST_SHOWN]], len(found))


@click.command()
@click.argument("job")
@json_option
@with_settings
def history(settings: Settings, job: str, as_json: bool) -> None:
    """Show JOB's transitions and attempts, also after it has left the queue."""
    found = client.ask(settings, protocol.History(job))
    print_json(found) if as_json else _show_each([tables.history(each) for each in found[:MOST_SHOWN]], len(found))


@click.command()
@click.option("--follow", is_flag=True, help="Go on printing events as they happen, through restarts of the daemon.")
@click.option("--after", type=click.IntRange(0, 2**63 - 1), default=0, metavar="SEQ", help="Start after this `seq`.")
@click.option("--json", "as_json", is_flag=True, hidden=True)
@with_settings
def events(settings: Settings, follow: bool, after: int, as_json: bool) -> Exit:
    """Print the recorded events as JSON lines."""
    connected = False
    while True:
        try:
            client.ask(settings, protocol.Events(2**63 - 1))
            connected = True
            for line in client.lines(settings, protocol.Events(after, follow), None if follow else client.READ_TIMEOUT):
                if client.is_reply(line):
                    return Exit.FINE
                after = json.loads(line)["seq"]
                print(line.decode(), end="", flush=follow)
        except client.NoDaemonError:
            if not (follow and connected):
                raise
            time.sleep(0.5)
