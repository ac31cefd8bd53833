"""In observe mode: finds jobs that the stock gridmanager has logged as completed, while their site says otherwise."""

from collections import defaultdict
from collections.abc import Collection
from itertools import islice

from gridmanager.access_point.requests import LocalEndings
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import ACTIVE, Ending, Status, name_of
from gridmanager.drivers.requests import RemoteEndings
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob

MOST_AT_ONCE = 5000  # Jobs of one resource, after one poll.


def disagreement(logged: Ending, at_site: Ending) -> str | None:
    """What the site says instead of a completion, if that is something else."""
    if logged.status is not Status.COMPLETED or at_site.status is None:
        return None
    if at_site.status in ACTIVE:
        return f"it is still {name_of(at_site.status)}"
    if at_site.status is Status.REMOVED:
        return at_site.remove_reason
    same = (logged.exit_code, logged.exit_signal) == (at_site.exit_code, at_site.exit_signal)
    return None if same else f"it was {at_site}" if at_site.exit_signal else f"it {at_site}"


class MisreportWatch(Listener):
    """Such a job leaves the queue within seconds, often while its site is down. So it is asked about afterwards."""

    def __init__(self, runtime: Runtime) -> None:
        self._calls, self._announcer, self._tasks = runtime.calls, runtime.announcer, runtime.tasks
        self._left: defaultdict[Resource, dict[str, TrackedJob]] = defaultdict(dict)  # By remote id.
        self._copies: dict[TrackedJob, str] = {}
        self._asking: set[Resource] = set()

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        for job in jobs:
            if job.remote_id and job.resource.site.kind.stock_misreports:
                self._copies[job] = job.remote_id
            if job.departed and (remote_id := self._copies.pop(job, None)):
                self._left[job.resource][remote_id] = job

    def resource_forgotten(self, resource: Resource) -> None:
        self._left.pop(resource, None)

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        for resource in () if failure else (self._left.keys() & site.resources.values()) - self._asking:
            self._asking.add(resource)
            self._tasks.spawn(self._compare(resource))

    async def _compare(self, resource: Resource) -> None:
        """What can't be asked now is asked after the next poll."""
        jobs, chores = dict(islice(self._left[resource].items(), MOST_AT_ONCE)), self._calls.limiters.chores
        try:
            logged = await self._calls.ask_locally(LocalEndings([job.local.id for job in jobs.values()]), chores)
            at_site = await self._calls.ask(resource, RemoteEndings(resource.target, [], list(jobs)), chores)
        finally:
            self._asking.discard(resource)
        if isinstance(logged, Failure) or isinstance(at_site, Failure):
            return
        if rest := {each: job for each, job in self._left.pop(resource, {}).items() if each not in jobs}:
            self._left[resource] = rest
        by_global_id = {each.global_id: each for each in logged}
        for theirs in at_site or ():
            job = jobs[theirs.id]
            ours = by_global_id.get(job.local.global_id)
            if ours and theirs.global_id in (None, ours.global_id) and (reason := disagreement(ours, theirs)):
                message = f"The stock gridmanager logged the job as {ours}, but its site says otherwise."
                fields = {"job": job.local.id, "remote_id": theirs.id, "reason": reason}
                self._announcer.say_of_resource(resource, "job_misreported", message, **fields)
