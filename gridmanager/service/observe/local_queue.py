"""Follows the local schedd: cheaply through its job queue log, with a full read as the safety net."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TypeAlias

import psutil
from msgspec.structs import replace

from gridmanager.access_point.requests import Cursor, Describe, ListOwners, QueueRead, ReadLocal
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.text import span
from gridmanager.service.isolation import Isolation, may_be_a_jobs_fault
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.pages import Pages
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.state.registry import Registry
from gridmanager.service.tasks import Rounds

Ask: TypeAlias = Callable[[ReadLocal], Awaitable[QueueRead | Failure]]

FULL_READ_SHARE = 0.05  # Of the time, at most, when there is no job queue log to follow.
ASK_EVERY = 12  # Times `local.interval`, while that log stands still. Each question makes the schedd fork.
SIZE_CHECKS = 10  # At the size of that log, in each `local.interval` after one in which no job changed.
FIRST_PAGES_AT_ONCE = 2
STEP = "read it"
_AWAKE = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)


class LocalQueue:
    def __init__(self, runtime: Runtime, fleet: Fleet, registry: Registry, listener: Listener) -> None:
        self._clock, self._tasks, self._settings = runtime.clock, runtime.tasks, runtime.settings
        self._store, self._announcer, self._calls = runtime.store, runtime.announcer, runtime.calls
        self._fleet, self._registry, self._listener = fleet, registry, listener
        self.state = LocalState(since=self._clock.wall())
        self._turn, self._trying = asyncio.Lock(), asyncio.Semaphore(2)
        self._cursor: Cursor | None = None
        self._pages: Pages | None = None  # Of a full read that is under way.
        self._read_at = self._full_at = 0.0
        self._full_terms = self._terms()  # Those of the last full read. New ones call for another.
        self._rest_until = 0.0
        self._quiet = self._watching_size = False
        self.rounds = Rounds(runtime.tasks, self._round)
        self.isolation = Isolation(runtime, fleet, self.rounds.hurry)

    def read_soon(self) -> None:
        """The regular read."""
        if self._clock.now() >= self._rest_until and not self._is_idle():
            self.rounds.hurry()
        self.watch_log()

    def _is_idle(self) -> bool:
        """Whether the schedd has lately answered, has written nothing since, and has neither ended nor been stopped."""
        schedd, cursor = self.state.schedd, self._cursor
        if not (schedd and schedd.journal and schedd.pid and cursor and self._quiet and self.state.health is Health.UP):
            return False
        now, local = self._clock.now(), self._settings().local
        if now - self._read_at > ASK_EVERY * local.interval or now - self._full_at > local.full_interval:
            return False
        try:
            log, state = os.stat(schedd.journal), psutil.Process(schedd.pid).status()
        except (OSError, psutil.Error):
            return False
        return (log.st_ino, log.st_size) == (cursor.inode, cursor.offset) and state in _AWAKE

    def watch_log(self) -> None:
        """Until the next regular read."""
        if not self._watching_size:
            self._watching_size = True
            self._tasks.spawn(self._watch_size())

    async def _watch_size(self) -> None:
        """The first change after a lull is read at once. A busy queue is not read any more often for that."""
        try:
            for _ in range(SIZE_CHECKS - 1):
                await asyncio.sleep(self._settings().local.interval / SIZE_CHECKS)
                if self._quiet and self._log_has_grown():
                    self.rounds.hurry()
                    return
        finally:
            self._watching_size = False

    def _log_has_grown(self) -> bool:
        journal = self.state.schedd.journal if self.state.schedd else None
        with contextlib.suppress(OSError):
            return bool(journal and self._cursor and os.stat(journal).st_size > self._cursor.offset)
        return False

    def _terms(self) -> object:
        return self._settings().limits, self._settings().group_by

    async def _round(self) -> float:
        began = self._clock.now()
        in_full = await self.read(and_a_page=True) and not self._cursor
        self._rest_until = began + (self._clock.now() - began) / FULL_READ_SHARE if in_full else 0.0
        return 0.0 if self._pages else self._settings().local.full_interval

    async def read(self, also: Collection[str] = (), cleared: Collection[str] = (), and_a_page: bool = False) -> bool:
        """Catches up with the queue, and looks afresh at the jobs in `also`. False if the schedd can't be asked.

        Those that are `cleared` are no longer set aside once they have been read.
        """
        async with self._turn:
            was_up = self.state.health is Health.UP
            if was_up and not await self._catch_up([*also, *cleared], cleared, and_a_page):
                return True
            # A schedd that has restarted has a new address, and has forgotten our session.
            if failure := await self._start_afresh():
                self._went_down(failure)
                return False
            if not was_up:
                self._came_up()
            return True

    async def _follow(self, request: ReadLocal, ask: Ask, cleared: Collection[str] = ()) -> Failure | None:
        """Returns once nothing is unknown. A routine read of a long queue leaves its pages for later."""
        terms = self._terms()
        if isinstance(read := await ask(request), Failure):
            return read
        self._cursor, self._quiet, self._read_at = read.cursor, not read.asked, read.asked_at
        if read.asked is None or read.paging:
            self._full_at, self._full_terms = read.asked_at, terms
            self._expect(None)
        self._take(read, cleared, more_to_come=read.paging is not None)
        if not read.paging:
            return None
        if excess := max(read.paging.jobs - request.limit, 0):
            self._registry.too_many(excess)
        known = {*self._fleet.jobs, *self.isolation.jobs}
        self._expect(Pages(read.paging, known, request.limit, sites_first=excess > 0 and not self._fleet.known))
        return await self._read_pages(ask) if read.paging.behind else None

    async def _read_pages(self, ask: Ask) -> Failure | None:
        """Between them it follows the log, for as long as that works."""
        follows = self._cursor is not None
        while self._pages:
            if failure := await self._read_next(self._pages, ask):
                return failure
            if follows and (pages := self._pages):
                request = replace(self._request(self._cursor, []), whole=False)
                if self._fleet.known:
                    follows = not await self._follow(request, self._ask)
                else:
                    follows = await self._follow_early(request, pages)
        return None

    async def _follow_early(self, request: ReadLocal, pages: Pages) -> bool:
        """New jobs must not take the places under `limits.jobs` of those that are still to be read."""
        if isinstance(read := await self._ask(request), Failure):
            return False
        pages.spare -= sum(job not in self._fleet.jobs for job in read.jobs)
        if pages.spare < 0:
            return False
        self._cursor = read.cursor
        self._take(read, more_to_come=True)
        self._registry.serve_early(read.jobs)
        return True

    def _expect(self, pages: Pages | None) -> None:
        self._pages, self.state.progress = pages, pages.progress if pages else None
        # Once it is known, it is about to come up.
        if not self._fleet.known and self.state.in_first_read is not (pages is not None):
            self.state.in_first_read = pages is not None
            self._registry.serve_none_early()
            self._listener.local_changed()

    async def _read_next(self, pages: Pages, ask: Ask) -> Failure | None:
        """One page, or several side by side while all jobs wait for the last."""
        coming = pages.coming(1 if self._fleet.known else FIRST_PAGES_AT_ONCE)
        for read in await asyncio.gather(*(ask(replace(self._request(None, []), page=page)) for page in coming)):
            if isinstance(read, Failure):
                return read
            self._take_page(pages, read)
        return None

    def _take_page(self, pages: Pages, read: QueueRead) -> None:
        pages.took(read)
        self.rounds.made_progress()
        pages.left_out += self._take(read, more_to_come=not pages.done)
        if pages.done:
            if not pages.left_out:
                self._registry.all_fit()
            self._full_at = self._clock.now()
        self._expect(None if pages.done else pages)

    def _take(self, read: QueueRead, cleared: Collection[str] = (), more_to_come: bool = False) -> int:
        """Returns how many jobs were over the limit."""
        isolation = self.isolation
        isolation.take_back(cleared)
        left_out = self._registry.take(read, more_to_come)
        isolation.set_aside(STEP, read.refused)
        asked = () if read.left_out else isolation.jobs if read.asked is None else read.asked
        isolation.was_read([job for job in asked if job not in read.jobs], read.edited)
        if cleared:
            self._listener.jobs_changed([self._fleet.jobs[job] for job in cleared if job in self._fleet.jobs])
        for jobs in isolation.take_due():
            self._tasks.spawn(self._try_again(jobs))
        return left_out

    def _request(self, cursor: Cursor | None, also: list[str], cleared: Collection[str] = ()) -> ReadLocal:
        settings, journal = self._settings(), self.state.schedd.journal if self.state.schedd else None
        set_aside = list(self.isolation.jobs.keys() - cleared)
        return ReadLocal(settings.our_jobs(), journal, cursor, also, settings.limits.jobs, settings.group_by, set_aside)

    async def _ask(self, request: ReadLocal) -> QueueRead | Failure:
        settings = self._settings()
        jobs = len(self._fleet.jobs) if self._fleet.known else settings.limits.jobs
        if request.cursor and not request.whole:
            # If this turns into a full read that takes too long, the second attempt has the time for it.
            return await self.isolation.call(request, jobs, settings.poll.timeout, "local")
        return await self.isolation.call(request, jobs, self._calls.local_timeout)

    async def _ask_patiently(self, request: ReadLocal) -> QueueRead | Failure:
        return await self._calls.children.call(request, None, None, self._calls.local_timeout)

    async def _catch_up(self, also: list[str], cleared: Collection[str], and_a_page: bool) -> Failure | None:
        request = self._request(self._cursor, also, cleared)
        due = not self._pages and self._clock.now() - self._full_at > self._settings().local.full_interval
        if self._terms() != self._full_terms:
            request.cursor = None
        elif due:
            request.whole = True
        failure = await self._follow(request, self._ask, cleared)
        return await self._read_next(self._pages, self._ask) if and_a_page and self._pages and not failure else failure

    async def _start_afresh(self) -> Failure | None:
        settings, children, timeout = self._settings(), self._calls.children, self._calls.local_timeout
        self._expect(None)
        request = Describe(settings.local.schedd, settings.grid_types)
        if isinstance(found := await children.call(request, None, None, settings.poll.timeout), Failure):
            return found
        self._listener.local_described(found)
        self.state.schedd, children.local_address, children.maps_users = found, found.address, found.maps_users
        failure = await self._follow(self._request(None, []), self._ask)
        if not failure or not await self.isolation.is_a_jobs_fault(failure, self._try):
            return failure
        if isinstance(owners := await children.call(ListOwners(), None, None, timeout), Failure):
            return failure
        await self.isolation.search(STEP, owners, self._try)
        return await self._follow(self._request(None, []), self._ask_patiently)

    async def _try(self, jobs: list[str], passed: list[str] | None = None) -> Failure | None:
        """Reads these jobs apart from all others, only to see whether that works."""
        request = self._request(None, jobs)
        request.set_aside, request.trial = [], True
        if isinstance(read := await self.isolation.call(request, len(jobs), self._calls.local_timeout), Failure):
            return read
        self.isolation.set_aside(STEP, read.refused)
        if passed is not None:
            passed += (job for job in jobs if job not in read.refused)
        return None

    async def _try_again(self, jobs: list[str]) -> None:
        passed: list[str] = []
        async with self._trying:
            if (failure := await self._try(jobs, passed)) and may_be_a_jobs_fault(failure):
                await self.isolation.find_jobs(STEP, jobs, partial(self._try, passed=passed))
        if passed:
            await self.read(cleared=passed)

    def _went_down(self, failure: Failure) -> None:
        local = self.state
        local.reason = failure.reason
        self._expect(None)
        if local.health is not Health.UP and local.health is not Health.UNKNOWN:
            return
        local.health = Health.DENIED if failure.cause is Cause.DENIED else Health.DOWN
        if is_news(self._store, "outage", "", str(self._clock.wall())):
            self._announcer.say(
                "local_down", "The local schedd can't be read. What is known is kept.", reason=failure.reason
            )
        local.since = float(self._store.facts("outage")[""])
        self._listener.local_changed()

    def _came_up(self) -> None:
        local = self.state
        local.health, local.reason, local.since, local.in_first_read = Health.UP, None, self._clock.wall(), False
        if since := self._store.facts("outage").get(""):
            self._store.drop_fact("outage", "")
            seconds = round(local.since - float(since), 1)
            self._announcer.say("local_up", f"The local schedd is back after {span(seconds)}.", seconds=seconds)
        self._listener.local_changed()
