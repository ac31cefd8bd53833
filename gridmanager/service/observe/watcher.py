"""When to poll, probe and ping one remote schedd. One loop does all three, so no two are ever in flight."""

import asyncio
import math
import random
import time
from collections import Counter

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import Status
from gridmanager.core.pacing import EarlyPolls, backoff, next_slot
from gridmanager.core.text import plural
from gridmanager.service.context import Context, Rounds
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.verifier import Verifier
from gridmanager.service.state import health
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.workers.messages import Answer, Locate, Ping, Poll, Probe

NEVER = math.inf
IDLE_REST = 3600.0
SMALL_POLL = 1000  # Jobs. Up to here, a fresh child and its handshake would cost more than the reply.
SHARED_POLLS = (3, 5)  # In a row, at least and at most. Only a fresh child shows that the credential is still taken.


class Watcher:
    def __init__(self, context: Context, site: SiteState, reconciler: Reconciler, credentials: CredentialWatch) -> None:
        self._context, self._site = context, site
        self.reconciler = reconciler
        self.rounds = Rounds(context, self._round)
        self._poll_at = 0.0
        self._probe_at = NEVER
        self._ping_at = NEVER if site.address else 0.0
        self._began_at = 0.0
        self._paced_from = 0.0
        self._failed_pings = 0
        self._second_try = False
        self._failure_announced = False
        self._has_newcomers = False
        self._counts: list[int] = []
        self._shared_polls_left = 0
        self._early = EarlyPolls()
        self._verifier = Verifier(context, site, credentials)
        self._waiters: list[asyncio.Future[None]] = []
        reconciler.look_failed.listen(lambda _: self.doubt())
        self._verifier.unreachable.listen(lambda _: self.doubt())
        self._verifier.finished.listen(self.rounds.hurry)

    def doubt(self) -> None:
        """Something failed in a way that suggests that the site is down."""
        if not self._site.outage:
            self._ping_at = 0.0
            self.rounds.hurry()

    def reschedule(self) -> None:
        self._poll_at = min(self._poll_at, self._next_slot())
        self._plan_probe()
        self.rounds.hurry()

    def _next_slot(self) -> float:
        return next_slot(self._site.key, self._site.settings.poll.interval, self._paced_from)

    async def poll_now(self) -> None:
        """Returns when a poll that began after this call is done, or the site has turned out to be unreachable."""
        self._waiters.append(done := asyncio.get_running_loop().create_future())
        self.rounds.hurry()
        await done

    def release_waiters(self) -> None:
        _release(self._waiters)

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
            if site.outage or self._ping_at < NEVER:
                await self._ping()
            if self._ping_at < NEVER or self._poll_at or not (speaker := site.speaker()):
                break
            await self._poll(speaker)
        if not site.outage and site.address:
            await self._verifier.verify_all()
        await self.reconciler.settled()

    async def _next_due(self) -> float:
        site, now = self._site, time.monotonic()
        if not any(resource.has_credential for resource in site.resources.values()):
            return IDLE_REST
        if now >= self._ping_at:
            await self._ping()
            return 0
        if self._ping_at < NEVER:
            return self._ping_at - now
        due = min(self._verifier.start_due(now), now + IDLE_REST)
        if not (speaker := site.speaker()):
            return due - now
        if now >= self._poll_at:
            await self._poll(speaker)
        elif now >= self._probe_at:
            await self._probe(speaker)
        else:
            return min(self._poll_at, self._probe_at, due) - now
        return 0

    async def _poll(self, speaker: Resource) -> None:
        context, site = self._context, self._site
        began = self._began_at = time.monotonic()
        self._has_newcomers = False
        request = Poll(speaker.target, sorted(site.submitters), context.settings.limits.reply)
        answer = await self._ask_for_poll(speaker, request)
        self._paced_from = max(began, time.monotonic() - 1)
        self._poll_at, self._probe_at = self._next_slot(), NEVER
        if isinstance(answer, Failure):
            context.poll_failed((site, answer))
            await self._poll_failed(speaker, answer)
            return
        if len(site.submitters) > len(request.submitters):
            answer.asked_at = began  # It says nothing of the jobs that came while it waited for its turn.
        self._second_try = self._failure_announced = False
        site.poll_failure, site.last_poll, site.polled_at = None, time.time(), answer.asked_at
        health.site_is_up(context, site)
        matching = self.reconciler.take_poll(answer)
        self._counts = _counts(answer)
        self._plan_probe()
        context.say_of_site(
            site,
            "poll",
            f"Polled {site.name.schedd}: {plural(len(answer.ads), 'job')}.",
            resources=len(site.resources),
            jobs=len(answer.ads),
            changed=len(matching.changed),
            missing=len(matching.suspects),
            seconds=round(time.monotonic() - answer.asked_at, 3),
        )
        context.site_polled(site)

    async def _ask_for_poll(self, speaker: Resource, request: Poll) -> Answer | Failure:
        context, prober, began = self._context, self._context.lanes.prober(speaker), time.monotonic()
        is_small = self._counts and sum(self._counts) <= SMALL_POLL
        if self._shared_polls_left and is_small and self._site.answering and prober.lane.has_room:
            self._shared_polls_left -= 1
            answer = await context.ask(speaker, request, prober.lane, prober.name)
            # An old session can be the cause of a quick failure, but not of a long silence.
            if not isinstance(answer, Failure) or time.monotonic() - began > self._site.settings.poll.timeout / 2:
                return answer
        answer = await context.ask(speaker, request, context.lanes.polls)
        self._shared_polls_left = 0 if isinstance(answer, Failure) else random.randint(*SHARED_POLLS)
        return answer

    async def _poll_failed(self, speaker: Resource, failure: Failure) -> None:
        site = self._site
        if await self._verifier.is_to_blame(speaker, failure):
            self._poll_at = 0.0  # With the next resource's credential.
            return
        if failure.cause in (Cause.DENIED, Cause.CRASHED) and not self._second_try:
            self._second_try, self._poll_at = True, 0.0  # A token caught mid-rewrite, or a child that was killed.
            return
        site.poll_failure = failure
        address = site.address
        await self._ping()
        if site.outage is None and site.address == address:
            if self._ping_at == NEVER and not self._failure_announced:
                self._failure_announced = True
                message = f"{site.name.schedd} answers a ping but failed a poll. Nothing is concluded from it."
                self._context.say_of_site(site, "poll_failed", message, cause=str(failure.cause), reason=failure.reason)
                self._poll_at = min(self._poll_at, time.monotonic() + site.settings.ping.interval)
            health.review_site(self._context, site)

    def _plan_probe(self, last_due: float | None = None) -> None:
        interval = self._site.settings.poll.probe_interval
        has_jobs = any(resource.submitted for resource in self._site.resources.values())
        self._probe_at = NEVER
        if interval and self._counts and (has_jobs or self._context.managing) and (speaker := self._site.speaker()):
            # Sites that share a child are probed in one run, which costs far less than waking it for each.
            now = time.monotonic()
            after = now if last_due is None else max(last_due, now - interval / 2)  # Its turn may have come late.
            at = next_slot(self._context.lanes.prober(speaker).name, interval, after)
            # Half an interval before a poll, a probe could gain little.
            self._probe_at = at if at + interval / 2 < self._poll_at else NEVER

    def jobs_arrived(self) -> None:
        # The last poll may have counted them before we knew of them, and then the counts won't move.
        self._has_newcomers = not self._context.managing
        if self._probe_at == NEVER and self._site.answering:
            self._plan_probe()
            self.rounds.hurry()

    async def _probe(self, speaker: Resource) -> None:
        context, site = self._context, self._site
        if self._verifier.busy or not any(resource.submitted for resource in site.resources.values()):
            self._plan_probe()
            return
        due, self._probe_at = self._probe_at, NEVER
        request, prober = Probe(speaker.target, sorted(site.submitters)), context.lanes.prober(speaker)
        try:
            async with asyncio.timeout(self._poll_at - time.monotonic()):  # A hint must not delay the real thing.
                counts = await context.ask(speaker, request, prober.lane, prober.name)
        except TimeoutError:
            return
        if isinstance(counts, Failure):
            await self._ping()
        elif counts == self._counts and not self._has_newcomers:
            self._early.quiet()
            self._plan_probe(due)
        else:
            poll = site.settings.poll
            allowed = self._early.allowed_at(self._began_at, poll.probe_interval or poll.interval, poll.interval)
            self._poll_at = min(self._poll_at, allowed)
            self._early.taken()

    async def _ping(self) -> None:
        """Tries the address that worked before the collector, which may be down while the schedd is up."""
        context, site = self._context, self._site
        speaker = site.speaker() or next((each for each in site.resources.values() if each.has_credential), None)
        if speaker is None:
            return
        old_address = site.address
        failure = await self._ping_once(speaker) if old_address else None
        if failure or not old_address:
            request = Locate(speaker.identity, site.name.schedd, site.name.pool)
            found = await context.ask(speaker, request, context.lanes.pings)
            if isinstance(found, Failure):
                failure = _likeliest(failure, found)
            elif found != old_address:
                site.address = found
                context.store.set_fact("address", site.key, found)
                failure = await self._ping_once(speaker)
        if failure:
            self._failed_pings += 1
            ping = site.settings.ping
            delay = backoff(ping.interval, self._failed_pings, max(ping.max_interval, ping.interval), random.random())
            self._ping_at = time.monotonic() + delay
            if not failure.local and (failure.cause is not Cause.CRASHED or self._failed_pings > 1):
                health.site_is_down(context, site, failure)
            return
        self._failed_pings, self._ping_at = 0, NEVER
        if site.outage or site.address != old_address:
            self._poll_at = 0.0
            site.poll_failure = site.poll_failure or site.outage  # What we knew stays in doubt until that poll.
        health.site_is_up(context, site)

    async def _ping_once(self, speaker: Resource) -> Failure | None:
        result = await self._context.ask(speaker, Ping(speaker.target), self._context.lanes.pings)
        if not isinstance(result, Failure):
            return None
        if result.cause is Cause.DENIED and not result.local:
            # It is alive, unless this is another schedd at a stale address, which the collector will tell.
            request = Locate(speaker.identity, self._site.name.schedd, self._site.name.pool)
            found = await self._context.ask(speaker, request, self._context.lanes.pings)
            if isinstance(found, Failure) or found == self._site.address:
                return None
        return result


def _release(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def _counts(answer: Answer) -> list[int]:
    """What a probe would have said."""
    count = Counter(ad.status for ad in answer.ads)
    count[Status.RUNNING] += count[Status.TRANSFERRING_OUTPUT]
    return [count[status] for status in Status if status is not Status.TRANSFERRING_OUTPUT]


def _likeliest(schedd: Failure | None, collector: Failure) -> Failure:
    """The cause to report when the schedd's last address fails, or there is none, and the collector gives no other."""
    if collector.cause is Cause.NOT_LISTED or collector.local:
        return collector
    if collector.cause is Cause.TIMED_OUT:
        collector = Failure(Cause.NO_COLLECTOR, f"its collector does not answer ({collector.reason})")
    return Failure(schedd.cause, f"{schedd.reason}, and {collector.reason}") if schedd else collector
