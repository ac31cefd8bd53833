"""Makes events, with the fields that name their job, site or resource."""

from gridmanager.core.events import Emit, Event, Field
from gridmanager.core.failures import where_raised
from gridmanager.core.ids import Site
from gridmanager.service.clock import Clock
from gridmanager.service.state.fleet import NOWHERE, Resource, TrackedJob


class Announcer:
    def __init__(self, emit: Emit, clock: Clock) -> None:
        self._emit, self._clock = emit, clock
        self._failing: set[str] = set()

    def say(self, event: str, message: str, **fields: Field) -> None:
        self._emit(Event(event, message, fields, self._clock.wall()))

    def say_of(self, job: TrackedJob, event: str, message: str, **fields: Field) -> None:
        site = job.resource.site.name
        resource = job.local.grid_resource if site is NOWHERE else str(site)
        about = {"job": job.local.id, "owner": job.local.owner, "resource": resource, "remote_id": job.remote_id}
        self._emit(Event(event, message, {**about, **fields}, self._clock.wall()))

    def say_of_site(self, site: Site, event: str, message: str, **fields: Field) -> None:
        self.say(event, message, resource=str(site), schedd=site.schedd, pool=site.pool or None, **fields)

    def say_of_resource(self, resource: Resource, event: str, message: str, **fields: Field) -> None:
        identity, site = resource.identity, resource.site.name
        self.say_of_site(site, event, message, owner=identity.owner, credential=identity.credential, **fields)

    def chore_done(self, step: str, reason: str | None, consequence: str) -> None:
        """For routine work that no job's step waits for. A run of failures is reported once, as it begins."""
        if reason is None:
            self._failing.discard(step)
        elif step not in self._failing:
            self._failing.add(step)
            self.say("chore_failed", f"Could not {step}. {consequence}", step=step, reason=reason)

    def report_bug(self, error: BaseException) -> None:
        self.report_bug_at(repr(error), where_raised(error))

    def report_bug_at(self, reason: str, where: str) -> None:
        self.say("internal_error", "This is a bug in gridmanager. It carries on.", reason=reason, where=where)
