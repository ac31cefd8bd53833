"""What became of each attempt at a job, counted once however often the job is looked at.

An attempt is one copy at one site. A job's `Tally` says what has been counted of its latest attempt, and is stored
together with the counts, so a restart is only another look.
"""

import re
import zlib
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from gridmanager.core.jobs import AWAITS_INPUT, ENDED, OUR_HOLD, STARTED, LocalJob, RemoteAd, Status
from gridmanager.core.redaction import redacted

LONG_RUN = 3600.0  # Seconds. With no `short_run`, a job that is killed after this long has had its turn.
LONGEST_REASON = 160
DENIAL = "the site denies having it"

Count: TypeAlias = Literal["submitted", "succeeded", "failed", "held", "missing", "removed"]

# Hold codes that the access point gives too: condor_hold, the job's or the system's policy, and submission on hold.
_MAYBE_OURS = frozenset({None, 0, 1, 3, 5, 15, AWAITS_INPUT, 26, 27, 46, 47})
_CARRIED_BY_STOCK = "by gridmanager"
_TIME_LIMIT = re.compile(
    r"wall[ _-]?(clock|time)|time[ _-]?limit|(?<!container )run[ _-]?time\b(?! error)|allowed \w+ duration"
    r"|\) Job timeout|job killed: (wall|cput)",  # An ARC CE's words, with Slurm and with HTCondor or PBS behind it.
    re.IGNORECASE,
)
_REFUSED = "refused"  # In the place of a GridJobId.
_SITE_POLICY = "SYSTEM_PERIODIC_REMOVE"
_KILL_SIGNALS = frozenset({9, 15, 24})  # KILL, TERM and XCPU. A shell exits with 128 more, and an ARC CE adds 256.
_PARTICULARS = re.compile(r"slot[\d_]+@[\w.-]*\w|<[^<> ]+>|\b\d+(?:\.\d+)+\b|(?<=[/_a-z])\d+\b|\d{4,}")


class Evidence(Enum):
    """What an outcome says of the site. The values index a verdict's counts."""

    SUCCEEDED = 0
    RAN = 1  # The site gave the job its time, and the end is not known or was routine.
    FAILED = 2
    HELD = 3


class Usage(msgspec.Struct, frozen=True, array_like=True):
    """From the job's attributes. Times are in seconds, and 0 where the job lacks them."""

    cores: int = 1
    wall: float = 0.0
    cpu: float = 0.0
    queued: int = 0
    started: int = 0
    reason: str = ""  # What its site said of its end.


class Account(NamedTuple):
    local: LocalJob
    usage: Usage
    group: str | None


@dataclass(slots=True)
class Outcome:
    """`unbilled` is the time that an attempt was seen to run, where its `Usage` is still to be read.

    `seconds` is how long it ran. It has `exited` if it ended by itself after a time that is known.
    """

    time: float
    count: Count | None = None
    evidence: Evidence | None = None
    reason: str | None = None
    started: bool = False
    wait: float | None = None
    core_seconds: float = 0.0
    cpu_seconds: float = 0.0
    unbilled: float | None = None
    seconds: float = 0.0
    exited: bool = False


class Sighting(NamedTuple):
    """A look at a job. `loss` is what is known of a copy that its site no longer has. An ended job needs `usage`.

    A copy that is `denied` may yet return, so it counts as lost only once the job gives it up. A `refusal` is what
    the site said of a job that it did not take, and that is held for that.
    """

    local: LocalJob
    ad: RemoteAd | None = None
    loss: str | None = None
    usage: Usage | None = None
    exit_code: int | None = None
    denied: bool = False
    refusal: str | None = None


SUBMITTED, BEGUN, RUNNING, PROVEN, HELD, LOST, EXITED, PARTED, OVER, DENIED = (1 << bit for bit in range(10))


