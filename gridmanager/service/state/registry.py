"""Groups the local jobs into resources, follows them as they come and go, and remembers resources across restarts."""

from collections.abc import Collection, Iterable

import msgspec

from gridmanager.access_point.requests import LocalRead, QueueRead
from gridmanager.core.credentials import Identity
from gridmanager.core.fairness import Quota
from gridmanager.core.ids import MalformedError, Site, submitter_of
from gridmanager.core.jobs import ACTIVE, DISAPPEARED, ENDED, EXTERNAL, LocalJob, Status, name_of
from gridmanager.core.pacing import NEVER
from gridmanager.core.text import plural
from gridmanager.core.tracking import Presence, State
from gridmanager.drivers import identity_at, location_of, parse_alternatives, parse_resource
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state import unlogged
from gridmanager.service.state.drains import applies
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, SiteState, TrackedJob
from gridmanager.service.state.groups import GroupNames
from gridmanager.settings.schema import SiteSettings

MOST_SUBMITTERS = 10  # Names of our schedd, for one owner at one site.
MOST_STRAYED = 20_000
FACTS_OF_JOBS = (
    "missing",
    "invalid",
    "stranded",
    "unmovable",
    "intent",
    "set_aside",
    unlogged.FACT,
    unlogged.OUR_HOLD_FACT,
    "mailed",
)  # By global id.


class Remembered(msgspec.Struct):
    """A site may hold copies that no local job points to any more. Without this, a restart would lose sight of them."""

    resource: str
    identity: Identity
    submitters: list[str]


