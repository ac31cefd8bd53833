"""Makes the calls that one site's state machine asks for, and reports what comes of them. Nothing else writes to it."""

import asyncio
from collections import Counter

from gridmanager.core.credentials import Inspection
from gridmanager.core.failures import BUG, Cause, Failure
from gridmanager.core.pacing import NEVER
from gridmanager.core.site import calls
from gridmanager.core.site.calls import Call, Changed, Part, Polled, Question
from gridmanager.core.text import plural
from gridmanager.drivers.interface import Answer
from gridmanager.drivers.requests import ChangesSince, Locate, Look, Ping, Poll, Probe, Verify
from gridmanager.service.calls import turn_of
from gridmanager.service.listeners import Listener
from gridmanager.service.observe import site_views
from gridmanager.service.observe.credential_watch import CredentialWatch
from gridmanager.service.observe.health_reporter import HealthReporter
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob

SMALL_POLL = 1000  # Jobs. Up to here, a fresh child and its handshake would cost more than the reply.


class SiteLoop:
    def __init__(
        self,
        runtime: Runtime,
        site: SiteState,
        fleet: Fleet,
        mode: Mode,
        reconciler: Reconciler,
        credentials: CredentialWatch,
        listener: Listener,
    ) -> None:
        self._runtime, self._clock, self._calls = runtime, runtime.clock, runtime.calls
        self._site, self._machine, self._mode = site, site.machine, mode
        self.reconciler, self._credentials, self._listener = reconciler, credentials, listener
        self._reporter = HealthReporter(runtime, listener)
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._timer: asyncio.Handle | None = None
        self._reported: object = None
        self._waiting: list[asyncio.Event] = []  # For the refresh that is under way.
        self._fleet, self._refreshing = fleet, asyncio.Lock()
        self._jobs: dict[Part, list[TrackedJob]] | None = None  # As the first poll of a round found them.
        self._driver_states: dict[str, bytes] = {}
        self._tally: Counter[str] = Counter()
        self._polled_whole = self._is_wanted = self._stopped = False

    # What the rest of the service reports.

    def start(self) -> None:
        """All local jobs are known now. Or else one is to be submitted early, and the site is not polled yet."""
        self._is_wanted = True
        self._wake()

    def add(self, resource: Resource) -> None:
        self._machine.credentials.add(resource.credential)

    def remove(self, resource: Resource) -> None:
        self._machine.remove(resource.credential)
        self._cancel_abandoned()
        self._wake()

    def inspected(self, resource: Resource, inspection: Inspection) -> None:
        if resource.credential in self._machine.credentials:
            view = site_views.view_of(resource, inspection)
            self._machine.inspected(resource.credential, inspection, view, self._clock.now())
            self._cancel_abandoned()
            self._wake()

    def call_failed(self, resource: Resource, failure: Failure) -> None:
        self._machine.call_failed(resource.credential, failure, self._clock.now())
        self._wake()

    def saw_progress(self) -> None:
        self._machine.saw_progress(self._clock.now())

    def settings_changed(self) -> None:
        self._machine.configure(self._site.timing, self._clock.now())
        self._wake()

    async def refresh(self) -> None:
        """Returns when a poll that began after this call is done, or the site has turned out to be unreachable."""
        async with self._refreshing:
            if not self._stopped:
                self._waiting.append(done := asyncio.Event())
                self._machine.refresh(self._clock.now())
                self._cancel_abandoned()
                self._wake()
                await done.wait()
        await self.reconciler.follow_up()

    def stop(self) -> None:
        self._stopped = True
        self._wake(NEVER)
        for task in self._tasks.values():
            task.cancel()
        self._refreshed()
        self._calls.limiters.forget(self._site)

    # The loop.

    def _wake(self, at: float = 0.0) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(at, self._turn) if at < NEVER else None

    def _turn(self) -> None:
        is_early = not (self._fleet.known or self._is_wanted) or (self._mode.once and not self._waiting)
        if self._stopped or self._runtime.tasks.stopping or is_early:
            return
        machine, now = self._machine, self._clock.now()
        self._wake(now + self._site.settings.ping.interval)  # In case of a bug below.
        self._wake(machine.advance(now, has_copies=self._site.submitted > 0, may_poll=self._fleet.known))
        self._cancel_abandoned()
        for call in machine.calls:
            if call not in self._tasks:
                self._tasks[call] = self._runtime.tasks.spawn(self._perform(call))
        self._report()

    def _cancel_abandoned(self) -> None:
        for call in [call for call in self._tasks if call not in self._machine.calls]:
            self._tasks.pop(call).cancel()

    async def _perform(self, call: Call) -> None:
        try:
            result = await self._ask(call, self._site.resources[call.credential.identity])
        except Exception as error:
            self._runtime.tasks.report_bug(error)
            result = False if call.question is Question.HEARTBEAT else BUG
        del self._tasks[call]
        try:
            self._machine.apply(call, result, self._clock.now())
        finally:
            self._turn()

    async def _ask(self, call: Call, resource: Resource) -> object:
        ask, limiters, credential = self._calls.ask, self._calls.limiters, call.credential
        match call.question:
            case Question.LOCATE:
                return await ask(resource, Locate(resource.target), limiters.lookups if call.retry else limiters.pings)
            case Question.PING:
                return await self._ping(resource, call.silent)
            case Question.VERIFY:
                write = self._mode.managing or credential.identity.credential is not None
                return await ask(
                    resource, Verify(resource.target, write), limiters.pings if call.retry else limiters.checks
                )
            case Question.POLL:
                return await self._poll(resource, call)
            case Question.PROBE:
                if self.reconciler.has_newcomers:
                    return None
                return await self._calls.ask_in_shared_child(
                    resource, Probe(resource.target, self._site.submitter_names)
                )
            case Question.CHANGES:
                return await self._ask_for_changes(resource)
            case Question.HEARTBEAT:
                return await self._calls.heartbeat(resource)
            case Question.REREAD:
                await self._credentials.inspect(credential.owner, [resource])
                return None

    async def _ping(self, resource: Resource, silent: bool) -> Failure | None:
        """Only a few frozen sites get a child. The others are down once their silence has lasted as long as a call."""
        limiters, credential = self._calls.limiters, resource.credential
        if silent and not self._machine.reach.outage and not limiters.silent.has_capacity(turn_of(resource)):
            await asyncio.sleep(timeout := self._site.settings.poll.timeout)
            return Failure(Cause.TIMED_OUT, f"timed out after {timeout:g} s")
        request = Ping(resource.target, write=credential.distrusts and credential.is_usable)
        return await self._calls.ask(resource, request, limiters.silent if silent else limiters.pings)

    async def _poll(self, resource: Resource, call: Call) -> Polled | Failure:
        site, part, began = self._site, call.part, self._clock.now()
        is_whole = part.owner is None and not site.kind.view_of
        request = Poll(resource.target, site.submitter_names, self._runtime.settings().limits.reply)
        if not is_whole:
            self._jobs = site_views.jobs_by_part(site) if self._jobs is None else self._jobs
            copies, request.known = site_views.known(resource, part.view, self._jobs.get(part, []), not part.owner)
            request.known.driver_state = self._driver_states.get(part.view, b"")
            request.known.afresh = call.thorough or not request.known.copies or self.reconciler.orphans.expects_copies
            request.known.listing_may_take = None if call.thorough else site.settings.poll.timeout / 2
        question = request if part.owner is None else Look(resource.target, [*request.known.copies], request.known)
        answer = await self._ask_for_jobs(resource, question, call.fresh, site.submitted if is_whole else len(copies))
        if isinstance(answer, Failure):
            return answer
        if answer.view != part.view:
            return Failure(Cause.DENIED, "the credential has been replaced by another user's", local=True)
        if site.submitter_names != request.submitters:
            answer.asked_at = began  # It says nothing of the jobs that came while it waited for its turn.
        if answer.driver_state is not None:
            self._driver_states[part.view] = answer.driver_state
            step = f"list the jobs of {resource.identity.owner} at {site.name.schedd}"
            self._runtime.announcer.chore_done(step, answer.unlisted, "Statuses keep coming, but orphans go unseen.")
        jobs = list(site.jobs()) if is_whole else site_views.covered(copies, request.known, answer)
        matching = self.reconciler.take_poll(jobs, answer, part)
        self._tally.update(jobs=len(answer.ads), changed=len(matching.changed), missing=len(matching.suspects))
        self._polled_whole = is_whole
        return Polled(answer.asked_at, self._clock.wall(), matching.ads, answer.cursor)

    async def _ask_for_jobs(self, resource: Resource, request: Poll | Look, fresh: bool, jobs: int) -> Answer | Failure:
        began, child = self._clock.now(), self._calls.limiters.shared_child(resource)
        is_large = self._machine.schedule.is_large = self._site.submitted > SMALL_POLL
        if not fresh and not is_large and child.limiter.has_capacity(turn_of(resource)):
            answer = await self._calls.ask_in_shared_child(resource, request)
            # An old session can be the cause of a quick failure, but not of a long silence, nor of our own trouble.
            waited = self._clock.now() - began > self._site.settings.poll.timeout / 2
            if not isinstance(answer, Failure) or waited or (answer.local and answer.cause is Cause.TIMED_OUT):
                return answer
        return await self._calls.ask(resource, request, self._calls.limiters.for_poll(jobs))

    async def _ask_for_changes(self, resource: Resource) -> Changed | Failure:
        copies, limit = self._machine.copies, self._runtime.settings().limits.reply
        request = ChangesSince(resource.target, self._site.submitter_names, copies.cursor or 0, limit)
        if isinstance(answer := await self._calls.ask_in_shared_child(resource, request), Failure):
            return answer
        if answer is None:
            return Changed([])
        self.reconciler.take_changes(answer, copies.ads)
        return Changed(answer.ads, answer.cursor, incomplete=self.reconciler.has_newcomers)

    # What comes of it.

    def _report(self) -> None:
        site, reach = self._site, self._machine.reach
        if self._reported != (state := (reach.address, reach.reached, reach.outage, reach.poll_failure)):
            self._reported = state
            self._reporter.review_site(site)
        notices, self._machine.notices = self._machine.notices, []
        for notice in notices:
            match notice:
                case calls.Verified(credential):
                    if resource := site.resources.get(credential.identity):
                        self._reporter.review(resource)
                case calls.PollFails():
                    self._reporter.poll_fails(site, notice)
                case calls.PollEnded():
                    self._poll_ended(notice)
                case calls.Refreshed():
                    self._refreshed()

    def _poll_ended(self, ended: calls.PollEnded) -> None:
        site, tally, self._tally, self._jobs = self._site, self._tally, Counter(), None
        if not ended.failure:
            views = {view for view in self._machine.credentials.views if site.reader(view)}
            self._driver_states = {
                view: driver_state for view, driver_state in self._driver_states.items() if view in views
            }
            self.reconciler.poll_ended(None if self._polled_whole else ended.stale_before, views)
            self._runtime.announcer.say_of_site(
                site.name,
                "poll",
                f"Polled {site.name.schedd}: {plural(tally['jobs'], 'job')}.",
                resources=len(site.resources),
                **{name: tally[name] for name in ("jobs", "changed", "missing")},
                seconds=round(self._clock.now() - ended.asked_at, 3),
            )
        self._listener.site_polled(site, ended.failure)

    def _refreshed(self) -> None:
        while self._waiting:
            self._waiting.pop().set()
