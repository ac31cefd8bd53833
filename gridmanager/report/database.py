"""The SQLite file behind the history. Every call blocks, and only one may run at a time."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from gridmanager.core.events import Event
from gridmanager.disk import flush_folder
from gridmanager.report import stored_events, stored_totals
from gridmanager.report.encoding import encode
from gridmanager.report.formats import VERSION, upgrade
from gridmanager.report.log import as_json
from gridmanager.report.sql import Damaged, connect, raw
from gridmanager.report.stored_events import EventWriter, last_seq
from gridmanager.report.stored_totals import Pending

FactKey: TypeAlias = tuple[str, str]
"""A fact's kind and key."""
Facts: TypeAlias = dict[str, dict[str, str]]
"""Values by kind, then by key."""

SET_FACT = "INSERT OR REPLACE INTO facts VALUES (CAST(? AS TEXT), CAST(? AS TEXT), CAST(? AS TEXT))"
DROP_FACT = "DELETE FROM facts WHERE kind = CAST(? AS TEXT) AND key = CAST(? AS TEXT)"
SIDE_FILES = ("-wal", "-shm", "-journal")
CACHE_KB = 512  # The system's cache has the rest.
WAL_BYTES = 16 << 20  # What the write-ahead log shrinks back to after a burst.
SEQ_LEAP = 10**10  # More events than one file will ever have held.
MOST_SCANNED = 20_000  # Events in one read, however few of them are wanted.
PAGES_AT_ONCE = 2_000  # Given back to the file system.


class NewerDatabase(Exception):
    """The file was written by a later release."""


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
        self._events = EventWriter()
        self._rebuilt = False

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self, facts: Facts) -> Facts:
        """Opens the file, first creating it with `facts` if there is none. Returns the facts that it holds."""
        if not self.path.exists():
            self._create(facts)
        version, self._events = self._check_version(), EventWriter()
        self.path.chmod(0o600)
        self._inode = self.path.stat().st_ino
        self._connection = connect(self.path, "mode=rw")
        try:
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute(f"PRAGMA cache_size = -{CACHE_KB}")
            self._connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
            if version < VERSION:
                self._connection.executescript(f"BEGIN IMMEDIATE; {upgrade(version)} COMMIT;")
            self.last_seq = last_seq(self._connection)
            return _facts(self._connection)
        except Exception:
            self.close()
            raise

    def tallies(self) -> dict[int, int]:
        return _tallies(self._checked())

    def salvage(self) -> tuple[Facts, dict[int, int]]:
        """The facts and tallies of a file that would not open, if they can be read at all."""
        facts: Facts = {}
        # With no file locks and this locking mode, SQLite needs no shared-memory file: a full disk has no room for one.
        with suppress(Exception), closing(connect(self.path, "mode=ro&vfs=unix-none")) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if 1 <= connection.execute("PRAGMA user_version").fetchone()[0] <= VERSION:
                self.last_seq, facts = last_seq(connection), _facts(connection)
                return facts, _tallies(connection)
        return facts, {}

    def set_aside(self) -> None:
        """Renames a damaged file. The new name ends with the number after which its successor counts."""
        # The last seq may be unreadable, but events come slower than one a microsecond, so the clock is ahead of it.
        floor = max(self.last_seq, time.time_ns() // 1000, self._floor() + SEQ_LEAP)
        # Renaming before closing keeps SQLite from writing to the evidence.
        for suffix in ("", *SIDE_FILES):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", f"{self.path}.damaged-{floor}{suffix}")
        self.close()

    def write(self, events: Iterable[Event], changes: Mapping[FactKey, str | None], counted: Pending) -> None:
        """Commits all of it together. None drops a fact."""
        writer, self._events = self._events, EventWriter()
        with self._checked() as connection:
            writer.write(connection, events)
            connection.executemany(SET_FACT, (raw(*key, value) for key, value in changes.items() if value is not None))
            connection.executemany(DROP_FACT, (raw(*key) for key, value in changes.items() if value is None))
            counted.write(connection)
            newest = last_seq(connection)
        self.last_seq, self._events = newest, writer

    def after(self, seq: int, limit: int, since: float, wanted: Callable[[Event], bool]) -> list[tuple[int, bytes]]:
        found, rows = [], stored_events.after(self._checked(), max(0, min(seq, self.last_seq)), since, wanted)
        with closing(rows):
            for scanned, (number, event) in enumerate(islice(rows, MOST_SCANNED), 1):
                if event or scanned == MOST_SCANNED:
                    found.append((number, encode(as_json(event) | {"seq": number}) if event else b""))
                if len(found) == limit:
                    break
        return found

    def of_job(self, job: str) -> list[Event]:
        return stored_events.of_job(self._checked(), job)

    def prune(self, before: float | None, limit: int) -> int:
        """Deletes up to `limit` events from before that time, or else the oldest, and returns how many."""
        self._events = EventWriter()
        with self._checked() as connection:
            return stored_events.prune(connection, before, limit)

    def prune_totals(self, before: float) -> None:
        with self._checked() as connection:
            stored_totals.prune(connection, before)

    def fit(self, most: int, limit: int) -> tuple[int, bool]:
        """A step towards a file of `most` bytes. Returns how many events it cost, and whether more is to do."""
        pages, free, size, shrinks = (
            self._checked().execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size", "auto_vacuum")
        )
        # The margin is for what the next commit adds.
        if (pages - free) * size > most * 0.95 and (deleted := self.prune(None, min(limit, most // 5_000))):
            return deleted, True
        if pages * size <= most or not free:
            return 0, False
        if shrinks:
            self._checked().executescript(f"PRAGMA incremental_vacuum({PAGES_AT_ONCE})")
        elif not self._rebuilt and pages * size > most * 1.05:
            # A file that began in format 1 can shrink only by being written afresh, which needs room and may fail.
            self._rebuilt = True
            self._checked().executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        else:
            return 0, False
        self._checked().execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return 0, True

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

    def _check_version(self) -> int:
        # Neither way can change the file. Only the second sees a version that is still in the write-ahead log.
        options = "mode=ro" if os.path.exists(f"{self.path}-wal") else "mode=ro&immutable=1"
        with closing(connect(self.path, options)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise NewerDatabase(
                f"{self.path} has format {version}, and this release knows formats up to {VERSION}: "
                "upgrade gridmanager, or move the file away"
            )
        if version < 1:
            raise Damaged("it has no format version")
        return int(version)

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
        with closing(connect(draft, "mode=rw")) as connection, connection:
            connection.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; BEGIN; {upgrade(0)}")
            connection.execute("INSERT INTO sqlite_sequence VALUES ('events', ?)", (max(self.last_seq, self._floor()),))
            connection.executemany(SET_FACT, (raw(kind, *item) for kind in facts for item in facts[kind].items()))
        draft.rename(self.path)
        flush_folder(self.path.parent)


def _tallies(connection: sqlite3.Connection) -> dict[int, int]:
    return dict(connection.execute("SELECT job, mark FROM marks"))


def _facts(connection: sqlite3.Connection) -> Facts:
    facts: Facts = {}
    for kind, key, value in connection.execute("SELECT kind, key, value FROM facts"):
        facts.setdefault(kind, {})[key] = value
    return facts
