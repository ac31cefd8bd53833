"""When to poll, probe and ping one site. One loop does all three, so no two are ever in flight."""

import asyncio
import random
import time
from collections import Counter

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import Status
from gridmanager.core.pacing import NEVER, EarlyPolls, next_slot
from gridmanager.core.text import plural
from gridmanager.drivers.interface import Answer
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.pinger import Pinger
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.verifier import Verifier
from gridmanager.service.state.current import CurrentSettings, Mode
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.state.health import HealthReporter
from gridmanager.service.tasks import Rounds, Tasks
from gridmanager.workers.messages import Poll, Probe

IDLE_REST = 3600.0
SMALL_POLL = 1000  # Jobs. Up to here, a fresh child and its handshake would cost more than the reply.
SHARED_POLLS = (3, 5)  # In a row, at least and at most. Only a fresh child shows that the credential is still taken.


class Watcher:
    def __init__(
        self,
        site: SiteState,
        settings: CurrentSettings,
        mode: Mode,
        pinger: Pinger,
        verifier: Verifier,
        reconciler: Reconciler,
        reporter: HealthReporter,
        calls: Calls,
        announcer: Announcer,
        tasks: Tasks,
        listener: Listener,
    ) -> None:
        self._site, self._settings, self._mode = site, settings, mode
        self._pinger, self._verifier, self.reconciler, self._reporter = pinger, verifier, reconciler, reporter
        self._calls, self._announcer, self._tasks, self._listener = calls, announcer, tasks, listener
        self._rounds = Rounds(tasks, self._round)
        self._task: asyncio.Task[None] | None = None
        self._poll_at = 0.0
        self._probe_at = NEVER
        self._began_at = 0.0
        self._paced_from = 0.0
        self._second_try = False
        self._failure_announced = False
        self._has_newcomers = False
        self._counts: list[int] = []
        self._shared_polls_left = 0
        self._early = EarlyPolls()
        self._waiters: list[asyncio.Future[None]] = []

    def start(self) -> None:
        self._task = self._rounds.start()

    def stop(self) -> None:
        _release(self._waiters)
        if self._task:
            self._task.cancel()

    def hurry(self) -> None:
        """Something may have fallen due."""
        self._rounds.hurry()

    def reschedule(self) -> None:
        self._poll_at = min(self._poll_at, self._next_slot())
        self._plan_probe()
        self.hurry()

    def _next_slot(self) -> float:
        return next_slot(self._site.key, self._site.settings.poll.interval, self._paced_from)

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
        site = self._site
        self._poll_at, self._shared_polls_left = 0.0, 0
        for _ in range(len(site.resources) + 3):  # Each credential may be refused in turn, and the address be stale.
            if site.health.outage or site.health.awaits_ping:
                await self._ping()
            if site.health.awaits_ping or self._poll_at or not (resource := site.polling_resource()):
                break
            await self._poll(resource)
        if not site.health.outage and site.health.address:
            await self._verifier.verify_all()
        await self.reconciler.settled()

    async def _next_due(self) -> float:
        site, now = self._site, time.monotonic()
        if not any(resource.has_credential for resource in site.resources.values()):
            return IDLE_REST
        if now >= site.health.ping_at:
            await self._ping()
            return 0
        if site.health.awaits_ping:
            return site.health.ping_at - now
        for unverified in self._verifier.take_due(now):
            self._tasks.spawn(self._verifier.verify(unverified)).add_done_callback(lambda _: self.hurry())
        due = min(self._verifier.next_due(now), now + IDLE_REST)
        if not (resource := site.polling_resource()):
            return due - now
        if now >= self._poll_at:
            await self._poll(resource)
        elif now >= self._probe_at:
            await self._probe(resource)
        else:
            return min(self._poll_at, self._probe_at, due) - now
        return 0

    async def _poll(self, resource: Resource) -> None:
        site = self._site
        began = self._began_at = time.monotonic()
        self._has_newcomers = False
        request = Poll(resource.target, sorted(site.submitters), self._settings().limits.reply)
        answer = await self._ask_for_poll(resource, request)
        self._paced_from = max(began, time.monotonic() - 1)
        self._poll_at, self._probe_at = self._next_slot(), NEVER
        if isinstance(answer, Failure):
            self._listener.site_polled(site, answer)
            await self._poll_failed(resource, answer)
            return
        if len(site.submitters) > len(request.submitters):
            answer.asked_at = began  # It says nothing of the jobs that came while it waited for its turn.
        self._second_try = self._failure_announced = False
        site.health.poll_answered(answer.asked_at, time.time())
        self._reporter.review_site(site)
        matching = self.reconciler.take_poll(answer)
        self._counts = _counts(answer)
        self._plan_probe()
        self._announcer.say_of_site(
            site.name,
            "poll",
            f"Polled {site.name.schedd}: {plural(len(answer.ads), 'job')}.",
            resources=len(site.resources),
            jobs=len(answer.ads),
            changed=len(matching.changed),
            missing=len(matching.suspects),
            seconds=round(time.monotonic() - answer.asked_at, 3),
        )
        self._listener.site_polled(site, None)

    async def _ask_for_poll(self, resource: Resource, request: Poll) -> Answer | Failure:
        prober, began = self._calls.lanes.prober(resource), time.monotonic()
        is_small = self._counts and sum(self._counts) <= SMALL_POLL
        if self._shared_polls_left and is_small and self._site.answering and prober.lane.has_room:
            self._shared_polls_left -= 1
            answer = await self._calls.ask(resource, request, prober.lane, prober.name)
            # An old session can be the cause of a quick failure, but not of a long silence.
            if not isinstance(answer, Failure) or time.monotonic() - began > self._site.settings.poll.timeout / 2:
                return answer
        answer = await self._calls.ask(resource, request, self._calls.lanes.polls)
        self._shared_polls_left = 0 if isinstance(answer, Failure) else random.randint(*SHARED_POLLS)
        return answer

    async def _poll_failed(self, resource: Resource, failure: Failure) -> None:
        site = self._site
        if await self._verifier.is_to_blame(resource, failure):
            self._poll_at = 0.0  # With the next resource's credential.
            return
        if failure.cause in (Cause.DENIED, Cause.CRASHED) and not self._second_try:
            self._second_try, self._poll_at = True, 0.0  # A token caught mid-rewrite, or a child that was killed.
            return
        site.health.poll_failed(failure)
        address = site.health.address
        await self._ping()
        if site.health.outage is None and site.health.address == address:
            if not site.health.awaits_ping and not self._failure_announced:
                self._failure_announced = True
                message = f"{site.name.schedd} answers a ping but failed a poll. Nothing is concluded from it."
                self._announcer.say_of_site(
                    site.name, "poll_failed", message, cause=str(failure.cause), reason=failure.reason
                )
                self._poll_at = min(self._poll_at, time.monotonic() + site.settings.ping.interval)
            self._reporter.review_site(site)

    def _plan_probe(self, last_due: float | None = None) -> None:
        interval = self._site.settings.poll.probe_interval
        has_jobs = any(resource.submitted for resource in self._site.resources.values())
        self._probe_at = NEVER
        if (
            interval
            and self._counts
            and (has_jobs or self._mode.managing)
            and (resource := self._site.polling_resource())
        ):
            # Sites that share a child are probed in one run, which costs far less than waking it for each.
            now = time.monotonic()
            after = now if last_due is None else max(last_due, now - interval / 2)  # Its turn may have come late.
            at = next_slot(self._calls.lanes.prober(resource).name, interval, after)
            # Half an interval before a poll, a probe could gain little.
            self._probe_at = at if at + interval / 2 < self._poll_at else NEVER

    def jobs_arrived(self) -> None:
        # The last poll may have counted them before we knew of them, and then the counts won't move.
        self._has_newcomers = not self._mode.managing
        if self._probe_at == NEVER and self._site.answering:
            self._plan_probe()
            self.hurry()

    async def _probe(self, resource: Resource) -> None:
        site = self._site
        if self._verifier.busy or not any(resource.submitted for resource in site.resources.values()):
            self._plan_probe()
            return
        due, self._probe_at = self._probe_at, NEVER
        request, prober = Probe(resource.target, sorted(site.submitters)), self._calls.lanes.prober(resource)
        try:
            async with asyncio.timeout(self._poll_at - time.monotonic()):  # A hint must not delay the real thing.
                counts = await self._calls.ask(resource, request, prober.lane, prober.name)
        except TimeoutError:
            return
        if isinstance(counts, Failure):
            await self._ping()
        elif counts in (None, self._counts) and not self._has_newcomers:
            self._early.quiet()
            self._plan_probe(due)
        else:
            poll = site.settings.poll
            allowed = self._early.allowed_at(self._began_at, poll.probe_interval or poll.interval, poll.interval)
            self._poll_at = min(self._poll_at, allowed)
            self._early.taken()

    async def _ping(self) -> None:
        if await self._pinger.ping():
            self._poll_at = 0.0


def _release(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def _counts(answer: Answer) -> list[int]:
    """What a probe would have said."""
    count = Counter(ad.status for ad in answer.ads)
    count[Status.RUNNING] += count[Status.TRANSFERRING_OUTPUT]
    return [count[status] for status in Status if status is not Status.TRANSFERRING_OUTPUT]
