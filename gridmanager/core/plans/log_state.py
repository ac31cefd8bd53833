"""What an event log says of a job, and which events it lacks to say what the queue does.

A change is made before its event is written. If anything comes between the two, this comparison finds the event.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gridmanager.core.jobs import ENDED, EXTERNAL, STARTED, LocalJob, Status
from gridmanager.core.plans.changes import OWED, Kind

SUBMIT = 0  # The schedd's event, with which a job begins.
AWAITS_THE_SCHEDD = "the schedd has yet to log its hold"  # If it can't, we will.
_HELD_FROM_THE_START = (None, 15, 16)  # HTCondor logs no hold for `hold = true`, nor while input is spooled.


class Logged(NamedTuple):
    """One event. `copy` is the `bare` GridJobId that it names."""

    number: int
    copy: str = ""


class CopyAge(Enum):
    """What is known of the job's copy. Its id can't say, since a schedd that loses its spool hands ids out again."""

    ANY = auto()
    THIS_STATUS = auto()  # It was made after the job's last release or eviction.
    UNLOGGED = auto()  # Nobody has tried to log it.


class Past(NamedTuple):
    """What a job's ad says of the time before its present status."""

    holds: int
    last_hold_code: int | None
    last_status: Status | None


def bare(grid_job_id: str) -> str:
    """The part of it that no format of log changes."""
    return "".join(char for char in grid_job_id if char.isascii() and char.isalnum())


@dataclass
class LogState:
    whole: bool = False  # It begins with the job's submission. Otherwise its user has emptied or replaced the log.
    copy: str = ""
    ran: bool = False  # The copy has started, and has not been evicted since.
    running: bool = False  # Nor has the job been held since.
    held: bool = False
    holds: int = 0
    released_early: bool = False  # The schedd logged a release before we had logged the hold.
    down: bool = False
    unknown: bool = False
    ends: tuple[int, ...] = ()

    def add(self, event: Logged) -> None:
        match event.number:
            case Kind.GRID_SUBMIT:
                self.copy, self.ran, self.running, self.released_early = event.copy, False, False, False
            case Kind.EXECUTE:
                self.ran, self.running, self.released_early = True, not self.held, False
            case Kind.EVICTED:
                self.ran = self.running = False
            case Kind.HELD:
                self.held, self.running, self.holds = True, False, self.holds + 1
            case Kind.RELEASED:
                self.released_early, self.held, self.running = not self.held, False, False
            case Kind.RESOURCE_DOWN | Kind.RESOURCE_UP:
                self.down = event.number == Kind.RESOURCE_DOWN
            case Kind.STATUS_UNKNOWN | Kind.STATUS_KNOWN:
                self.unknown = event.number == Kind.STATUS_UNKNOWN
            case Kind.TERMINATED | Kind.ABORTED:
                self.ends += (event.number,)


def state_of(events: Iterable[Logged], copy_age: CopyAge = CopyAge.ANY) -> LogState:
    """From one job's events, oldest first."""
    state = LogState()
    for event in events:
        if event.number == SUBMIT:
            state = LogState(whole=True)
        state.add(event)
        if copy_age is CopyAge.THIS_STATUS and event.number in (Kind.RELEASED, Kind.EVICTED):
            state.copy = ""
    state.copy = "" if copy_age is CopyAge.UNLOGGED else state.copy
    return state


def may_be_released(since_its_last_hold: Sequence[Logged], local: LocalJob) -> bool:
    """Whether the log may have gone on since the job was read. Only a count of all its holds can tell."""
    return local.status is Status.HELD and any(event.number == Kind.RELEASED for event in since_its_last_hold)


def lacking(log: LogState, local: LocalJob, past: Past, expected: Collection[Kind], now: float) -> set[Kind]:
    """A log that isn't whole can't show what was written before, so it gets only the `expected` events, and an end."""
    new_copy = bool(local.grid_job_id) and bare(local.grid_job_id or "") != log.copy
    is_same_run = not new_copy or not (log.whole or log.copy)
    ran, running = log.ran and is_same_run, log.running and is_same_run
    has_ended = Status.COMPLETED in (local.status, local.grid_status)
    has_run = has_ended or (local.grid_status in STARTED and not local.intent)
    # An attempt that has ended is logged as evicted only once the job has let go of it.
    has_stopped = not has_run and local.status in (Status.IDLE, Status.REMOVED)
    is_back = has_stopped and (local.status is Status.IDLE or local.grid_status is Status.IDLE)
    removed_while = past.last_status if local.status is Status.REMOVED else None
    is_ours = local.managed == EXTERNAL or (local.status in ENDED and bool(local.grid_job_id))
    is_held = local.status is Status.HELD
    # The release is repeated after the hold, or readers would take the job to be held.
    last_has_event = past.last_hold_code not in _HELD_FROM_THE_START
    missed_hold = log.released_early and not is_held and last_has_event
    has_every_hold = log.whole and 0 < log.holds == past.holds  # It may have been released since it was read.
    owes_hold = (is_held and not local.schedd_is_logging_hold(now)) or (removed_while is Status.HELD and last_has_event)
    rules = {
        Kind.GRID_SUBMIT: new_copy,
        Kind.EXECUTE: (local.status is Status.RUNNING and not running) or (has_run and not ran),
        Kind.EVICTED: running and (is_back or removed_while is Status.IDLE),
        Kind.RESOURCE_DOWN: local.flagged_down and not log.down,
        Kind.STATUS_UNKNOWN: local.flagged_unknown and not log.unknown,
        Kind.RESOURCE_UP: log.down and not local.flagged_down,
        Kind.STATUS_KNOWN: log.unknown and not local.flagged_unknown,
        Kind.HELD: not log.held and (missed_hold or (owes_hold and is_ours and not has_every_hold)),
        Kind.RELEASED: missed_hold,
    }
    kinds = set() if log.ends else {kind for kind in rules if rules[kind]}
    if not log.whole:
        kinds &= {*expected, *([Kind.HELD] if is_held else [Kind.RELEASED] if Kind.HELD in expected else [])}
    if local.status is not None and local.status in ENDED and is_ours and OWED[local.status] not in log.ends:
        kinds.add(OWED[local.status])
    return kinds
