"""What each kind of site provides. A driver knows sites and nothing else: it never touches the local queue."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import msgspec

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.ids import Site, glob_matches
from gridmanager.core.jobs import Ending, LocalJob, RemoteAd, Status
from gridmanager.core.plans.facts import Result


def _is_called(glob: str, site: Site) -> bool:
    return glob_matches(glob, [*site.names, str(site).lower()])


@dataclass(frozen=True)
class GridType:
    """The part of a driver that the service's own process uses, so it must load no client library.

    The defaults describe a site that has no address, needs no credential, and shows all our jobs in one poll.
    """

    name: str  # In the setting `grid_types`.
    prefix: str  # The first words of its `GridResource` and `GridJobId`.
    driver: str  # The `Driver`, as `module:class`. Only children load it.
    parse_resource: Callable[[str], Site]  # Both parsers raise MalformedError.
    # From a GridJobId: the site, if it names one, and the remote id, unless condor_gridmanager has yet to add that.
    parse_job_id: Callable[[str], tuple[Site | None, str | None]]

    # For messages.
    title: str  # Of its jobs.
    noun: str  # For one site.
    resource_form: str
    job_id_form: str
    stages: tuple[str, ...] = ()  # Of `diagnose`. `Driver.diagnose` tries all but `credential` and the directory.
    authorities: str = ""  # The setting that names the certificate authorities that we trust.
    # What to do if the site can't be verified, or refuses us, where that is no matter of certificates and tokens.
    if_untrusted: str = ""
    if_denied: str = ""
    without_credential: str = ""  # Ends the sentence "The job names no token or proxy".
    failure_prefix: str | None = None  # Of the hold reason of a job that ended there with no exit code.
    # Patterns for the hold reason of a job that the site did not take, from either manager. The group is its words.
    refusals: tuple[str, ...] = ()
    # How condor_gridmanager begins the hold reason for a failed transfer. Frameworks match on these words.
    input_failure: str = "File stage-in failed"
    output_failure: str = "File stage-out failed"
    proxy_failure: str = ""  # And for a job with no token and no proxy that can be used, if it has words for that.

    # Finding a site, and who may ask it.
    matches: Callable[[str, Site], bool] = _is_called  # Whether a glob in lower case names the site.
    directory: str | None = None  # What `Driver.locate` asks for a site's address, if it has one.
    # A coroutine function, as `module:name`, that asks a `Target` for any sign of life, with no child and no
    # credential. It waits for as long as that takes, and returns False if the site refuses or can't be asked that way.
    heartbeat: str | None = None
    takes_credentials: bool = True  # Otherwise it knows only accounts, and a proxy is a file that goes with its job.
    needs_credential: bool = False  # It takes one, so a proxy can't stand in for a token that is no good.
    # Resources with the same view see the same jobs there, and share a poll. Without this, all share one.
    view_of: Callable[[Identity, Inspection], str | None] | None = None

    # What it can do.
    statuses: Mapping[str, Status] | None = None  # What its own values of GridJobStatus mean, if it has any.
    holds: bool = False  # It can hold a copy, and release it.
    leases: bool = False
    probes: bool = False  # It has `probe` and `changes_since`.

    # What it must be allowed for.
    busy_while_creating: bool = False  # It answers nobody else during a `create`.
    needs_confinement: bool = False  # A library writes its output wherever the site says.
    wall_has_cores: bool = False  # In RemoteWallClockTime, condor_gridmanager counts each core and then adds the run.
    runs_owners_programs: bool = False  # So one owner's call may hang while the site is well.
    stock_misreports: bool = False  # condor_gridmanager may log a job as completed that is not.
    removal_takes: float = 0  # Seconds for which a copy that was removed may still look alive.
    denial_polls: int = 0  # It may deny having a job that it has, which is reported after so many poll intervals.

    @property
    def proves_absence(self) -> bool:
        """Whether its answer that it has no such job is proof."""
        return not self.denial_polls

    def refusal_in(self, hold_reason: str) -> str | None:
        matches = (re.fullmatch(each, hold_reason) for each in self.refusals)
        return next((found[1] for found in matches if found), None)


class Target(msgspec.Struct, frozen=True):
    """A site, who we are to it, and the address that `Driver.locate` gave, if it has a directory."""

    identity: Identity
    site: Site
    address: str = ""


class Known(msgspec.Struct):
    """What the service knows already. All but `unstarted` is given only if the grid type has `view_of`.

    `copies` are those of this view, each with its last `site_status` if it is known to have been started.
    Those that are `uploading` are about to change, and need no answer. `driver_state` came with this view's last poll,
    and a poll that is `afresh` relies on no earlier one. With `listing_may_take`, a poll that can't list the site's
    jobs within so many seconds answers all the same, for those that it knows of.
    """

    copies: dict[str, str | None] = {}
    uploading: set[str] = set()
    driver_state: bytes = b""
    afresh: bool = False
    listing_may_take: float | None = None
    over: set[str] = set()  # Their jobs have ended here, so nobody needs to know what became of them.
    exit_files: dict[str, str] = {}  # As the jobs have them, by remote id.
    unstarted: list[str] = []  # For `look`: copies that may have been removed before they got their input.


class Answer(msgspec.Struct):
    """A site's complete reply to a question asked at the monotonic time `asked_at`.

    A poll or `changes_since` may give a `cursor`, from which the next `changes_since` goes on. If the grid type has
    `view_of`, `view` is the one that the call had, since its credential may have been replaced.
    """

    asked_at: float
    ads: list[RemoteAd]
    cursor: int | None = None
    view: str = ""
    driver_state: bytes | None = None
    unlisted: str | None = None  # Why it may lack copies that no job points to.


class Task(msgspec.Struct):
    """One job of a call. `ad` is its whole local ad, for the calls that need its files. `copy` is as last seen."""

    local: LocalJob
    remote_id: str = ""
    ad: str = ""
    copy: RemoteAd | None = None


class Effort(msgspec.Struct):
    """How much a call did, and for how long that kept the site busy. The next batch is sized by it."""

    units: int = 0
    seconds: float = 0.0


Stream: TypeAlias = Literal["Out", "Err"]
Results: TypeAlias = Iterator[tuple[str, Result]]
"""By local job id, as they come: those before a failure still count. A copy that the site doesn't have gets none."""


