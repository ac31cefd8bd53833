"""Counts what becomes of the jobs, for the hourly totals and the verdicts.

The queues show what happens on the way. How a job ended comes from the local schedd's history, so it is counted even
if the job came and went between two looks, or while the service was down.
"""

import asyncio
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from gridmanager.access_point.requests import ReadAccounts
from gridmanager.core import outcomes
from gridmanager.core.causes import Remains
from gridmanager.core.events import Event, Field
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.ids import Site, submit_time_of, submitter_of
from gridmanager.core.jobs import ENDED, LocalJob, Status
from gridmanager.core.outcomes import OVER, Account, Outcome, Sighting, Tally, Usage
from gridmanager.core.totals import Scope
from gridmanager.core.tracking import Presence
from gridmanager.core.verdicts import Sample
from gridmanager.drivers import GRID_TYPES, identity_at, location_of
from gridmanager.report.history import History
from gridmanager.service.listeners import Listener
from gridmanager.service.quality.causes import Causes
from gridmanager.service.quality.judge import Judge
from gridmanager.service.quality.misreports import Completion, Ended, MisreportWatch
from gridmanager.service.quality.tallies import key_of, tally_of
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState, Mode
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, TrackedJob
from gridmanager.service.state.registry import Registry
from gridmanager.service.tasks import Rounds

SLICE = 500  # Jobs between two turns of the loop: some ten milliseconds of work.
LONGEST_GAP = 10.0  # Seconds between reads of the history while jobs are ending. Each starts a process at the schedd.
QUIET_GAP = 300.0  # And while none is seen to.
HISTORY_PATIENCE = 60.0  # Seconds for a site's history to say why a job is missing.
KEEP_TALLIES = 300.0  # Seconds after a job has left. A read of the queue that began before that may still show it.
MOST_DEPARTED = 50_000  # Jobs kept for their last known state while the history can't be read.


class _Where(NamedTuple):
    site: Site
    group: str | None
    remote_id: str | None
    resource: Resource | None = None
    job: TrackedJob | None = None


