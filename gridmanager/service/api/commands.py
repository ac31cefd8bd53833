"""The requests that make the service act. Owners may act on their own jobs; the rest is for root and the service."""

import os
import pwd
from dataclasses import dataclass
from functools import cached_property

from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import Failure
from gridmanager.core.ids import MalformedError, Site, natural_order, split_id
from gridmanager.core.jobs import DONE, Intent, Status, name_of
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.facts import Case
from gridmanager.drivers import GRID_TYPES, identity_at, parse_resource
from gridmanager.drivers.interface import Target
from gridmanager.drivers.requests import Locate, Ping
from gridmanager.service.api import protocol
from gridmanager.service.api.drains import Drains
from gridmanager.service.api.forgetting import Forgetting
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.queries import Queries
from gridmanager.service.api.status_rows import resource_rows
from gridmanager.service.api.views import Json
from gridmanager.service.manage import eligibility
from gridmanager.service.manage.assembly import ManageMode
from gridmanager.service.manage.manager import Manager
from gridmanager.service.manage.planner import case_of
from gridmanager.service.manage.requested_steps import RequestedStep, Verdicts, carry_out
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.observe.site_loops import SiteLoops
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies
from gridmanager.service.state.fleet import Fleet, SiteState, TrackedJob


@dataclass(frozen=True)
class Caller:
    """As the kernel reports the other end of the socket."""

    uid: int

    @cached_property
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


