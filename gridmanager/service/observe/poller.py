"""Polls one site for all our jobs, and works out what a poll's failure means."""

import random
import time

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.polling import PollSchedule
from gridmanager.core.text import plural
from gridmanager.drivers.interface import Answer, Known
from gridmanager.drivers.requests import Poll
from gridmanager.service.announcer import Announcer
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.by_user import Replies, ask_each
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.observe.pinger import Pinger
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.observe.verifier import Verifier
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.state.health import HealthReporter

SMALL_POLL = 1000  # Jobs. Up to here, a fresh child and its handshake would cost more than the reply.
SHARED_POLLS = (3, 5)  # In a row, at least and at most. Only a fresh child shows that the credential is still taken.


class Poller:
    def __init__(
        self,
        site: SiteState,
        schedule: PollSchedule,
        client: SiteClient,
        pinger: Pinger,
        verifier: Verifier,
        reconciler: Reconciler,
        settings: CurrentSettings,
        reporter: HealthReporter,
        announcer: Announcer,
        listener: Listener,
    ) -> None:
        self._site, self._schedule, self._client, self._settings = site, schedule, client, settings
        self._pinger, self._verifier, self._reconciler = pinger, verifier, reconciler
        self._reporter, self._announcer, self._listener = reporter, announcer, listener
        self._failure_announced = False
        self._was_quick = False  # So a poll has time to ask twice, should a site turn out not to be calm.
        self._shared_polls_left = 0
        self._memos: dict[str, bytes] = {}  # By user.

    async def poll(self, resource: Resource, afresh: bool = False) -> None:
        """`afresh` rules out a child that has a session with the site already."""
        site, began = self._site, time.monotonic()
        request = Poll(resource.target, sorted(site.submitters), self._settings().limits.reply)
        answer: Answer | Failure
        if site.kind.view_of:
            replies = await self._ask_each_user(request, afresh)
            nobody = Failure(Cause.DENIED, "no credential can be used", local=True)
            resource, failure = next(iter(replies.failures.items()), (resource, nobody))
            answer = replies.answer if replies.answered else failure
        else:
            replies, answer = None, await self._ask(resource, request, afresh)
        self._was_quick = not isinstance(answer, Failure) and time.monotonic() - began < site.settings.poll.timeout / 4
        self._schedule.polled(began, time.monotonic(), worked=not isinstance(answer, Failure))
        if isinstance(answer, Failure):
            self._listener.site_polled(site, answer)
            await self._failed(resource, answer)
            return
        if len(site.submitters) > len(request.submitters):
            answer.asked_at = began  # It says nothing of the jobs that came while it waited for its turn.
        self._failure_announced = False
        site.health.poll_answered(answer.asked_at, time.time())
        self._reporter.review_site(site)
        matching = self._reconciler.take_poll(answer, replies)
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

    async def _ask_each_user(self, request: Poll, afresh: bool) -> Replies:
        """While the site answers any user, a failure is only that user's."""

        async def ask(resource: Resource, known: Known) -> Answer | Failure:
            known.afresh = afresh or not known.copies or self._reconciler.orphans.expects_copies
            return await self._ask(resource, Poll(resource.target, request.submitters, request.limit, known), afresh)

        site = self._site
        replies = await ask_each(site, site.jobs(), ask, self._memos)
        reasons = {each.user: failure.reason for each, failure in replies.failures.items()}
        for resource, failure in replies.failures.items() if replies.answered else ():
            if not await self._verifier.is_to_blame(resource, failure) and not resource.poll_failure:
                message = f"{site.name.schedd} failed one user's poll. Nothing is concluded from it."
                fields = {"cause": str(failure.cause), "reason": failure.reason}
                self._announcer.say_of_site(site.name, "poll_failed", message, **fields)
        for resource in site.resources.values():
            resource.poll_failure = f"polls fail: {reasons[resource.user]}" if resource.user in reasons else None
        return replies

    async def _ask(self, resource: Resource, request: Poll, afresh: bool) -> Answer | Failure:
        client, began = self._client, time.monotonic()
        prober, is_small = client.lanes.prober(resource), len(self._reconciler.copies.ads) <= SMALL_POLL
        if self._shared_polls_left and is_small and not afresh and self._site.answering and prober.lane.has_room:
            self._shared_polls_left -= 1
            answer = await client.ask(resource, request, prober.lane, prober.name)
            # An old session can be the cause of a quick failure, but not of a long silence.
            if not isinstance(answer, Failure) or time.monotonic() - began > self._site.settings.poll.timeout / 2:
                return answer
        answer = await client.ask(resource, request, client.lanes.polls)
        self._shared_polls_left = 0 if isinstance(answer, Failure) else random.randint(*SHARED_POLLS)
        return answer

    async def _failed(self, resource: Resource, failure: Failure) -> None:
        site, health = self._site, self._site.health
        if await self._verifier.is_to_blame(resource, failure):
            self._schedule.poll_by(0.0)  # With the next resource's credential.
            return
        if self._schedule.try_again(failure.cause):
            return
        health.poll_failed(failure)
        address = health.address
        await self._pinger.ping()
        if not health.awaits_ping and health.address == address and not self._failure_announced:
            self._failure_announced = True
            message = f"{site.name.schedd} answers a ping but failed a poll. Nothing is concluded from it."
            fields = {"cause": str(failure.cause), "reason": failure.reason}
            self._announcer.say_of_site(site.name, "poll_failed", message, **fields)
            self._schedule.poll_by(time.monotonic() + site.settings.ping.interval)