class Registry:
    def __init__(self, runtime: Runtime, fleet: Fleet, listener: Listener) -> None:
        self._settings, self._store, self._announcer = runtime.settings, runtime.store, runtime.announcer
        self._clock, self._fleet, self._listener = runtime.clock, fleet, listener
        self._over_limit: set[str] = set()
        self._strayed: dict[str, None] = {}  # Our jobs that went out of sight. An edit may bring one back.
        self._groups, self._job_quota = GroupNames(fleet, self._clock), Quota()

    def resource(self, name: Site, identity: Identity, submitter: str) -> Resource | None:
        """The resource, made if need be. None if that would be one site too many, or of a kind that isn't served."""
        if name is not NOWHERE and name.grid_type not in self._settings().grid_types:
            return None
        if (site := self._fleet.sites.get(name.key) or self._new_site(name, identity.owner)) is None:
            return None
        if (resource := site.resources.get(identity)) is None:
            resource = site.resources[identity] = Resource(site, identity)
            self._fleet.by_identity.setdefault(identity, {})[resource] = None
            self._listener.resource_added(resource)
        if submitter not in resource.submitters:
            self._add_submitter(resource, submitter)
        resource.wanted_at = self._clock.now()
        return resource

    def _new_site(self, name: Site, owner: str) -> SiteState | None:
        fleet = self._fleet
        if name is not NOWHERE:
            if not fleet.site_quota.admits(owner, self._settings().limits.sites):
                self._report_limit("sites", f"Jobs of {owner} for {name}, and for any further site, are not served.")
                return None
            fleet.site_quota.add(owner)
        address = self._store.facts("address").get(name.key)
        site = fleet.sites[name.key] = SiteState(name, self._settings_of(name), self._clock, owner, address)
        site.drains = [drain for drain in fleet.drains if applies(drain, name)]
        return site

    def _add_submitter(self, resource: Resource, submitter: str) -> None:
        """The name goes into the poll that all owners share, and an owner can make one up for each job."""
        site, identity = resource.site, resource.identity
        theirs = site.submitters.setdefault(identity.owner, set())
        if submitter in theirs or len(theirs) < MOST_SUBMITTERS:
            theirs.add(submitter)
            resource.submitters.add(submitter)
            if site.name is not NOWHERE:
                memory = Remembered(str(site.name), identity, sorted(resource.submitters))
                self._store.set_fact("resource", resource.key, msgspec.json.encode(memory).decode())

    def _settings_of(self, name: Site) -> SiteSettings:
        return self._settings().for_site(name)

    def settings_changed(self) -> None:
        self._groups.recount()
        for site in self._fleet.sites.values():
            site.settings = self._settings_of(site.name)

    def group(self, name: str | None, owner: str) -> str | None:
        found = name and self._groups.admit(name, owner, self._settings().limits.groups)
        if name and not found:
            self._report_limit("groups", "The jobs of any further group count as having none.")
        return found

    def no_other_manager(self) -> None:
        """No stock gridmanager that had claimed any of our jobs is left."""
        for job in self._fleet.jobs.values():
            job.foreign = False

    def _report_limit(self, limit: str, consequence: str) -> None:
        if limit not in self._over_limit:
            self._over_limit.add(limit)
            most = getattr(self._settings().limits, limit)
            self._announcer.say("limit_reached", f"There are more than {most:,} {limit}. {consequence}", limit=limit)

    def too_many(self, left_out: int) -> None:
        self._report_limit("jobs", f"{plural(left_out, 'job')} must wait until others have left the queue.")

    def all_fit(self) -> None:
        self._over_limit.discard("jobs")

    def take(self, read: QueueRead, more_to_come: bool = False) -> int:
        """Applies a read of the local queue, and returns how many jobs it had to leave out.

        Only this adds and drops jobs, and its calls never overlap. Only the `early` jobs are heard of before the last
        page of the first read, or a site could get too many, and its other copies would pass for orphans.
        """
        jobs = self._fleet.jobs
        for gone in [each for each in (jobs if read.asked is None else read.asked) if each not in read.jobs]:
            if job := jobs.get(gone):
                self._drop(job, announce=not read.left_out)
        changed, left_out = [], read.left_out
        for local in read.decoded():
            job = jobs.get(local.id)
            if job and local.unread:
                local = msgspec.structs.replace(job.local, status=local.status, unread=True)
            elif job and job.local.unread and job.local.forged:  # It has been ours all along, with no name.
                self._drop(job, announce=False)
                job, self._strayed[local.global_id] = None, None
            elif job and job.local.global_id != local.global_id:
                self._drop(job)  # The schedd has lost its spool, and is handing out ids again.
                job = None
            if job is None and not self._job_quota.admits(local.account, self._settings().limits.jobs):
                left_out += 1
                continue
            group = self.group(read.groups.get(local.id), local.account)
            if job is None:
                changed.append(job := self._add(local, read.asked_at))
            elif self._update(job, local, read.asked_at) or job.group != group:
                changed.append(job)
            job.group = group
        if left_out:
            self.too_many(left_out)
        elif read.asked is None:
            self.all_fit()
        if not (self._fleet.known or more_to_come):
            self._recall()
            unlogged.all_found(self._store)
            self._fleet.known, changed = True, list(jobs.values())
            self.serve_none_early()
        self._jobs_read(changed)
        return left_out

    def serve_early(self, ids: Iterable[str]) -> None:
        """The log has shown these during the first read."""
        found = filter(None, map(self._fleet.jobs.get, ids))
        if jobs := [job for job in found if job.local.awaits_submission]:
            self._fleet.early.update(jobs)
            self._listener.jobs_came_early(jobs)

    def serve_none_early(self) -> None:
        self._fleet.early.clear()

    def refresh(self, read: LocalRead) -> None:
        """Applies what a step saw of its jobs when it was done. The step's own worker knows what it has changed.

        Others must hear that an attempt is over, which will be no news to the next read.
        """
        found, parted = {local.id: local for local in read.jobs}, []
        for job in filter(None, map(self._fleet.jobs.get, read.asked or ())):
            local = found.get(job.local.id)
            if local and local.global_id == job.local.global_id:
                had_copy = job.remote_id is not None
                if self._update(job, local, read.asked_at) and had_copy and job.remote_id is None:
                    parted.append(job)
            elif read.asked_at > job.read_at:
                job.departed = True
        if parted:
            self._jobs_read(parted)

    def _jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        if self._fleet.known:
            self._listener.jobs_read(jobs)
            self._listener.jobs_changed(jobs)

    def _add(self, local: LocalJob, asked_at: float) -> TrackedJob:
        job = self._fleet.jobs[local.id] = TrackedJob(local, location_of, asked_at, answered_at=self._clock.now())
        job.resource = self._resource_of(job)
        self._enter(job)
        job.at_start = not self._fleet.known and job.remote_id is not None
        unlogged.found(self._store, local)
        if self._fleet.known:
            was_ours = local.global_id in self._strayed or "jobs" in self._over_limit
            job.foreign = local.managed == EXTERNAL and not was_ours
            self._announcer.say_of(
                job, "job_seen", "A new job is in the local queue.", local_status=name_of(local.status)
            )
        self._report_oddities(job)
        return job

    def _update(self, job: TrackedJob, local: LocalJob, asked_at: float) -> bool:
        old, old_copy = job.local, job.remote_id
        was_departed, had_copy = job.departed, job.presence is Presence.FOUND
        was_missing = job.presence is Presence.MISSING
        if not job.read(local, asked_at, self._clock.now()):
            return False
        job.departed = False
        is_over_limit = job.site is not None and job.resource.site.name is NOWHERE
        if local == old and not is_over_limit:
            return was_departed
        job.foreign = job.foreign and local.managed == EXTERNAL
        if had_copy and old_copy and old.grid_job_id != local.grid_job_id:
            self._listener.copy_left(job.resource, old_copy)
        self._leave(job)
        resource = self._resource_of(job)
        if resource is not job.resource:
            job.resource, job.tried = resource, None
            resource.work.incoming = max(resource.work.incoming - 1, 0)
        self._enter(job)
        if local.status is not old.status:
            status, previous = name_of(local.status), name_of(old.status)
            message = f"The local job went from {previous} to {status}."
            self._announcer.say_of(
                job, "job_local_status", message, previous=previous, local_status=status, **_end(local)
            )
        if old.grid_job_id != local.grid_job_id:
            job.usage_at, job.at_start = None, False
            self._store.drop_fact("stranded", local.global_id)
        if job.current_state is not State.MISSING and local.grid_job_id != old.grid_job_id and local.grid_job_id:
            self._store.drop_fact("missing", local.global_id)
        self._report_oddities(job)
        if old_copy and job.remote_id is None and local.held_as_missing:
            job.lost_copy = old_copy
            if not was_missing:
                self._listener.held_as_missing(job)
        return True

    def _resource_of(self, job: TrackedJob) -> Resource:
        local = job.local
        submitter = submitter_of(local.global_id)
        resource = job.site and self.resource(job.site, identity_at(job.site, local), submitter)
        found = resource or self.resource(NOWHERE, Identity(local.account), submitter)
        assert found is not None
        return found

    def _enter(self, job: TrackedJob) -> None:
        job.resource.jobs[job.local.id] = job
        job.counts_at_site = job.remote_id is not None and job.local.status not in ENDED
        job.resource.submitted += job.counts_at_site
        job.resource.site.submitted += job.counts_at_site
        in_hand = job.local.status is not Status.HELD if job.counts_at_site else job.local.managed == EXTERNAL
        job.counts_for_stock = job.remote_id is not None and in_hand
        job.resource.counted_for_stock += job.counts_for_stock
        job.resource.site.may_have_copies |= job.remote_id is not None
        self._job_quota.add(job.resource.identity.owner)

    def _leave(self, job: TrackedJob) -> None:
        resource = job.resource
        del resource.jobs[job.local.id]
        resource.submitted -= job.counts_at_site
        resource.site.submitted -= job.counts_at_site
        resource.counted_for_stock -= job.counts_for_stock
        self._job_quota.remove(resource.identity.owner)
        resource.wanted_at = self._clock.now()
        resource.work.enqueue(job, None)

    def _drop(self, job: TrackedJob, announce: bool = True) -> None:
        local = job.local
        del self._fleet.jobs[local.id]
        self._leave(job)
        job.departed = True
        if local.managed == EXTERNAL and local.status in ACTIVE and not job.foreign:
            self._strayed[local.global_id] = None
            if len(self._strayed) > MOST_STRAYED:
                del self._strayed[next(iter(self._strayed))]
        if job.remote_id and job.presence is not Presence.GONE:
            self._listener.copy_left(job.resource, job.remote_id)
        for kind in FACTS_OF_JOBS:
            self._store.drop_fact(kind, local.global_id)
        if announce:
            status = name_of(local.status)
            self._announcer.say_of(
                job, "job_left", "The job has left the local queue.", local_status=status, **_end(local)
            )
        self._jobs_read([job])

    def _report_oddities(self, job: TrackedJob) -> None:
        local = job.local
        if local.unread:
            return
        problem = job.invalid or alternatives_problem(local)
        if problem and is_news(self._store, "invalid", local.global_id):
            self._announcer.say_of(job, "job_invalid", "Part of the job can't be understood.", reason=problem)
        elif not problem and local.global_id in self._store.facts("invalid"):
            self._store.drop_fact("invalid", local.global_id)
        if job.remote_id is None and local.held_as_missing and is_news(self._store, "missing", local.global_id):
            # The stock gridmanager noticed before we did.
            self._announcer.say_of(job, "job_missing", f"{DISAPPEARED}.", remote_status=None, reason=local.hold_reason)

    def _recall(self) -> None:
        store = self._store
        for stored in list(store.facts("resource").values()):
            memory = msgspec.json.decode(stored, type=Remembered)
            for submitter in memory.submitters:
                if resource := self.resource(parse_resource(memory.resource), memory.identity, submitter):
                    resource.site.may_have_copies = True
        present = {job.local.global_id for job in self._fleet.jobs.values()}
        for kind in FACTS_OF_JOBS:
            for global_id in store.facts(kind).keys() - present:
                store.drop_fact(kind, global_id)

    def forget_idle(self) -> None:
        """Drops resources that have stayed empty, and the sites that this leaves with none."""
        fleet, sites = self._fleet, self._fleet.site_quota.total
        for site in list(fleet.sites.values()):
            self._forget_idle_at(site)
        if fleet.site_quota.total < sites:
            self._serve_waiting()

    def _serve_waiting(self) -> None:
        """Jobs whose site was one too many."""
        if nowhere := self._fleet.sites.get(NOWHERE.key):
            waiting = [job for job in nowhere.jobs() if job.site]
            self._jobs_read([job for job in waiting if self._update(job, job.local, job.read_at)])

    def _forget_idle_at(self, site: SiteState) -> None:
        """A site is kept for the copies that jobs may have left there, unless it never had one and never answered."""
        fleet, poll, now, gone = self._fleet, site.settings.poll, self._clock.now(), False
        is_over_limit = not fleet.site_quota.admits(site.added_by, self._settings().limits.sites)
        is_unused = not (site.may_have_copies or site.health.reached)
        patience = min(poll.forget_after, poll.interval if is_over_limit or is_unused else NEVER)
        with_orphans = {orphan.resource for orphan in site.orphans.values()}
        for resource in list(site.resources.values()):
            if resource.jobs or resource.stale_copies or resource in with_orphans or now < resource.kept_until:
                resource.wanted_at = now
            elif now - resource.wanted_at > patience:
                self._forget(resource)
                gone = True
        if gone:
            owners = {identity.owner for identity in site.resources}
            site.submitters = {owner: names for owner, names in site.submitters.items() if owner in owners}
        if not site.resources:
            self._forget_site(site)

    def forget(self, site: SiteState) -> None:
        """Drops a site that has no jobs, at once and whatever copies it may have."""
        for resource in list(site.resources.values()):
            self._forget(resource)
        for key in [key for key in self._store.facts("orphan") if key.startswith(f"{site.key} ")]:
            self._store.drop_fact("orphan", key)
        self._forget_site(site)
        self._serve_waiting()

    def _forget_site(self, site: SiteState) -> None:
        del self._fleet.sites[site.key]
        if site.name is not NOWHERE:
            self._fleet.site_quota.remove(site.added_by)
            self._over_limit.discard("sites")
        for kind in ("address", "outage"):
            self._store.drop_fact(kind, site.key)
        self._listener.site_forgotten(site)

    def _forget(self, resource: Resource) -> None:
        self._listener.resource_forgotten(resource)
        del resource.site.resources[resource.identity]
        del (alike := self._fleet.by_identity[resource.identity])[resource]
        if not alike:
            del self._fleet.by_identity[resource.identity]
        for kind in ("resource", "denied", "memo"):
            self._store.drop_fact(kind, resource.key)


def alternatives_problem(local: LocalJob) -> str | None:
    try:
        if local.alternatives:
            parse_alternatives(local.alternatives)
    except MalformedError as error:
        return f"GridAlternatives is ignored: {error}"
    return None


def _end(local: LocalJob) -> dict[str, str | int | None]:
    if local.status in ENDED:
        return {"exit_code": local.exit_code, "exit_signal": local.exit_signal}
    return {"reason": local.hold_reason} if local.hold_reason else {}
