"""Makes the calls that act at a site, as a good guest: in turn, sized by time, and never cut off while moving."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from gridmanager.core.batches import GAP_SHARE, BatchSize, Limits
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.facts import Action
from gridmanager.core.text import span
from gridmanager.drivers.interface import GridType
from gridmanager.drivers.requests import Act, Report
from gridmanager.service.manage.inspections import Inspections
from gridmanager.service.manage.write_rounds import PAUSED
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.workers.children import Session, Watch
from gridmanager.workers.limiter import FairSemaphore, Limiter

CREATE_DEADLINE = 6.0  # Seconds. A site answers nobody during a submission, so one that overruns is abandoned.
SHARED_PATIENCE = 0.25  # Of `submit.stall_timeout`, for a transfer in which other jobs wait behind the stuck one.
STILL_FOR = 3.0  # Seconds without progress after which a call to a site that is down is cut off.
UNWANTED = Failure(Cause.CUT_SHORT, "its jobs no longer need it", local=True)


class _Kind(NamedTuple):
    """Calls that share a `turn` run one at a time at a site, and the owners take turns."""

    limits: Limits
    turn: str | None = None


# These take the same few round trips for any number of jobs.
_BULK = _Kind(Limits(target=3, first=100, most=2000, least=100), "change")
_KINDS = {
    Action.CREATE: _Kind(Limits(target=2.6, first=4, most=128), "create"),
    Action.FETCH_OUTPUT: _Kind(Limits(target=10, first=20, most=100)),
    Action.REFRESH_CREDENTIAL: _Kind(Limits(target=10, first=5, most=250), "refresh"),
    Action.INSPECT: _Kind(Limits(target=3, first=50, most=250, least=50)),
    **dict.fromkeys((Action.HOLD, Action.RELEASE, Action.PURGE), _BULK),
    Action.RENEW_LEASE: _BULK._replace(turn=None),  # It waits for no other call, nor for another owner.
    **dict.fromkeys((Action.KILL, Action.CANCEL, Action.CANCEL_UNSTARTED, Action.WITHDRAW), _BULK),
}
# Where a submission blocks nobody, small batches let the uploads of several overlap.
_SHARED_CREATE = Limits(target=2.6, first=32, most=64)
_TRANSFERS = (Action.PREPARE, Action.START, Action.FETCH_OUTPUT)  # They open the job's files.


class Stall(Failure, frozen=True):
    """A transfer stopped moving. That may be one file's fault."""


class _Site:
    def __init__(self, kind: GridType) -> None:
        self.turns: dict[str, FairSemaphore] = defaultdict(lambda: FairSemaphore(1, 1))
        self.sizes = {action: BatchSize(kind.limits) for action, kind in _KINDS.items()}
        if not kind.busy_while_creating:
            self.sizes[Action.CREATE] = BatchSize(_SHARED_CREATE)
        self.free_at = 0.0