class Driver(ABC):
    """One site under one identity, in a child process.

    A call that can't get a whole answer raises CallError. `submitters` are the names that our schedd has gone by.
    The service stores the `driver_state` for the resource, and sets it before each call that acts.
    """

    environment: ClassVar[Mapping[str, str]] = {}  # For every child, before HTCondor's configuration is read.

    def __init__(self, target: Target) -> None:
        self.target = target
        self.driver_state = ""
        self.timeout = 30.0  # Seconds after which the present call is cut off.

    def locate(self) -> str:
        """The site's present address, if its grid type has a directory."""
        return ""

    @abstractmethod
    def ping(self, write: bool) -> None:
        """With `write`, also asks whether the credential would be allowed to submit. That changes nothing."""

    def view(self) -> str:
        """That of the credential which the last call presented, if its grid type has `view_of`."""
        return ""

    @abstractmethod
    def poll(self, submitters: Collection[str], limit: int, known: Known) -> Answer:
        """All our jobs. One that it lacks is only suspected of being gone."""

    @abstractmethod
    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        """These jobs, in detail. That it lacks one is proof, if the grid type `proves_absence`."""

    def endings(self, submitters: Collection[str], remote_ids: Collection[str]) -> list[Ending] | None:
        """What the site remembers of jobs that it no longer has, the latest first, if it keeps a history.

        One that it can't tell of now has no status.
        """
        return None

    @abstractmethod
    def discard(self, submitters: Collection[str], copies: Mapping[str, str | None], reason: str) -> list[str]:
        """Removes copies (global ids by remote id) that no job wants, and returns the remote ids that are gone."""

    @abstractmethod
    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        """Gets a submission ready, and yields the jobs that can't go. `create` and `start` follow on this driver."""

    @abstractmethod
    def create(self, budget: int, effort: Effort) -> Results:
        """Makes the next copies, up to `budget` units, unable to start. It is called until each job has a result."""

    @abstractmethod
    def start(self, tasks: Collection[Task]) -> Results:
        """Sends the input of these, whose ids are now stored. The others of the last `create` must never run."""

    def drop_made(self, besides: Collection[str]) -> None:
        """Removes the copies of the last `create` but those of these jobs, if the site would otherwise keep them."""
        return

    @abstractmethod
    def inspect(self, tasks: Collection[Task]) -> Results:
        """Each copy as it is now, with the values to copy to its job."""

    def hold(self, tasks: Collection[Task]) -> Results:
        """Like the four that follow, it acts only on what it has seen to be the job's copy, and then yields that."""
        return iter(())

    def release(self, tasks: Collection[Task]) -> Results:
        return iter(())

    @abstractmethod
    def cancel(self, tasks: Collection[Task]) -> Results: ...

    @abstractmethod
    def withdraw(self, tasks: Collection[Task]) -> Results:
        """Cancels the copies of jobs that are to move: none that has ended, and one that has started only by force."""

    @abstractmethod
    def cancel_unstarted(self, tasks: Collection[Task]) -> Results:
        """Cancels copies that were never started. They stay at the site, as proof of that, until `purge`."""

    @abstractmethod
    def fetch_output(self, tasks: Collection[Task], staging_name: str) -> Results:
        """Yields the final values of each job whose output is now on disk, or the `copy` if that has not ended.

        The files go by way of `drivers.output`, whose staging folders must have that name.
        """

    @abstractmethod
    def purge(self, tasks: Collection[Task]) -> Results:
        """Lets the site forget copies for which we have no more use. It yields only those that are `left_behind`."""

    def kill(self, tasks: Collection[Task]) -> Results:
        """Kills copies and leaves them at the site. Only a grid type that never `proves_absence` is asked to."""
        raise NotImplementedError

    def renew_lease(self, tasks: Collection[Task]) -> Results:
        """Moves each copy's lease to its job's `lease_expiry`, if the site has leases."""
        return iter(())

    def refresh_credential(self, tasks: Collection[Task]) -> Results:
        """Sends each job's renewed proxy, if the site keeps one."""
        return iter(())

    def nodes(self, submitters: Collection[str], remote_ids: Collection[str]) -> dict[str, str]:
        """The worker node on which each of these copies last ran, where the site tells. They may have left."""
        return {}

    def tail(self, task: Task, stream: Stream, most: int) -> bytes:
        """The last `most` bytes of a copy's stream. If the site doesn't offer that, the cause is `REJECTED`."""
        raise CallError(Failure(Cause.REJECTED, "this kind of site hands it over only once the job has ended"))

    def diagnose(self, stage: str) -> Stage:
        """Tries one of its grid type's stages, and changes nothing."""
        raise NotImplementedError(stage)

    def probe(self, submitters: Collection[str]) -> list[int] | None:
        """How many of our jobs are idle, running, removed, completed, held and suspended, if that is cheap to ask."""
        return None

    def changes_since(self, submitters: Collection[str], cursor: int, limit: int) -> Answer | None:
        """Our jobs that have changed, and perhaps others, if the site can tell. Its silence means nothing."""
        return None
