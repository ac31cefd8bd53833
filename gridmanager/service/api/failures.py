"""`failures`, and the commonest causes for `status` and `report`. Only operators see those of others' jobs."""

import asyncio
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gridmanager.core.verdicts import BAD
from gridmanager.drivers import parse_resource
from gridmanager.report import stored_failures
from gridmanager.report.history import History
from gridmanager.report.periods import SENT_REASONS
from gridmanager.report.stored_failures import Wanted
from gridmanager.service.api import protocol
from gridmanager.service.api.commands import Caller
from gridmanager.service.api.protocol import RefusalError
from gridmanager.service.api.site_filter import readable, require_known, site_test
from gridmanager.service.api.views import Json
from gridmanager.service.quality.causes import Causes
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet

T = TypeVar("T")

FRESH_WITHIN = 3.0  # Seconds that `failures` waits for the latest endings and their stderr.
STATUS_WAITS = 2.0  # Seconds. After that it does without causes, since a disk that hangs must not silence it.
LATEST = 200  # Attempts at a site, of which `status` gives the commonest cause.


class Failures:
    def __init__(self, runtime: Runtime, fleet: Fleet, ledger: Ledger, causes: Causes, history: History) -> None:
        self._clock, self._tasks = runtime.clock, runtime.tasks
        self._fleet, self._ledger, self._causes, self._history = fleet, ledger, causes, history

    async def listed(self, request: protocol.Failures, caller: Caller) -> list[Json]:
        if request.owner not in (None, caller.name) and not self._is_own(request.owner, caller):
            caller.require_privilege(f"see why the jobs of {request.owner} fail")
        await self._catch_up(caller)
        await require_known(request.resource, self._fleet, self._history)
        wanted = self._wanted(request, caller)._replace(group=request.group, only_blamed=request.only_blamed)
        return await self._read(lambda file: stored_failures.by_cause(file, wanted))

    def _is_own(self, owner: str | None, caller: Caller) -> bool:
        """An owner may have an account of another name."""
        return any((job.local.owner, job.local.account) == (owner, caller.name) for job in self._fleet.jobs.values())

    async def _catch_up(self, caller: Caller) -> None:
        await self._ledger.catch_up_within(FRESH_WITHIN)
        reading = self._tasks.spawn(self._causes.catch_up(_account(caller)))
        await asyncio.wait([reading], timeout=FRESH_WITHIN)
        reading.cancel()

    def _wanted(self, request: protocol.Failures | protocol.Report, caller: Caller) -> Wanted:
        until = self._clock.wall() if request.until is None else request.until
        return Wanted(_account(caller), request.since, until, site_test(request.resource), request.owner)

    async def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        with readable():
            return await self._history.read(query)

    async def add_to_report(self, answers: list[Json], request: protocol.Report, caller: Caller) -> list[Json]:
        column = {"site": "resource", "owner": "owner", "group": "job_group"}[request.by]
        for summary in (each for answer in answers for each in answer["periods"]):
            wanted = self._wanted(request, caller)._replace(since=summary.since, until=summary.until)
            found: defaultdict[str, Counter[str]] = defaultdict(Counter)
            for name, cause, count in await self._read(partial(stored_failures.counted, wanted=wanted, column=column)):
                found[parse_resource(name).key if request.by == "site" else name][cause] += count
            for row in summary.rows:
                row.causes = dict(found[row.key or row.name].most_common(SENT_REASONS))
        return answers

    async def add_to_status(self, status: Json, caller: Caller) -> Json:
        """Gives each site that is suspect or has a bad verdict the commonest cause among its latest attempts."""
        troubled = {
            row["resource"]
            for row in status["sites"]
            if row["verdict"] in BAD or row["suspicion"] or any(each["what"] in BAD for each in row["troubles"])
        }
        sites = [site for site in self._fleet.real_sites() if str(site.name) in troubled]
        found: defaultdict[str, Counter[str]] = defaultdict(Counter)
        if sites:
            now, names = self._clock.wall(), [str(site.name) for site in sites]
            since = now - max(site.settings.quality.window for site in sites)
            wanted = Wanted(_account(caller), since, now, only_blamed=True)
            reading = self._tasks.spawn(self._latest(wanted, names))
            done, _ = await asyncio.wait([reading], timeout=STATUS_WAITS)
            for resource, cause in reading.result() if done else ():
                found[resource][cause] += 1
        for row in status["sites"]:
            row["cause"] = next((cause for cause, _ in found[row["resource"]].most_common(1)), None)
        return status

    async def _latest(self, wanted: Wanted, resources: list[str]) -> list[tuple[str, str]]:
        try:
            return await self._read(lambda file: stored_failures.latest(file, wanted, resources, LATEST))
        except RefusalError:
            return []


def _account(caller: Caller) -> str | None:
    return None if caller.privileged else caller.name
