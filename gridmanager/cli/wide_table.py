"""A table of names and many figures, in which no name is ever shortened."""

from collections.abc import Sequence
from typing import NamedTuple

from gridmanager.cli.tables import cell_len, width, wrapped
from gridmanager.core.text import printable


class Layout(NamedTuple):
    """`rows` begin with the titles. A name that is longer than `room` has a line to itself."""

    keys: list[str]
    rows: list[tuple[str, dict[str, str]]]
    widths: dict[str, int]
    gap: int
    room: int

    def lines(self, remarks: Sequence[str]) -> list[str]:
        """Each remark goes below its row."""
        lines = []
        for (name, cells), remark in zip(self.rows, ["", *remarks], strict=True):
            figures = "".join(cells[key].rjust(self.gap + self.widths[key]) for key in self.keys).rstrip()
            if cell_len(name) > self.room:
                lines += [*wrapped(name), " " * self.room + figures]
            else:
                lines.append(name + " " * (self.room - cell_len(name)) + figures)
            lines += wrapped(remark, "    ")
        return lines


def fit(title: str, names: Sequence[str], cells: Sequence[dict[str, str]], spare: Sequence[str]) -> Layout:
    """A column's title is the last word of its key. While names need the room, those that begin with a `spare` go."""
    keys = list(cells[0])
    rows = [(title, {key: key.split()[-1].upper() for key in keys}), *zip(map(printable, names), cells, strict=True)]
    widths = {key: max(len(each[key]) for _, each in rows) for key in keys}
    longest = max(cell_len(name) for name, _ in rows)
    for gap, dropped in ((2, 0), *((1, count) for count in range(len(spare) + 1))):
        kept = [key for key in keys if key.split()[0] not in spare[:dropped]]
        room = width() - sum(gap + widths[key] for key in kept)
        if room >= longest:
            break
    return Layout(kept, rows, widths, gap, max(min(room, longest), 0))
