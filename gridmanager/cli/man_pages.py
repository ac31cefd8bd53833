"""Man pages, made from the commands' own help."""

import inspect
from collections.abc import Iterable, Iterator

import click

from gridmanager import __version__

_ESCAPES = str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "^": r"\(ha", "~": r"\(ti"})


def pages(group: click.Group) -> dict[str, str]:
    """The text of each page, by file name."""
    top = click.Context(group, info_name=group.name, **group.context_settings)
    commands = [click.Context(command, top, name) for name, command in sorted(group.commands.items())]
    summaries = [(f"{_title(each)}(1)", _summary(each.command)) for each in commands]
    found = {f"{_title(top)}.1": [*_page(top), ".SH COMMANDS", *_entries(summaries)]}
    for each in commands:
        found[f"{_title(each)}.1"] = [*_page(each), ".SH SEE ALSO", f".BR {_title(top)} (1)"]
    return {name: "\n".join(lines) + "\n" for name, lines in found.items()}


def _title(context: click.Context) -> str:
    return context.command_path.replace(" ", "-")


def _summary(command: click.Command) -> str:
    return command.get_short_help_str(limit=1000)


def _page(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f'.TH "{_title(context).upper()}" 1 "" "gridmanager {__version__}" "gridmanager manual"'
    yield from (".nh", ".ad l")  # A flag or a path must not be split at the end of a line.
    yield from (".SH NAME", _roff(f"{_title(context)} - {_summary(command)}"))
    yield from (".SH SYNOPSIS", f".B {_roff(context.command_path)}")
    yield _roff(" ".join(command.collect_usage_pieces(context)))
    yield ".SH DESCRIPTION"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        lines = [_roff(line) for line in paragraph.removeprefix("\b\n").splitlines()]
        yield from (".PP", ".nf", *lines, ".fi") if paragraph.startswith("\b") else (".PP", *lines)
    yield ".SH OPTIONS"
    yield from _entries(filter(None, (each.get_help_record(context) for each in command.get_params(context))))


def _entries(entries: Iterable[tuple[str, str]]) -> Iterator[str]:
    for term, meaning in entries:
        yield from (".TP", rf"\fB{_roff(term)}\fR", _roff(" ".join(meaning.split())))


def _roff(line: str) -> str:
    escaped = line.translate(_ESCAPES)
    return rf"\&{escaped}" if escaped.startswith(".") else escaped
