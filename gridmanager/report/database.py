"""The SQLite file behind the history. Every call blocks, and only one may run at a time."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from gridmanager.core.events import LEVELS, Event
from gridmanager.report.encoding import encode
from gridmanager.report.log import as_json

FactKey: TypeAlias = tuple[str, str]
"""A fact's kind and key."""
Facts: TypeAlias = dict[str, dict[str, str]]
"""Values by kind, then by key."""

VERSION = 1
SCHEMA = """
CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, job TEXT, body TEXT NOT NULL);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX events_by_job ON events (job) WHERE job IS NOT NULL;
CREATE TABLE facts (kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID;
"""
SET_FACT = "INSERT OR REPLACE INTO facts VALUES (CAST(? AS TEXT), CAST(? AS TEXT), CAST(? AS TEXT))"
DROP_FACT = "DELETE FROM facts WHERE kind = CAST(? AS TEXT) AND key = CAST(? AS TEXT)"
SIDE_FILES = ("-wal", "-shm", "-journal")
LOCK_PATIENCE = 1.0  # Seconds: outlasts a glance with the sqlite3 shell, and keeps `flush` prompt.
WAL_BYTES = 16 << 20  # What the write-ahead log shrinks back to after a burst.
SEQ_LEAP = 10**10  # More events than one file will ever have held.


class NewerDatabase(Exception):
    """The file was written by a later release."""


class Damaged(Exception):
    """The file is not a usable history, though SQLite itself has no complaint."""


