"""The requests that anyone on the host may make: they only read."""

import time
from dataclasses import asdict

from gridmanager.condor.messages import LocalEndings, ReadJobs
from gridmanager.core import timeline
from gridmanager.core.events import Event
from gridmanager.core.failures import Failure
from gridmanager.core.ids import MalformedError, parse_selector, split_id
from gridmanager.core.jobs import ENDED, SPOOLING, Ending, Status, name_of
from gridmanager.core.text import iso
from gridmanager.core.tracking import State
from gridmanager.report.history import History
from gridmanager.report.log import as_json
from gridmanager.service import protocol, views, why
from gridmanager.service.fleet import Health, SiteState, TrackedJob
from gridmanager.service.protocol import NO_ENDING, Exit, RefusalError
from gridmanager.service.relocation import Relocation
from gridmanager.service.tracker import Tracker
from gridmanager.service.views import Json


class Questions:
    def __init__(self, tracker: Tracker, history: History) -> None:
        self._tracker, self._context, self._history = tracker, tracker.context, history
        self._relocation = Relocation(self._context, tracker.registry)

    def _require_queue(self) -> None:
        if not self._context.local.known:
            reason = self._context.local.reason or "the service is still reading it"
            raise RefusalError(Exit.UNKNOWN, f"the local queue has not been read yet: {reason}")

    def sites(self, text: str | None) -> list[SiteState]:
        self._require_queue()
        if text is None:
            return self._context.fleet.real_sites()
        if found := views.sites_named(self._context, text):
            return found
        raise RefusalError(Exit.USAGE, f"no job uses a remote schedd {text!r}; `gridmanager status` lists them")

    def jobs(self, request: protocol.Jobs) -> list[Json]:
        self._require_queue()
        jobs = list(self._context.fleet.jobs.values())
        if request.resource:
            jobs = [job for site in views.sites_named(self._context, request.resource) for job in site.jobs()]
        if request.owner:
            jobs = [job for job in jobs if job.local.owner == request.owner]
        rows = views.job_rows(self._context, jobs)
        return [row for row in rows if row["state"] in request.states] if request.states else rows

    async def select(self, texts: list[str]) -> dict[str, list[TrackedJob]]:
        """The jobs in the queue for each id or cluster. One that was submitted a moment ago is found too."""
        self._require_queue()
        try:
            selectors = [parse_selector(text) for text in texts]
        except MalformedError as error:
            raise RefusalError(Exit.USAGE, str(error)) from None
        found = self._lookup(selectors)
        if not all(found.values()) and self._context.local.health is Health.UP:
            await self._tracker.local.read()
            found = self._lookup(selectors)
        return found

    def _lookup(self, selectors: list[str]) -> dict[str, list[TrackedJob]]:
        jobs = self._context.fleet.jobs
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
        found = await self._context.ask_locally(LocalEndings(selectors), self._context.lanes.questions)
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
        if isinstance(found, Failure) and not endings and self._context.local.health is not Health.UP:
            raise RefusalError(Exit.UNKNOWN, f"the local schedd's history can't be read: {found.reason}")
        return list(endings.values())

    async def absence(self, selector: str) -> RefusalError:
        """Why there is nothing to say about this id."""
        read = await self._context.ask_locally(ReadJobs([selector], "true"), self._context.lanes.questions)
        if isinstance(read, Failure):
            return RefusalError(Exit.UNKNOWN, f"the local schedd can't be asked about {selector}: {read.reason}")
        if read.jobs:
            return RefusalError(Exit.USAGE, f"job {selector} is not an HTCondor-C job that meets local.constraint")
        if await self._history.of_job(selector):
            return RefusalError(Exit.UNKNOWN, f"job {selector} has left the queue, and {NO_ENDING}")
        return RefusalError(Exit.USAGE, f"there is no job {selector}, in the local queue or in its history")

    async def why(self, request: protocol.Why) -> list[Json]:
        ((selector, jobs),) = (await self.select([request.job])).items()
        if jobs:
            jobs.sort(key=lambda job: split_id(job.local.id))
            return [why.explain(self._context, self._relocation, job) for job in jobs]
        endings = sorted(await self._endings([selector]), key=lambda each: split_id(each.id))
        if not endings:
            raise await self.absence(selector)
        return [
            {
                "id": each.id,
                "local_status": name_of(each.status),
                "state": State.FINISHED,
                "sentences": [f"Job {each.id} has left the queue: {each}."],
                "candidates": [],
                "advice": f"Nothing. `gridmanager history {each.id}` shows its life.",
            }
            for each in endings
        ]

    async def history(self, request: protocol.History) -> list[Json]:
        ((selector, jobs),) = (await self.select([request.job])).items()
        events = await self._history.of_job(selector)
        by_job: dict[str, list[Event]] = {job.local.id: [] for job in jobs}
        if not jobs and not events:
            by_job = {each.id: [] for each in await self._endings([selector])}
        for event in events:
            by_job.setdefault(str(event.fields["job"]), []).append(event)
        if not by_job:
            raise await self.absence(selector)
        now, lives = time.time(), []
        for name in sorted(by_job, key=split_id):
            own = by_job[name]
            attempts = timeline.attempts(own, now if name in self._context.fleet.jobs or not own else own[-1].time)
            lives.append(
                {
                    "id": name,
                    "events": [as_json(event) for event in own],
                    "attempts": [{**asdict(each), "began": iso(each.began)} for each in attempts],
                    "seconds": {phase: sum(each.seconds[phase] for each in attempts) for phase in timeline.PHASES},
                }
            )
        return lives

    async def progress(self, request: protocol.Progress) -> list[Json]:
        found = await self.select(request.jobs)
        rows = {job.local.id: self._standing(job) for jobs in found.values() for job in jobs}
        wanted = [each for each, jobs in found.items() if (request.departed if "." not in each else not jobs)]
        for ending in await self._endings(wanted):
            rows.setdefault(ending.id, _over(ending))
        covered = {*rows, *(name.partition(".")[0] for name in rows)}
        for selector in wanted:
            if selector not in covered:
                raise await self.absence(selector)
        return sorted(rows.values(), key=lambda row: split_id(row["id"]))

    def _standing(self, job: TrackedJob) -> Json:
        local, state = job.local, job.current_state
        outcome, detail = None, None
        if local.status in ENDED:
            ending = Ending(local.id, None, local.status, local.exit_code, local.exit_signal)
            return {**_over(ending), "resource": local.grid_resource}
        if state is State.MISSING and not (local.intent and local.intent.kind != "lost"):
            outcome, detail = "missing", views.reason(self._context, job, state)
        elif local.status is Status.HELD and local.hold_code != SPOOLING:
            outcome, detail = "held", local.hold_reason
        where = {"resource": local.grid_resource, "moving": local.intent is not None}
        return {"id": local.id, "outcome": outcome, "exit_code": None, "reason": detail, **where}


def _over(ending: Ending) -> Json:
    outcome = "removed" if ending.status is Status.REMOVED else "succeeded" if ending.exit_code == 0 else "failed"
    exit_code = None if ending.status is Status.REMOVED else ending.exit_code
    return {"id": ending.id, "outcome": outcome, "exit_code": exit_code, "reason": str(ending), "resource": None}
