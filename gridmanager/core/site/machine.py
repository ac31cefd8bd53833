"""One site's state machine. It does no I/O and reads no clock: `advance` starts the calls that are due, `calls` are
those under way, and `apply` takes the result of one.

Work that takes several calls is a generator, which yields each call and is sent its result.
"""

import zlib
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gridmanager.core.credentials import Inspection
from gridmanager.core.failures import Cause, Failure, is_outage
from gridmanager.core.fairness import FairQueue
from gridmanager.core.pacing import NEVER
from gridmanager.core.site import calls
from gridmanager.core.site.calls import Call, Changed, Notice, Part, Polled, Question
from gridmanager.core.site.copies import KnownCopies
from gridmanager.core.site.credentials import Credential, Credentials
from gridmanager.core.site.reachability import Reachability, likeliest_cause
from gridmanager.core.site.schedule import PollSchedule
from gridmanager.core.site.silence import OVERDUE, Silence

T = TypeVar("T")
Work: TypeAlias = Generator[Call, Any, T]

POLLS_AT_ONCE = (3, 4)  # For one owner, and for all.
FRESH_EVERY = 5  # Polls. Only a new security session shows that the site still takes the credential.


class Timing(NamedTuple):
    poll: float
    probe: float | None  # None also for a site that can't be probed.
    ping: float
    longest_ping: float


@dataclass
class _Round:
    """One poll of each view."""

    began_at: float
    fresh: bool
    thorough: bool = False
    asked_at: float = NEVER
    answered_at: float | None = None
    narrowed: bool = False
    last_failure: Failure | None = None  # Even if a credential or an outage explains it.
    failures: dict[Part, Failure] = field(default_factory=dict)