class SiteCalls:
    def __init__(self, runtime: Runtime, may_act: Callable[[], bool], on_progress: Callable[[SiteState], None]) -> None:
        self._clock, self._store, self._calls = runtime.clock, runtime.store, runtime.calls
        self._may_act, self._on_progress = may_act, on_progress
        self._sites: defaultdict[SiteState, dict[str, _Site]] = defaultdict(dict)
        self._limiters = {
            Action.INSPECT: Limiter(working=2, most=24, patience=0.25),
            Action.RENEW_LEASE: Limiter(working=4, most=64, patience=0.25),
        }
        self._changes = Limiter(working=4, most=32, patience=0.25)
        self._inspections = Inspections(runtime)

    def forget(self, site: SiteState) -> None:
        self._sites.pop(site, None)

    def _of(self, resource: Resource) -> _Site:
        """Where an owner can make calls slow, each has turns and sizes of their own."""
        site = resource.site
        owner = resource.identity.owner if site.kind.runs_owners_programs else ""
        if owner not in self._sites[site]:
            self._sites[site][owner] = _Site(site.kind)
        return self._sites[site][owner]

    def size(self, resource: Resource, action: Action) -> int | None:
        sized = self._of(resource).sizes.get(action)
        return sized.size(self._clock.now()) if sized else None

    def session(self, resource: Resource, step: Step | None = None) -> Session:
        if step in (Step.MIRROR, Step.COPY_USAGE):
            return self._calls.children.session(resource.identity.owner, "reads")
        return self._calls.own_child(resource)

    async def act(self, session: Session, resource: Resource, request: Act, wanted: Callable[[], bool]) -> Report:
        """`wanted` is asked during a transfer, which is cut off once it says no."""
        site, action = self._of(resource), request.action
        if action is Action.INSPECT and (report := await self._inspections.ask(resource.site, request)):
            self._measure(site, request, report)
            return report
        async with self._place(site, action, session, resource.identity.owner):
            if not self._may_act():
                return Report.of(PAUSED)
            if resource.health is Health.DOWN and action is not Action.START:
                return Report.of(Failure(Cause.REFUSED, resource.reason or ""))
            request.target, request.budget = resource.target, self.size(resource, action) or 0
            request.driver_state = self._store.facts("memo").get(resource.key, "")
            report = await self._call(session, resource, request, wanted)
            if report.driver_state is not None:
                self._store.set_fact("memo", resource.key, report.driver_state)
            self._measure(site, request, report)
        if report.results or not report.failure:
            self._on_progress(resource.site)
        return report

    @contextlib.asynccontextmanager
    async def _place(self, site: _Site, action: Action, session: Session, owner: str) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as held:
            if action in _KINDS and (turn := _KINDS[action].turn):
                await held.enter_async_context(site.turns[turn].acquire(owner))
            if action is Action.CREATE:
                await asyncio.sleep(site.free_at - self._clock.now())
            elif action not in _TRANSFERS:  # Submissions and fetches have had their place since they began.
                await held.enter_async_context(self._limiters.get(action, self._changes).acquire(owner))
                held.push_async_callback(session.release)
            yield

    async def _call(self, session: Session, resource: Resource, request: Act, wanted: Callable[[], bool]) -> Report:
        settings, began = resource.site.settings, self._clock.now()
        timeout = self._calls.local_timeout
        if request.action in _TRANSFERS:
            timeout = settings.submit.transfer_timeout
        elif request.action is Action.CREATE:
            blocking = resource.site.kind.busy_while_creating and min(request.budget, len(request.tasks)) > 1
            timeout = CREATE_DEADLINE if blocking else settings.poll.timeout
        found = await session.call(request, timeout, self._watch(resource, request, wanted))
        report = Report.of(found) if isinstance(found, Failure) else found
        if report.failure:
            # A site that has restarted has forgotten our security session, and says so at once.
            quick = self._clock.now() - began < STILL_FOR and report.failure is not UNWANTED
            if await session.discard() and quick and not report.results:
                report = await self._call(session, resource, request, wanted)
                report.is_second_try = True
        return report

    def _watch(self, resource: Resource, request: Act, wanted: Callable[[], bool]) -> Watch:
        patience = resource.site.settings.submit.stall_timeout * (SHARED_PATIENCE if len(request.tasks) > 1 else 1)

        def watch(still_for: float) -> Failure | None:
            if not still_for and request.action is not Action.PREPARE:
                self._on_progress(resource.site)
            if not self._may_act() and still_for >= STILL_FOR:
                return PAUSED
            if resource.health is Health.DOWN and still_for >= STILL_FOR:
                return Failure(Cause.REFUSED, resource.reason or "")
            if request.action not in _TRANSFERS:
                return None
            if not wanted():
                return UNWANTED
            return (
                Stall(Cause.TIMED_OUT, f"it has moved no data for {span(still_for)}") if still_for >= patience else None
            )

        return watch

    def _measure(self, site: _Site, request: Act, report: Report) -> None:
        now, effort, failure = self._clock.now(), report.effort, report.failure
        if request.action is Action.CREATE:
            site.free_at = now + (CREATE_DEADLINE if failure else effort.seconds) * GAP_SHARE
        if sized := site.sizes.get(request.action):
            if failure and failure.cause is Cause.TIMED_OUT and not isinstance(failure, Stall):
                sized.timed_out(min(len(request.tasks), request.budget), now)
            elif effort.units and not failure:
                sized.measured(effort.units, effort.seconds, now)
