"""What a run leaves to be judged. All but the service's own announcements is seen without asking the service."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.chaos.plan import Job

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
EXECUTE_EVENT, TERMINATED_EVENT, ABORTED_EVENT, SENT_EVENT = 1, 5, 9, 27
# Constraints for jobs and their copies. What becomes of the bad neighbour's own is not judged.
NEIGHBOURS, JUDGED = "BadNeighbour =!= undefined", "BadNeighbour =?= undefined"
USER_HOLD = "held by the chaos user"
DISAPPEARED = "Job disappeared from remote schedd"
WARNING = "may run twice"  # What a hold must say, if its release may do that.
STAGING = ".gridmanager-"  # How the names of the service's staging folders begin.
MAIN, FORK_SERVER, CHILD = "the main process", "fork server", "child"


class Copy(NamedTuple):
    """A remote copy that has left its site's queue, as the site's history has it."""

    name: str  # Its GlobalJobId, with which it signs the ledger.
    removed_while: int | None = None  # Its status until then, if it was removed.
    restarted: bool = False  # The site started it more than once.

    @property
    def remote_id(self) -> str:
        """At a schedd."""
        return self.name.split("#")[1]


class Move(NamedTuple):
    """A change of a job's GridResource, as the local schedd's queue log has it."""

    to: str
    left: str | None = None  # The remote id of its last copy at the site that it left.


@dataclass
class Record:
    """One job."""

    job: Job
    id: str = ""
    owner: int = 0
    # What its user did and saw.
    removed: bool = False
    releases: int = 0
    moves_asked: int = 0
    undone_holds: int = 0
    unasked_holds: list[str] = field(default_factory=list)
    awaited_holds: set[str] = field(default_factory=set)  # Left for the service to release, as its copy was hidden.
    # The names of the copies that it had when its user held it, at a site that can't hold one.
    stopped: set[str] = field(default_factory=set)
    # The remote ids of its copies that the ARC CE denied while their files were away.
    hidden: set[str] = field(default_factory=set)
    # The remote ids of its copies that were in a queue when that was wiped, or that their site lost by itself.
    destroyed: list[str] = field(default_factory=list)
    # How often the local schedd was killed while its queue log had the job as removed, and as no manager's.
    interruptions: int = 0
    # The copies that signed the ledger, each once, in order.
    ran: list[str] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    lapsed: bool = False  # Its lease ran out at its site before its output was here.
    stale_proxy: bool = False  # With all healed, its running copy never got the last renewal.
    # From the local schedd. The status is None if it is in neither the queue nor the history.
    queued: bool = False
    status: int | None = None
    exit_code: int | None = None
    moves: list[Move] = field(default_factory=list)
    expired: bool = False  # Its own policy removed it.
    dropped_by_schedd: bool = False  # It had no copy, so the service had no part in its end.
    # From its user's folder. For each output file, the copy that wrote it, or None if it is absent or damaged.
    outputs: list[str | None] = field(default_factory=list)
    log: list[int] = field(default_factory=list)
    called_for: Counter[int] = field(default_factory=Counter)  # The events for the changes that its queue stored.
    waited: float | None = None  # Seconds that a timed job took to reach its site, or to be removed by its policy.

    @property
    def log_name(self) -> str:
        return f"cluster{self.id.partition('.')[0]}.log"


class Usage(NamedTuple):
    megabytes: float
    descriptors: int


class Sample(NamedTuple):
    """The service's processes at one moment."""

    usage: dict[str, Usage]  # By a name that no other process has had.
    descendants: int = 0
    strays: int = 0  # Those of them that are zombies or orphans.
    settled: bool = True  # No fault kills any of them from here on.


@dataclass
class Evidence:
    jobs: dict[str, Record] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    changed_files: list[Path] = field(default_factory=list)
    unasked_files: list[Path] = field(default_factory=list)
    crashes: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    diary: list[dict[str, Any]] = field(default_factory=list)
    neighbours_jobs: set[str] = field(default_factory=set)  # Their ids.
    completed_under_faults: int = 0
    proxies_checked: int = 0
    forgeries: int = 0
    slow_fetches: int = 0  # Of jobs that had finished at their site for longer than their lease.

    def note(self, message: str, job: str | None = None) -> None:
        """Has the shape of the service's events, so that the two can be read as one story."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        self.diary.append({"time": now, "event": "chaos", "message": message, "job": job})
