"""What the service asks of the local schedd, and what comes back. Plain data only; this never loads the bindings."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import msgspec

from gridmanager.core import stray_bytes
from gridmanager.core.events import Field
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import Ending, LocalJob, Status
from gridmanager.core.outcomes import Account
from gridmanager.core.plans.changes import Change, Kind
from gridmanager.core.plans.facts import Ruling
from gridmanager.core.plans.log_state import CopyAge
from gridmanager.core.policy import SystemPolicy
from gridmanager.core.requests import Request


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
    stock_settings: dict[str, str] | None = None  # What is set for its gridmanager, if it reveals its settings.


class Cursor(msgspec.Struct, frozen=True):
    """A place in the job queue log. The schedd starts a new file, with a new first line, when it compacts the log."""

    header: bytes
    inode: int
    offset: int
    accounts: dict[str, str | None] = {}  # What the schedd has said of these users, whose records are unchanged since.


_FACTOR, _MODULUS = 7937, 1_000_003  # Primes.


class Page(NamedTuple):
    """A share of the queue. Ids are scrambled, so that the shares are even whatever the clusters' sizes and numbers."""

    number: int
    of: int
    only_at_a_site: bool = False

    @classmethod
    def holding(cls, job: str, of: int) -> "Page":
        cluster, proc = split_id(job)
        return cls((cluster * _FACTOR + proc) % _MODULUS % of, of)

    @property
    def constraint(self) -> str:
        share = f"(ClusterId * {_FACTOR} + ProcId) % {_MODULUS} % {self.of} == {self.number}"
        return f"{share} && GridJobId =!= undefined" if self.only_at_a_site else share


class Paging(msgspec.Struct):
    """The queue is too long for one reply. If we are `behind`, only its pages can tell what has changed."""

    jobs: int
    pages: int
    behind: bool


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
    refused: dict[str, str] = {}  # Why each of these jobs is to be set aside.
    edited: list[str] = []  # Of those that were set aside already.
    paging: Paging | None = None  # In place of the whole queue.

    @classmethod
    def of(cls, asked_at: float, jobs: Iterable[LocalJob], asked: list[str] | None) -> "QueueRead":
        return cls(asked_at, {job.id: msgspec.Raw(stray_bytes.pack(job)) for job in jobs}, asked)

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
    lacks_channel_binding: bool = False  # While our bindings insist on it.


class JobPlan(msgspec.Struct):
    """The writer's part of a plan, with the job as its rule saw it. `logs` and `whole_ad` ask for the ad afterwards."""

    local: LocalJob
    changes: list[Change]
    checked: bool = True
    logs: bool = False
    whole_ad: bool = False
    set_aside: bool = False


class Letter(msgspec.Struct):
    """Mail about a job. It gets one for each `occasion`."""

    occasion: str
    recipients: list[str]
    subject: str
    body: str


class Written(msgspec.Struct):
    """`jobs` are as they were after the round, and those in `made` had their whole plan carried out.

    `ads` are those asked for, less the ones for jobs with no log. `folders` are where the output of those with
    a whole ad goes, and `logs` name each job's event logs. `walking` is the time spent on guarded writes,
    and `reads` is how often the schedd was asked for ads.

    If it is `pieced` together from several tries, the queue must be read again to know how its jobs stand.
    """

    asked_at: float
    jobs: dict[str, LocalJob]
    made: set[str]
    ads: dict[str, str]
    troubles: dict[str, str]
    folders: dict[str, bytes]
    walking: float
    logs: dict[str, str] = {}
    pieced: bool = False
    letters: dict[str, Letter] = {}  # Those that the jobs' statuses call for, of plans that log.
    reads: int = 0
    forced_out: set[str] = set()  # Removed jobs that left during the round. Their removal may be ours to log.

    def add(self, part: "Written") -> None:
        self.jobs |= part.jobs
        self.made |= part.made
        self.ads |= part.ads
        self.troubles |= part.troubles
        self.folders |= part.folders
        self.logs |= part.logs
        self.letters |= part.letters
        self.forced_out |= part.forced_out


class LogEntry(msgspec.Struct):
    """With `local`, the logs are searched and get what they lack for it. `recent` goes back only to a hold."""

    job: str
    ad: str
    kinds: list[Kind]
    local: LocalJob | None = None
    recent: bool = False
    copy_age: CopyAge = CopyAge.ANY


GLOBAL_LOG = "EVENT_LOG"  # In place of a job id, for a failure that is no job's.


