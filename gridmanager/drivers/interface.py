"""What each kind of site provides. A driver knows sites and nothing else: it never touches the local queue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from gridmanager.core.credentials import Identity
from gridmanager.core.diagnosis import Stage
from gridmanager.core.ids import Site
from gridmanager.core.jobs import Ending, LocalJob, RemoteAd, Status
from gridmanager.core.plans.facts import Result


@dataclass(frozen=True)
class GridType:
    """The part of a driver that the service's own process uses, so it must load no client library.

    Both parsers raise MalformedError. `knock` waits, for as long as it takes, for any sign of life from an address. It
    returns False if the address refuses or can't be tried that way.
    """

    noun: str  # These five are for messages.
    resource_form: str
    job_id_form: str
    directory: str | None  # What `Driver.locate` asks.
    authorities: str  # The setting that names the certificate authorities that we trust.
    parse_resource: Callable[[str], Site]
    parse_job_id: Callable[[str], tuple[Site, str]]  # From a GridJobId: the site and the remote id.
    knock: str  # A coroutine function, as `module:name`. Children don't load it, nor asyncio with it.
    driver: str  # The `Driver`, as `module:class`. Only children load it.
    stages: tuple[str, ...]  # Of `diagnose`, in order. `Driver.diagnose` tries all but `credential` and the directory.
    statuses: Mapping[str, Status] | None = None  # What its own words in GridJobStatus mean, if it has any.
    by_user: bool = False  # It shows a job only to the user who submitted it, and does nothing without a credential.
    holds: bool = False  # It can hold a copy, and release it.
    leases: bool = False
    probes: bool = False  # It has `probe` or `changes_since`.
    reconnects: bool = False  # Its polls show the credential anew now and then, so they need no fresh child for that.
    blocks: bool = False  # It answers nobody else during a `create`.
    lingers: float = 0  # Seconds for which a copy that was removed may still look alive.
    # Unless this is 0, it may deny having a job that it has. Such a job is reported after so many poll intervals.
    lapses: int = 0


class Target(msgspec.Struct, frozen=True):
    """A site, who we are to it, and the address that `Driver.locate` gave, if it has been asked."""

    identity: Identity
    site: Site
    address: str = ""


class Known(msgspec.Struct):
    """A site is `calm` if nothing has lately changed there, and no copy is known to be held or removed.

    The rest is for one that goes `by_user`: the last word on each copy, if it is known to have been started, and the
    `memo` that came with this user's last poll. A poll that is `afresh` relies on no earlier one. With `has_ads`, the
    service has an ad for each of those words, so a poll need not repeat them.
    """

    words: dict[str, str | None] = {}
    memo: bytes = b""
    afresh: bool = False
    calm: bool = False
    has_ads: bool = False
    unstarted: list[str] = []  # For `look`: copies that may have been removed before they got their input.


class Answer(msgspec.Struct):
    """A site's complete reply to a question asked at the monotonic time `asked_at`.

    A poll or `changes_since` may give a `cursor`, from which the next `changes_since` goes on. `user` is who we
    were to a site that goes by that. If it is `as_known`, the site has every copy of `Known.words` in just that state,
    and `ads` are only the others.
    """

    asked_at: float
    ads: list[RemoteAd]
    cursor: int | None = None
    user: str | None = None
    memo: bytes | None = None
    as_known: bool = False


class Task(msgspec.Struct):
    """One job of a call. `ad` is its whole local ad, for the calls that need its files."""

    local: LocalJob
    remote_id: str = ""
    ad: str = ""


class Effort(msgspec.Struct):
    """How much a call did, and for how long that kept the site busy. The next batch is sized by it."""

    units: int = 0
    seconds: float = 0.0


Results: TypeAlias = Iterator[tuple[str, Result]]
"""By local job id, as they come: those before a failure still count. A copy that the site doesn't have gets none."""


class Driver(ABC):
    """One site under one identity, in a child process.

    A call that can't get a whole answer raises CallError. `submitters` are the names that our schedd has gone by.
    The service stores the `memo` for the resource, and sets it before each call that acts.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.memo = ""

    @abstractmethod
    def locate(self) -> str:
        """The site's present address. A site whose name is its address returns that."""

    @abstractmethod
    def ping(self, write: bool) -> None:
        """With `write`, also asks whether the credential would be allowed to submit. That changes nothing."""

    @abstractmethod
    def poll(self, submitters: Collection[str], limit: int, known: Known) -> Answer:
        """All our jobs. One that it lacks is only suspected of being gone."""

    @abstractmethod
    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        """These jobs, in detail. That it lacks one proves that the site doesn't have it, unless that `lapses`."""

    def endings(self, submitters: Collection[str], remote_ids: Collection[str]) -> list[Ending] | None:
        """What the site remembers of jobs that it no longer has, the latest first, if it keeps a history."""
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

    def renew_lease(self, tasks: Collection[Task]) -> Results:
        """Moves each copy's lease to its job's `lease_expiry`, if the site has leases."""
        return iter(())

    def refresh_credential(self, tasks: Collection[Task]) -> Results:
        """Sends each job's renewed proxy, if the site keeps one."""
        return iter(())

    @abstractmethod
    def diagnose(self, stage: str) -> Stage:
        """Tries one of its grid type's stages, and changes nothing."""

    def probe(self, submitters: Collection[str]) -> list[int] | None:
        """How many of our jobs are idle, running, removed, completed, held and suspended, if that is cheap to ask."""
        return None

    def changes_since(self, submitters: Collection[str], cursor: int, limit: int) -> Answer | None:
        """Our jobs that have changed, and perhaps others, if the site can tell. Its silence means nothing."""
        return None
