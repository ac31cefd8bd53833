"""At the first start, counts the jobs that the local schedd's history has from before.

They go through the same tallies as all others, and no tally is dropped until this is done. So a job that the ledger
has counted is skipped, and after a kill the whole history can simply be read again. They have no say in verdicts.
"""

import asyncio

from gridmanager.access_point.accounts import MOST_RECORDS
from gridmanager.access_point.requests import ReadAccounts
from gridmanager.core import outcomes
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.jobs import ENDED
from gridmanager.core.outcomes import Account, Sighting
from gridmanager.core.totals import Scope
from gridmanager.drivers import location_of
from gridmanager.report.history import History
from gridmanager.service.quality.ledger import SLICE, Ledger
from gridmanager.service.quality.tallies import key_of, tally_of
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.registry import Registry

PAGES = 5  # Each is every fifth job, since the history can't be asked to go on from a record.
SHORTER_REACHES = (7 * 86400.0, 86400.0, 3600.0)  # Seconds, for a history that is too long to search in time.
REST = 0.05  # Seconds between slices, in which the history's writer is free for jobs.
RETRY_DELAY = 10.0
STEP = "read the older jobs in condor_history"


class Backfill:
    def __init__(
        self, runtime: Runtime, registry: Registry, local: LocalState, ledger: Ledger, history: History
    ) -> None:
        self._settings, self._calls, self._announcer = runtime.settings, runtime.calls, runtime.announcer
        self._registry, self._local, self._ledger, self._history = registry, local, ledger, history
        self._facts = history.facts("accounts")

    async def run(self) -> None:
        if "backfill" not in self._facts:
            return
        await self._ledger.has_read.wait()
        longest, problem = self._settings().history.keep_totals, None
        for reach in (longest, *(each for each in SHORTER_REACHES if each < longest)):
            if (problem := await self._read(reach)) is None:
                break
        self._history.drop_fact("accounts", "backfill")
        self._announcer.chore_done(STEP, problem, "`report` may lack jobs that ended before this first start.")

    async def _read(self, reach: float) -> str | None:
        """Returns why it failed."""
        settings, began = self._settings(), int(self._facts["began"])
        limit = floor = max(int(began - reach), 0)
        oldest = began
        for page in range(PAGES):
            ours = f"({settings.our_jobs()}) && (ClusterId + ProcId) % {PAGES} == {page}"
            constraint = f"EnteredCurrentStatus < {began} && EnteredCurrentStatus >= {floor} && {ours}"
            found = await self._ask(ReadAccounts(constraint, settings.group_by, [], None, limit, skip_others=False))
            if isinstance(found, Failure):
                return found.reason
            if len(found) > 0.95 * MOST_RECORDS:  # The page was full, but for records that could not be used.
                floor = found[0].local.entered
            oldest = min([oldest, *(each.local.entered for each in found)])
            for start in range(0, len(found), SLICE):
                for account in found[start : start + SLICE]:
                    self._count(account)
                await self._history.flush()
                await asyncio.sleep(REST)
        self._history.set_fact("accounts", "reaches", str(max(floor, oldest)))
        return None

    async def _ask(self, request: ReadAccounts) -> list[Account] | Failure:
        while True:
            read = await self._calls.ask_locally(request, self._calls.limiters.requests)
            if not isinstance(read, Failure):
                return read.left
            if read.cause in (Cause.CRASHED, Cause.TOO_LARGE, Cause.TIMED_OUT) and not request.only_plain:
                request.only_plain = True
                continue
            await asyncio.sleep(RETRY_DELAY)  # Time for the service to notice if the schedd is away.
            if self._local.health is Health.UP:
                return read

    def _count(self, account: Account) -> None:
        local, usage, group = account
        key, site = key_of(local), location_of(local).site
        old = tally_of(self._history.tallies, key)
        if site is None or local.forged or local.status not in ENDED or old.flags:
            return
        short_run = self._settings().for_site(site).quality.short_run
        tally, found = outcomes.advance(old, Sighting(local, usage=usage), local.entered, short_run)
        self._history.set_tally(key, tally.packed())
        self._ledger.has_left(key)
        scope = Scope(str(site), local.owner, self._registry.group(group, local.account) or "")
        for outcome in found:
            outcome.wait = None  # The record doesn't say when the job reached its site.
            self._history.totals(scope, local.entered).count(outcome, usage.queued)
