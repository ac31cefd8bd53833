"""Events as rows of the history's file.

Most events differ from many others only in their job and a number or two. The rest, an event's shape, is stored once.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from gridmanager.core.events import LEVELS, Event
from gridmanager.report.encoding import encode
from gridmanager.report.sql import Damaged, raw

GENERATION = 250_000  # Events that may share a shape, so that a shape is known to be unused once they are gone.
MOST_SHAPES = 20_000  # Remembered at once.
_PARTICULAR = frozenset({"remote_id", "global_id"})
_ROWS = "SELECT seq, time, job, shape, body FROM events"
_Shape: TypeAlias = tuple[Event, Sequence[str]]  # With the names of the fields that each row gives.


def last_seq(connection: sqlite3.Connection) -> int:
    (seq,) = connection.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = 'events'").fetchone()
    return int(seq or 0)


class EventWriter:
    """A shape's id is the seq of its first event. Use a new writer after a failed transaction or a prune."""

    def __init__(self) -> None:
        self._shapes: dict[bytes, int] = {}

    def write(self, connection: sqlite3.Connection, events: Iterable[Event]) -> None:
        shapes, rows = [], []
        for seq, event in enumerate(events, last_seq(connection) + 1):
            job = event.fields.get("job")
            own = [name for name, value in event.fields.items() if name in _PARTICULAR or type(value) is float]
            # A job that is text comes back from its column.
            common = event.fields | dict.fromkeys(own) | ({"job": ""} if isinstance(job, str) else {})
            shape = encode((event.name, event.message, common, own))
            digest = hashlib.blake2b(shape, digest_size=16).digest()
            if self._shapes.get(digest, -1) // GENERATION != seq // GENERATION:
                if len(self._shapes) >= MOST_SHAPES:
                    self._shapes.clear()
                self._shapes[digest] = seq
                shapes.append((seq, shape))
            body = encode([event.fields[name] for name in own])[1:-1]
            rows.append((seq, event.time, None if job is None else raw(str(job))[0], self._shapes[digest], body))
        connection.executemany("INSERT INTO shapes VALUES (?, CAST(? AS TEXT))", shapes)
        insert = "INSERT INTO events (seq, time, job, shape, body) VALUES (?, ?, CAST(? AS TEXT), ?, CAST(? AS TEXT))"
        connection.executemany(insert, rows)


def after(
    connection: sqlite3.Connection, seq: int, since: float, wanted: Callable[[Event], bool]
) -> Generator[tuple[int, Event | None], None, None]:
    """Each row's seq, and its event if that is wanted. `wanted` is shown only the shape."""
    if since:
        seq = max(seq, last_before(connection, since))
    with closing(connection.execute(f"{_ROWS} WHERE seq > ? ORDER BY seq", (seq,))) as rows:
        reader = _Reader(connection, wanted)
        for number, moment, *rest in rows:
            yield number, reader.event(moment, *rest) if moment >= since else None


def last_before(connection: sqlite3.Connection, since: float) -> int:
    first = connection.execute("SELECT seq FROM events WHERE time >= ? ORDER BY time LIMIT 1", (since,)).fetchone()
    return int(first[0] if first else last_seq(connection)) - 1


def of_job(connection: sqlite3.Connection, job: str) -> list[Event]:
    # "/" sorts right after ".", so the range is the jobs of a cluster.
    query = f"{_ROWS} WHERE job = CAST(? AS TEXT) OR (job > CAST(? AS TEXT) AND job < CAST(? AS TEXT)) ORDER BY seq"
    reader = _Reader(connection, lambda _: True)
    rows = connection.execute(query, raw(job, f"{job}.", f"{job}/")).fetchall()
    return [event for _, *row in rows if (event := reader.event(*row))]


def prune(connection: sqlite3.Connection, before: float | None, limit: int) -> int:
    """Deletes up to `limit` events from before that time, or else the oldest, and returns how many."""
    which = "ORDER BY seq" if before is None else "WHERE time < :before"
    query = f"DELETE FROM events WHERE seq IN (SELECT seq FROM events {which} LIMIT :limit)"
    deleted = connection.execute(query, {"before": before, "limit": limit}).rowcount
    (first,) = connection.execute("SELECT min(seq) FROM events").fetchone()
    if first is None:
        connection.execute("DELETE FROM shapes")
    else:
        connection.execute("DELETE FROM shapes WHERE id < ?", (first // GENERATION * GENERATION,))
    return deleted


class _Reader:
    def __init__(self, connection: sqlite3.Connection, wanted: Callable[[Event], bool]) -> None:
        self._connection, self._wanted = connection, wanted
        self._shapes: dict[int, _Shape | None] = {}

    def event(self, moment: float, job: str | None, shape: int | None, body: str) -> Event | None:
        try:
            if shape is None:  # Format 1 has the whole event in the body.
                found, body = self._parse(*json.loads(body)), ""
            else:
                found = self._shapes[shape] if shape in self._shapes else self._load(shape)
            if found is None:
                return None
            common, own = found
            fields = common.fields | dict(zip(own, json.loads(f"[{body}]"), strict=True))
            if shape is not None and fields.get("job") == "":
                fields["job"] = job
            return Event(common.name, common.message, fields, float(moment))
        except (TypeError, ValueError) as error:
            raise Damaged("it holds a garbled event") from error

    def _load(self, shape: int) -> _Shape | None:
        (body,) = self._connection.execute("SELECT body FROM shapes WHERE id = ?", (shape,)).fetchone()
        return self._shapes.setdefault(shape, self._parse(*json.loads(body)))

    def _parse(self, name: str, message: str, fields: Any, own: Sequence[str] = ()) -> _Shape | None:
        event = Event(name, message, dict(fields), 0.0)
        # After a downgrade the file may hold kinds of event that this release can't describe.
        return (event, own) if name in LEVELS and self._wanted(event) else None
