"""Renews leases. It is no step of a job, so that no transfer, backlog or failure of a step can delay it."""

import asyncio
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from gridmanager.access_point.requests import JobPlan
from gridmanager.core import leases
from gridmanager.core.failures import Failure, is_outage
from gridmanager.core.health import Health
from gridmanager.core.plans.changes import Set
from gridmanager.core.plans.facts import Action
from gridmanager.core.policy import SystemPolicy
from gridmanager.drivers.interface import Task
from gridmanager.drivers.requests import Act
from gridmanager.service.listeners import Listener
from gridmanager.service.manage.site_calls import SiteCalls
from gridmanager.service.manage.write_rounds import Writer
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Resource, TrackedJob

LOOK_AGAIN = 1.0  # Seconds, while a lease is due and its site can't be called.


class Leases(Listener):
    """Writes `TrackedJob.lease_due_at`. After a start all are due, since the site may never have heard of the last."""

    def __init__(
        self,
        runtime: Runtime,
        may_act: Callable[[], bool],
        writer: Writer,
        sites: SiteCalls,
        on_failure: Callable[[Resource, Failure], None],
    ) -> None:
        self._clock, self._tasks, self._announcer = runtime.clock, runtime.tasks, runtime.announcer
        self._may_act, self._writer, self._sites = may_act, writer, sites
        self._on_failure = on_failure
        self._alarms: dict[Resource, asyncio.TimerHandle] = {}
        self._renewing: set[Resource] = set()

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        for job in jobs:
            if job.local.lease and _has_lease(job):
                self._wake(job.resource, job.lease_due_at)

    def granted(self, jobs: Iterable[TrackedJob], at: float) -> None:
        """These jobs' copies have had a whole lease since that time."""
        for job in jobs:
            if job.local.lease:
                job.lease_due_at = leases.due_at(job.local.lease, at)
                self._wake(job.resource, job.lease_due_at)

    def _wake(self, resource: Resource, at: float) -> None:
        alarm = self._alarms.get(resource)
        if resource in self._renewing or (alarm and alarm.when() <= at):
            return
        if alarm:
            alarm.cancel()
        self._alarms[resource] = asyncio.get_running_loop().call_at(at, self._begin, resource)

    def _begin(self, resource: Resource) -> None:
        del self._alarms[resource]
        if self._may_act() and resource.health is Health.UP:
            self._renewing.add(resource)
            self._tasks.spawn(self._renew_due(resource))
        elif resource.jobs:
            self._wake(resource, self._clock.now() + LOOK_AGAIN)

    async def _renew_due(self, resource: Resource) -> None:
        try:
            now = self._clock.now()
            due = [
                job
                for job in resource.jobs.values()
                if job.remote_id and _has_lease(job) and leases.joins(job.local.lease or 0, job.lease_due_at, now)
            ]
            due.sort(key=lambda job: (job.lease_due_at, job.local.lease_expiry or 0))
            while due:
                size = self._sites.size(resource, Action.RENEW_LEASE) or len(due)
                some, due = due[:size], due[size:]
                if failure := await self._renew(resource, some):
                    self._on_failure(resource, failure)
                    _put_off([*some, *due], self._clock.now())
                    break
        finally:
            self._renewing.remove(resource)
            times = [job.lease_due_at for job in resource.jobs.values() if _has_lease(job)]
            if times:
                self._wake(resource, max(min(times), self._clock.now() + LOOK_AGAIN / 4))

    async def _renew(self, resource: Resource, jobs: list[TrackedJob]) -> Failure | None:
        """Ours first: we must never think a lease over while the site still honours it."""
        began, now = self._clock.now(), int(self._clock.wall())
        tasks = {
            job: Task(replace(job.local, lease_expiry=now + lease), job.remote_id)
            for job in jobs
            if (lease := job.local.lease) and job.remote_id and job.resource is resource
        }
        plans = [
            JobPlan(task.local, [Set({"JobLeaseExpiration": task.local.lease_expiry}, durable=True)], checked=False)
            for task in tasks.values()
        ]
        if isinstance(written := await self._writer.write(plans), Failure):
            return written
        stored = [task for task in tasks.values() if task.local.id in written.made]
        async with self._sites.session(resource) as session:
            request = Act(resource.target, Action.RENEW_LEASE, stored, SystemPolicy(), None)
            report = await self._sites.act(session, resource, request, lambda: True)
        found = written.troubles | {job: each.trouble for job, each in report.results.items() if each.trouble}
        troubles = {job: found.get(job.local.id) for job in tasks}
        failure = report.failure
        reason = next(filter(None, troubles.values()), failure.reason if failure and not is_outage(failure) else None)
        step = f"renew the leases of {resource.identity.owner} at {resource.site.name.schedd}"
        self._announcer.chore_done(step, reason, "The site removes a job whose lease runs out.")
        if not failure:
            self.granted((job for job in tasks if not troubles[job]), began)
            _put_off((job for job in tasks if troubles[job]), self._clock.now())
        return failure


def _put_off(jobs: Iterable[TrackedJob], now: float) -> None:
    for job in jobs:
        job.lease_due_at = leases.retry_at(job.local.lease or 0, now)


def _has_lease(job: TrackedJob) -> bool:
    """A job that is being submitted may have a copy whose id is not stored yet."""
    has_copy = job.remote_id is not None or (job.busy and job.lease_due_at > 0)
    return has_copy and not (job.departed or job.foreign) and leases.is_kept(job.local, job.presence)
