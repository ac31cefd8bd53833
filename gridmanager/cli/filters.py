"""The options with which commands choose a time, a period or some sites."""

import functools
import time
from collections.abc import Callable
from typing import Any

import click
import tzlocal

from gridmanager.core.durations import parse_duration
from gridmanager.core.times import local_time, parse_end, parse_past, parse_time

Command = Callable[..., Any]

resource_option = click.option(
    "--resource", metavar="SITE", help="Only these sites: a name, a whole GridResource or a glob."
)


def coming_time(text: str) -> float:
    """The type of an option. A duration counts from now."""
    return parse_time(text, time.time(), tzlocal.get_localzone())


def any_time(text: str) -> float:
    """The same, for a time that may have passed."""
    return parse_time(text, time.time(), tzlocal.get_localzone(), may_be_past=True)


def period_options(length: str | None = "24h") -> Callable[[Command], Command]:
    """Adds `--since` and `--until`, which the command gets in seconds since the epoch. No `--until` is None.

    With no `--since`, the period is `length` long, or else begins at 0.
    """
    default = f" Default: {length} before the end." if length else ""

    def decorate(command: Command) -> Command:
        @click.option("--since", metavar="TIME", help=f"From then: 2h (ago), 14:00 or 2031-03-02T14:00.{default}")
        @click.option("--until", metavar="TIME", help="Up to then, in the same forms.")
        @functools.wraps(command)
        def run(*arguments: Any, since: str | None, until: str | None, **options: Any) -> Any:
            start, end = _period(since, until, length)
            return command(*arguments, since=start, until=end, **options)

        return run

    return decorate


def _period(since: str | None, until: str | None, length: str | None) -> tuple[float, float | None]:
    now, zone = time.time(), tzlocal.get_localzone()
    start = None if since is None else _read("--since", lambda: parse_past(since, now, zone))
    end = None if until is None else _read("--until", lambda: parse_end(until, since, now, zone))
    if start is None:
        start = max(min(now, now if end is None else end) - parse_duration(length), 0.0) if length else 0.0
    if start > now:
        raise click.BadParameter(f"{local_time(start, zone)} has not come yet", param_hint="'--since'")
    if end is not None and end <= start:
        times = f"{local_time(start, zone)} is not before {local_time(end, zone)}"
        raise click.UsageError(f"--since must reach further back than --until: {times}.")
    return start, end


def _read(option: str, parse: Callable[[], float]) -> float:
    try:
        return parse()
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=f"'{option}'") from None