def is_damage(error: Exception) -> bool:
    """Whether the fault is in the file's contents, so that trying again can't help."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    # Our statements are fixed, so a plain SQLITE_ERROR means that a table or column has gone.
    return isinstance(error, Damaged) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.last_seq = 0
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self, facts: Facts) -> Facts:
        """Opens the file, first creating it with `facts` if there is none. Returns the facts that it holds."""
        if not self.path.exists():
            self._create(facts)
        self._check_version()
        self.path.chmod(0o600)
        self._inode = self.path.stat().st_ino
        self._connection = _connect(self.path, "mode=rw")
        try:
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
            self.last_seq = _last_seq(self._connection)
            return _facts(self._connection)
        except Exception:
            self.close()
            raise

    def salvage(self) -> Facts:
        """The facts of a file that would not open, if they can be read at all."""
        # With no file locks and this locking mode, SQLite needs no shared-memory file: a full disk has no room for one.
        with suppress(Exception), closing(_connect(self.path, "mode=ro&vfs=unix-none")) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if connection.execute("PRAGMA user_version").fetchone() == (VERSION,):
                self.last_seq = _last_seq(connection)
                return _facts(connection)
        return {}

    def set_aside(self) -> None:
        """Renames a damaged file. The new name ends with the number after which its successor counts."""
        # The last seq may be unreadable, but events come slower than one a microsecond, so the clock is ahead of it.
        floor = max(self.last_seq, time.time_ns() // 1000, self._floor() + SEQ_LEAP)
        # Renaming before closing keeps SQLite from writing to the evidence.
        for suffix in ("", *SIDE_FILES):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", f"{self.path}.damaged-{floor}{suffix}")
        self.close()

    def write(self, events: Iterable[Event], changes: Mapping[FactKey, str | None]) -> None:
        """Commits the events and the changes together. None drops a fact."""
        with self._checked() as connection:
            connection.executemany(
                "INSERT INTO events (time, job, body) VALUES (?, CAST(? AS TEXT), CAST(? AS TEXT))", map(_row, events)
            )
            connection.executemany(SET_FACT, (_raw(*key, value) for key, value in changes.items() if value is not None))
            connection.executemany(DROP_FACT, (_raw(*key) for key, value in changes.items() if value is None))
            last_seq = _last_seq(connection)
        self.last_seq = last_seq

    def after(self, seq: int, limit: int) -> list[tuple[int, bytes]]:
        query = "SELECT seq, time, body FROM events WHERE seq > ? ORDER BY seq"
        with closing(self._checked().execute(query, (max(0, min(seq, self.last_seq)),))) as rows:
            events = ((number, _event(moment, body)) for number, moment, body in rows)
            # After a downgrade the file may hold kinds of event that this release can't describe.
            known = ((number, event) for number, event in events if event.name in LEVELS)
            return [(number, encode(as_json(event) | {"seq": number})) for number, event in islice(known, limit)]

    def of_job(self, job: str) -> list[Event]:
        # "/" sorts right after ".", so the range is the jobs of a cluster.
        query = """SELECT time, body FROM events
            WHERE job = CAST(? AS TEXT) OR (job > CAST(? AS TEXT) AND job < CAST(? AS TEXT)) ORDER BY seq"""
        rows = self._checked().execute(query, _raw(job, f"{job}.", f"{job}/")).fetchall()
        return [event for row in rows if (event := _event(*row)).name in LEVELS]

    def prune(self, before: float, limit: int) -> int:
        """Deletes up to `limit` older events, and returns how many."""
        with self._checked() as connection:
            query = "DELETE FROM events WHERE seq IN (SELECT seq FROM events WHERE time < ? LIMIT ?)"
            return connection.execute(query, (before, limit)).rowcount

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(sqlite3.Error):
                connection.close()

    def _checked(self) -> sqlite3.Connection:
        if self._connection is None:
            raise OSError("the database is not open")
        # SQLite would go on writing to a file that no longer has a name.
        if not self.path.exists() or self.path.stat().st_ino != self._inode:
            raise Damaged("the file was deleted or replaced")
        return self._connection

    def _check_version(self) -> None:
        # Neither way can change the file. Only the second sees a version that is still in the write-ahead log.
        options = "mode=ro" if os.path.exists(f"{self.path}-wal") else "mode=ro&immutable=1"
        with closing(_connect(self.path, options)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise NewerDatabase(
                f"{self.path} has format {version}, and this release knows only format {VERSION}: "
                "upgrade gridmanager, or move the file away"
            )
        if version != VERSION:
            raise Damaged("it has no format version")

    def _floor(self) -> int:
        endings = (path.name.rpartition("-")[2] for path in self.path.parent.glob(f"{self.path.name}.damaged-*"))
        return max((int(ending) for ending in endings if ending.isdecimal()), default=0)

    def _create(self, facts: Facts) -> None:
        """Builds the file under another name, so that an unfinished one is never taken for damage."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(f"{self.path}.new")
        for leftover in (draft, *(Path(f"{base}{suffix}") for base in (draft, self.path) for suffix in SIDE_FILES)):
            leftover.unlink(missing_ok=True)
        draft.touch(0o600)
        with closing(_connect(draft, "mode=rw")) as connection, connection:
            connection.executescript(f"BEGIN; {SCHEMA} PRAGMA user_version = {VERSION};")
            connection.execute("INSERT INTO sqlite_sequence VALUES ('events', ?)", (max(self.last_seq, self._floor()),))
            connection.executemany(SET_FACT, (_raw(kind, *item) for kind in facts for item in facts[kind].items()))
        draft.rename(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _connect(path: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?{options}", LOCK_PATIENCE, uri=True, check_same_thread=False)
    connection.text_factory = _text
    return connection


def _raw(*texts: str) -> list[bytes]:
    """Text as bytes, because sqlite3 refuses the lone surrogates that stand for a name that isn't UTF-8."""
    return [text.encode(errors="surrogatepass") for text in texts]


def _text(raw: bytes) -> str:
    try:
        return raw.decode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise Damaged("it holds garbled text") from error


def _row(event: Event) -> tuple[float, bytes | None, bytes]:
    job = event.fields.get("job")
    return event.time, None if job is None else _raw(str(job))[0], encode((event.name, event.message, event.fields))


def _event(moment: float, body: str) -> Event:
    try:
        name, message, fields = json.loads(body)
        return Event(name, message, dict(fields), float(moment))
    except (TypeError, ValueError) as error:
        raise Damaged("it holds a garbled event") from error


def _last_seq(connection: sqlite3.Connection) -> int:
    (seq,) = connection.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = 'events'").fetchone()
    return int(seq or 0)


def _facts(connection: sqlite3.Connection) -> Facts:
    facts: Facts = {}
    for kind, key, value in connection.execute("SELECT kind, key, value FROM facts"):
        facts.setdefault(kind, {})[key] = value
    return facts
