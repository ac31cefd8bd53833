"""What the service asks of a site, and what comes back. Plain data only; this loads no client library."""

from typing import TypeAlias

import msgspec

from gridmanager.core.causes import Remains
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import Ending
from gridmanager.core.plans.facts import Action, Result
from gridmanager.core.policy import SystemPolicy
from gridmanager.core.requests import Reply, Request
from gridmanager.drivers.interface import Answer, Effort, Known, Stream, Target, Task


class Report(msgspec.Struct):
    """`failure` stopped the call, perhaps after some results."""

    asked_at: float
    results: dict[str, Result]
    effort: Effort
    failure: Failure | None = None
    driver_state: str | None = None  # The driver's, if it has changed.
    is_second_try: bool = False

    @classmethod
    def of(cls, failure: Failure) -> "Report":
        return cls(0.0, {}, Effort(), failure)


class RemoveStaging(Request[bool]):
    """Removes what the fetch with that name has left in these folders. Replies whether it could."""

    reply = bool
    name: str
    folders: list[bytes]


class StderrFile(msgspec.Struct):
    """If it has changed since `written_by`, it is a later run's."""

    path: str
    written_by: float | None = None


class FindCauses(Request[list[Remains]]):
    """Replies with what each of that account's files says. The reply stops short at one that hangs."""

    reply = list[Remains]
    account: str
    files: list[StderrFile]


class ReadEnd(Request[str]):
    """Replies with about the last `most` bytes of that account's file, with secrets blanked."""

    reply = str
    account: str
    path: str
    most: int


class SiteRequest(Request[Reply]):
    """A call of a `Driver`'s method, which says what it means."""

    target: Target


class Locate(SiteRequest[str]):
    reply = str


class Ping(SiteRequest[None]):
    reply = None
    write: bool = False


class Verify(SiteRequest[str]):
    """A ping that replies with the view of the credential that it presented."""

    reply = str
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


class Nodes(SiteRequest[dict[str, str]]):
    reply = dict[str, str]
    submitters: list[str]
    remote_ids: list[str]


class Tail(SiteRequest[str]):
    """The reply has secrets blanked."""

    reply = str
    task: Task
    stream: Stream
    most: int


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
    driver_state: str = ""
    staging_name: str = ""
    held: tuple[str, ...] = ()  # For `start`: jobs that were held as their copies were made, and have yet to stop them.


SiteQuestion: TypeAlias = (
    Locate | Ping | Verify | Diagnose | Probe | ChangesSince | Poll | Look | RemoteEndings | Discard | Nodes | Tail
)