class Tally(NamedTuple):
    """`since` is when the attempt was submitted, or last began to run. While it is `DENIED`, it is the time since."""

    copy: int = 0
    since: int = 0
    flags: int = 0

    @property
    def running_since(self) -> int:
        return self.since if self.flags & (RUNNING | DENIED) == RUNNING else 0

    def packed(self) -> int:
        """In 60 bits, which Python holds in 32 bytes, and one more for `DENIED`. This is a stored format."""
        return self.flags >> 9 << 60 | self.copy << 41 | self.since << 9 | self.flags & 511

    @classmethod
    def unpacked(cls, number: int) -> "Tally":
        return cls(number >> 41 & (1 << 19) - 1, number >> 9 & (1 << 32) - 1, number >> 60 << 9 | number & 511)


def generic(reason: str) -> str:
    """A reason less its secrets, job ids, slots and addresses, so that like ones are counted together."""
    return _PARTICULARS.sub("#", redacted(reason))[:LONGEST_REASON]


def advance(tally: Tally, seen: Sighting, now: float, short_run: float | None) -> tuple[Tally, list[Outcome]]:
    """The outcomes that the tally doesn't cover yet, dated `now`, and the tally that does."""
    if tally.flags & OVER:
        return tally, []
    attempt = _Attempt(*tally, now, short_run)
    attempt.take(seen)
    return Tally(attempt.copy, attempt.since, attempt.flags), attempt.outcomes


def prove(tally: Tally, now: float, long_enough: float) -> tuple[Tally, list[Outcome]]:
    """A pilot may run for days, and a site can't wait that long to be cleared."""
    if tally.flags & (RUNNING | PROVEN | DENIED) == RUNNING and now - tally.since >= long_enough:
        return tally._replace(flags=tally.flags | PROVEN), [Outcome(now, evidence=Evidence.RAN)]
    return tally, []


def bill(outcome: Outcome, usage: Usage) -> Outcome:
    """The usage of an attempt that the job outlived, unless the next has overwritten it."""
    own = usage.started <= outcome.time
    seconds = max(outcome.unbilled or 0.0, usage.wall if own else 0.0)
    return Outcome(outcome.time, core_seconds=usage.cores * seconds, cpu_seconds=usage.cpu if own else 0.0)


def site_hold(local: LocalJob, ad: RemoteAd | None) -> str | None:
    """The reason, if the site has held the job. A user's own hold is carried there, and looks much the same."""
    if ad and ad.hold and ad.hold_reason:
        carried = ad.hold == OUR_HOLD or ad.hold_reason.startswith(_CARRIED_BY_STOCK)
        return None if carried or ad.never_started else ad.hold_reason
    if local.status is local.grid_status is Status.HELD and local.hold_code not in _MAYBE_OURS:
        return local.hold_reason
    return None


def may_be_held_here(local: LocalJob) -> bool:
    return local.status is Status.HELD and local.hold_code in _MAYBE_OURS


def is_time_limit(reason: str) -> bool:
    return bool(_TIME_LIMIT.search(reason))


def _number_of(copy: str | None) -> int:
    return zlib.crc32(copy.encode(errors="replace")) % 0x7FFFF + 1 if copy else 0


