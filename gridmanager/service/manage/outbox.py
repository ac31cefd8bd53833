"""Sends jobs' mail apart from all steps, each letter once. Those that wait are in the database."""

from collections import defaultdict, deque
from collections.abc import Mapping

import msgspec

from gridmanager.access_point.requests import Letter, SendMail
from gridmanager.core.failures import Failure
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import TrackedJob
from gridmanager.workers.limiter import Limiter

MAILER_TAKES = 60.0  # Seconds at most.
MOST_BYTES = 2**25  # Of one owner's letters that wait. That is some 25,000.
MAILED, WAITING = "mailed", "outbox"  # Facts: the occasions that a job has had its letter for, and the letters.
STEP = "send jobs' mail"


class Outbox:
    def __init__(self, runtime: Runtime) -> None:
        self._store, self._tasks, self._announcer = runtime.store, runtime.tasks, runtime.announcer
        self._calls = runtime.calls
        self._limiter = Limiter(working=2, most=8, patience=2)
        self._waiting: dict[str, deque[str]] = {}  # By owner.
        self._sizes: dict[str, int] = defaultdict(int)

    def start(self) -> None:
        for key, stored in list(self._store.facts(WAITING).items()):
            self._enqueue(msgspec.json.decode(stored, type=SendMail).owner, key)

    async def post(self, letters: Mapping[TrackedJob, Letter]) -> None:
        """Returns once they are stored, so that their jobs may leave the queue."""
        for job, letter in letters.items():
            owner, name = job.local.account, job.local.global_id
            if letter.occasion in (before := self._store.facts(MAILED).get(name, "").split()):
                continue
            self._store.set_fact(MAILED, name, " ".join([*before[-1:], letter.occasion]))
            if self._sizes[owner] > MOST_BYTES:
                self._announcer.chore_done(f"{STEP} for {owner}", "too many letters wait", "Further ones are dropped.")
                continue
            stored = msgspec.json.encode(SendMail(owner, letter, MAILER_TAKES)).decode()
            self._store.set_fact(WAITING, key := f"{name} {letter.occasion}", stored)
            self._enqueue(owner, key)
        if letters:
            await self._store.flush()

    def _enqueue(self, owner: str, key: str) -> None:
        if owner not in self._waiting:
            self._waiting[owner] = deque()
            self._tasks.spawn(self._send_all(owner, self._waiting[owner]))
        self._waiting[owner].append(key)
        self._sizes[owner] += len(self._store.facts(WAITING)[key])

    async def _send_all(self, owner: str, keys: deque[str]) -> None:
        try:
            while keys:
                async with self._limiter.acquire(owner):
                    with self._tasks.shielded():
                        await self._send(owner, keys.popleft())
        finally:
            del self._waiting[owner], self._sizes[owner]

    async def _send(self, owner: str, key: str) -> None:
        """The letter is struck off first: nobody can tell what a mailer that was cut off has done."""
        if (stored := self._store.facts(WAITING).get(key)) is None:
            return
        self._sizes[owner] -= len(stored)
        self._store.drop_fact(WAITING, key)
        await self._store.flush()
        request = msgspec.json.decode(stored, type=SendMail)
        result = await self._calls.children.call(request, None, None, request.seconds + 10, "mail")
        reason = result.reason if isinstance(result, Failure) else result
        self._announcer.chore_done(f"{STEP} for {owner}", reason, "The jobs are not affected.")
