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
from gridmanager.core.text import plural, span
from gridmanager.service import protocol
from gridmanager.service.protocol import NO_ENDING, Exit, RefusalError
from gridmanager.service.settings import Settings

FIRST_CONTACT = 10.0  # Seconds to wait for a daemon that may be restarting. Once it has answered there is no limit.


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
    """Yields where each job stands, again and again, through restarts. It stops only when the time is up."""
    began = time.monotonic()
    deadline = began + timeout if timeout else math.inf
    rows: dict[str, dict[str, Any]] = {}
    asked, clusters = jobs, [each for each in jobs if "." not in each]
    while True:
        try:
            patience = min(max(deadline - time.monotonic(), 1), client.READ_TIMEOUT)
            found = client.ask(settings, protocol.Progress(asked, departed=not rows), patience)
        except RefusalError as refusal:
            never_answered = not rows and isinstance(refusal, client.NoDaemonError)
            hopeless = refusal.status is not Exit.UNKNOWN or NO_ENDING in str(refusal)
            if hopeless or (never_answered and time.monotonic() > min(began + FIRST_CONTACT, deadline)):
                raise
        else:
            rows.update((row["id"], row) for row in found if row["id"] not in rows or not is_over(rows[row["id"]]))
            asked = clusters + [name for name, row in rows.items() if not is_over(row)]
            yield rows
        if time.monotonic() > deadline:
            return
        time.sleep(min(0.25 + len(asked) / 5000, 5))


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@click.option("--any", "first", is_flag=True, help="Return as soon as one of them is over.")
@click.option("--timeout", type=Duration(), metavar="D", help="Give up after this long, with exit status 3.")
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
    if as_json:
        print_json([{name: row[name] for name in ("id", "outcome", "exit_code", "reason")} for row in rows.values()])
    else:
        for row in over:
            told = row["outcome"] in ("held", "missing")
            say(f"{row['id']} {row['outcome']}: {row['reason']}" if told else f"{row['id']} {row['reason']}")
    if not finished:
        left = f"{plural(len(rows) - len(over), 'job')} still under way" if rows else "no answer from the schedd"
        warn(f"gave up after {span(timeout or 0)}, with {left}")
        return Exit.UNKNOWN
    return Exit.FINE if all(row["outcome"] == "succeeded" for row in over) else Exit.BAD_NEWS