@dataclass(slots=True)
class _Attempt:
    copy: int
    since: int
    flags: int
    now: float
    short_run: float | None
    outcomes: list[Outcome] = field(default_factory=list)

    def take(self, seen: Sighting) -> None:
        local, ended = seen.local, seen.local.status in ENDED
        if ended and seen.usage is None:
            return
        copy = _number_of(_REFUSED if seen.refusal else local.grid_job_id)
        if self.flags & DENIED:
            is_back = local.status is Status.COMPLETED or (copy == self.copy and not ended and seen.ad is not None)
            if not is_back and copy == self.copy and not ended:
                return
            self._toggle_denial()
            if not is_back:
                self._lose(f"lost: {DENIAL}")
        if copy and copy != self.copy:
            self._part(seen)
            self.copy, self.since, self.flags = copy, 0, 0
        if seen.refusal:
            self._refuse(seen.refusal)
            return
        if self.copy == _number_of(_REFUSED) and self.flags == HELD | PARTED:
            self.copy = 0  # The next refusal is another.
        if seen.loss is not None:
            self._lose(seen.loss)
        if not copy and not ended:  # The stock gridmanager clears the GridJobId of a job that ends.
            self._part(seen)
        if seen.usage and ended:
            self._end(local, seen.usage)
        elif seen.denied:
            self._submit()
            self._toggle_denial()
        elif copy and seen.loss is None and not self.flags & PARTED:
            self._follow(local, seen.ad)

    def _refuse(self, said: str) -> None:
        if self._first(HELD):
            self.flags |= PARTED
            self.outcomes.append(Outcome(self.now, "held", Evidence.HELD, generic(f"refused: {said}")))

    def _toggle_denial(self) -> None:
        """The attempt's clock stands still meanwhile."""
        self.flags ^= DENIED
        self.since = self.since and max(int(self.now) - self.since, 1)

    def _first(self, flag: int) -> bool:
        fresh = not self.flags & flag
        self.flags |= flag
        return fresh

    def _stop(self) -> float:
        """How long the run that now ends has lasted."""
        run = max(self.now - self.since, 0.0) if self.flags & RUNNING else 0.0
        self.flags &= ~RUNNING
        return run

    def _submit(self) -> None:
        if self._first(SUBMITTED):
            self.outcomes.append(Outcome(self.now, "submitted"))

    def _begin(self, at: float) -> None:
        if self._first(BEGUN):
            wait = max(at - self.since, 0.0) if self.since else None
            self.outcomes.append(Outcome(min(at, self.now), started=True, wait=wait))

    def _follow(self, local: LocalJob, ad: RemoteAd | None) -> None:
        status = ad.status if ad else local.grid_status
        hold = site_hold(local, ad)
        if (ad and ad.never_started) or status is None or (status is Status.HELD and not hold):
            self._stop()
            return
        if not self.flags & SUBMITTED and status is Status.IDLE:
            self.since = int(self.now)
        self._submit()
        if status in STARTED:
            if not self.flags & RUNNING:
                # The site's clock may be off, so its word counts only between what we saw ourselves.
                at = min(max(ad.entered if ad else local.entered, self.since), self.now) or self.now
                self._begin(at)
                self.since, self.flags = int(at), self.flags | RUNNING
        elif status is Status.COMPLETED:
            # Some sites show a copy that we have cancelled as one that has ended.
            self.flags |= 0 if local.intent and local.intent.kind in ("move", "stop") else EXITED
        elif status is not Status.REMOVED:
            run = self._stop()
            if hold and self._first(HELD):
                evidence = Evidence.RAN if self._is_routine(hold, run) else Evidence.HELD
                self.outcomes.append(Outcome(self.now, "held", evidence, generic(hold), seconds=run))

    def _is_routine(self, reason: str, run: float) -> bool:
        """Whether the site only ended a job whose time was up."""
        if not self.flags & BEGUN and self.since and self.now - self.since < LONG_RUN:
            return False  # It was refused for the time that it asks for. Later on, it may have run unseen.
        if self.short_run:
            return run >= self.short_run and bool(_TIME_LIMIT.search(reason) or _SITE_POLICY in reason)
        return bool(_TIME_LIMIT.search(reason) or (run and _SITE_POLICY in reason))

    def _lose(self, missing_reason: str) -> None:
        if not self._first(LOST):
            return
        self._submit()
        run = self._stop()
        outcome = Outcome(
            self.now, "missing", Evidence.FAILED, generic(missing_reason), unbilled=run or None, seconds=run
        )
        if self._is_routine(missing_reason, run) or (
            run >= (self.short_run or LONG_RUN) and "removed" in missing_reason
        ):
            outcome.count, outcome.evidence = None, Evidence.RAN
        if self.flags & HELD and not run:
            outcome.evidence = None  # A site clears out what it has held, which has counted against it already.
        self.outcomes.append(outcome)

    def _part(self, seen: Sighting) -> None:
        """The job outlives its copy: it was lost or moved, or its exit policy asks for another run or a hold."""
        if not self.copy or not self._first(PARTED) or self.flags & LOST:
            return
        local, run = seen.local, self._stop()
        fresh = local.status not in ENDED and local.grid_status is not Status.COMPLETED
        code, signal = (local.exit_code, local.exit_signal) if fresh or not local.grid_job_id else (None, None)
        code = code if seen.exit_code is None else seen.exit_code
        if local.status is Status.HELD and local.failed_at_site and (reason := local.hold_reason):
            self._submit()
            self.outcomes.append(outcome := self._failure(reason, run))
            outcome.unbilled = run
        elif self.flags & EXITED or code is not None or signal is not None:
            self._submit()
            self._begin(self.now)
            self.outcomes.append(outcome := self._exit(code, signal, run or None))
            outcome.unbilled = run
        elif run:
            self.outcomes.append(Outcome(self.now, unbilled=run))

    def _end(self, local: LocalJob, usage: Usage) -> None:
        completed = local.status is Status.COMPLETED
        if completed and self.flags & PARTED:
            self.since = self.flags = 0  # A whole attempt has come and gone unseen.
        billed = not completed and self.flags & (PARTED | LOST)
        run = self._stop()
        if completed or (local.grid_job_id and not billed):
            self._submit()
        failure = local.hold_reason if completed and local.failed_at_site else None
        has_run = completed and not (failure and not usage.wall)
        if has_run or (not billed and usage.started >= max(self.since, 1)):
            self.since = self.since or usage.queued
            self._begin(usage.started or self.now - usage.wall)
        if failure:
            outcome = self._failure(failure, usage.wall)
        elif completed:
            seconds = usage.wall if usage.wall or usage.started else None  # Else the site's usage isn't copied back.
            outcome = self._exit(local.exit_code or 0, local.exit_signal, seconds)
            if outcome.count == "failed" and usage.reason and self._is_routine(usage.reason, usage.wall):
                outcome.evidence = Evidence.RAN
        else:
            outcome = Outcome(self.now, "removed")
        if self.flags & BEGUN and not billed:
            outcome.core_seconds = usage.cores * (usage.wall if completed else max(usage.wall, run))
            outcome.cpu_seconds = usage.cpu
        self.outcomes.append(outcome)
        self.flags |= OVER

    def _failure(self, reason: str, run: float) -> Outcome:
        """It ended with no exit status."""
        evidence = Evidence.RAN if self._is_routine(reason, run) else Evidence.FAILED
        return Outcome(self.now, "failed", evidence, generic(reason), seconds=min(run, self.now))

    def _exit(self, code: int | None, signal: int | None, run: float | None) -> Outcome:
        outcome = self._ending(code, signal, run)
        outcome.seconds, outcome.exited = min(max(run or 0.0, 0.0), self.now), run is not None
        return outcome

    def _ending(self, code: int | None, signal: int | None, run: float | None) -> Outcome:
        if signal is None and code == 0:
            if self.short_run and run is not None and run < self.short_run:
                return Outcome(self.now, "failed", Evidence.FAILED, "ended sooner than quality.short_run")
            return Outcome(self.now, "succeeded", Evidence.SUCCEEDED)
        reason = f"exit code {code}" if code else "its exit policy did not accept the result"
        killed = (signal or ((code or 0) > 128 and (code or 0) % 128)) in _KILL_SIGNALS and (run or 0) >= (
            self.short_run or LONG_RUN
        )
        evidence = Evidence.RAN if killed else Evidence.FAILED
        return Outcome(self.now, "failed", evidence, reason if signal is None else f"killed by signal {signal}")
