"""The loop that pings, polls and probes one site as each falls due, so that no two of those are ever in flight."""

import asyncio
import contextlib
import time

from gridmanager.core.pacing import NEVER
from gridmanager.core.polling import PollSchedule
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.observe.pinger import Pinger
from gridmanager.service.observe.poller import Poller
from gridmanager.service.observe.prober import Prober
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.verifier import Verifier
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.tasks import Rounds, Tasks
from gridmanager.service.timetable import Timetable


class Watcher:
    def __init__(
        self,
        site: SiteState,
        schedule: PollSchedule,
        client: SiteClient,
        pinger: Pinger,
        verifier: Verifier,
        poller: Poller,
        prober: Prober,
        reconciler: Reconciler,
        tasks: Tasks,
    ) -> None:
        self._site, self._schedule, self.client, self._tasks = site, schedule, client, tasks
        self._pinger, self._verifier, self._poller, self._prober = pinger, verifier, poller, prober
        self.reconciler = reconciler
        self._rounds = Rounds(tasks, self._round)
        self._task: asyncio.Task[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    def run_on(self, timetable: Timetable) -> None:
        """Starts it, or applies new settings. Those move no poll unless they change its interval."""
        poll = self._site.settings.poll
        self._schedule.configure(poll.interval, poll.probe_interval)
        timetable.every(poll.interval, self._schedule.key, self._slot_came, spread=True)
        self._task = self._task or self._rounds.start()
        self._plan_probe()
        self.hurry()

    def stop(self, timetable: Timetable) -> None:
        timetable.cancel(self._schedule.key)
        self.client.knocker.reset()
        self.client.lanes.forget(self._site)
        _release(self._waiters)
        if self._task:
            self._task.cancel()

    def hurry(self) -> None:
        """Something may have fallen due."""
        self._rounds.hurry()

    def _slot_came(self) -> None:
        self._schedule.slot_came(time.monotonic())
        self.hurry()

    async def poll_now(self) -> None:
        """Returns when a poll that began after this call is done, or the site has turned out to be unreachable."""
        self._waiters.append(done := asyncio.get_running_loop().create_future())
        self.hurry()
        await done

    async def _round(self) -> float:
        waiters, self._waiters = self._waiters, []
        try:
            if waiters:
                await self.catch_up()
                return 0
            return await self._next_due()
        finally:
            _release(waiters)

    async def catch_up(self) -> None:
        """One whole attempt to get a fresh answer, with all that follows from it."""
        site, health = self._site, self._site.health
        self._schedule.poll_by(0.0)
        for _ in range(len(site.resources) + 3):  # Each credential may be refused in turn, and the address be stale.
            if health.outage or health.awaits_ping:
                await self._pinger.ping()
            if health.awaits_ping or self._schedule.poll_at or not (resource := site.polling_resource()):
                break
            await self._poller.poll(resource, afresh=True)
        if not health.outage and health.address:
            await self._verifier.verify_all()
        self._plan_probe()
        await self.reconciler.settled()

    async def _next_due(self) -> float:
        """Returns how long to rest."""
        site, schedule, now = self._site, self._schedule, time.monotonic()
        if not any(resource.has_credential or resource.can_read for resource in site.resources.values()):
            return NEVER
        if now >= site.health.ping_at:
            await self._pinger.ping()
            self._plan_probe()
            return 0
        if site.health.awaits_ping:
            return site.health.ping_at - now
        for unverified in self._verifier.take_due(now):
            self._tasks.spawn(self._verifier.verify(unverified)).add_done_callback(lambda _: self.hurry())
        due = self._verifier.next_due(now)
        if not (resource := site.polling_resource()):
            return due - now
        if now >= schedule.poll_at:
            await self._poller.poll(resource)
        elif now >= schedule.probe_at:
            await self._probe(resource)
        else:
            return min(schedule.poll_at, schedule.probe_at, due) - now
        self._plan_probe()
        return 0

    def _plan_probe(self) -> None:
        site, resource = self._site, self._site.polling_resource()
        wanted = site.kind.probes and site.answering and site.health.polled_at is not None
        group = None
        if resource and wanted:
            if site.reader != resource.identity.owner:
                self.client.lanes.forget(site)
                site.reader = resource.identity.owner
            group = self.client.lanes.prober(resource).name
        self._schedule.plan_probe(group, time.monotonic())

    async def _probe(self, resource: Resource) -> None:
        if not any(each.submitted for each in self._site.resources.values()):
            return
        now = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._schedule.probe_deadline(now) - now):
                await self._prober.probe(resource)


def _release(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