class Commands:
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        local: LocalQueue,
        loops: SiteLoops,
        manage: ManageMode | None,
        queries: Queries,
        drains: Drains,
        forgetting: Forgetting,
    ) -> None:
        self._forgetting = forgetting
        self._settings, self._calls, self._announcer = runtime.settings, runtime.calls, runtime.announcer
        self._clock, self._fleet, self._local, self._local_state = runtime.clock, fleet, local, local.state
        self._loops, self._mode, self._manage, self._queries, self._drains = loops, loops.mode, manage, queries, drains

    def _managing(self, command: str) -> ManageMode:
        if self._manage is None:
            raise RefusalError(Exit.BAD_NEWS, f"{command} needs `mode: manage`; in observe mode nothing is changed")
        return self._manage

    async def _ready(self, command: str) -> Manager:
        """A job that was removed or edited a moment ago must be seen as it is."""
        manage, local = self._managing(command), self._local_state
        await self._local.read()
        await manage.takeover.catch_up()
        if not manage.manager.may_act():
            raise RefusalError(Exit.UNKNOWN, f"no job can be acted on now: {local.reason or self._mode.conflict}")
        return manage.manager

    async def poll(self, request: protocol.Poll, caller: Caller) -> list[Json]:
        caller.require_privilege("ask for a poll")
        await self._local.read()
        sites = self._queries.sites(request.resource)
        await self._loops.refresh(sites)
        return [row for site in sites for row in resource_rows(site, [*site.resources.values()], self._mode.managing)]

    async def drain(self, request: protocol.Drain, caller: Caller) -> list[Json]:
        verb = "drain" if request.drained else "resume"
        caller.require_privilege(f"{verb} a site")
        rows = (self._drains.drain if request.drained else self._drains.resume)(request, caller.name)
        if not request.dry_run and not await self._drains.save():
            message = "it is in force, but can't be saved and won't survive a restart; see the log"
            raise RefusalError(Exit.BAD_NEWS, message)
        return rows

    async def forget(self, request: protocol.Forget, caller: Caller) -> list[Json]:
        caller.require_privilege("forget a site")
        return await self._forgetting.forget(request, caller.name)

    async def _own_jobs(self, selectors: list[str], caller: Caller) -> list[TrackedJob]:
        found = await self._queries.select(selectors)
        for selector, jobs in found.items():
            if not jobs:
                raise RefusalError(Exit.USAGE, f"job {selector} is not among our jobs in the local queue")
            if others := {job.local.account for job in jobs} - {caller.name}:
                caller.require_privilege(f"act on job {selector}, which belongs to {min(others)}")
        return list(dict.fromkeys(job for jobs in found.values() for job in jobs))

    async def move(self, request: protocol.Move, caller: Caller) -> list[Json]:
        manager = await self._ready("move")
        try:
            target = parse_resource(request.to)
        except MalformedError as error:
            raise RefusalError(Exit.USAGE, f"--to: {error}") from None
        if request.source is None:
            jobs = await self._own_jobs(request.jobs, caller)
        else:
            caller.require_privilege("move a site's jobs")
            jobs = [job for site in self._queries.sites(request.source) for job in site.jobs() if _is_waiting(job)]
        intent = Intent("move", to=str(target), force=request.force)
        if isinstance(rules := await manager.permissions.read_rules(), Failure):
            raise RefusalError(Exit.UNKNOWN, f"the local schedd's rules for edits can't be read: {rules.reason}")
        # A service that isn't root writes with the owner's own rights, whoever asks.
        by_operator, reason = caller.privileged and os.geteuid() == 0, request.reason or ""
        requested = RequestedStep(
            Step.REQUEST_MOVE,
            case=lambda job: Case(job.local, intent=intent, reason=reason, by=caller.name, by_operator=by_operator),
            obstacle=lambda job: (
                rules.obstacle_to_moving(job.local, by_operator) or eligibility.to_moving(job, target, request.force)
            ),
            took=lambda job, events: "move_requested" in events,
        )
        verdicts = {job: requested.obstacle(job) for job in jobs}
        movable = [job for job in jobs if not verdicts[job]]
        await self._check_target(target, movable)
        if not request.dry_run:
            verdicts |= await carry_out(self._clock, manager, requested, movable)
        return _rows(verdicts, to=str(target))

    async def _check_target(self, target: Site, jobs: list[TrackedJob]) -> None:
        """No job gives up its place at one site for another that would not take it."""
        problem, identities = None, {identity_at(target, job.local) for job in jobs}
        scopes = {("", None), *((job.resource.identity.owner, job.group) for job in jobs)}
        if target.grid_type not in self._settings().grid_types:
            problem = f"is of a kind that is not served: add {target.grid_type} to grid_types"
        elif any(applies(drain, target) and drain.covers(*scope) for drain in self._fleet.drains for scope in scopes):
            problem = "is drained; resume it first"
        elif target.key not in self._fleet.sites and not all(
            self._fleet.site_quota.admits(each.owner, self._settings().limits.sites) for each in identities
        ):
            problem = "would be one site too many (limits.sites)"
        else:
            for identity in identities:
                if failure := await self._try_target(target, identity):
                    problem = f"can't take jobs of {identity.owner}: {failure}"
                    break
        if problem:
            raise RefusalError(Exit.BAD_NEWS, f"{target} {problem}. No job was moved.")

    async def _try_target(self, target: Site, identity: Identity) -> str | None:
        owner = identity.owner
        call, limiter = self._calls.children.call, self._calls.limiters.requests
        timeout = self._settings().for_site(target).poll.timeout
        inspected = await call(Inspect([identity], [True]), owner, limiter, self._calls.local_timeout)
        if problem := inspected.reason if isinstance(inspected, Failure) else inspected[0].problem:
            return problem
        known = self._fleet.sites.get(target.key)
        address = known.health.address if known and known.answering else None
        found: str | Failure = address or ""
        if not found and GRID_TYPES[target.grid_type].directory:
            found = await call(Locate(Target(identity, target)), owner, limiter, timeout)
        if isinstance(found, Failure):
            return found.reason
        answer = await call(Ping(Target(identity, target, found), write=True), owner, limiter, timeout)
        return answer.reason if isinstance(answer, Failure) else None

    async def abandon(self, request: protocol.Abandon, caller: Caller) -> list[Json]:
        manager = await self._ready("abandon")
        jobs = await self._own_jobs(request.jobs, caller)
        verdicts = {job: eligibility.to_abandoning(job) for job in jobs}
        if request.dry_run:
            return _rows(verdicts)
        stuck = [job for job in jobs if not verdicts[job]]
        if not await self._loops.stale_copies.remember(stuck):
            raise RefusalError(Exit.BAD_NEWS, "the copies to remove later can't be recorded; see the log")
        requested = RequestedStep(
            Step.DROP,
            case=case_of,
            obstacle=eligibility.to_abandoning,
            took=lambda job, events: "job_removed" in events or job.local.managed == DONE,
        )
        verdicts |= await carry_out(self._clock, manager, requested, stuck)
        for job in [job for job in stuck if not verdicts[job]]:
            message = "The job is let go. Its copy will be removed when its site is back."
            self._announcer.say_of(job, "job_abandoned", message, by=caller.name, reason=request.reason)
        return _rows(verdicts)

    async def orphans(self, request: protocol.Orphans, caller: Caller) -> list[Json]:
        if request.remove:
            self._managing("orphans --remove")
            caller.require_privilege("remove orphans")
            await self._ready("orphans --remove")
        rows = []
        for site in self._queries.sites(request.resource):
            orphans = sorted(site.orphans.values(), key=lambda each: natural_order(each.ad.id))
            kept = await self._remove_orphans(site, request, caller) if orphans and request.remove else {}
            rows += [
                {
                    "resource": str(site.name),
                    "remote_id": each.ad.id,
                    "remote_status": name_of(each.ad.status),
                    "global_id": each.ad.global_id,
                    "owner": each.resource.identity.owner,
                    "removed": request.remove and not request.dry_run and each.ad.id not in kept,
                    "reason": kept.get(each.ad.id),
                }
                for each in orphans
            ]
        return rows

    async def _remove_orphans(self, site: SiteState, request: protocol.Orphans, caller: Caller) -> dict[str, str]:
        """Returns, by remote id, why each of those that stay does."""
        watch = self._loops.orphans(site)
        ads = [orphan.ad for orphan in site.orphans.values()]
        confirmed = site.health.outage or await watch.confirm(ads)
        if isinstance(confirmed, Failure):
            return {ad.id: f"it could not be checked again: {confirmed.reason}" for ad in ads}
        still = {ad.id for ad in confirmed}
        kept = {ad.id: "it is no orphan any more" for ad in ads if ad.id not in still}
        if request.dry_run:
            return kept
        refused = still - await watch.remove(confirmed, request.reason, caller.name)
        return kept | dict.fromkeys(refused, "the site did not remove it, with any credential that jobs name for it")


def _is_waiting(job: TrackedJob) -> bool:
    return job.local.status is Status.IDLE and job.remote_status in (None, Status.IDLE, Status.HELD)


def _rows(verdicts: Verdicts, **fields: str) -> list[Json]:
    ordered = sorted(verdicts, key=lambda job: split_id(job.local.id))
    return [{"id": job.local.id, **fields, "done": not verdicts[job], "reason": verdicts[job]} for job in ordered]
