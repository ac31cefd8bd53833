"""The requests that make the service act. Owners may act on their own jobs; the rest is for root and the service."""

import asyncio
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from gridmanager.condor.messages import Inspect, Locate, Order, Outcome, Ping, Target
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import Failure
from gridmanager.core.ids import MalformedError, Site, parse_resource, split_id
from gridmanager.core.jobs import ENDED, STARTED, Intent, Status, name_of
from gridmanager.core.lifecycle import DONE, Step
from gridmanager.core.tracking import Presence
from gridmanager.service import protocol, views
from gridmanager.service.fleet import Health, Resource, TrackedJob
from gridmanager.service.manager import BATCH, Manager
from gridmanager.service.protocol import Exit, RefusalError
from gridmanager.service.questions import Questions
from gridmanager.service.tracker import Tracker
from gridmanager.service.views import Json

BUSY_FOR = 30.0  # Seconds to wait for a job that is in the middle of another step.


@dataclass(frozen=True)
class Caller:
    """As the kernel reports the other end of the socket."""

    uid: int

    @property
    def name(self) -> str:
        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return f"uid {self.uid}"

    @property
    def privileged(self) -> bool:
        return self.uid in (0, os.geteuid())

    def require_privilege(self, what: str) -> None:
        if not self.privileged:
            raise RefusalError(Exit.BAD_NEWS, f"only root and the service's own account may {what}, not {self.name}")


