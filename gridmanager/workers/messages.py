"""What the service asks of a child process, and what comes back. Plain data only; this never loads the bindings."""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import msgspec

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.diagnosis import Stage
from gridmanager.core.edit_rules import EditRules
from gridmanager.core.events import Field
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import Ending, LocalJob
from gridmanager.core.outcomes import Account
from gridmanager.core.plans.changes import Change, Kind
from gridmanager.core.plans.facts import Action, Result, Ruling
from gridmanager.drivers.interface import Answer, Effort, Known, Target, Task

Reply = TypeVar("Reply")

HEADER = struct.Struct("!BI")  # A `Frame`, and the length of what follows.
GREETING = struct.Struct("!i")  # A new child's process id.
REUSE_FOR = 1800  # Seconds for which a child is kept, and its security sessions last. The bindings leak.
RELOAD = b"r"  # Tells the fork server to read HTCondor's configuration again.


class Frame(IntEnum):
    CALL = 0
    REPLY = 1
    FAILURE = 2
    BUG = 3  # What was raised, and where.


def framed(kind: Frame, message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return HEADER.pack(kind, len(data)) + data


class Request(msgspec.Struct, Generic[Reply], tag=True):
    reply: ClassVar[Any]


class SystemRule(msgspec.Struct, frozen=True):
    """One of the schedd's `SYSTEM_PERIODIC_*` expressions, with those for its reason and subcode."""

    macro: str
    expression: str
    reason: str | None = None
    subcode: str | None = None


class SystemPolicy(msgspec.Struct, frozen=True):
    """`interval` is the schedd's PERIODIC_EXPR_INTERVAL."""

    holds: list[SystemRule] = []
    removals: list[SystemRule] = []
    interval: int = 60
    edits: EditRules = msgspec.field(default_factory=EditRules)


class LocalSchedd(msgspec.Struct, frozen=True):
    """`journal` is its job queue log, if we can follow it. `stock_delay` is how late the stock gridmanager writes."""

    name: str
    address: str
    journal: str | None
    spool: str | None
    stock_delay: float
    policy: SystemPolicy = SystemPolicy()
    pid: int | None = None  # If it runs on this host.
    maps_users: bool = True  # It may run a user's jobs under an account of another name.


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


class QueueRead(msgspec.Struct):
    """A `LocalRead` for following the queue, with `jobs` by id and still encoded.

    Most are known already. Decoded all at once, they would take as much memory again, and little of it would go back.
    """

    asked_at: float
    jobs: dict[str, msgspec.Raw]
    asked: list[str] | None
    cursor: Cursor | None = None
    left_out: int = 0
    groups: dict[str, str] = {}  # By job id, if the request had `group_by`.

    @classmethod
    def of(cls, asked_at: float, jobs: Iterable[LocalJob], asked: list[str] | None) -> "QueueRead":
        return cls(asked_at, {job.id: msgspec.Raw(msgspec.msgpack.encode(job)) for job in jobs}, asked)

    def decoded(self) -> Iterator[LocalJob]:
        return map(msgspec.msgpack.Decoder(LocalJob).decode, self.jobs.values())


class Conflict(msgspec.Struct):
    """Why manage mode can't go ahead. One that is `passing` goes away without a change of configuration."""

    reason: str
    passing: bool = False


class Neighbour(msgspec.Struct):
    """A schedd of this host. Its stock gridmanager `leaves` some jobs of these grid types to a service."""

    name: str
    spool: str
    leaves: list[str]


class JobPlan(msgspec.Struct):
    """The writer's part of a plan, with the job as its rule saw it. `logs` and `whole_ad` ask for the ad afterwards."""

    local: LocalJob
    changes: list[Change]
    checked: bool = True
    logs: bool = False
    whole_ad: bool = False


class Written(msgspec.Struct):
    """`jobs` are as they were after the round, and those in `made` had their whole plan carried out.

    `ads` are those asked for, less the ones for jobs with no log. `folders` are where the output of those with
    a whole ad goes. `walking` is the time spent on guarded writes.
    """

    asked_at: float
    jobs: dict[str, LocalJob]
    made: set[str]
    ads: dict[str, str]
    troubles: dict[str, str]
    folders: dict[str, bytes]
    walking: float


class LogEntry(msgspec.Struct):
    """Those of the `kinds` that are in `once` are written only if a search shows that the log lacks them."""

    job: str
    ad: str
    kinds: list[Kind]
    once: list[Kind] = []


GLOBAL_LOG = "EVENT_LOG"  # In place of a job id, for a failure that is no job's.


class LogFailure(msgspec.Struct):
    """It is `hopeless` if there is no log and none can be made, so that nobody can be waiting for the event."""

    reason: str
    hopeless: bool = False


class Report(msgspec.Struct):
    """`failure` stopped the call, perhaps after some results."""

    asked_at: float
    results: dict[str, Result]
    effort: Effort
    failure: Failure | None = None
    memo: str | None = None  # The driver's, if it has changed.
    is_second_try: bool = False

    @classmethod
    def of(cls, failure: Failure) -> "Report":
        return cls(0.0, {}, Effort(), failure)


class Describe(Request[LocalSchedd]):
    reply = LocalSchedd
    name: str | None


class FindConflicts(Request[list[Conflict]]):
    reply = list[Conflict]
    name: str | None
    constraint: str
    grid_types: tuple[str, ...]


class Survey(Request[list[Neighbour]]):
    reply = list[Neighbour]
    name: str | None


class FindLocalName(Request[str]):
    reply = str
    name: str | None


class ReadLocal(Request[QueueRead]):
    """Reads what changed since `cursor`, and the jobs in `also`. With no cursor it reads the whole queue."""

    reply = QueueRead
    constraint: str
    journal: str | None
    cursor: Cursor | None
    also: list[str]
    limit: int
    group_by: str | None = None


class ReadJobs(Request[LocalRead]):
    """Reads these jobs or clusters, or with None all, that meet the constraint."""

    reply = LocalRead
    selectors: list[str] | None
    constraint: str


class Write(Request[Written]):
    """One round of the writer. `polled` pairs the time of a good poll with the jobs that it showed."""

    reply = Written
    plans: list[JobPlan]
    polled: list[tuple[int, list[str]]] = []


class LogEvents(Request[dict[str, LogFailure] | None]):
    """Replies with the failures by job, or with None if this child can no longer reach the global log."""

    reply = dict[str, LogFailure] | None
    entries: list[LogEntry]


class ReadPolicy(Request[SystemPolicy]):
    reply = SystemPolicy


class ApplyPolicy(Request[dict[str, Ruling]]):
    """Replies with what periodic policy demands, by job. `number` counts the passes."""

    reply = dict[str, Ruling]
    constraint: str
    policy: SystemPolicy
    number: int


class ReadJobsAt(Request[LocalRead]):
    """Our jobs whose GridResource or GridJobId mentions this name."""

    reply = LocalRead
    name: str
    constraint: str


class Accounts(msgspec.Struct):
    """`left` are from the history, oldest first. The next read goes on after the global id `last`."""

    queued: list[Account]
    left: list[Account]
    last: str | None


class ReadAccounts(Request[Accounts]):
    """Reads these `jobs` in the queue, and the history after the global id `after`, or else since `began`.

    `skip_others` costs a second question, and keeps other jobs' records from being searched again and again.
    """

    reply = Accounts
    constraint: str
    group_by: str | None
    jobs: list[str]
    after: str | None
    began: int
    skip_others: bool


class LocalEndings(Request[list[Ending]]):
    reply = list[Ending]
    selectors: list[str]


class Advertise(Request[bool]):
    reply = bool
    ads: list[dict[str, Field]]


class Inspect(Request[list[Inspection]]):
    """`patient` rides out a file that is being rewritten."""

    reply = list[Inspection]
    identities: list[Identity]
    patient: list[bool]


class DescribeCredential(Request[Stage]):
    reply = Stage
    identity: Identity


class RemoveStaging(Request[bool]):
    """Removes what the fetch with that name has left in these folders. Replies whether it could."""

    reply = bool
    name: str
    folders: list[bytes]


class SiteRequest(Request[Reply]):
    """A call of a `Driver`'s method, which says what it means."""

    target: Target


class Locate(SiteRequest[str]):
    reply = str


class Ping(SiteRequest[None]):
    reply = None
    write: bool = False


class Diagnose(SiteRequest[Stage]):
    reply = Stage
    stage: str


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
    known: Known = msgspec.field(default_factory=Known)


class Look(SiteRequest[Answer]):
    reply = Answer
    remote_ids: list[str]
    known: Known = msgspec.field(default_factory=Known)


class RemoteEndings(SiteRequest[list[Ending] | None]):
    reply = list[Ending] | None
    submitters: list[str]
    remote_ids: list[str]


class Discard(SiteRequest[list[str]]):
    reply = list[str]
    submitters: list[str]
    copies: dict[str, str | None]
    reason: str


class Act(SiteRequest[Report]):
    """`spool` is the local schedd's. `budget` is for `create`, and `staging_name` for `fetch_output`."""

    reply = Report
    action: Action
    tasks: list[Task]
    policy: SystemPolicy
    spool: str | None
    budget: int = 0
    memo: str = ""
    staging_name: str = ""


AnyRequest: TypeAlias = (
    Describe
    | FindConflicts
    | Survey
    | FindLocalName
    | ReadLocal
    | ReadJobs
    | Write
    | LogEvents
    | ReadPolicy
    | ApplyPolicy
    | ReadJobsAt
    | ReadAccounts
    | LocalEndings
    | Advertise
    | Inspect
    | DescribeCredential
    | RemoveStaging
    | Diagnose
    | Locate
    | Ping
    | Probe
    | ChangesSince
    | Poll
    | Look
    | RemoteEndings
    | Discard
    | Act
)


class Call(msgspec.Struct):
    """`owner` is the account to act as, or None for the service's own."""

    owner: str | None
    local_address: str | None
    maps_users: bool
    timeout: float
    reused: bool
    request: AnyRequest