class Ledger(Listener):
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        registry: Registry,
        local: LocalState,
        mode: Mode,
        judge: Judge,
        causes: Causes,
        history: History,
        listener: Listener,
    ) -> None:
        self._clock, self._tasks, self._settings = runtime.clock, runtime.tasks, runtime.settings
        self._calls, self._fleet, self._registry = runtime.calls, fleet, registry
        self._local, self._judge, self._history = local, judge, history
        self._listener, self._causes, self._mode = listener, causes, mode
        self.misreports = MisreportWatch(runtime, history, self._count_confirmed)
        self._changed: dict[TrackedJob, bool] = {}  # With whether the change is from before the service started.
        self._taking: asyncio.Task[None] | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self._started = False
        self._exit_codes: dict[TrackedJob, tuple[Field, int]] = {}  # With the remote id of the attempt.
        self._unexplained: dict[TrackedJob, float] = {}
        self._ended: dict[TrackedJob, float] = {}  # These three hold monotonic times.
        self._departed: dict[TrackedJob, float] = {}
        self._leaving: dict[int, float] = {}  # By the key of the tally.
        self._unbilled: list[tuple[str, Site, Scope, Outcome]] = []
        self._read_at = -QUIET_GAP
        self._reading = asyncio.Lock()
        self.rounds = Rounds(runtime.tasks, self._round)
        self.has_read = asyncio.Event()  # It knows its place in the schedd's history.
        if "began" not in history.facts("accounts"):
            history.set_fact("accounts", "backfill", "")
            history.set_fact("accounts", "began", str(int(self._clock.wall())))

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        if not self._fleet.known:
            return
        at_start, self._started = not self._started, True
        if at_start:
            self._judge.recall()
            self.misreports.recall(self._resource_of_copy)
            self._leaving = dict.fromkeys(self._history.tallies, self._clock.now())
            self.rounds.hurry()
        changed, lost = self._changed, Presence.MISSING
        for job in jobs:
            local, ad = job.local, job.ad
            status, hold = (ad.status, ad.hold_reason) if ad else (local.grid_status, None)
            looks = hash(
                (local.status, local.grid_job_id, status, hold, job.presence is lost, job.missing_reason, job.departed)
            )
            looks >>= 4  # So that it takes 32 bytes.
            if looks != job.counted:
                job.counted, changed[job] = looks, at_start
        if changed and self._taking is None:
            self._taking = self._tasks.spawn(self._take_changes())

    def hear(self, event: Event) -> None:
        """Our own writes are no news to a read of the queue. A retry also takes the exit code off its job."""
        fields = event.fields
        if event.name in ("job_retry", "job_local_status") and (job := self._fleet.jobs.get(str(fields["job"]))):
            if event.name == "job_retry" and isinstance(code := fields.get("exit_code"), int):
                self._exit_codes[job] = fields.get("remote_id"), code
            self.jobs_changed([job])

    async def _take_changes(self) -> None:
        try:
            while self._changed:
                changed, self._changed = iter(self._changed.items()), {}
                while some := list(islice(changed, SLICE)):
                    for job, at_start in some:
                        self._take(job, at_start)
                    self._judge.save()
                    await asyncio.sleep(0)
        finally:
            self._taking = None

    def _take(self, job: TrackedJob, at_start: bool = False) -> None:
        local, now, key = job.local, self._clock.now(), key_of(job.local)
        if job.departed:
            self._leaving[key] = now
            self._ended.pop(job, None)
            if len(self._departed) < MOST_DEPARTED:
                self._departed[job] = now
        else:
            self._leaving.pop(key, None)
            self._departed.pop(job, None)
            if local.status in ENDED:
                self._ended.setdefault(job, now)
        retried, code = self._exit_codes.get(job, (None, None))
        if job.departed or retried != job.remote_id:
            self._exit_codes.pop(job, None)
        if job.presence is Presence.MISSING and job.remote_id and not job.resource.site.kind.proves_absence:
            seen = Sighting(local, denied=True)
        else:
            seen = Sighting(local, job.ad, self._loss(job), exit_code=code, refusal=_refusal(job))
        if job not in self._unexplained:
            self._count(key, seen, _where(job), self._changed_at(local) if at_start else self._clock.wall())
            job.last_copy = job.remote_id or job.last_copy
            job.running_since = tally_of(self._history.tallies, key).running_since

    def _loss(self, job: TrackedJob) -> str | None:
        """Whether the site is to blame depends on what its history says, so that is given a while."""
        missing = job.presence is Presence.MISSING or (job.remote_id is None and job.local.held_as_missing)
        since = self._unexplained.pop(job, None)
        if not missing and (since is None or job.remote_id):
            return None
        since = since or self._clock.now()
        if job.missing_reason or job.departed or not missing or self._clock.now() - since > HISTORY_PATIENCE:
            return f"lost: {job.missing_reason}" if job.missing_reason else "lost"
        self._unexplained[job] = since
        return None

    def _count(self, key: int, seen: Sighting, where: _Where, at: float) -> None:
        if where.site is NOWHERE or seen.local.forged:
            return
        old = tally_of(self._history.tallies, key)
        if self._is_held_back(old, seen, where, at):
            tally = old._replace(flags=old.flags | OVER)
        else:
            tally = self._advance(old, seen, where, at)
        if tally != old:
            self._history.set_tally(key, tally.packed())

    def _is_held_back(self, tally: Tally, seen: Sighting, where: _Where, at: float) -> bool:
        """Until its site says whether the stock gridmanager has its end right."""
        local, usage = seen.local, seen.usage
        if usage is None or local.status is not Status.COMPLETED or tally.flags & OVER or self._mode.managing:
            return False
        if not (where.remote_id and GRID_TYPES[where.site.grid_type].stock_misreports):
            return False
        completion = Completion.of(local, where.remote_id, where.group, usage, at, tally.packed())
        resource = self._resource(where.site, local)
        return resource is not None and self.misreports.hold_back(resource, completion)

    def _count_confirmed(self, resource: Resource, ended: Ended) -> None:
        for each, local in ended:
            where = _Where(resource.site.name, each.group, each.remote_id, resource)
            self._advance(Tally.unpacked(each.tally), Sighting(local, usage=each.usage), where, each.time)
        self._judge.save()

    def _advance(self, old: Tally, seen: Sighting, where: _Where, at: float) -> Tally:
        """Counts what is new."""
        site, local = where.site, seen.local
        known = self._fleet.sites.get(site.key)
        settings = known.settings if known else self._settings().for_site(site)
        tally, found = outcomes.advance(old, seen, at, settings.quality.short_run)
        scope = Scope(str(known.name if known else site), local.owner, where.group or "")
        for outcome in found:
            self._history.totals(scope, outcome.time).count(
                outcome, submit_time_of(local.global_id) if outcome.started else 0
            )
            if outcome.unbilled is not None:
                self._unbilled.append((local.id, site, scope, outcome))
            if outcome.evidence:
                resource = where.resource or self._resource(site, local)
                self._causes.note(outcome, seen, scope, resource, *_attempt(outcome, seen, where))
            telling = outcome.evidence or outcome.started or (known and outcome.count == "removed")
            if telling and (resource := where.resource or self._resource(site, local)):
                self._judge.note(resource, where.group, outcome, Sample(local.id, where.remote_id, outcome.reason))
            elif outcome.count == "submitted" and where.resource:
                self._judge.note_submission(where.resource, where.group)
            self._tell(site, outcome)
        return tally

    def _tell(self, site: Site, outcome: Outcome) -> None:
        if known := self._fleet.sites.get(site.key):
            self._listener.outcome_counted(known, outcome)

    def _resource(self, site: Site, local: LocalJob) -> Resource | None:
        return self._registry.resource(site, identity_at(site, local), submitter_of(local.global_id))

    def _resource_of_copy(self, local: LocalJob) -> Resource | None:
        return self._resource(site, local) if (site := location_of(local).site) else None

    async def _round(self) -> float:
        settings, now = self._settings(), self._clock.now()
        gap = min(LONGEST_GAP, 2 * settings.local.interval)
        for job in [job for job, since in self._unexplained.items() if now - since > HISTORY_PATIENCE]:
            self._take(job)
        self._judge.save()
        # Most jobs that have ended are about to leave, and asking for one costs the schedd a walk of its queue.
        still_queued = [job for job, since in self._ended.items() if now - since > gap]
        if still_queued or self._departed or self._unbilled or now - self._read_at > QUIET_GAP:
            await self._read(still_queued)
        return gap

    async def catch_up(self) -> None:
        """Counts all that the latest read of the queue has shown."""
        if self._taking:
            await asyncio.wait([self._taking])
        await self._read(list(self._ended))

    async def catch_up_within(self, seconds: float) -> None:
        """The same for a command, which goes on without it after that long. Commands that overlap share one."""
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = self._tasks.spawn(self.catch_up())
        await asyncio.wait([self._catching_up], timeout=seconds)

    async def _read(self, ended: list[TrackedJob]) -> None:
        async with self._reading:
            if not self._started or self._local.health is not Health.UP:
                return
            if self._taking:
                await asyncio.wait([self._taking])
            settings, facts, asked_at = self._settings(), self._history.facts("accounts"), self._clock.now()
            unbilled = list(self._unbilled)
            request = ReadAccounts(
                settings.our_jobs(),
                settings.group_by,
                sorted({*(job.local.id for job in ended), *(job for job, *_ in unbilled)}),
                facts.get("after"),
                int(facts["began"]),
                skip_others=not self._departed,
            )
            read = await self._calls.ask_locally(request, self._calls.limiters.requests)
            if isinstance(read, Failure) and read.cause in (Cause.CRASHED, Cause.TOO_LARGE, Cause.TIMED_OUT):
                request.only_plain = True  # One job's expression may be the cause, and its record will never change.
                read = await self._calls.ask_locally(request, self._calls.limiters.requests)
            if isinstance(read, Failure):
                return
            self._read_at = asked_at
            accounts = [*read.left, *read.queued]
            await self._settle([each for each in accounts if each.local.status in ENDED])
            usage = {each.local.id: each.usage for each in accounts}
            for name, site, scope, outcome in unbilled:
                billed = outcomes.bill(outcome, usage.get(name, Usage()))
                self._history.totals(scope, outcome.time).count(billed)
                self._tell(site, billed)
            del self._unbilled[: len(unbilled)]
            for job in ended:
                self._ended.pop(job, None)
            if read.last:
                self._history.set_fact("accounts", "after", read.last)
            await self._close(asked_at)
            self._judge.caught_up()
            self.has_read.set()

    def has_left(self, key: int) -> None:
        """The job with that tally is not in the queue."""
        self._leaving.setdefault(key, self._clock.now())

    def _changed_at(self, local: LocalJob) -> float:
        return min(local.entered, self._clock.wall()) if local.entered > 0 else self._clock.wall()

    async def _settle(self, accounts: list[Account]) -> None:
        departed = {job.local.global_id: job for job in self._departed}
        for start in range(0, len(accounts), SLICE):
            for local, usage, group in accounts[start : start + SLICE]:
                key, place = key_of(local), location_of(local)
                job = self._fleet.job_behind(local.global_id)
                if job is None:
                    self.has_left(key)
                if job := job or departed.get(local.global_id):
                    self._ended.pop(job, None)
                remote_id = place.remote_id or (job.remote_id if job else None)
                where = _Where(place.site or NOWHERE, self._registry.group(group, local.account), remote_id, job=job)
                self._count(key, Sighting(local, usage=usage), where, self._changed_at(local))
            self._judge.save()
            await asyncio.sleep(0)

    async def _close(self, asked_at: float) -> None:
        """A job that left without a record in the history counts as it was last seen."""
        for number, job in enumerate([job for job, since in self._departed.items() if since < asked_at], 1):
            self._departed.pop(job, None)
            if job.local.status in ENDED:
                self._count(
                    key_of(job.local), Sighting(job.local, usage=Usage()), _where(job), self._changed_at(job.local)
                )
            if number % SLICE == 0:
                self._judge.save()
                await asyncio.sleep(0)
        self._judge.save()
        if "backfill" in self._history.facts("accounts"):
            return  # It goes by the tallies to tell which of the history's jobs have been counted.
        for key in [key for key, since in self._leaving.items() if since < asked_at - KEEP_TALLIES]:
            del self._leaving[key]
            self._history.set_tally(key, None)
        self._leaving = dict(self._leaving)  # A dict never gives back the room that it had at the start.


def _refusal(job: TrackedJob) -> str | None:
    """Either manager holds such a job with no code."""
    local = job.local
    if local.status is not Status.HELD or job.remote_id or local.hold_code:
        return None
    return job.resource.site.kind.refusal_in(local.hold_reason or "")


def _attempt(outcome: Outcome, seen: Sighting, where: _Where) -> tuple[str | None, Remains | None]:
    """The copy that the outcome is of, and what its fetch found. The job may have its next copy already."""
    if seen.refusal and outcome.count == "held":
        return None, None
    last, fetched = (where.job.last_copy, where.job.remains) if where.job else (None, None)
    remote_id = (last or where.remote_id) if outcome.unbilled is not None else (where.remote_id or last)
    return remote_id, fetched[1] if fetched and fetched[0] == remote_id else None


def _where(job: TrackedJob) -> _Where:
    return _Where(job.resource.site.name, job.group, job.remote_id or job.lost_copy, job.resource, job)
