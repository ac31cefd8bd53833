"""`wait`, and the progress bar that `move` shares."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from gridmanager.cli import client
from gridmanager.cli.common import Duration, json_option, print_json, say, warn, with_settings
from gridmanager.core.ids import split_id
from gridmanager.core.text import plural, span
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import NO_ENDING, Exit, RefusalError
from gridmanager.settings.schema import Settings

FIRST_CONTACT = 10.0  # Seconds to wait for a daemon that may be restarting. Once it has answered there is no limit.
ONE_LOOK = 30.0  # Seconds that the daemon gets to answer under `--timeout 0`.


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of how many are done and how many there are. Only a terminal gets a bar."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def follow(
    settings: Settings, jobs: list[str], is_over: Callable[[dict[str, Any]], bool], timeout: float | None
) -> Iterator[dict[str, dict[str, Any]]]:
    """Yields where each job stands, again and again, through restarts, until the time is up. 0 means one look."""
    began = time.monotonic()
    deadline = math.inf if timeout is None else began + timeout
    rows: dict[str, dict[str, Any]] = {}
    asked, clusters = jobs, {each for each in jobs if "." not in each}
    while True:
        try:
            patience = min(max(deadline - time.monotonic(), 1), client.READ_TIMEOUT) if timeout != 0 else ONE_LOOK
            found = client.ask(settings, protocol.Progress(asked, first=not rows), patience)
        except RefusalError as refusal:
            give_up_at = min(began + FIRST_CONTACT, deadline) if isinstance(refusal, client.NoDaemonError) else deadline
            hopeless = refusal.status is not Exit.UNKNOWN or NO_ENDING in str(refusal)
            if hopeless or (not rows and time.monotonic() > give_up_at):
                raise
        else:
            rows.update((row["id"], row) for row in found if row["id"] not in rows or not is_over(rows[row["id"]]))
            # A cluster stands for its jobs in the queue. Those that have left it must be asked for by name.
            implied = {row["id"] for row in found if row["id"].partition(".")[0] in clusters}
            asked = [*clusters, *(name for name, row in rows.items() if not is_over(row) and name not in implied)]
            yield rows
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(0.25 + len(rows) / 5000, 5, left))


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@click.option("--any", "first", is_flag=True, help="Return as soon as one of them is over.")
@click.option("--timeout", type=Duration(), metavar="D", help="Give up after this long, with status 3. 0 looks once.")
@json_option
@with_settings
def wait(settings: Settings, jobs: tuple[str, ...], first: bool, timeout: float | None, as_json: bool) -> Exit:
    """Wait until the jobs are over.

    Exits with 0 if all exited with code 0, and with 1 if one failed, was removed or held, or is missing. A retry or a
    move is not the end.
    """
    rows: dict[str, dict[str, Any]] = {}
    over: list[dict[str, Any]] = []
    finished = False
    with progress_bar("Waiting") as show:
        for rows in follow(settings, list(jobs), lambda row: row["outcome"] is not None, timeout):
            over = [row for row in rows.values() if row["outcome"]]
            show(len(over), len(rows))
            if finished := len(over) >= (1 if first else len(rows)):
                break
    ordered = [rows[name] for name in sorted(rows, key=split_id)]
    if as_json:
        print_json([{name: row[name] for name in ("id", "outcome", "exit_code", "reason")} for row in ordered])
    else:
        for row in filter(lambda row: row["outcome"], ordered):
            told = row["outcome"] in ("held", "missing")
            say(f"{row['id']} {row['outcome']}: {row['reason']}" if told else f"{row['id']} {row['reason']}")
    if not finished:
        left = f"{plural(len(rows) - len(over), 'job')} still under way"
        warn(f"gave up after {span(timeout)}, with {left}" if timeout else left)
        return Exit.UNKNOWN
    return Exit.FINE if all(row["outcome"] == "succeeded" for row in over) else Exit.BAD_NEWS
