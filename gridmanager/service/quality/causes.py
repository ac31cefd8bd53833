"""Records each attempt that goes wrong, and finds out why and on which node.

The record is committed with the job's tally, and is replaced as more is learnt. So an attempt is counted even if its
stderr is never read. None of this text goes into an event, and so none reaches the log, a hook or a metric.
"""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from gridmanager.access_point.requests import FindStreams
from gridmanager.core import outcomes
from gridmanager.core.causes import FailedAttempt, Kind, Remains
from gridmanager.core.comparison import MOMENTS
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import ENDED
from gridmanager.core.outcomes import Evidence, Outcome, Sighting
from gridmanager.core.pacing import backoff
from gridmanager.core.totals import Scope
from gridmanager.drivers.requests import FindCauses, Nodes, StderrFile
from gridmanager.report import stored_failures
from gridmanager.report.history import History
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource
from gridmanager.service.tasks import Rounds, Tasks
from gridmanager.workers.limiter import Limiter

Key = TypeVar("Key", bound=Hashable)

FILES_AT_ONCE, NODES_AT_ONCE = 100, 200
MOST_FILES = 20_000  # Of one owner that wait to be read. Beyond that, the oldest keep their bare outcome.
MOST_SHORT, MOST_SHORT_IN_ALL = 1000, 50_000  # Short runs that wait for a verdict: of one resource, and of all.
FEWEST_SHORT = 20  # That a resource keeps, however many the others have.
READ_TIMEOUT = 30.0  # Seconds, for one call. A file that hangs is given up sooner.
AFTER_A_HANG = 5.0  # Seconds for which its owner's other files wait. It doubles with each hang in a row.
NODES_EVERY = 30.0  # Seconds between a resource's questions to its site, at most. Each may search a history.
CLOCKS_DIFFER = 60.0  # Seconds by which a file server's may be ahead.
NEXT_ATTEMPT_TAKES = 1.0  # Seconds, at the least.
TRIM_EVERY = 5000  # Records.


@dataclass(eq=False, slots=True)
class _Inquiry:
    """With no `stderr`, the job's ad is asked for that. A file that changed after `written_by` is a later run's."""

    attempt: FailedAttempt
    stderr: str | None
    written_by: float
    wants_stderr: bool


class _Backlog(Generic[Key]):
    """Each key has its own line and task, so one that hangs holds up no other. `work` takes some from the line."""

    def __init__(self, tasks: Tasks, most: int, work: Callable[[Key, deque[_Inquiry]], Awaitable[None]]) -> None:
        self._tasks, self._most, self._work = tasks, most, work
        self.lines: dict[Key, deque[_Inquiry]] = {}

    def add(self, key: Key, inquiry: _Inquiry) -> None:
        if key not in self.lines:
            self.lines[key] = deque(maxlen=self._most)
            self._tasks.spawn(self._serve(key))
        self.lines[key].append(inquiry)

    async def _serve(self, key: Key) -> None:
        try:
            while self.lines[key]:
                await self._work(key, self.lines[key])
        finally:
            del self.lines[key]


