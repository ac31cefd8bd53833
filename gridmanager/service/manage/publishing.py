"""What manage mode tells HTCondor as a matter of routine: that jobs' statuses are fresh, and how each resource is."""

import asyncio
from collections import Counter
from functools import partial

from gridmanager.access_point.requests import Advertise
from gridmanager.core.events import Field
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.jobs import ENDED, Status
from gridmanager.core.pacing import NEVER
from gridmanager.core.tracking import Presence
from gridmanager.service.listeners import Listener
from gridmanager.service.manage.write_rounds import Writer
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState, Mode
from gridmanager.service.state.fleet import Fleet, Resource, SiteState
from gridmanager.service.tasks import Rounds

FRESHEN_EVERY = 5  # Polls, but at least three times within `poll.stale_after`.
LONGEST_GATHERING = 10.0  # Seconds for which sites that are due gather, so that one child serves them all.
SHORTEST_AD_INTERVAL, LONGEST_AD_INTERVAL = 4.0, 60.0
ADS_PER_SECOND = 100
AD_LIFETIME = 5  # Intervals. That is how the ad of a forgotten resource goes.


class Publisher(Listener):
    def __init__(self, runtime: Runtime, fleet: Fleet, local_state: LocalState, mode: Mode, writer: Writer) -> None:
        self._clock, self._tasks, self._timetable = runtime.clock, runtime.tasks, runtime.timetable
        self._settings, self._announcer, self._calls = runtime.settings, runtime.announcer, runtime.calls
        self._fleet, self._local_state, self._mode = fleet, local_state, mode
        self._writer = writer
        self._freshened_at: dict[SiteState, float] = {}
        self._stale: set[SiteState] = set()
        self._rests_until = 0.0
        self.rounds = Rounds(runtime.tasks, self._advertise)

    def site_forgotten(self, site: SiteState) -> None:
        self._freshened_at.pop(site, None)

    def resource_changed(self, resource: Resource) -> None:
        self.rounds.hurry()

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        poll, now = site.settings.poll, self._clock.now()
        gap = min(FRESHEN_EVERY * poll.interval, poll.stale_after / 3) - poll.interval / 2
        if failure or self._mode.conflict or now - self._freshened_at.get(site, now - gap) < gap:
            return
        self._freshened_at[site] = now
        if not self._stale:
            self._tasks.spawn(self._freshen(min(poll.interval / 4, LONGEST_GATHERING)))
        self._stale.add(site)

    async def _freshen(self, gather_for: float) -> None:
        await asyncio.sleep(gather_for)
        sites, self._stale = self._stale, set()
        for site in sites:  # One at a time, so that none holds up a round for long.
            jobs = [
                job.local.id
                for job in site.jobs()
                if job.presence is Presence.FOUND and job.local.status not in ENDED and not job.foreign
            ]
            if jobs and not await self._writer.freshen({int(site.health.last_poll or 0): jobs}):
                self._freshened_at.pop(site, None)

    async def _advertise(self) -> float:
        now = self._clock.now()
        interval = min(max(self._settings().poll.interval, SHORTEST_AD_INTERVAL), LONGEST_AD_INTERVAL)
        if now < self._rests_until:
            return self._rests_until - now
        self._timetable.every(interval, "Grid ads", self.rounds.hurry)
        resources = self._fleet.resources()
        lifetime = round(AD_LIFETIME * max(interval, len(resources) / ADS_PER_SECOND))
        ads = [{**self._ad(resource), "ClassAdLifetime": lifetime} for resource in resources]
        self._rests_until = now + max(len(ads) / ADS_PER_SECOND, 1)  # Changes come in bursts.
        if ads and self._fleet.known and self._mode.conflict is None:
            send = partial(
                self._calls.children.call,
                Advertise(ads),
                None,
                self._calls.limiters.chores,
                self._settings().poll.timeout,
            )
            # A collector that has restarted has forgotten the reused child's session.
            self._report(await send() if isinstance(sent := await send("local"), Failure) else sent)
        return NEVER

    def _report(self, result: bool | Failure) -> None:
        reason = result.reason if isinstance(result, Failure) else None
        if isinstance(result, Failure) and result.cause is Cause.DENIED:
            reason = f"{reason}. The collector's ALLOW_DAEMON must admit this service's account"
        self._announcer.chore_done("publish the Grid ads", reason, "No job is affected.")

    def _ad(self, resource: Resource) -> dict[str, Field]:
        schedd, identity = self._local_state.schedd, resource.identity
        statuses = Counter(job.local.status for job in resource.jobs.values())
        unavailable = resource.health in (Health.DOWN, Health.DENIED)
        return {
            "MyType": "Grid",
            "Name": str(resource.site.name),
            "HashName": f"{resource.site.name}#{identity.proxy or ''}#{identity.token or ''}",
            "Owner": identity.owner,
            "ScheddName": schedd.name if schedd else None,
            "ScheddIpAddr": schedd.address if schedd else None,
            "ScitokensFile": identity.token,
            "NumJobs": len(resource.jobs),
            "JobLimit": resource.site.settings.submit.max_jobs,
            "SubmitsAllowed": resource.submitted,
            "SubmitsWanted": sum(1 for _ in resource.work.to_submit),
            "RunningJobs": statuses[Status.RUNNING],
            "IdleJobs": statuses[Status.IDLE],
            "GridResourceUnavailableTime": int(resource.since) if unavailable else None,
            "GridResourceUnavailableReason": resource.reason if unavailable else None,
        }
