"""The bad neighbour: an owner who shares all with the others. Its jobs may be late, but must come to no harm."""

import itertools
from collections.abc import Iterable
from typing import Any

from benchmarks.chaos.plan import ARC, FAR, NEAR, PROXIES, TOKENS
from benchmarks.simulation.plan import BATCH, SPARE, Job
from benchmarks.simulation.schedd import LONG_TEXT, MOST_LONG_TEXTS, QueuedJob, expression
from benchmarks.simulation.service import SETTINGS
from benchmarks.simulation.timeline import Script
from benchmarks.simulation.world import TimedRecord, World

TOKENS_AT_ONCE = 40
_SHARED_SITES = (NEAR, TOKENS, PROXIES, ARC, SPARE)


class Neighbour:
    """Each kind of mischief is a method. It goes on until the neighbour leaves."""

    def __init__(self, world: World, name: str) -> None:
        self._world, self._name, self._files, self._schedd = world, name, world.files, world.schedd
        self._numbers = itertools.count()
        self._gone = False

    def misbehave(self, mischief: str, after: float) -> Script:
        yield after
        yield from self._schedd.answering()
        if not self._gone:
            self._world.note(f"The neighbour begins: {mischief}")
            yield from getattr(self, f"_{mischief.replace(' ', '_')}")() or ()

    def _token(self, user: str | None = None) -> str:
        return self._files.write(self._name, f"token{next(self._numbers)}", user)

    def _submit(self, sites: Iterable[str], token: str | None = None, **values: Any) -> list[QueuedJob]:
        """Its jobs run to the end, so that they keep their credentials in use."""
        jobs = []
        for name in sites:
            job = Job(f"bad{next(self._numbers)}", site=name, fails_over="GridAlternatives" in values, pilot=True)
            record = TimedRecord(job, account=self._name)
            site = self._world.sites.get(name)
            place = {"GridResource": site.resource if site else name, **({"ScitokensFile": token} if token else {})}
            jobs.append((record, place | values))
        self._schedd.submit(jobs)
        return [self._schedd.jobs[record.id] for record, _ in jobs]

    def _now_and_then(self, token: str, trouble: str) -> Script:
        """The token is good for long enough to be chosen for shared calls."""
        file, random = self._files.by_path[token], self._world.random
        yield random.choice((0, 5, 20))
        while not self._gone:
            setattr(file, trouble, True)
            yield random.uniform(20, 200)
            setattr(file, trouble, False)
            yield random.uniform(2, 40)

    def _hanging_token(self) -> Script:
        self._submit(_SHARED_SITES, token := self._token())
        return self._now_and_then(token, "hangs")

    def _hanging_calls(self) -> Script:
        self._submit(_SHARED_SITES, token := self._token())
        return self._now_and_then(token, "hangs_calls")

    def _hanging_files(self) -> None:
        """With a token each, its jobs can't share a transfer, and want more places than a site has."""
        for site in (NEAR, ARC, BATCH) * 9:
            self._files.hanging_jobs.update(job.record.id for job in self._submit([site], self._token()))

    def _many_tokens(self) -> None:
        """Each names another user. Of every four, one hangs, and with one the calls do."""
        for number in range(TOKENS_AT_ONCE):
            self._submit([(TOKENS, ARC, SPARE)[number % 3]], token := self._token(f"{self._name}{number}"))
            self._files.by_path[token].hangs, self._files.by_path[token].hangs_calls = number % 4 == 0, number % 4 == 1

    def _bogus_sites(self) -> None:
        prefixes = itertools.cycle(self._world.sites[name].resource.removesuffix(name) for name in (NEAR, ARC, BATCH))
        names = (f"{next(prefixes)}bogus{next(self._numbers)}" for _ in range(SETTINGS.limits.sites + 6))
        self._submit(names, self._token())

    def _huge_copies(self) -> None:
        self._submit((NEAR, FAR, TOKENS, ARC, SPARE), self._token())
        for site in self._world.sites.values():
            site.bloated_by = self._name

    def _refused_edits(self) -> Script:
        jobs = self._submit([NEAR, NEAR, FAR, BATCH])
        for job in jobs:
            job.refuses_edits = not self._gone
            yield self._world.random.uniform(0, 3)

    def _huge_attribute(self) -> None:
        resource = self._world.sites[FAR].resource
        self._submit([NEAR] * (MOST_LONG_TEXTS + 1), GridAlternatives=resource.ljust(LONG_TEXT))

    def _stray_byte(self) -> None:
        latin = expression(r'"caf\351"')
        self._submit([NEAR], PeriodicHold=expression("JobStatus == 2"), PeriodicHoldReason=latin)

    def leave(self) -> None:
        """It mends all, and removes its jobs."""
        self._gone = True
        self._files.hanging_jobs.clear()
        for file in self._files.by_path.values():
            file.hangs = file.hangs_calls = False
        for site in self._world.sites.values():
            site.bloated_by = ""
        for job in [job for job in self._schedd.jobs.values() if job.record.account == self._name]:
            job.refuses_edits = False
            if job.get("GridAlternatives"):
                self._schedd.write(job, "GridAlternatives", "")
            job.record.removed = self._schedd.remove(job)
