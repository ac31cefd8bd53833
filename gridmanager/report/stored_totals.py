"""The totals in the history's file.

Each hour is also added to ever longer spans, so that any period is a few dozen rows for each place.
"""

import sqlite3
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

import msgspec

from gridmanager.core.ids import Site
from gridmanager.core.totals import Scope, Totals
from gridmanager.drivers import parse_resource
from gridmanager.report.periods import HOUR
from gridmanager.report.sql import Damaged, Value, raw

SPANS = (1, 6, 48, 384)  # Hours. Each is a multiple of the one before.
LEAST_STEPS = (0, 8, 6, 4)  # Of each span in a period, for its trend. Longer spans have larger rows, so fewer are read.
MOST_STATEMENTS = 300_000  # That wait for a file that can't be written.

_encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(Totals)
_PLACE = "resource = CAST(? AS TEXT) AND owner = CAST(? AS TEXT) AND job_group = CAST(? AS TEXT)"


def _decode(body: bytes) -> Totals:
    try:
        return _decoder.decode(body)
    except (msgspec.DecodeError, TypeError) as error:
        raise Damaged("it holds garbled totals") from error


def add(connection: sqlite3.Connection, news: Mapping[tuple[int, Scope], Totals]) -> None:
    """The keys are hours since the epoch, and places."""
    ids = {place: _place_id(connection, place) for place in {place for _, place in news}}
    for (hour, place), totals in news.items():
        for span in SPANS:
            key = (span, hour // span * span, ids[place])
            row = connection.execute("SELECT body FROM totals WHERE span = ? AND start = ? AND place = ?", key)
            stored = _decode(found[0]) if (found := row.fetchone()) else Totals()
            stored.absorb(totals)
            connection.execute("INSERT OR REPLACE INTO totals VALUES (?, ?, ?, ?)", (*key, _encode(stored)))


def _place_id(connection: sqlite3.Connection, place: Scope) -> int:
    if found := connection.execute(f"SELECT id FROM places WHERE {_PLACE}", raw(*place)).fetchone():
        return int(found[0])
    insert = "INSERT INTO places VALUES (NULL, CAST(? AS TEXT), CAST(? AS TEXT), CAST(? AS TEXT))"
    return connection.execute(insert, raw(*place)).lastrowid or 0


def prune(connection: sqlite3.Connection, before: float) -> None:
    """A longer span goes with its last hour."""
    for span in SPANS:
        connection.execute("DELETE FROM totals WHERE span = ? AND start <= ?", (span, int(before // HOUR) - span))
    connection.execute("DELETE FROM places WHERE id NOT IN (SELECT place FROM totals WHERE span = ?)", (SPANS[-1],))


def step_of(first: int, end: int) -> int:
    """The longest span that shows a trend over these hours."""
    return max(span for span, least in zip(SPANS, LEAST_STEPS, strict=True) if (end - first) // span >= least)


def resources(connection: sqlite3.Connection) -> list[str]:
    """The GridResource of every site that has totals."""
    return [resource for (resource,) in connection.execute("SELECT DISTINCT resource FROM places")]


def first_hour(connection: sqlite3.Connection) -> int | None:
    hour: int | None = connection.execute("SELECT min(start) FROM totals WHERE span = 1").fetchone()[0]
    return hour


def read(connection: sqlite3.Connection, first: int, end: int) -> Iterator[tuple[int, Scope, Totals]]:
    """Rows that cover the hours from `first` up to `end` exactly, each with its first hour."""
    places, spellings = {}, dict[Site, str]()
    for number, resource, owner, group in connection.execute("SELECT * FROM places ORDER BY id DESC"):
        places[number] = Scope(spellings.setdefault(parse_resource(resource), resource), owner, group)
    query = "SELECT start, place, body FROM totals WHERE span = ? AND start >= ? AND start < ?"
    for piece in _cover(first, end, SPANS.index(step_of(first, end))):
        for start, place, body in connection.execute(query, piece):
            yield start, places[place], _decode(body)


def _cover(first: int, end: int, tier: int) -> Iterator[tuple[int, int, int]]:
    span = SPANS[tier]
    low, high = -(-first // span) * span, end // span * span
    if low < high:
        yield span, low, high
    if tier:
        for edge in ((first, low), (high, end)) if low < high else ((first, end),):
            yield from _cover(*edge, tier - 1)


class Pending:
    """Totals, tallies and rows that are not in the file yet. They go there together, so nothing is counted twice."""

    def __init__(self) -> None:
        self.totals: defaultdict[tuple[int, Scope], Totals] = defaultdict(Totals)
        self.tallies: dict[int, int | None] = {}
        self.statements: deque[tuple[str, list[Value]]] = deque(maxlen=MOST_STATEMENTS)

    def extend(self, later: "Pending") -> None:
        self.tallies.update(later.tallies)
        self.statements.extend(later.statements)
        for key, totals in later.totals.items():
            self.totals[key].absorb(totals)

    def write(self, connection: sqlite3.Connection) -> None:
        add(connection, self.totals)
        for statement, values in self.statements:
            connection.execute(statement, values)
        tallies = self.tallies.items()
        connection.executemany("INSERT OR REPLACE INTO marks VALUES (?, ?)", (m for m in tallies if m[1] is not None))
        connection.executemany("DELETE FROM marks WHERE job = ?", ((job,) for job, tally in tallies if tally is None))