class LogFailure(msgspec.Struct):
    """It is `hopeless` if there is no log and none can be made, so that nobody can be waiting for the event."""

    reason: str
    hopeless: bool = False
    unsearched: int = 0  # The size of a log that has to be searched further back than the request allows.


class Describe(Request[LocalSchedd]):
    """The `stock_settings` are those for these grid types. Those with no effect here are left out, but for `check`."""

    reply = LocalSchedd
    name: str | None
    grid_types: tuple[str, ...] = ()
    unused_too: bool = False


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
    """Reads what changed since `cursor`, and the jobs in `also`. Or it reads just one `page`.

    It reads the `whole` queue if that is true, never if it is false, and otherwise if the log can't tell what changed.
    Of the jobs that are `set_aside` it reads only what is safe. A `trial` reads just those in `also`.
    """

    reply = QueueRead
    constraint: str
    journal: str | None
    cursor: Cursor | None
    also: list[str]
    limit: int
    group_by: str | None = None
    set_aside: list[str] = msgspec.field(default_factory=list)
    trial: bool = False
    whole: bool | None = None
    page: Page | None = None


class ListOwners(Request[dict[str, list[str]]]):
    """Replies with the ids of each owner's grid jobs. It evaluates nothing that an owner has written."""

    reply = dict[str, list[str]]


class CountJobs(Request[list[int]]):
    """Replies with how many jobs meet each constraint."""

    reply = list[int]
    constraints: list[str]


class Copies(msgspec.Struct, array_like=True):
    """How many jobs of one kind have a copy at a site. With an empty `grid_resource`, that may be any site."""

    grid_resource: str
    account: str
    status: Status | None
    number: int


class CountCopies(Request[list[Copies]]):
    """Of the jobs that meet the constraint."""

    reply = list[Copies]
    constraint: str


class ReadJobs(Request[LocalRead]):
    """Reads these jobs or clusters, or with None all, that meet the constraint."""

    reply = LocalRead
    selectors: list[str] | None
    constraint: str
    set_aside: list[str] = msgspec.field(default_factory=list)


class Write(Request[Written]):
    """One round of the writer. `polled` pairs the time of a good poll with the jobs that it showed."""

    reply = Written
    plans: list[JobPlan]
    polled: list[tuple[int, list[str]]] = msgspec.field(default_factory=list)
    journal: str | None = None


class LogEvents(Request[dict[str, LogFailure] | None]):
    """Replies with the failures by job, or with None if this child can no longer reach the global log."""

    reply = dict[str, LogFailure] | None
    entries: list[LogEntry]
    reach: int | None = None  # Bytes from the end of a log that may be searched.


class SendMail(Request[str | None]):
    """Replies with why it failed."""

    reply = str | None
    owner: str
    letter: Letter
    seconds: float


class ReadPolicy(Request[SystemPolicy]):
    reply = SystemPolicy


class ApplyPolicy(Request[dict[str, Ruling | str]]):
    """Replies with what periodic policy demands of each job, or why it is to be set aside. `number` counts passes."""

    reply = dict[str, Ruling | str]
    constraint: str
    policy: SystemPolicy
    number: int
    set_aside: list[str] = msgspec.field(default_factory=list)
    only: list[str] | None = None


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
    With `only_plain`, jobs that have an expression in an attribute that is read are left out.
    """

    reply = Accounts
    constraint: str
    group_by: str | None
    jobs: list[str]
    after: str | None
    began: int
    skip_others: bool
    only_plain: bool = False


class JobStreams(msgspec.Struct):
    """The paths of a job's stdout and stderr on this host, if it keeps them. Its `ad` has only what says where."""

    local: LocalJob
    stdout: str | None
    stderr: str | None
    ad: str


class FindStreams(Request[list[JobStreams]]):
    """Of those that are in the queue. If none is, `or_history` looks there."""

    reply = list[JobStreams]
    jobs: list[str]
    constraint: str
    or_history: bool = False


class LocalEndings(Request[list[Ending]]):
    reply = list[Ending]
    selectors: list[str]


class Advertise(Request[bool]):
    reply = bool
    ads: list[dict[str, Field]]


LocalRequest: TypeAlias = (
    Describe
    | FindConflicts
    | Survey
    | FindLocalName
    | ReadLocal
    | ListOwners
    | CountJobs
    | CountCopies
    | ReadJobs
    | Write
    | LogEvents
    | SendMail
    | ReadPolicy
    | ApplyPolicy
    | ReadJobsAt
    | ReadAccounts
    | LocalEndings
    | FindStreams
    | Advertise
)