class Orders:
    def __init__(self, tracker: Tracker, questions: Questions, manager: Manager | None) -> None:
        self._tracker, self._context, self._questions, self._manager = tracker, tracker.context, questions, manager

    def _managing(self, command: str) -> Manager:
        if self._manager is None:
            raise RefusalError(Exit.BAD_NEWS, f"{command} needs `mode: manage`; in observe mode nothing is changed")
        return self._manager

    async def poll(self, request: protocol.Poll, caller: Caller) -> list[Json]:
        caller.require_privilege("ask for a poll")
        await self._tracker.local.read()
        sites = self._questions.sites(request.resource)
        await self._tracker.credentials.inspect_all()
        await asyncio.gather(*(watcher.poll_now() for site in sites if (watcher := self._tracker.watchers.get(site))))
        return [views.resource_row(each) for site in sites for each in site.resources.values()]

    async def drain(self, request: protocol.Drain, caller: Caller) -> list[Json]:
        context, verb = self._context, "drain" if request.drained else "resume"
        manager = self._managing(verb)
        caller.require_privilege(f"{verb} a site")
        rows = []
        for name in self._named(request.resource):
            changed = (name.key in context.store.facts("drained")) != request.drained
            rows.append({"resource": str(name), "drained": request.drained, "changed": changed})
            if not changed or request.dry_run:
                continue
            if request.drained:
                context.store.set_fact("drained", name.key, str(name))
            else:
                context.store.drop_fact("drained", name.key)
            if site := context.fleet.sites.get(name.key):
                site.drained = request.drained
                manager.planner.reconsider(site.jobs())
            event = "resource_drained" if request.drained else "resource_resumed"
            message = f"{name.schedd} gets {'no new jobs' if request.drained else 'new jobs again'}."
            fields = {"resource": str(name), "schedd": name.schedd, "pool": name.pool}
            context.say(event, message, **fields, by=caller.name, reason=request.reason)
        if not await context.store.flush() and not request.dry_run:
            raise RefusalError(
                Exit.BAD_NEWS, "it is in force, but can't be saved and won't survive a restart; see the log"
            )
        return rows

    def _named(self, text: str) -> list[Site]:
        """A whole GridResource may name a site that has no jobs yet, and a drained site may have none any more."""
        try:
            return [parse_resource(text)]
        except MalformedError:
            drained = map(parse_resource, self._context.store.facts("drained").values())
            named = [site for site in drained if site.schedd.lower() == text.strip().lower()]
            known = views.sites_named(self._context, text) if named else self._questions.sites(text)
            return list(dict.fromkeys([*named, *(site.name for site in known)]))

    async def _own_jobs(self, selectors: list[str], caller: Caller) -> list[TrackedJob]:
        await self._tracker.local.read()  # A job that was removed or edited a moment ago must be seen as it is.
        found = await self._questions.select(selectors)
        for selector, jobs in found.items():
            if not jobs:
                raise RefusalError(Exit.USAGE, f"job {selector} is not among the HTCondor-C jobs in the local queue")
            if any(job.local.owner != caller.name for job in jobs):
                caller.require_privilege(f"act on job {selector}, which belongs to {jobs[0].local.owner}")
        return list(dict.fromkeys(job for jobs in found.values() for job in jobs))

    async def move(self, request: protocol.Move, caller: Caller) -> list[Json]:
        self._managing("move")
        try:
            target = parse_resource(request.to)
        except MalformedError as error:
            raise RefusalError(Exit.USAGE, f"--to: {error}") from None
        if request.source is None:
            jobs = await self._own_jobs(request.jobs, caller)
        else:
            caller.require_privilege("move a site's jobs")
            await self._tracker.local.read()
            jobs = [job for site in self._questions.sites(request.source) for job in site.jobs() if _is_waiting(job)]
        refusals = {job: _why_not_move(job, target, request.force) for job in jobs}
        movable = [job for job in jobs if not refusals[job]]
        for identity in {Identity(job.local.owner, job.local.token, job.local.proxy) for job in movable}:
            await self._check_target(target, identity)
        if not request.dry_run:
            intent = Intent("move", to=str(target), force=request.force)
            refusals |= await self._carry_out(
                Step.REQUEST_MOVE,
                movable,
                lambda job: Order(job.local, intent=intent, reason=request.reason or "", by=caller.name),
                lambda job: _why_not_move(job, target, request.force),
                "move_requested",
            )
        return _rows(refusals, to=str(target))

    async def _check_target(self, target: Site, identity: Identity) -> None:
        context = self._context
        if target.key in context.store.facts("drained"):
            raise RefusalError(Exit.BAD_NEWS, f"{target.schedd} is drained; resume it first. No job was moved.")
        call, lane = context.children.call, context.lanes.questions
        timeout = context.settings.for_site(target.schedd, target.pool).poll.timeout
        inspected = await call(Inspect([identity], [True]), identity.owner, lane, timeout + 1)
        problem = inspected.reason if isinstance(inspected, Failure) else inspected[0].problem
        if not problem:
            known = context.fleet.sites.get(target.key)
            address = known and known.answering and known.address
            found = address or await call(Locate(identity, target.schedd, target.pool), identity.owner, lane, timeout)
            ping = None if isinstance(found, Failure) else Ping(Target(identity, target.schedd, found), write=True)
            result = await call(ping, identity.owner, lane, timeout) if ping else found
            problem = result.reason if isinstance(result, Failure) else None
        if problem:
            raise RefusalError(
                Exit.BAD_NEWS, f"{target} can't take jobs of {identity.owner}: {problem}. No job was moved."
            )

    async def abandon(self, request: protocol.Abandon, caller: Caller) -> list[Json]:
        manager = self._managing("abandon")
        jobs = await self._own_jobs(request.jobs, caller)
        refusals = {job: _why_not_abandon(job) for job in jobs}
        stuck = [job for job in jobs if not refusals[job]]
        if not request.dry_run:
            if not await manager.remember_copies(stuck):
                raise RefusalError(Exit.BAD_NEWS, "the copies to remove later can't be recorded; see the log")
            refusals |= await self._carry_out(Step.DROP, stuck, lambda job: Order(job.local), lambda _: None, None)
            for job in stuck:
                if not refusals[job]:
                    message = "The job is let go. Its copy will be removed when its site is back."
                    self._context.say_of(job, "job_abandoned", message, by=caller.name, reason=request.reason)
        return _rows(refusals)

    async def _carry_out(
        self,
        step: Step,
        jobs: list[TrackedJob],
        order: Callable[[TrackedJob], Order],
        objection: Callable[[TrackedJob], str | None],
        proof: str | None,
    ) -> dict[TrackedJob, str | None]:
        """Fits a step in between each job's others. Returns, for each, why it was not taken, or None."""
        manager = self._managing(step)
        if not manager.may_act:
            local = self._context.local
            raise RefusalError(Exit.UNKNOWN, f"no job can be acted on now: {local.reason or local.conflict}")
        results: dict[TrackedJob, str | None] = {}
        pending = dict.fromkeys(jobs, "it is in the middle of a transfer or another step; try again")
        deadline = time.monotonic() + BUSY_FOR
        while pending and time.monotonic() < deadline:
            groups: dict[Resource, list[TrackedJob]] = defaultdict(list)
            for job in list(pending):
                if job.departed or objection(job):
                    results[job] = objection(job) or ("it has left the queue" if proof else None)
                    del pending[job]
                elif len(groups[job.resource]) < BATCH:
                    groups[job.resource].append(job)
            for resource, group in groups.items():
                free = [job for job in group if not job.busy and job.resource is resource and not objection(job)]
                outcome = free and await manager.perform(resource, step, {job: order(job) for job in free})
                if isinstance(outcome, Outcome):
                    noted = {note.job for note in outcome.notes if note.event == (proof or "job_removed")}
                    for job in [job for job in free if job.local.id in noted or job.local.managed == DONE]:
                        results[job], deadline = None, time.monotonic() + BUSY_FOR
                        del pending[job]
                if failure := outcome.failure if isinstance(outcome, Outcome) else outcome:
                    assert isinstance(failure, Failure)
                    pending.update((job, failure.reason) for job in free if job in pending)
            if pending:
                await asyncio.sleep(0.2)
        return {**results, **pending}

    async def orphans(self, request: protocol.Orphans, caller: Caller) -> list[Json]:
        if request.remove:
            self._managing("orphans --remove")
            caller.require_privilege("remove orphans")
        rows = []
        for site in self._questions.sites(request.resource):
            orphans = sorted(site.orphans.values(), key=lambda each: split_id(each.ad.id))
            removed: set[str] = set()
            problem = None
            if orphans and request.remove and not request.dry_run:
                watch = self._tracker.watchers[site].reconciler.orphans
                confirmed = site.outage or await watch.confirm([each.ad for each in orphans])
                if isinstance(confirmed, Failure):
                    problem = f"it could not be checked again: {confirmed.reason}"
                else:
                    removed = await watch.remove(confirmed, request.reason or "an orphan", caller.name)
                    problem = "it is no orphan any more, or the site accepts none of our credentials for it"
            rows += [
                {
                    "resource": str(site.name),
                    "remote_id": each.ad.id,
                    "remote_status": name_of(each.ad.status),
                    "global_id": each.ad.global_id,
                    "owner": each.resource.identity.owner,
                    "removed": each.ad.id in removed,
                    "reason": None if each.ad.id in removed else problem,
                }
                for each in orphans
            ]
        return rows


