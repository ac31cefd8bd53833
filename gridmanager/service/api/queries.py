"""The requests that anyone on the host may make: they only read."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeVar

import msgspec

from gridmanager.access_point.requests import LocalEndings, ReadJobs
from gridmanager.core import timeline
from gridmanager.core.events import Event, Field
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.ids import MalformedError, parse_selector, split_id
from gridmanager.core.jobs import AWAITS_INPUT, ENDED, Ending, Status
from gridmanager.core.text import iso, printable
from gridmanager.core.tracking import State
from gridmanager.drivers import grid_type_of
from gridmanager.report.history import History
from gridmanager.report.log import as_json
from gridmanager.service.api import protocol, why
from gridmanager.service.api.protocol import NO_ENDING, Exit, RefusalError
from gridmanager.service.api.site_filter import no_such_site, require_known
from gridmanager.service.api.views import Json, Views
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.other_jobs import OtherJobs
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet, SiteState, TrackedJob

T = TypeVar("T")

SLICE = 2_000  # Jobs described between two turns of the loop: some ten milliseconds of work.
FRESH_WITHIN = 3.0  # Seconds that `why` waits for a fresh look at the local queue. A hung schedd must not silence it.


class Queries:
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        local: LocalQueue,
        views: Views,
        explainer: why.Explainer,
        history: History,
    ) -> None:
        self._clock, self._tasks, self._calls = runtime.clock, runtime.tasks, runtime.calls
        self._fleet, self._local, self._views = fleet, local, views
        self._explainer, self._history = explainer, history
        self._local_state = local.state
        self._reading, self._other_jobs = asyncio.Lock(), OtherJobs(runtime)
        self._read_at = 0.0

    async def status(self, request: protocol.Status) -> Json:
        """Just after a start, it gives the first read of the queue a moment."""
        deadline = self._clock.now() + FRESH_WITHIN
        while not self._fleet.known and self._local_state.reason is None and self._clock.now() < deadline:
            await asyncio.sleep(0.05)
        others = await self._other_jobs.by_grid_type() if self._local_state.health is Health.UP else {}
        sites = None if request.resource is None else self.sites(request.resource)
        return {**self._views.status(sites, request.owner, request.trouble), "other_grid_types": others}

    def _require_queue(self) -> None:
        if not self._fleet.known:
            progress = self._local_state.progress
            reason = f"the service has read {progress}" if progress else self._local_state.reason
            reason = reason or "the service is still reading it"
            raise RefusalError(Exit.UNKNOWN, f"the local queue has not been read yet: {reason}")

    def sites(self, text: str | None) -> list[SiteState]:
        self._require_queue()
        if text is None:
            return self._fleet.real_sites()
        if found := self._views.sites_named(text):
            return found
        raise no_such_site(text)

    async def jobs(self, request: protocol.Jobs) -> msgspec.Raw:
        self._require_queue()
        await require_known(request.resource, self._fleet, self._history)
        jobs = list(self._fleet.jobs.values())
        if request.resource is not None:
            jobs = [job for site in self._views.sites_named(request.resource) for job in site.jobs()]
        if request.owner:
            jobs = [job for job in jobs if job.local.owner == request.owner]
        if request.group:
            jobs = [job for job in jobs if job.group == request.group]
        if wanted := {Status.__members__.get(name) for name in request.statuses} - {None}:
            jobs = [job for job in jobs if job.local.status in wanted or _site_status(job) in wanted]

        def rows(some: Sequence[TrackedJob]) -> list[Json]:
            found = [row for row in self._views.job_rows(some) if not request.states or row["state"] in request.states]
            return [row for row in found if request.reason is None or _mentions(row["reason"], request.reason)]

        return await _in_slices(await _in_order(jobs), rows)

    async def _catch_up(self) -> None:
        """Reads the local queue after this call began. Requests that wait together share one read."""
        asked_at = self._clock.now()
        async with self._reading:
            if self._read_at < asked_at and self._local_state.health is Health.UP:
                self._read_at = self._clock.now()
                await self._local.read()

    async def select(self, texts: list[str]) -> dict[str, list[TrackedJob]]:
        """The jobs in the queue for each id or cluster. One that was submitted a moment ago is found too."""
        self._require_queue()
        try:
            selectors = [parse_selector(text) for text in texts]
        except MalformedError as error:
            raise RefusalError(Exit.USAGE, str(error)) from None
        found = self._lookup(selectors)
        if not all(found.values()):
            await self._catch_up()
            found = self._lookup(selectors)
        return found

    def _lookup(self, selectors: list[str]) -> dict[str, list[TrackedJob]]:
        jobs = self._fleet.jobs
        found = {each: [jobs[each]] if each in jobs else [] for each in selectors}
        if any("." not in each for each in selectors):
            for name, job in jobs.items():
                if (members := found.get(name.partition(".")[0])) is not None:
                    members.append(job)
        return found

    async def _endings(self, selectors: list[str]) -> list[Ending]:
        """Of jobs that have left the queue: the schedd's history, and failing that our own."""
        if not selectors:
            return []
        found = await self._calls.ask_locally(LocalEndings(selectors), self._calls.limiters.requests)
        endings = {} if isinstance(found, Failure) else {each.id: each for each in reversed(found)}
        covered = {*endings, *(name.partition(".")[0] for name in endings)}
        for selector in [each for each in selectors if each not in covered]:
            for event in await self._history.of_job(selector):
                fields = event.fields
                status = Status.__members__.get(str(fields.get("local_status")))
                status = {"job_completed": Status.COMPLETED, "job_removed": Status.REMOVED}.get(event.name, status)
                if status in ENDED:
                    numbers = {name: each for name, each in fields.items() if isinstance(each, int)}
                    code, signal = numbers.get("exit_code"), numbers.get("exit_signal")
                    endings[str(fields["job"])] = Ending(str(fields["job"]), None, status, code, signal)
        # A schedd that keeps no history rejects the question. Any other failure may hide an ending, and may pass.
        if isinstance(found, Failure) and found.cause is not Cause.REJECTED and not endings.keys() >= set(selectors):
            raise RefusalError(Exit.UNKNOWN, f"the local schedd's history can't be read: {found.reason}")
        return list(endings.values())

    async def absence(self, selector: str) -> RefusalError:
        """Why there is nothing to say about this id."""
        read = await self._calls.ask_locally(ReadJobs([selector], "true"), self._calls.limiters.requests)
        if isinstance(read, Failure):
            return RefusalError(Exit.UNKNOWN, f"the local schedd can't be asked about {selector}: {read.reason}")
        if read.jobs and self._local_state.health is not Health.UP:
            return RefusalError(Exit.UNKNOWN, f"job {selector} is not read yet: the local schedd is only just back")
        if read.jobs:
            text = f"job {selector} is not a job of grid_types that meets local.constraint"
            request = ReadJobs(None, f'RoutedFromJobId == "{read.jobs[0].id}"')
            routed = await self._calls.ask_locally(request, self._calls.limiters.requests)
            if not isinstance(routed, Failure) and routed.jobs:
                return RefusalError(Exit.USAGE, f"{text}. The job router has made job {routed.jobs[0].id} of it")
            kind = grid_type_of(read.jobs[0].grid_resource)
            return RefusalError(Exit.USAGE, f"{text}. Its grid type is {kind.name}" if kind else text)
        if await self._history.of_job(selector):
            return RefusalError(Exit.UNKNOWN, f"job {selector} has left the queue, and {NO_ENDING}")
        return RefusalError(Exit.USAGE, f"there is no job {selector}, in the local queue or in its history")

    async def why(self, request: protocol.Why) -> Json:
        await asyncio.wait([self._tasks.spawn(self._catch_up())], timeout=FRESH_WITHIN)
        ((selector, jobs),) = (await self.select([request.job])).items()
        if jobs:
            explained = await _in_slices(
                (await _in_order(jobs))[: request.limit],
                lambda some: [self._explainer.explain(job) for job in some],
                SLICE // 10,
            )
            return {"total": len(jobs), "jobs": explained}
        endings = sorted(await self._endings([selector]), key=lambda each: split_id(each.id))
        if not endings:
            raise await self.absence(selector)
        recorded: defaultdict[str, dict[str, Field]] = defaultdict(dict)
        for event in (events := await self._history.of_job(selector)):
            recorded[str(event.fields["job"])] |= {name: each for name, each in event.fields.items() if each}
        departed = [why.explain_departed(each, recorded[each.id]) for each in endings[: request.limit]]
        misreported = {each.fields["job"]: each.fields["reason"] for each in events if each.name == "job_misreported"}
        for row in (each for each in departed if each["id"] in misreported):
            row["sentences"].append(f"That is the stock gridmanager's word. Its site says: {misreported[row['id']]}.")
            row["advice"] = "Don't trust its output. If it is still at its site, `gridmanager orphans` lists it."
        return {"total": len(endings), "jobs": departed}

    async def history(self, request: protocol.History) -> Json:
        ((selector, jobs),) = (await self.select([request.job])).items()
        events = await self._history.of_job(selector)
        by_job: dict[str, list[Event]] = {job.local.id: [] for job in jobs}
        if not jobs and not events:
            by_job = {each.id: [] for each in await self._endings([selector])}
        for event in events:
            by_job.setdefault(str(event.fields["job"]), []).append(event)
        if not by_job:
            raise await self.absence(selector)
        names = sorted(by_job, key=split_id)[: request.limit]
        lives = await _in_slices(names, lambda some: [self._life(name, by_job[name]) for name in some], SLICE // 10)
        return {"total": len(by_job), "jobs": lives}

    def _life(self, name: str, events: list[Event]) -> Json:
        until = self._clock.wall() if name in self._fleet.jobs or not events else events[-1].time
        attempts = timeline.attempts(events, until)
        return {
            "id": name,
            "events": [as_json(event) for event in events],
            "attempts": [{**asdict(each), "began": iso(each.began)} for each in attempts],
            "seconds": {phase: sum(each.seconds[phase] for each in attempts) for phase in timeline.PHASES},
        }

    async def progress(self, request: protocol.Progress) -> msgspec.Raw:
        if request.first:
            await self._catch_up()  # Or a job that was released a moment ago would count as held.
        found = await self.select(request.jobs)
        queued = {job.local.id: job for jobs in found.values() for job in jobs}
        wanted = [each for each, jobs in found.items() if (request.first if "." not in each else not jobs)]
        left = {each.id: each for each in await self._endings(wanted) if each.id not in queued}
        covered = {*left, *(name.partition(".")[0] for name in left)}
        for selector in wanted:
            if not found[selector] and selector not in covered:
                raise await self.absence(selector)
        return await _in_slices(
            [*queued, *left],
            lambda some: [self._standing(queued[name]) if name in queued else _over(left[name]) for name in some],
        )

    def _standing(self, job: TrackedJob) -> Json:
        local, state = job.local, job.current_state
        outcome, detail = None, None
        if local.status in ENDED:
            ending = Ending(local.id, None, local.status, local.exit_code, local.exit_signal)
            return {**_over(ending), "resource": local.grid_resource}
        if state is State.MISSING and not (local.intent and local.intent.kind != "lost"):
            outcome, detail = "missing", self._views.reason(job, state)
        elif local.status is Status.HELD and local.hold_code != AWAITS_INPUT:
            outcome, detail = "held", local.hold_reason
        where = {"resource": local.grid_resource, "moving": local.intent is not None}
        return {"id": local.id, "outcome": outcome, "exit_code": None, "reason": detail, **where}


def _mentions(reason: str | None, text: str) -> bool:
    """In any letter case, and as a table shows it or as it is."""
    wanted = " ".join(text.casefold().split())
    return any(wanted in " ".join(each.casefold().split()) for each in ((reason, printable(reason)) if reason else ()))


def _site_status(job: TrackedJob) -> Status | None:
    """A copy that waits for its input is held in name only."""
    return None if job.ad and job.ad.never_started else job.remote_status


async def _in_order(jobs: list[TrackedJob]) -> list[TrackedJob]:
    keys: dict[TrackedJob, tuple[int, int]] = {}
    for start in range(0, len(jobs), 10 * SLICE):
        keys.update((job, split_id(job.local.id)) for job in jobs[start : start + 10 * SLICE])
        await asyncio.sleep(0)
    return sorted(jobs, key=keys.__getitem__)


async def _in_slices(
    items: Sequence[T], describe: Callable[[Sequence[T]], list[Json]], size: int = SLICE
) -> msgspec.Raw:
    """A JSON list, built so that polls go on meanwhile and only its text is ever in memory whole."""
    text = bytearray(b"[")
    for start in range(0, len(items), size):
        if rows := describe(items[start : start + size]):
            text += msgspec.json.encode(rows)[1:-1] + b","
        await asyncio.sleep(0)
    return msgspec.Raw(text.removesuffix(b",") + b"]")


def _over(ending: Ending) -> Json:
    outcome = "removed" if ending.status is Status.REMOVED else "succeeded" if ending.exit_code == 0 else "failed"
    exit_code = None if ending.status is Status.REMOVED else ending.exit_code
    return {"id": ending.id, "outcome": outcome, "exit_code": exit_code, "reason": str(ending), "resource": None}
