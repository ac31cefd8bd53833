"""What the commands share: options, settings, and ways to print."""

import functools
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from gridmanager.core.durations import parse_duration
from gridmanager.core.text import printable
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.settings import loader
from gridmanager.settings.schema import Settings

Function = TypeVar("Function", bound=Callable[..., Any])

CLOSED_PIPE = 128 + signal.SIGPIPE  # As a shell reports it for any other tool.
_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The settings. Default: $GRIDMANAGER_CONFIG, then /etc/gridmanager/gridmanager.yaml, then built-in ones.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
reason_option = click.option("--reason", metavar="TEXT", help="Why, for the log and the history.")


def locate(config: Path | None) -> Path | None:
    return loader.locate(config or click.get_current_context().find_root().params.get("config"))


def load(config: Path | None) -> tuple[Settings, Path | None]:
    path = locate(config)
    try:
        return loader.load(path), path and path.absolute()
    except loader.SettingsError as error:
        raise RefusalError(Exit.USAGE, str(error)) from None


def with_settings(command: Callable[..., Exit | None]) -> Callable[..., None]:
    """Adds `--config`, passes the settings as the first argument, and exits with the status returned."""

    @config_option
    @functools.wraps(command)
    def run(config: Path | None, **options: Any) -> None:
        exit_with(lambda: command(load(config)[0], **options))

    return run


def exit_with(command: Callable[[], Exit | None]) -> None:
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        sys.exit(CLOSED_PIPE)
    sys.exit(status)


class Duration(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def print_json(result: object) -> None:
    print_json_text(msgspec.json.encode(result))


def print_json_text(encoded: bytes, flush: bool = False) -> None:
    """In ASCII, so that nothing in it can act on a terminal."""
    text = encoded.decode()
    if not text.isascii() or "\x7f" in text:
        text = _BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
    print(text, flush=flush)


def say(text: str) -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(f"gridmanager: {printable(text)}", file=sys.stderr)
