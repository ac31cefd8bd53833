"""Results as people read them. Text from jobs and sites is never taken for markup.

`rich` measures and colours the text. Its `Table` takes milliseconds a row, which would be minutes for a
factory's jobs, and has no place for a remark below a row.
"""

import contextlib
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from gridmanager.core.ids import MalformedError
from gridmanager.core.text import epoch, printable, span
from gridmanager.drivers import grid_type_of, parse_resource

Json = dict[str, Any]

COLOURS = dict.fromkeys(("down", "denied", "black_hole", "failing", "holding", "stalled", "missing", "invalid"), "red")
COLOURS |= dict.fromkeys(("flaky", "degraded", "bad_jobs", "suspect", "unknown", "waiting", "drained"), "yellow")
TROUBLE_FIRST = tuple(COLOURS)
NARROWEST = 8  # Columns of text that an elastic cell keeps.
MOST_ABOVE, READABLE = 20, 30  # With more cells than that on lines above their rows, they are cut to a readable width.
SHORTER = {"TRANSFERRING_OUTPUT": "TRANSFER"}


@dataclass(frozen=True)
class Column:
    """An `elastic` one gives up width when the terminal is narrow. A `number` is set to the right.

    One that is kept `whole` gives up width too, but a cell that no longer fits goes on a line above its row, unless
    there are so many that they would double the table.
    """

    title: str
    elastic: bool = False
    number: bool = False
    whole: bool = False

    def fit(self, cell: str, width: int) -> str:
        if cell_len(cell) > width:
            from rich.cells import set_cell_size

            # Names of sites differ at their start, and names of schedds on one host at their end.
            end = set_cell_size(cell[::-1], width // 4)[::-1]
            return f"{set_cell_size(cell, width - 1 - width // 4)}~{end}"
        padding = " " * (width - cell_len(cell))
        return padding + cell if self.number else cell + padding


def cell_len(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich import cells

    return cells.cell_len(text)


def width() -> int:
    """A pipe gets every character, so that grep finds it."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 10_000


def _coloured_states() -> dict[str, str]:
    if not sys.stdout.isatty():
        return {}
    from rich.console import Console  # It is slow to load, and scripts have no use for it.

    terminal = Console(force_terminal=True)
    with terminal.capture() as captured:
        for state, colour in COLOURS.items():
            terminal.print(state, style=colour, soft_wrap=True)
    return dict(zip(COLOURS, captured.get().splitlines(), strict=True))


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    hanging = indent if hanging is None else hanging
    return textwrap.wrap(
        printable(text), width(), initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )


def table(columns: Sequence[Column], rows: Iterable[tuple[Sequence[object], str | list[str] | None]]) -> list[str]:
    """Each row is its cells, and a remark or several that go below it. Neighbours with the same remark share it."""
    shown = [([column.title for column in columns], None)] + [
        (["-" if cell is None else printable(str(cell)) for cell in cells], remark) for cells, remark in rows
    ]
    widths, gap = _widths(columns, [cells for cells, _ in shown])
    columns = [
        replace(column, whole=False)
        if column.whole and room >= READABLE and sum(cell_len(cells[place]) > room for cells, _ in shown) > MOST_ABOVE
        else column
        for place, (column, room) in enumerate(zip(columns, widths, strict=True))
    ]
    colours = _coloured_states()
    lines = []
    for remark, neighbours in groupby(shown, key=itemgetter(1)):
        run = [cells for cells, _ in neighbours]
        first, *rest = (_lines(columns, cells, widths, gap, colours) for cells in run)
        shared = f"this and the next {len(rest):,}: " if rest else ""
        remarks = [remark] if isinstance(remark, str) else remark or []
        lines += [*first, *(line for each in remarks if each for line in wrapped(f"{shared}{each}", "    "))]
        lines += [line for row in rest for line in row]
    return lines


def table_of(
    columns: Sequence[Column],
    rows: Sequence[Json],
    cells: Callable[[Json], Sequence[object]],
    remark: Callable[[Json], str | None],
) -> list[str]:
    """Rows from several instances get a first column for their access point."""
    first = [Column("AP", elastic=True)] if rows and origin(rows[0]) else []
    return table([*first, *columns], (([*origin(row), *cells(row)], remark(row)) for row in rows))


def origin(row: Json) -> list[str]:
    """The local schedd of a row from `--all`. A terminal is spared the host's name, which they all share."""
    if "instance" not in row:
        return []
    name = row["local_schedd"] or row["instance"]
    return [name.partition("@")[0] if sys.stdout.isatty() else name]


def _lines(
    columns: Sequence[Column], cells: list[str], widths: list[int], gap: str, colours: dict[str, str]
) -> list[str]:
    above = []
    for place, column in enumerate(columns):
        if column.whole and cell_len(cells[place]) > widths[place]:
            above += wrapped(cells[place])
            cells[place] = ""
    fitted = list(map(Column.fit, columns, cells, widths))
    for place, cell in enumerate(cells if colours else ()):
        if cell in colours and columns[place].title == "STATE":
            fitted[place] = fitted[place].replace(cell, colours[cell])
    return [*above, gap.join(fitted).rstrip()]


def _widths(columns: Sequence[Column], rows: list[list[str]]) -> tuple[list[int], str]:
    """With the gap between two columns."""
    widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
    elastic = [place for place, column in enumerate(columns) if column.elastic or column.whole]
    is_tight = sum(widths) + 2 * (len(widths) - 1) > width() and any(column.whole for column in columns)
    gap = " " if is_tight else "  "
    excess = sum(widths) + len(gap) * (len(widths) - 1) - width()
    while excess > 0 and elastic and widths[widest := max(elastic, key=widths.__getitem__)] > NARROWEST:
        widths[widest] -= 1
        excess -= 1
    return widths, gap


def age(moment: str | None) -> str | None:
    return moment and span(time.time() - epoch(moment))


def schedd_of(resource: str) -> str:
    words, kind = resource.split(), grid_type_of(resource)
    if kind and " " in kind.prefix:  # Its second word is no site's name.
        with contextlib.suppress(MalformedError):
            return parse_resource(resource).schedd
    return words[1] if len(words) > 1 else resource


def urgency(state: str) -> int:
    return TROUBLE_FIRST.index(state) if state in TROUBLE_FIRST else len(TROUBLE_FIRST)


def jobs(rows: list[Json]) -> list[str]:
    if not rows:
        return ["No jobs."]
    columns = [Column("JOB"), Column("OWNER", elastic=True), Column("SITE", elastic=True), Column("AS")]
    columns += [Column("LOCAL"), Column("REMOTE"), Column("STATE")]

    def cells(row: Json) -> list[object]:
        statuses = (SHORTER.get(row[name], row[name]) for name in ("local_status", "remote_status"))
        return [row["id"], row["owner"], schedd_of(row["resource"]), row["remote_id"], *statuses, row["state"]]

    def order(row: Json) -> tuple[bool, int]:
        """Held jobs come after the missing, which are held too or soon will be."""
        held = "HELD" in (row["local_status"], row["remote_status"]) and row["reason"]
        return not held and row["state"] != "missing", urgency(row["state"])

    return table_of(columns, sorted(rows, key=order), cells, itemgetter("reason"))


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
    columns = [Column("COPY"), Column("SITE", elastic=True), Column("AS")]
    columns += [Column(phase.upper(), number=True) for phase in phases]
    rows = [
        (
            [
                number,
                schedd_of(each["resource"] or "-"),
                each["remote_id"],
                *(span(each["seconds"][p]) for p in phases),
            ],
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
    columns = [Column("SITE", elastic=True), Column("AS"), Column("STATUS"), Column("WAS", elastic=True)]
    return table(
        columns,
        (
            ([schedd_of(row["resource"]), row["remote_id"], row["remote_status"], row["global_id"]], row["reason"])
            for row in rows
        ),
    )


def show(lines: Iterable[str]) -> None:
    print("\n".join(lines))
