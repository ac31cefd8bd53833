"""What the service asks of a child process, and what comes back. Plain data only; this never loads the bindings."""

import struct
from enum import IntEnum
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import msgspec

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.events import Field
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import Ending, Intent, LocalJob, RemoteAd
from gridmanager.core.lifecycle import Step
from gridmanager.drivers.interface import Answer, Target

Reply = TypeVar("Reply")

HEADER = struct.Struct("!BI")  # A `Frame`, and the length of what follows.
GREETING = struct.Struct("!i")  # A new child's process id.
REUSE_FOR = 1800  # Seconds for which a child is kept, and its security sessions last. The bindings leak.
FEW = 50  # Jobs in a small batch: their whole ads cost less than a scan of the local queue for them would.
RELOAD = b"r"  # Tells the fork server to read HTCondor's configuration again.


class Frame(IntEnum):
    CALL = 0
    REPLY = 1
    FAILURE = 2
    SCAN = 3  # From a child in the middle of a call. The service answers with a REPLY.


def framed(kind: Frame, message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return HEADER.pack(kind, len(data)) + data


class Request(msgspec.Struct, Generic[Reply], tag=True):
    reply: ClassVar[Any]


class LocalSchedd(msgspec.Struct, frozen=True):
    """`journal` is its job queue log, if we can follow it. `stock_delay` is how late the stock gridmanager writes."""

    name: str
    address: str
    journal: str | None
    spool: str | None
    stock_delay: float


class Cursor(msgspec.Struct, frozen=True):
    """A place in the job queue log. The schedd starts a new file, with a new first line, when it compacts the log."""

    header: bytes
    inode: int
    offset: int


class LocalRead(msgspec.Struct):
    """Of the ids in `asked`, or of the whole queue when that is None, `jobs` are the ones that are there."""

    asked_at: float
    jobs: list[LocalJob]
    asked: list[str] | None
    cursor: Cursor | None = None
    left_out: int = 0


class Conflict(msgspec.Struct):
    """Why manage mode can't go ahead. One that is `passing` goes away without a change of configuration."""

    reason: str
    passing: bool = False


class Order(msgspec.Struct):
    """One job of a batch, as the service saw it when it chose the step."""

    local: LocalJob
    ad: RemoteAd | None = None
    reason: str = ""
    by: str = "failover"
    intent: Intent | None = None
    marks: tuple[bool, bool] = (False, False)


class Note(msgspec.Struct):
    """Something that was done to a job, to be announced."""

    job: str
    event: str
    message: str
    fields: dict[str, Field]


class Outcome(msgspec.Struct):
    """`troubles` are failures of single jobs; `failure` stopped the whole batch, perhaps part of the way through."""

    notes: list[Note]
    troubles: dict[str, str]
    failure: Failure | None
    local: LocalRead | None
    remote: Answer | None


class Describe(Request[LocalSchedd]):
    reply = LocalSchedd
    name: str | None


class FindConflict(Request[Conflict | None]):
    reply = Conflict | None
    name: str | None
    constraint: str


class ReadLocal(Request[LocalRead]):
    """Reads what changed since `cursor`, and the jobs in `also`. With no cursor it reads the whole queue."""

    reply = LocalRead
    constraint: str
    journal: str | None
    cursor: Cursor | None
    also: list[str]
    limit: int


class ReadJobs(Request[LocalRead]):
    """Reads these jobs or clusters, or with None all, that meet the constraint."""

    reply = LocalRead
    selectors: list[str] | None
    constraint: str


class ReadAds(Request[dict[str, str]]):
    """The whole ads of those local jobs that are there, as text, by id."""

    reply = dict[str, str]
    jobs: list[str]


Extent: TypeAlias = Literal["all", "some", "none"]


class SetWhere(Request[Extent]):
    """A guarded write to local jobs. Replies with how many of them the guard let through."""

    reply = Extent
    jobs: list[str]
    name: str
    value: str | int | float | bool | None
    where: str


Scan: TypeAlias = ReadAds | SetWhere


class LocalEndings(Request[list[Ending]]):
    reply = list[Ending]
    selectors: list[str]


class Freshen(Request[int]):
    reply = int
    jobs: dict[int, list[str]]  # By the time of their last good poll.


class Advertise(Request[bool]):
    reply = bool
    ads: list[dict[str, Field]]


class Inspect(Request[list[Inspection]]):
    """`patient` rides out a file that is being rewritten."""

    reply = list[Inspection]
    identities: list[Identity]
    patient: list[bool]


class SiteRequest(Request[Reply]):
    """A call of a `Driver`'s method, which says what it means."""

    target: Target


class Locate(SiteRequest[str]):
    reply = str


class Ping(SiteRequest[None]):
    reply = None
    write: bool = False


class Probe(SiteRequest[list[int] | None]):
    reply = list[int] | None
    submitters: list[str]


class ChangesSince(SiteRequest[Answer | None]):
    reply = Answer | None
    submitters: list[str]
    cursor: int
    limit: int


class Poll(SiteRequest[Answer]):
    reply = Answer
    submitters: list[str]
    limit: int


class Look(SiteRequest[Answer]):
    reply = Answer
    remote_ids: list[str]


class RemoteEndings(SiteRequest[list[Ending]]):
    reply = list[Ending]
    submitters: list[str]
    remote_ids: list[str]


class Discard(SiteRequest[list[str]]):
    reply = list[str]
    submitters: list[str]
    copies: dict[str, str | None]
    reason: str


class Perform(Request[Outcome]):
    reply = Outcome
    step: Step
    orders: list[Order]
    target: Target
    retry_delay: float
    proxy_expiry: float | None
    spool: str | None


AnyRequest: TypeAlias = (
    Describe
    | FindConflict
    | ReadLocal
    | ReadJobs
    | ReadAds
    | SetWhere
    | LocalEndings
    | Freshen
    | Advertise
    | Inspect
    | Locate
    | Ping
    | Probe
    | ChangesSince
    | Poll
    | Look
    | RemoteEndings
    | Discard
    | Perform
)


class Call(msgspec.Struct):
    """`owner` is the account to act as, or None for the service's own."""

    owner: str | None
    local_address: str | None
    timeout: float
    reused: bool
    request: AnyRequest
