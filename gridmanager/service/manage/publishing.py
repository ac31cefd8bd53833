"""What manage mode tells HTCondor as a matter of routine: that jobs' statuses are fresh, and how each resource is."""

import asyncio
import time
from collections import Counter, defaultdict

from gridmanager.core.events import Field
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import ENDED, Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.tracking import Presence
from gridmanager.service.context import Context, Rounds
from gridmanager.service.state.fleet import Health, Resource, SiteState
from gridmanager.workers.messages import Advertise, Freshen

FRESHEN_EVERY = 5  # Polls, but at least three times within `poll.stale_after`.
LONGEST_GATHERING = 10.0  # Seconds for which sites that are due gather, so that one child serves them all.
LONGEST_AD_INTERVAL = 60.0
AD_LIFETIME = 5  # Intervals. That is how the ad of a forgotten resource goes.


class Publisher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._freshened_at: dict[SiteState, float] = {}
        self._stale: set[SiteState] = set()
        self._advertised_at = 0.0
        self.rounds = Rounds(context, self._advertise)
        context.site_polled.listen(self._polled)
        context.site_forgotten.listen(lambda site: self._freshened_at.pop(site, None))
        context.resource_changed.listen(self.rounds.hurry)

    def _polled(self, site: SiteState) -> None:
        context, poll, now = self._context, site.settings.poll, time.monotonic()
        gap = min(FRESHEN_EVERY * poll.interval, poll.stale_after / 3) - poll.interval / 2
        if context.local.conflict or now - self._freshened_at.get(site, now - gap) < gap:
            return
        self._freshened_at[site] = now
        if not self._stale:
            context.spawn(self._freshen(min(poll.interval / 4, LONGEST_GATHERING)))
        self._stale.add(site)

    async def _freshen(self, gather_for: float) -> None:
        await asyncio.sleep(gather_for)
        sites, self._stale = self._stale, set()
        by_owner: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for site in sites:
            polled = int(site.last_poll or 0)
            for job in site.jobs():
                if job.presence is Presence.FOUND and job.local.status not in ENDED and not job.foreign:
                    by_owner[job.local.owner][polled].append(job.local.id)
        for owner, jobs in by_owner.items():
            self._context.spawn(self._write(sites, owner, Freshen(jobs)))

    async def _write(self, sites: set[SiteState], owner: str, request: Freshen) -> None:
        context = self._context
        if context.local.conflict:
            return
        result = await context.children.call(request, owner, context.lanes.chores, context.local_timeout)
        if isinstance(result, Failure) and result.local:
            for site in sites:
                self._freshened_at.pop(site, None)

    async def _advertise(self) -> float:
        context, now = self._context, time.monotonic()
        interval = min(context.settings.poll.interval, LONGEST_AD_INTERVAL)
        if now - self._advertised_at < 1:
            return self._advertised_at + 1 - now  # Changes come in bursts.
        self._advertised_at = now
        lifetime = max(round(AD_LIFETIME * interval), 10)
        ads = [{**self._ad(resource), "ClassAdLifetime": lifetime} for resource in context.fleet.resources()]
        if ads and context.local.conflict is None:
            await context.children.call(Advertise(ads), None, context.lanes.chores, context.settings.poll.timeout)
        return interval

    def _ad(self, resource: Resource) -> dict[str, Field]:
        schedd, identity = self._context.local.schedd, resource.identity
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
            "SubmitsWanted": len(resource.waiting.get(Step.SUBMIT, ())),
            "RunningJobs": statuses[Status.RUNNING],
            "IdleJobs": statuses[Status.IDLE],
            "GridResourceUnavailableTime": int(resource.since) if unavailable else None,
            "GridResourceUnavailableReason": resource.reason if unavailable else None,
        }