class SiteMachine:
    """`directory` is what gives the site's address, if it needs one, and `address` the last that it gave."""

    def __init__(
        self,
        key: str,
        timing: Timing,
        directory: str | None = None,
        address: str | None = None,
        heartbeats: bool = False,
    ) -> None:
        self.reach = Reachability(address if directory else "")
        self.credentials, self.copies = Credentials(), KnownCopies()
        self.schedule = PollSchedule(key, timing.poll, timing.probe)
        self.calls: dict[Call, Work[None]] = {}
        self.notices: list[Notice] = []  # For the loop to take.
        self.failing: dict[Part, Failure] = {}  # While other parts are answered.
        self._timing, self._directory, self._heartbeats = timing, directory, heartbeats
        self._silence, self._may_cut_off = Silence(), True
        self._parts: FairQueue[Part] = FairQueue(*POLLS_AT_ONCE)
        self._round: _Round | None = None
        self._rounds, self._last_round_at = zlib.crc32(key.encode()), -NEVER
        self._ping: Work[None] | None = None
        self._probe: Work[None] | None = None
        self._failed_owners: set[str] = set()  # Since the site last answered.
        self._last_answer = "", -NEVER  # To whom, and when.
        self._unexplained: Failure | None = None  # Of the last poll, until a ping has shown whether the site is up.
        self._has_new_view = self._reported = False
        self._awaited: dict[Credential | Part, str] | None = None  # By a refresh, with the owner of each.
        self._now = 0.0

    @property
    def answering(self) -> bool:
        """Whether the last poll worked, and another can be made."""
        return not (self.reach.poll_failure or self.reach.outage) and self.credentials.reader() is not None

    # What the rest of the service reports.

    def configure(self, timing: Timing, now: float) -> None:
        """The settings have been reloaded. HTCondor's may now let through what was refused."""
        self._timing = timing
        if self.reach.awaits_ping and not self.reach.outage:
            self.reach.ping_at = min(self.reach.ping_at, now)
        for credential in [each for each in self.credentials if each.refusal]:
            credential.again_at = now
            self._changed(credential)
        self.schedule.configure(timing.poll, timing.probe, now)
        self.schedule.plan_probe(now)

    def inspected(self, credential: Credential, inspection: Inspection, view: str | None, now: float) -> None:
        self._has_new_view |= view is not None and view not in self.credentials.views
        credential.replace(inspection, view, now)
        self._changed(credential)
        is_second_owner = len(self._failed_owners) == 1 and credential.owner not in self._failed_owners
        if is_second_owner and self.reach.awaits_ping and credential.is_usable:  # The first may be to blame.
            theirs = [work for call, work in self.calls.items() if call.credential.owner in self._failed_owners]
            if self._ping in theirs:
                self._abandon([self._ping])
            self.reach.ping_at = now

    def remove(self, credential: Credential) -> None:
        self._abandon([work for call, work in self.calls.items() if call.credential is credential])
        self.credentials.remove(credential)
        self._tried(credential)

    def call_failed(self, credential: Credential, failure: Failure, now: float) -> None:
        """A call that the machine did not ask for. It checks whichever may be to blame."""
        if failure.cause in (Cause.DENIED, Cause.UNTRUSTED) and credential in self.credentials:
            was_only_reading = credential.refusal is not None or not credential.is_usable
            credential.reads_refused |= was_only_reading and failure.cause is Cause.DENIED
            credential.again_at = now
            self._changed(credential)
        self.reach.call_failed()

    def saw_progress(self, now: float) -> None:
        self.reach.progress_at = now

    def refresh(self, now: float) -> None:
        """Begins a whole new attempt to get an answer, with no back-off. `Refreshed` reports its end."""
        self._now = now
        self._abandon([self._ping, *self._asking(Question.POLL)])
        if self.reach.outage or self.reach.awaits_ping:
            self.reach.ping_at = 0.0
        self.schedule.poll_by(0.0)
        self.credentials.queue_due(until=NEVER)
        self._awaited = {each: each.owner for each in self.credentials.to_verify}

    # The loop's side.

    def apply(self, call: Call, result: object, now: float) -> None:
        self._now = now
        work = self.calls.pop(call)
        if call.question.asks_site:
            if isinstance(result, Failure):
                self._failed_owners.add(call.credential.owner)
            else:
                self._site_answered(call.credential)
        self._resume(work, result)

    def advance(self, now: float, has_copies: bool = True, may_poll: bool = True) -> float:
        """Returns when it is to be called again, if nothing happens before."""
        self._now, reach = now, self.reach
        self._cut_off_if_silent()
        if self._round and not self._parts:
            self._end_round()
        if not (may_poll or reach.reached or reach.awaits_ping):
            reach.ping_at = now  # The first poll would have shown that it is up.
        if not self._ping and now >= reach.ping_at and (credential := self.credentials.for_ping()):
            self._resume(work := self._find_out_if_up(credential))
            self._ping = work
        if reach.awaits_ping:
            due = [reach.ping_at]
        else:
            self._start_verifications()
            if may_poll:
                self._start_polls()
                self._start_probe(has_copies)
            due = [self.credentials.next_due_at, self.schedule.poll_at, self.schedule.probe_at]
        if self._awaited is not None and not self._ping and (reach.awaits_ping or not self._awaited):
            self._awaited = None
            self.notices.append(calls.Refreshed())
            return now
        self._start_heartbeat()
        due += [self._silence.due_at, self._silence.begins_at, *(call.overdue_at for call in self.calls)]
        return min((each for each in due if each > now), default=NEVER)

    def _resume(self, work: Work[None], result: object = None) -> None:
        try:
            call = work.send(result)
        except StopIteration:
            return
        asks_site = call.question.asks_site
        call.overdue_at = self._now + OVERDUE if asks_site else NEVER
        call.may_be_cut_off = asks_site and self._may_cut_off and call.question is not Question.PING
        self.calls[call] = work

    def _abandon(self, works: list[Work[None] | None]) -> None:
        for call in [call for call, work in self.calls.items() if work in works]:
            self.calls.pop(call).close()

    def _changed(self, credential: Credential) -> None:
        if credential in self.credentials:
            self.credentials.changed(credential)
            self.notices.append(calls.Verified(credential))

    def _tried(self, item: Credential | Part, failure: Failure | None = None) -> None:
        """After one time-out, a refresh waits for nothing else of that owner."""
        if self._awaited and (owner := self._awaited.pop(item, None)) and failure and failure.cause is Cause.TIMED_OUT:
            self._awaited = {each: whose for each, whose in self._awaited.items() if whose != owner}

    # Silence. A call that hangs holds a child, and sites freeze by the dozen.

    def _site_answered(self, credential: Credential) -> None:
        self._failed_owners.clear()
        self._last_answer = credential.owner, self._now
        self.credentials.acquit(credential.owner)
        if self._silence.call_answered(self._now):
            self._abandon(self._asking(Question.HEARTBEAT))

    def _asking(self, *questions: Question) -> list[Work[None] | None]:
        return [work for call, work in self.calls.items() if call.question in questions]

    @property
    def _is_silent(self) -> bool:
        return self._now >= self._silence.begins_at

    def _cut_off_if_silent(self) -> None:
        """A ping takes the place of the calls. Their next try runs to its end: they may be what keeps the site busy."""
        if self._is_silent and (hung := [work for call, work in self.calls.items() if call.may_be_cut_off]):
            self._abandon([*hung])
            self._may_cut_off = False
            self.reach.call_failed()

    def _start_heartbeat(self) -> None:
        for call in self.calls:
            if self._now >= call.overdue_at:
                call.overdue_at = NEVER
                self._silence.send_by(self._now)
        if self._heartbeats and self._now >= self._silence.due_at and (credential := self.credentials.for_ping()):
            self._resume(self._heartbeat(credential))

    def _heartbeat(self, credential: Credential) -> Work[None]:
        silence = self._silence
        silence.sent(self._now)
        try:
            answered = yield Call(Question.HEARTBEAT, credential)
        except GeneratorExit:
            silence.sent_at = NEVER
            raise
        is_back = silence.ended(answered, self._now)
        if (is_back and self.reach.showed_life(self._now)) or any(call.silent for call in self.calls):
            self._abandon([self._ping])  # It may be waiting for its turn, or for a directory that hangs.
        if self.reach.outage and not answered:
            silence.send_by(self._now + self._timing.ping)

    # Reachability.

    def _find_out_if_up(self, credential: Credential) -> Work[None]:
        """One owner's failure is no outage, if there is another to try: it may be that owner's doing."""
        reach = self.reach
        was_down, old_address = reach.outage is not None, reach.address
        try:
            while (failure := (yield from self._reach(credential))) and not self._is_silent:
                self._failed_owners.add(credential.owner)
                self.credentials.suspect(credential, self._now)
                if not was_down and (yield from self._has_gone_bad(credential, failure)):
                    return
                other = self.credentials.for_ping()
                if _is_refusal(failure) or not other or len(self._failed_owners) > 1 or other.owner == credential.owner:
                    break
                self._verify_soon(credential)
                credential = other
        finally:
            self._ping = None
        unexplained, self._unexplained = self._unexplained, None
        if failure:
            self._ping_failed(credential, failure)
            return
        if credential.distrusts:
            credential.distrusts = False
            self._changed(credential)
        reach.ping_answered()
        if was_down or reach.address != old_address:
            self.schedule.poll_by(0.0)
        elif unexplained and not self._reported:
            self._reported = True
            self.notices.append(calls.PollFails(unexplained))
            self.schedule.poll_by(self._now + self._timing.ping)

    def _reach(self, credential: Credential) -> Work[Failure | None]:
        """Tries the address that worked before the directory, which may be down while the site is up."""
        reach, asked_at, failure = self.reach, self._now, None
        if reach.address is not None and not (failure := (yield from self._ping_once(credential))):
            return None
        found = None
        if self._directory:
            found = yield Call(Question.LOCATE, credential, retry=failure is not None and not _is_refusal(failure))
            if not isinstance(found, Failure) and found != reach.address:
                self._move_to(found)
                failure = yield from self._ping_once(credential)
        # A site that refuses the credential is alive, since its directory knows of no other address.
        if failure and (_is_refusal(failure) or reach.is_only_busy(failure, asked_at)):
            return None
        return likeliest_cause(failure, found, self._directory or "") if isinstance(found, Failure) else failure

    def _ping_once(self, credential: Credential) -> Work[Failure | None]:
        failure: Failure | None = yield Call(Question.PING, credential, silent=self._is_silent)
        return failure

    def _move_to(self, address: str) -> None:
        self._abandon([*self.calls.values()])
        self.reach.address, self._silence = address, Silence()

    def _ping_failed(self, credential: Credential, failure: Failure) -> None:
        reach, timing, now = self.reach, self._timing, self._now
        jitter = zlib.crc32(f"{self.schedule.key} {reach.failed_pings}".encode()) / 2**32
        reach.ping_failed(failure, now, timing.ping, timing.longest_ping, jitter)
        if _is_refusal(failure):  # By the directory, which may take another credential.
            credential.refuse(failure.reason, now, timing.ping, timing.ping)
            credential.reads_refused, credential.distrusts = True, False
            self._changed(credential)
            if self.credentials.reader():
                reach.call_failed()
        elif reach.outage:
            self._abandon([work for call, work in self.calls.items() if call.question is not Question.HEARTBEAT])
            self._parts.clear_waiting()
            if self._round:
                self._round.last_failure = failure
                self._end_round()
            # It may be back before a heartbeat has had time to go unanswered.
            self._silence.away |= reach.failed_pings == 1 and failure.cause in (Cause.TIMED_OUT, Cause.REFUSED)
            if reach.address is not None:
                self._silence.send_by(now)

    # Credentials. A poll uses one, and a good poll doesn't prove that even that one could submit.

    def _start_verifications(self) -> None:
        self.credentials.queue_due(self._now)
        while credential := self.credentials.to_verify.take():
            self._resume(self._verify(credential))

    def _verify_soon(self, credential: Credential) -> None:
        credential.again_at = self._now
        self._changed(credential)

    def _verify(self, credential: Credential) -> Work[None]:
        failure = None
        try:
            if credential.inspection and credential.due_at < NEVER:
                fingerprint, asked_at = credential.inspection.fingerprint, self._now
                result = yield Call(Question.VERIFY, credential)
                if isinstance(result, Failure):
                    failure = result
                    if failure.cause is not Cause.DENIED or not (yield from self._is_refused(credential, failure)):
                        self._unverified(credential, failure, asked_at)
                elif result == credential.view:
                    credential.accept(fingerprint, result)
                else:  # The file has been replaced by another user's since it was inspected.
                    credential.again_at = self._now + self._timing.ping
                    yield Call(Question.REREAD, credential)
            self._tried(credential, failure)
        finally:
            self.credentials.to_verify.remove(credential.owner, credential)
            self._changed(credential)

    def _unverified(self, credential: Credential, failure: Failure, asked_at: float) -> None:
        """It is the credential's trouble if it keeps failing while the site answers other owners."""
        answered_to, answered_at = self._last_answer
        failing_since = asked_at if credential.failed_at == -NEVER else credential.failed_at
        credential.distrusts = failure.cause is Cause.UNTRUSTED
        self.credentials.suspect(credential, self._now)
        if credential.trouble or (answered_at > failing_since and answered_to != credential.owner):
            credential.back_off(self._now, self._timing.ping, self._timing.longest_ping)
            if credential.failures > 1:
                self.notices += [] if credential.trouble else [calls.PollFails(failure, credential=credential)]
                credential.trouble = failure
                return
        credential.again_at = self._now + self._timing.ping
        if not failure.local:
            self.reach.call_failed()

    def _is_refused(self, credential: Credential, failure: Failure) -> Work[bool]:
        """Whether the refusal stands. A token caught mid-rewrite and a dying site look the same at first."""
        if failure.local or not credential.refusal:
            yield Call(Question.REREAD, credential)
            if not credential.is_usable:
                return True
            again = yield Call(Question.VERIFY, credential, retry=True)
            if not isinstance(again, Failure) or again.cause is not Cause.DENIED:
                return False
            # Here, a file can be bad for a moment. An owner whom we can't serve stays so.
            if again.local and credential.identity.credential:
                return False
            failure = again
        credential.refuse(failure.reason, self._now, self._timing.ping, self._timing.longest_ping, not failure.local)
        self.credentials.suspect(credential, self._now)
        return True

    def _has_gone_bad(self, credential: Credential, failure: Failure) -> Work[bool]:
        """A call may hang on a file that has changed since it was inspected."""
        if is_outage(failure) or not (credential.identity.credential and credential.is_usable):
            return False
        yield Call(Question.REREAD, credential)
        return not credential.is_usable

    # Polls.

    def _start_polls(self) -> None:
        if self._has_new_view and not self._round:
            self.schedule.poll_by(max(self._now, self._last_round_at + self._timing.ping))
        if self._now >= self.schedule.poll_at and self.credentials.reader():
            self._begin_round()
        while self._round and (part := self._parts.take()):
            self._resume(self._poll(part))
        if self._round and not self._parts:
            self._end_round()

    def _begin_round(self) -> None:
        """A view that hangs is left out, so the others are polled on time. A probe must not delay them either."""
        self._abandon([self._probe])
        is_asked_for = self._awaited is not None and self.schedule.early_at == 0
        if self._round and self._round.answered_at is not None:
            self._end_round()
        if self._round is None:
            self._rounds, self._has_new_view = self._rounds + 1, False
            is_routine = self.answering and self.reach.polled_at is not None and self._rounds % FRESH_EVERY > 0
            self._round = _Round(self._now, fresh=not is_routine)
        if is_asked_for:
            self._round.fresh = self._round.thorough = True
        self.schedule.polled(self._now, self._now)
        for view in self.credentials.views:
            if reader := self.credentials.reader(view):
                self._queue(reader.owner, Part(view), is_asked_for)
            if len(owners := self.credentials.owners(view)) > 1:  # Another's credential may make that poll.
                for owner in (each for each in owners if not self.credentials.is_held_by(each, view)):
                    self._queue(owner, Part(view, owner), is_asked_for)

    def _queue(self, owner: str, part: Part, is_awaited: bool) -> None:
        self._parts.add(owner, part)
        if is_awaited and self._awaited is not None:
            self._awaited[part] = owner

    def _poll(self, part: Part) -> Work[None]:
        try:
            failure = yield from self._poll_until_sure(part)
        except GeneratorExit:
            self._parts.remove("", part)
            self._parts.add("", part)
            raise
        self._parts.remove("", part)
        if failure and self._round:
            self._round.failures[part] = failure
            if part.owner is None and self._may_be_too_much(part, failure):
                self._round.narrowed = True
                for owner in self.credentials.owners(part.view):
                    self._queue(owner, Part(part.view, owner), part in (self._awaited or ()))
        self._tried(part, failure)

    def _may_be_too_much(self, part: Part, failure: Failure) -> bool:
        """Whether one owner's copies may have made the reply too large or too slow, at a site that is up."""
        is_slow = failure.cause is Cause.TIMED_OUT and (self._reported or part in self.failing)
        is_shared = self.credentials.is_shared and (not part.view or len(self.credentials.owners(part.view)) > 1)
        return is_shared and (is_slow or failure.cause in (Cause.TOO_LARGE, Cause.CRASHED))

    def _poll_until_sure(self, part: Part) -> Work[Failure | None]:
        """Returns a failure that no credential explains."""
        retried = False
        while self._round and (reader := self.credentials.reader_for(*part)):
            result = yield Call(Question.POLL, reader, part, self._round.fresh or retried, self._round.thorough)
            if isinstance(result, Polled):
                self._polled(part, result)
                break
            failure: Failure = result
            self._round.last_failure = failure
            if failure.cause is Cause.DENIED:
                reader.reads_refused = is_to_blame = yield from self._is_refused(reader, failure)
                self._changed(reader)
                if is_to_blame:
                    continue
            if not retried and self._try_another(reader, part):
                retried = True
            elif failure.cause is Cause.DENIED or not (yield from self._has_gone_bad(reader, failure)):
                # A token may have been caught mid-rewrite, or a child killed.
                if retried or failure.cause not in (Cause.DENIED, Cause.CRASHED):
                    return failure
                retried = True
        return None

    def _try_another(self, reader: Credential, part: Part) -> bool:
        """Returns whether another owner can make the poll. Both this credential and the site are checked meanwhile."""
        self.credentials.suspect(reader, self._now)
        if not (other := self.credentials.reader_for(*part)) or other.owner == reader.owner:
            return False
        self._verify_soon(reader)
        self.reach.call_failed()
        return True

    def _polled(self, part: Part, result: Polled) -> None:
        assert self._round is not None
        self._round.answered_at, self._may_cut_off = self._now, True
        self._round.asked_at = min(self._round.asked_at, result.asked_at)
        self._reported, self._unexplained = False, None
        self.failing.pop(part, None)
        self.reach.poll_answered(result.asked_at, result.wall)
        if part == Part():
            self.copies.take_poll(result.ads, result.cursor)

    def _end_round(self) -> None:
        assert self._round is not None
        ended, self._round, stragglers = self._round, None, bool(self._parts)
        answered, failure = ended.answered_at is not None, next(iter(ended.failures.values()), None)
        if answered:
            new = [part for part in ended.failures if part not in self.failing]
            self.notices += [calls.PollFails(ended.failures[part], part) for part in new]
            self.failing = {**(self.failing if stragglers else {}), **ended.failures}
        elif failure:
            self.reach.poll_failure = self._unexplained = failure
            self.reach.call_failed()
        stale_before = self._last_round_at if stragglers else ended.began_at
        if answered or (failure := failure or ended.last_failure):
            self.notices.append(calls.PollEnded(ended.asked_at, stale_before, None if answered else failure))
        self._last_round_at = ended.began_at
        self.schedule.polled(ended.began_at, ended.answered_at or self._now)
        if answered and not ended.narrowed:
            self.schedule.plan_probe(self._now)

    # Probes: the site's counts while it is quiet, and its changes when they move.

    def _start_probe(self, has_copies: bool) -> None:
        if self._probe or self._round or self._now < self.schedule.probe_at:
            return
        if has_copies and self.answering and self.reach.polled_at is not None and (reader := self.credentials.reader()):
            self._resume(work := self._get_news(reader))
            self._probe = work if work in self.calls.values() else None
        else:
            self.schedule.plan_probe(self._now)

    def _get_news(self, reader: Credential) -> Work[None]:
        """What the changes don't explain, such as a job that has gone, brings the poll forward."""
        copies, schedule = self.copies, self.schedule
        try:
            counts = None if copies.changing else (yield Call(Question.PROBE, reader))
            result = counts
            if isinstance(counts, list) and not copies.take_counts(counts):
                schedule.all_quiet()
            elif not isinstance(counts, Failure):
                result = Changed([]) if copies.cursor is None else (yield Call(Question.CHANGES, reader))
            if isinstance(result, Failure):
                self._try_another(reader, Part())
                self.reach.call_failed()
                schedule.probe_failed()
            elif isinstance(result, Changed):
                copies.take_changes(result.ads, result.cursor)
                if result.incomplete or (counts is not None and not copies.adds_up()):
                    schedule.bring_forward()
        finally:
            self._probe = None
            schedule.plan_probe(self._now)


def _is_refusal(failure: Failure) -> bool:
    return failure.cause is Cause.DENIED and not failure.local
