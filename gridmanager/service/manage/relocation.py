"""Failover: which jobs should go to one of their `GridAlternatives`, and to which."""

from gridmanager.core import failover
from gridmanager.core.failover import Candidate
from gridmanager.core.health import Health
from gridmanager.core.ids import MalformedError, Site, submitter_of
from gridmanager.core.jobs import ENDED, Intent, Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.text import span
from gridmanager.core.tracking import Presence
from gridmanager.core.verdicts import DEGRADED
from gridmanager.drivers import identity_at, listed_sites, parse_resource
from gridmanager.service.quality import limits
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import Fleet, Resource, TrackedJob
from gridmanager.service.state.registry import Registry

FIRST_CONTACT = 2.0  # Seconds to wait for a site that nobody has asked yet, before choosing without it.


class Relocation:
    def __init__(self, runtime: Runtime, fleet: Fleet, registry: Registry) -> None:
        self._clock, self._settings, self._store = runtime.clock, runtime.settings, runtime.store
        self._announcer, self._fleet, self._registry = runtime.announcer, fleet, registry

    def motive(self, job: TrackedJob, step: Step | None) -> str | None:
        """Why the job should leave its site, given the step that it would otherwise take."""
        local, resource = job.local, job.resource
        if local.status in ENDED or local.status is Status.HELD or job.invalid:
            return None
        if job.remote_id is None:
            known = resource.drain(job.group) or resource.health is not Health.UNKNOWN
            obstacle = limits.obstacle(resource, job.group) if known and step in (Step.SUBMIT, Step.HOLD) else None
            return f"its site is {obstacle}" if obstacle else None
        if step is not None:
            return None
        if resource.site.health.outage:
            return self._motive_while_down(job)
        return None if local.intent else _idle_too_long(job, self._clock.wall())

    def _motive_while_down(self, job: TrackedJob) -> str | None:
        """An unforced move that waits for the site to confirm is as stranded as any other job."""
        site, now = job.resource.site, self._clock.wall()
        if site.down_since and now - site.down_since > site.settings.failover.after_down:
            self._warn_stranded(job)
        return "its site is down and its lease has expired" if failover.lease_has_expired(job.local, now) else None

    def _warn_stranded(self, job: TrackedJob) -> None:
        if is_news(self._store, "stranded", job.local.global_id):
            message = (
                "Its site is down, and it might be running there. It moves with `move --force`, or if its lease ends."
            )
            self._announcer.say_of(job, "job_stranded", message, reason=job.resource.reason)

    def obstacle(self, job: TrackedJob) -> str | None:
        """Its alternatives are its owner's word, and have no more power than its owner."""
        return self._fleet.edit_rules.obstacle_to_moving(job.local)

    def candidates(self, job: TrackedJob, contact: bool) -> list[tuple[Candidate, Resource | None]]:
        """The job's other sites. With `contact`, those that aren't watched yet are from now on."""
        try:
            sites = listed_sites(job.local)
        except MalformedError:
            return []
        return [self._candidate(job, site, contact) for site in sites if site != job.resource.site.name]

    def _candidate(self, job: TrackedJob, site: Site, contact: bool) -> tuple[Candidate, Resource | None]:
        identity, now = identity_at(site, job.local), self._clock.now()
        if contact:
            resource = self._registry.resource(site, identity, submitter_of(job.local.global_id))
        else:
            known = self._fleet.sites.get(site.key)
            resource = known.resources.get(identity) if known else None
        if resource is None:
            served = site.grid_type in self._settings().grid_types
            return Candidate(site, "not asked yet" if served else f"grid_types lacks {site.grid_type}"), None
        record = resource.site.record
        record.add(now)
        ahead = resource.work.incoming + limits.waiting_ahead(resource, job.group)
        free = limits.capacity(resource, job.group) - ahead
        obstacle = limits.obstacle(resource, job.group) or (
            None if free > 0 else "full: other jobs are on their way to it"
        )
        standing = resource.standing_for(job.group)
        degraded = str(standing.verdict) if standing and standing.verdict in DEGRADED else None
        return Candidate(site, obstacle, free, record.typical_wait, record.failures, degraded), resource

    def destination(self, job: TrackedJob) -> tuple[Intent, Resource] | float | None:
        """Where the job should go; or in how many seconds to ask again; or None if there is nowhere."""
        if obstacle := self.obstacle(job):
            if is_news(self._store, "unmovable", job.local.global_id):
                self._announcer.say_of(job, "job_move_dropped", "The job can't go to an alternative.", reason=obstacle)
            return None
        if job.local.intent and job.local.intent.to:
            return self._forced(job, job.local.intent.to)
        found = self.candidates(job, contact=True)
        if not failover.may_move(job.local, job.resource.site.settings.failover.max_moves, len(found) + 1):
            return None
        unasked = [each.made_at for _, each in found if each and each.health is Health.UNKNOWN]
        if unasked and max(unasked) + FIRST_CONTACT > self._clock.now():
            return FIRST_CONTACT / 8
        chosen = failover.best([candidate for candidate, _ in found])
        for candidate, resource in found:
            if candidate is chosen and resource:
                unreachable = job.remote_id is not None and job.resource.site.health.outage is not None
                return Intent("move", to=str(candidate.site), force=unreachable), resource
        return None

    def _forced(self, job: TrackedJob, to: str) -> tuple[Intent, Resource] | None:
        """A move that was under way when the site died keeps its target."""
        try:
            _, resource = self._candidate(job, parse_resource(to), contact=True)
        except MalformedError:
            return None
        return (Intent("move", to=to, force=True), resource) if resource else None


def _idle_too_long(job: TrackedJob, now: float) -> str | None:
    limit = job.resource.site.settings.failover.after_idle
    idle = job.presence is Presence.FOUND and job.remote_status is Status.IDLE and job.resource.health is Health.UP
    waited = now - job.ad.entered if idle and job.ad else 0
    return f"it has been idle at its site for {span(waited)}" if limit and waited > limit else None
