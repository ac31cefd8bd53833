"""Recorded events, durable facts and hourly totals, kept without ever blocking the loop."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from gridmanager.core.events import Emit, Event, Field
from gridmanager.core.text import plural
from gridmanager.core.totals import Scope, Totals
from gridmanager.report import periods, stored_totals
from gridmanager.report.database import Database, FactKey, Facts, NewerDatabase, is_damage
from gridmanager.report.sql import Value, connect, storable
from gridmanager.report.stored_totals import Pending

__all__ = ["History", "NewerDatabase"]

T = TypeVar("T")

BATCH_DELAY = 0.03  # Seconds: events that come together share one fsync.
RETRY_DELAY = 1.0
PATIENCE = 20.0  # Seconds that `flush` and `close` give a disk that hangs. The largest batch takes a few.
BACKLOG = 300_000  # Three events for each of 100,000 jobs.
PRUNE_CHUNK = 5_000  # Tens of milliseconds of work.
TRIM_REMINDER = 86400.0  # Seconds between warnings that the file is at its limit.


class History:
    """Construct and use it on the running loop. Only the constructor raises, and only `NewerDatabase`."""

    def __init__(self, folder: Path, emit: Emit) -> None:
        self._emit = emit
        self._loop = asyncio.get_running_loop()
        self._database = Database(folder / "history.db")
        self._backlog: deque[Event] = deque(maxlen=BACKLOG)
        self._changes: dict[FactKey, str | None] = {}
        self._counted = Pending()
        self._dropped = 0
        self._prune_before: float | None = None
        self._prune_totals_before: float | None = None
        self._max_size: int | None = None
        self._announced = False  # `history_failed` is out, and `history_recovered` is not.
        self._failing = False  # The last commit failed.
        self._damaged = False
        self._closed = False
        self._flushes: list[asyncio.Future[bool]] = []
        self._empty = range(0)  # The seqs known to have no event left after them.
        self._reporting = asyncio.Lock()
        self._work = asyncio.Event()
        self._progress = asyncio.Event()
        # While this is held, every event is in exactly one of the file and the backlog.
        self._turn = asyncio.Lock()
        self._facts, self._tallies = self._load()
        self.last_seq = self._database.last_seq
        self._thread = ThreadPoolExecutor(1, "history")
        self._writer = self._loop.create_task(self._keep_writing())

    def record(self, event: Event) -> None:
        self._dropped += len(self._backlog) == BACKLOG
        self._backlog.append(event)
        self._work.set()

    def facts(self, kind: str) -> Mapping[str, str]:
        """A live, read-only view."""
        return MappingProxyType(self._facts.setdefault(kind, {}))

    def set_fact(self, kind: str, key: str, value: str) -> None:
        facts = self._facts.setdefault(kind, {})
        if facts.get(key) != value:
            facts[key] = self._changes[kind, key] = value
            self._work.set()

    def drop_fact(self, kind: str, key: str) -> None:
        # A file that could not be read yet may hold a fact that memory lacks.
        if self._facts.get(kind, {}).pop(key, None) is not None or not self._database.is_open:
            self._changes[kind, key] = None
            self._work.set()

    @property
    def tallies(self) -> Mapping[int, int]:
        """What has been counted of each job. A live view."""
        return self._tallies

    def set_tally(self, job: int, tally: int | None) -> None:
        if tally is None:
            self._tallies.pop(job, None)
        else:
            self._tallies[job] = tally
        self._counted.tallies[job] = tally
        self._work.set()

    def totals(self, place: Scope, moment: float) -> Totals:
        """What is to be added to that hour's. Change it before the next `await`, to commit it with the tallies."""
        self._work.set()
        return self._counted.totals[int(moment // periods.HOUR), place]

    async def report(
        self, since: float, until: float, by: periods.By, wanted: Callable[[Scope], bool]
    ) -> list[periods.Row]:
        """Of the hours that the period touches. Raises OSError or sqlite3.Error if the file can't give them."""
        period = periods.Period.touching(since, until)
        step = stored_totals.step_of(*period)
        return await self.read(
            lambda file: periods.summarize(stored_totals.read(file, *period), period, step, by, wanted)
        )

    def execute(self, statement: str, *values: Value) -> None:
        """Queues a change to a table, for the same commit as all that is changed before the next `await`.

        No value may be able to make the statement fail, since a commit that fails is tried again for ever.
        """
        self._counted.statements.append((statement, [storable(value) for value in values]))
        self._work.set()

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """Runs the query in a thread, on one view of all that is recorded so far. Raises OSError or sqlite3.Error."""

        def run() -> T:
            with closing(connect(self._database.path, "mode=ro")) as connection:
                connection.execute("BEGIN")
                return query(connection)

        if not await self.flush():
            raise OSError("it can't be written, so it lacks the latest outcomes")
        # Not on the writer's thread, where it would hold up the commits that submissions wait for.
        async with self._reporting:
            return await asyncio.to_thread(run)

    async def flush(self) -> bool:
        """Whether everything so far is durably on disk."""
        if self._failing or self._closed:
            return False
        done: asyncio.Future[bool] = self._loop.create_future()
        self._flushes.append(done)
        self._work.set()
        await asyncio.wait([done], timeout=PATIENCE)
        return done.done() and done.result()

    async def after(
        self, seq: int, limit: int, since: float = 0.0, wanted: Callable[[Event], bool] | None = None
    ) -> list[tuple[int, bytes]]:
        """Up to `limit` committed events, each as its seq and a JSON object with no newline.

        With a filter, the last may be empty, and only say how far the search has come.
        """
        if seq >= self.last_seq or limit <= 0:
            return []
        async with self._turn:
            rows = await self._attempt(lambda: self._database.after(seq, limit, since, wanted or (lambda _: True)))
            if rows == [] and (since or wanted):
                return [(self.last_seq, b"")]
            if rows == []:
                start = min(seq, self._empty.start) if self.last_seq in self._empty else seq
                self._empty = range(start, self.last_seq + 1)
        if rows is None:
            await asyncio.sleep(RETRY_DELAY)  # Or a follower would spin on the failure.
        return rows or []

    async def wait_after(self, seq: int) -> None:
        """Returns once a later event is committed. One that `after` found pruned doesn't count."""
        while seq >= self.last_seq or (seq in self._empty and self.last_seq in self._empty):
            await self._progress.wait()

    async def of_job(self, job: str) -> list[Event]:
        """The events of a job or a cluster, oldest first, whether committed yet or not."""
        async with self._turn:
            stored = await self._attempt(lambda: self._database.of_job(job)) or []
            queued = list(self._backlog)
            return stored + (await self._attempt(lambda: _about(job, queued)) or [])

    def prune(self, before: float, totals_before: float | None = None, max_size: int | None = None) -> None:
        """Starts deleting in the background, a chunk between one commit and the next. The size holds from now on."""
        self._prune_before, self._prune_totals_before, self._max_size = before, totals_before, max_size
        self._work.set()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._work.set()
        await asyncio.wait([self._writer], timeout=PATIENCE)
        self._writer.cancel()
        self._thread.shutdown(wait=False)

    def _load(self) -> tuple[Facts, dict[int, int]]:
        try:
            return self._database.open({}), self._database.tallies()
        except NewerDatabase:
            raise
        except Exception:
            # The writer meets the same failure and reports it, when `emit` has a history to call.
            self._database.close()
            self._work.set()
            return self._database.salvage()

    async def _keep_writing(self) -> None:
        while not self._closed:
            await self._work.wait()
            if not self._flushes and not self._closed:
                await asyncio.sleep(BATCH_DELAY)
            self._work.clear()
            if await self._save():
                await self._prune_chunk()
                await self._fit()
            else:
                await self._pause()
        # The second round is for what came during the first, such as `history_recovered`.
        if await self._save():
            await self._save()
        async with self._turn:
            await self._call(self._database.close)

    async def _pause(self) -> None:
        deadline = self._loop.time() + RETRY_DELAY
        while not self._closed and self._loop.time() < deadline:
            await asyncio.sleep(BATCH_DELAY)

    async def _save(self) -> bool:
        async with self._turn:
            flushes, self._flushes = self._flushes, []
            saved = await self._try_commit()
            if not saved and self._damaged:
                saved = await self._try_commit()
        self._failing = not saved
        if not saved:
            flushes, self._flushes = flushes + self._flushes, []
        for flush in flushes:
            flush.set_result(saved)
        if saved and (self._announced or self._dropped):
            self._report_recovery()
        return saved

    async def _try_commit(self) -> bool:
        try:
            if self._damaged:
                await self._call(self._database.set_aside)
                self._damaged = False
            if not self._database.is_open:
                await self._reopen()
            await self._commit()
        except Exception as error:
            self._note(error)
            return False
        if self.last_seq != self._database.last_seq:
            self.last_seq = self._database.last_seq
            self._progress.set()
            self._progress.clear()
        return True

    async def _reopen(self) -> None:
        known = {kind: dict(facts) for kind, facts in self._facts.items()}
        for kind, stored in (await self._call(lambda: self._database.open(known))).items():
            unchanged = {key: value for key, value in stored.items() if (kind, key) not in self._changes}
            self._facts.setdefault(kind, {}).update(unchanged)
        self._counted.tallies = {**self._tallies, **self._counted.tallies}  # The file may be a new one.

    async def _commit(self) -> None:
        events, self._backlog = self._backlog, deque(maxlen=BACKLOG)
        changes, self._changes = self._changes, {}
        counted, self._counted = self._counted, Pending()
        try:
            await self._call(lambda: self._database.write(events, changes, counted))
        except Exception:
            counted.extend(self._counted)
            self._counted = counted
            self._dropped += max(0, len(events) + len(self._backlog) - BACKLOG)
            events.extend(self._backlog)
            changes.update(self._changes)
            self._backlog, self._changes = events, changes
            raise

    async def _prune_chunk(self) -> None:
        before, self._prune_before = self._prune_before, None
        totals_before, self._prune_totals_before = self._prune_totals_before, None
        if before is None:
            return
        async with self._turn:
            if totals_before is not None:
                await self._attempt(lambda: self._database.prune_totals(totals_before))
            deleted = await self._attempt(lambda: self._database.prune(before, PRUNE_CHUNK))
        if deleted == PRUNE_CHUNK and self._prune_before is None:
            self._prune_before = before
            self._work.set()

    async def _fit(self) -> None:
        most = self._max_size
        if most is None or self._prune_before is not None:
            return
        async with self._turn:
            deleted, more = await self._attempt(lambda: self._database.fit(most, PRUNE_CHUNK)) or (0, False)
        if more:
            self._work.set()
        if deleted and time.time() - float(self.facts("trimmed").get("", 0)) > TRIM_REMINDER:
            self.set_fact("trimmed", "", str(time.time()))
            message = "The history is at history.max_size, so its oldest events go before history.keep is up."
            self._announce("history_trimmed", message, max_size=most)

    async def _call(self, action: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._thread, action)

    async def _attempt(self, action: Callable[[], T]) -> T | None:
        """The action's result, or None once its failure is reported."""
        try:
            return await self._call(action)
        except Exception as error:
            if self._database.is_open and not self._closed:
                self._note(error)
            return None

    def _note(self, error: Exception) -> None:
        self._work.set()
        if is_damage(error):
            self._damaged = True
            self._report_failure(str(error), "is damaged, so it is set aside and a new one begun")
        else:
            self._report_failure(str(error), "can't be used for now, so events wait in memory")

    def _report_failure(self, reason: str, consequence: str) -> None:
        if not self._announced:
            self._announced = True
            self._announce("history_failed", f"The history database {consequence}.", reason=reason)

    def _report_recovery(self) -> None:
        self._report_failure("too many events at once", "fell behind")
        dropped, self._dropped, self._announced = self._dropped, 0, False
        loss = f" It had no room for {plural(dropped, 'event')}." if dropped else ""
        self._announce("history_recovered", f"The history is being recorded again.{loss}", dropped=dropped)

    def _announce(self, name: str, message: str, **fields: Field) -> None:
        # A log that is on the same full disk must not stop the writer.
        with suppress(OSError):
            self._emit(Event(name, message, {"path": str(self._database.path), **fields}, time.time()))


def _about(job: str, events: list[Event]) -> list[Event]:
    return [event for event in events if "job" in event.fields and f"{event.fields['job']}.".startswith(f"{job}.")]