class Causes:
    def __init__(self, runtime: Runtime, history: History) -> None:
        self._clock, self._settings, self._calls = runtime.clock, runtime.settings, runtime.calls
        self._history = history
        self._reads, self._questions = Limiter(working=1, most=8, patience=1), Limiter(working=1, most=8, patience=1)
        self._files = _Backlog(runtime.tasks, MOST_FILES, self._read_files)
        self._nodes = _Backlog(runtime.tasks, 5 * NODES_AT_ONCE, self._ask_for_nodes)
        self._hangs: dict[str, int] = {}  # In a row, by account.
        self._short: dict[Resource, deque[_Inquiry]] = {}
        self._shorts = self._untrimmed = 0
        self.rounds = Rounds(runtime.tasks, self._round)

    def note(
        self,
        outcome: Outcome,
        seen: Sighting,
        scope: Scope,
        resource: Resource | None,
        remote_id: str | None,
        remains: Remains | None,
    ) -> None:
        """`remains` are those that the fetch of this attempt's output found, if we made it."""
        is_short = outcome.count == "succeeded" and outcome.exited and outcome.seconds <= MOMENTS
        if outcome.count not in ("failed", "held", "missing") and not is_short:
            return
        local, remains = seen.local, remains or Remains()
        kind = "short" if is_short else cast(Kind, outcome.count)
        summary, said = _in_words(kind, outcome, seen)
        seconds = outcome.seconds if outcome.exited or outcome.seconds else None
        attempt = FailedAttempt(
            *(outcome.time, scope.resource, local.owner, local.account, scope.group, local.id, remote_id or ""),
            *(kind, summary, outcome.evidence is not Evidence.RAN, seconds),
        )
        attempt.explain(Remains(remains.node, said or remains.diagnosis, remains.line))
        margin = CLOCKS_DIFFER if local.status in ENDED else NEXT_ATTEMPT_TAKES
        has_output = kind in ("failed", "short") and local.stderr != os.devnull
        wants_stderr = has_output and remains.line is None and attempt.source != "site"
        inquiry = _Inquiry(attempt, local.stderr, outcome.time + margin, wants_stderr)
        if not is_short:
            self._open(inquiry, resource)
        elif resource:
            waiting = self._short.setdefault(resource, deque())
            if len(waiting) >= (MOST_SHORT if self._shorts < MOST_SHORT_IN_ALL else FEWEST_SHORT):
                waiting.popleft()
            else:
                self._shorts += 1
            waiting.append(inquiry)

    def _open(self, inquiry: _Inquiry, resource: Resource | None) -> None:
        attempt = inquiry.attempt
        self._history.execute(*stored_failures.storing(attempt))
        if inquiry.wants_stderr:
            self._files.add(attempt.account, inquiry)
        if resource and attempt.remote_id and not attempt.node and attempt.kind != "missing":
            self._nodes.add(resource, inquiry)
        self._untrimmed += 1
        if self._untrimmed >= min(TRIM_EVERY, self._most_rows() // 10):
            self.prune()

    def _most_rows(self) -> int:
        """They leave most of `history.max_size` to the events."""
        return min(stored_failures.MOST_ROWS, self._settings().history.max_size // 5 // stored_failures.ROW_BYTES)

    def prune(self) -> None:
        self._untrimmed = 0
        self._history.execute(stored_failures.DROP_OLDER, self._clock.wall() - self._settings().history.keep)
        self._history.execute(stored_failures.DROP_BEYOND, self._most_rows())

    async def _round(self) -> float:
        self._judge_short_runs()
        return min(5.0, self._settings().local.interval)

    def _judge_short_runs(self) -> None:
        """A run that succeeds within moments has gone wrong only at a black hole, and that verdict comes later."""
        now = self._clock.wall()
        for resource, waiting in list(self._short.items()):
            while waiting and waiting[0].attempt.time < now - resource.site.settings.quality.window:
                waiting.popleft()
            site = resource.site
            whole = (site.standing, site.standings.get(resource.identity.owner), resource.standings.get(None))
            if any(each and each.too_short is not None for each in (*whole, *resource.standings.values())):
                for inquiry in _take(waiting, len(waiting)):
                    standings = (*whole, resource.standings.get(inquiry.attempt.group))
                    limits = [each.too_short for each in standings if each and each.too_short is not None]
                    if (inquiry.attempt.run_seconds or 0) <= max(limits, default=-1):
                        self._open(inquiry, resource)
                    else:
                        waiting.append(inquiry)
            if not waiting:
                del self._short[resource]
        self._shorts = sum(map(len, self._short.values()))

    async def catch_up(self, account: str | None) -> None:
        """Waits for the files of that account, or of all, except where one has hung. The caller sets the deadline."""
        self._judge_short_runs()
        while any(account in (None, each) and each not in self._hangs for each in self._files.lines):
            await asyncio.sleep(0.05)

    async def _read_files(self, account: str, line: deque[_Inquiry]) -> None:
        some = await self._with_paths(account, _take(line, FILES_AT_ONCE))
        if not some:
            return
        request = FindCauses(account, [StderrFile(each.stderr or "", each.written_by) for each in some])
        found = await self._calls.children.call(request, account, self._reads, READ_TIMEOUT, reuse="stderr")
        if isinstance(found, Failure):
            return
        for inquiry, remains in zip(some, found, strict=False):
            self._learn(inquiry.attempt, Remains(inquiry.attempt.node or remains.node, line=remains.line))
        if len(found) == len(some):
            self._hangs.pop(account, None)
            return
        hung = os.path.dirname(some[len(found)].stderr or "")
        others = [each for each in (*some[len(found) :], *_take(line, len(line))) if _folder(each) != hung]
        line.extend(others)
        self._hangs[account] = self._hangs.get(account, 0) + 1
        await asyncio.sleep(backoff(AFTER_A_HANG, self._hangs[account], 600))

    async def _with_paths(self, account: str, some: list[_Inquiry]) -> list[_Inquiry]:
        """Only a job that has completed comes with its path."""
        if pathless := [each for each in some if each.stderr is None]:
            request = FindStreams(sorted({each.attempt.job for each in pathless}), self._settings().our_jobs())
            async with self._reads.acquire(account):
                found = await self._calls.children.call(request, None, None, READ_TIMEOUT)
            paths = {} if isinstance(found, Failure) else {each.local.id: each.stderr for each in found}
            for each in pathless:
                each.stderr = paths.get(each.attempt.job)
        return [each for each in some if each.stderr]

    async def _ask_for_nodes(self, resource: Resource, line: deque[_Inquiry]) -> None:
        attempts = [each.attempt for each in _take(line, NODES_AT_ONCE)]
        if resource.site.answering:
            request = Nodes(resource.target, sorted(resource.submitters), [each.remote_id for each in attempts])
            found = await self._calls.ask(resource, request, self._questions)
            for attempt in () if isinstance(found, Failure) else attempts:
                self._learn(attempt, Remains(cast(dict[str, str], found).get(attempt.remote_id)))
        await asyncio.sleep(min(NODES_EVERY, resource.site.settings.poll.interval))

    def _learn(self, attempt: FailedAttempt, remains: Remains) -> None:
        if remains.node or remains.line:
            attempt.explain(remains)
            self._history.execute(*stored_failures.storing(attempt))


def _take(line: deque[_Inquiry], most: int) -> list[_Inquiry]:
    return [line.popleft() for _ in range(min(len(line), most))]


def _folder(inquiry: _Inquiry) -> str:
    return os.path.dirname(inquiry.stderr or "")


def _in_words(kind: Kind, outcome: Outcome, seen: Sighting) -> tuple[str, str | None]:
    """How it ended, and what the site said of that."""
    local = seen.local
    if kind == "short":
        return "exit code 0, within moments", None
    if kind == "held" and seen.refusal:
        return "refused", seen.refusal
    if kind == "held":
        return "held", outcomes.site_hold(local, seen.ad) or outcome.reason
    if kind == "missing":
        return "lost", seen.loss or outcome.reason
    if local.failed_at_site:  # With no colon, the reason says only that it failed.
        return "failed with no exit code", local.hold_reason if ":" in (local.hold_reason or "") else None
    return outcome.reason or kind, None