def _is_waiting(job: TrackedJob) -> bool:
    return job.local.status is Status.IDLE and job.remote_status in (None, Status.IDLE, Status.HELD)


def _why_not_move(job: TrackedJob, target: Site, force: bool) -> str | None:
    local, resource = job.local, job.resource
    if local.status in ENDED:
        return f"it is {name_of(local.status)}"
    if job.invalid and local.grid_job_id:
        return job.invalid
    if job.site == target and not local.intent:
        return "it is at that site already"
    if local.intent and local.intent.kind != "move":
        return "its last attempt is being cleared away; try again"
    if job.remote_id is None or job.presence is Presence.MISSING:
        return None
    if resource.health is not Health.UP:
        return (
            None if force else f"its site is {resource.health}, and it might be running there; --force moves it anyway"
        )
    if job.remote_status is Status.COMPLETED:
        return "it has finished at its site"
    return "it is running; --force stops it there first" if job.remote_status in STARTED and not force else None


def _why_not_abandon(job: TrackedJob) -> str | None:
    if job.local.status not in ENDED:
        return f"it is {name_of(job.local.status)}; remove it with condor_rm first"
    return "it is already free to leave" if job.local.managed == DONE or not job.local.grid_job_id else None


def _rows(refusals: dict[TrackedJob, str | None], **fields: str) -> list[Json]:
    ordered = sorted(refusals, key=lambda job: split_id(job.local.id))
    return [{"id": job.local.id, **fields, "done": not refusals[job], "reason": refusals[job]} for job in ordered]
