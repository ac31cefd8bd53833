"""The control socket's requests. Each is one line of JSON, and each reply is `{"result"}` or `{"error", "status"}`."""

import contextlib
import os
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import msgspec

SOCKET_NAME = "control.sock"
LARGEST_REQUEST = 2**21  # Bytes: room for well over 100,000 job ids.
NO_ENDING = "no history says how it ended"  # The one thing not known that asking again won't mend.
NO_SITE = "no site matches"  # With `--all`, that is no fault if another instance knows the site.
NO_DOWNTIME = "no downtime has the id"

Short: TypeAlias = Annotated[str, msgspec.Meta(max_length=2000)]
Limit: TypeAlias = Annotated[int, msgspec.Meta(ge=1)] | None
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=2**37)]


class Exit(IntEnum):
    FINE = 0
    BAD_NEWS = 1
    USAGE = 2
    UNKNOWN = 3


class RefusalError(Exception):
    """A request that is not carried out, with the exit status that says so."""

    def __init__(self, status: Exit, message: str) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A socket's path can't exceed 107 bytes, but a state folder's can."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_NAME}"
    finally:
        os.close(descriptor)


class Command(msgspec.Struct, tag_field="command", tag=str.lower, forbid_unknown_fields=True):
    pass


class Status(Command):
    resource: Short | None = None
    owner: Short | None = None
    trouble: bool = False


class Jobs(Command):
    states: list[Short] = []
    resource: Short | None = None
    owner: Short | None = None
    statuses: list[Short] = []
    group: Short | None = None
    reason: Short | None = None


class Why(Command):
    """The reply is `{"total", "jobs"}`, with the first `limit` jobs of a cluster."""

    job: Short
    limit: Limit = None


class History(Command):
    """The reply has the shape of `Why`'s."""

    job: Short
    limit: Limit = None


class Events(Command):
    after: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    follow: bool = False
    since: Seconds = 0.0  # Since the epoch.
    resource: Short | None = None
    names: list[Short] = []
    until: Seconds | None = None


class Report(Command):
    """Times are in seconds since the epoch."""

    since: Seconds = 0.0
    until: Seconds | None = None
    by: Literal["site", "owner", "group"] = "site"
    resource: Short | None = None
    owner: Short | None = None
    compare: bool = False


class Incidents(Command):
    since: Seconds = 0.0
    until: Seconds | None = None
    resource: Short | None = None
    owner: Short | None = None
    group: Short | None = None


class Failures(Command):
    """Times are in seconds since the epoch. `only_blamed` leaves out routine ends, such as at a time limit."""

    since: Seconds = 0.0
    until: Seconds | None = None
    resource: Short | None = None
    owner: Short | None = None
    group: Short | None = None
    only_blamed: bool = False


class Tail(Command):
    job: Short
    stdout: bool = False


class Downtimes(Command):
    """With `feeds`, a row for each feed follows, as `status` has them."""

    feeds: bool = False


class Progress(Command):
    """Where these jobs stand. A `first` look reads the queue afresh, and includes a cluster's departed jobs."""

    jobs: list[Short]
    first: bool = False


class Poll(Command):
    resource: Short | None = None


class Drain(Command):
    """Times are in seconds since the epoch. With an `id`, that alone says which drain is to end."""

    resource: Short
    drained: bool
    reason: Short | None = None
    dry_run: bool = False
    start: Seconds | None = None
    until: Seconds | None = None
    owner: Short | None = None
    group: Short | None = None
    id: Short | None = None


class Forget(Command):
    resource: Short
    reason: Short | None = None
    dry_run: bool = False


class Move(Command):
    to: Short
    jobs: list[Short] = []
    source: Short | None = None
    force: bool = False
    reason: Short | None = None
    dry_run: bool = False


class Abandon(Command):
    jobs: list[Short]
    reason: Short | None = None
    dry_run: bool = False


class Orphans(Command):
    remove: bool = False
    resource: Short | None = None
    reason: Short | None = None
    dry_run: bool = False


AnyCommand: TypeAlias = (
    Status
    | Jobs
    | Why
    | History
    | Events
    | Report
    | Failures
    | Tail
    | Downtimes
    | Progress
    | Poll
    | Drain
    | Move
    | Abandon
    | Orphans
    | Incidents
    | Forget
)
