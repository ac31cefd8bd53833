"""The changes that a rule can ask of the local queue, a job's event log and our own log."""

from collections.abc import Iterable
from enum import IntEnum, StrEnum, auto
from typing import TypeAlias

import msgspec

from gridmanager.core.events import Field
from gridmanager.core.jobs import Status


class Guard(StrEnum):
    """A condition that the schedd tests as it writes, so that the write can't undo what a user did a moment before."""

    UNCLAIMED = auto()  # Active, and nobody has made it `External`.
    ACTIVE = auto()  # Neither held nor over.
    TO_HOLD = auto()  # Active, with a reason for a hold, and not released since that was written.
    NOT_HELD_SINCE = auto()  # Active, with no more holds behind it than the rule saw.
    HELD = auto()
    NOT_OVER = auto()


class Set(msgspec.Struct, tag=True):
    """Writes attributes, in no order among themselves.

    The schedd's log keeps the order of all writes, so only the last before something outside depends on them need be
    `durable`. With `if_leaving`, a job that its `leave_in_queue` keeps is passed over, and with `if_kept` any other.
    """

    values: dict[str, Field]
    durable: bool = False
    if_leaving: bool = False
    if_kept: bool = False


class SetIf(msgspec.Struct, tag=True):
    """If the guard fails, the rest of the plan is dropped."""

    name: str
    value: Field
    guard: Guard


class Enter(msgspec.Struct, tag=True):
    """Changes the job's status, under a guard as `SetIf` does."""

    status: Status
    guard: Guard = Guard.ACTIVE


class Dequeue(msgspec.Struct, tag=True):
    """Takes a removed job out of the queue at once, unless its `leave_in_queue` keeps it."""


class Release(msgspec.Struct, tag=True):
    """Releases a job that is held as missing, and no other. The schedd logs that."""


Change: TypeAlias = Set | SetIf | Enter | Dequeue | Release


def written_by(change: Change) -> Iterable[str]:
    """The attributes that we write for it."""
    match change:
        case Set(values):
            return values
        case SetIf(name):
            return (name,)
        case Enter():
            return ("JobStatus", "EnteredCurrentStatus")
    return ()


class Kind(IntEnum):
    """The events of a job's event log that we write, by HTCondor's numbers. Several at once go in this order."""

    GRID_SUBMIT = 27
    EXECUTE = 1
    EVICTED = 4
    RESOURCE_DOWN = 26
    STATUS_UNKNOWN = 29
    RESOURCE_UP = 25
    STATUS_KNOWN = 30
    HELD = 12
    RELEASED = 13
    TERMINATED = 5
    ABORTED = 9


# DAGMan waits for these, so a job that enters such a status stays ours until its event is written.
OWED = {Status.COMPLETED: Kind.TERMINATED, Status.REMOVED: Kind.ABORTED, Status.HELD: Kind.HELD}


class Announcement(msgspec.Struct):
    event: str
    message: str
    fields: dict[str, Field] = {}


class Plan(msgspec.Struct):
    """The changes are made in order. Once all are, the events are logged and the announcements made.

    A `checked` plan is dropped if the job is no longer as the rule saw it. One that is `last` ends its step, and one
    with `trouble` does too, to be tried again later. `read` asks for a fresh view of the job although nothing changes.

    A later stage logs the `later_events`. A plan that `catches_up`, or has events, also logs any that went missing.
    With `unless_logged`, the log may have the events already, after the job's latest hold or release.
    """

    changes: list[Change] = []
    events: list[Kind] = []
    announcements: list[Announcement] = []
    checked: bool = True
    last: bool = False
    trouble: str | None = None
    read: bool = False
    later_events: list[Kind] = []
    catches_up: bool = False
    unless_logged: bool = False

    @property
    def logs(self) -> bool:
        return bool(self.events or self.catches_up)

    @property
    def needs_writer(self) -> bool:
        return bool(self.changes or self.logs or self.read)


def announce(event: str, message: str, **fields: Field) -> list[Announcement]:
    return [Announcement(event, message, fields)]
