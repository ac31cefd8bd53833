"""The jobs, resources and sites that the service knows. Fields that end in `_at` or `_until` are monotonic times."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from gridmanager.core import downtimes
from gridmanager.core.admission import Allowance, Limit
from gridmanager.core.causes import Remains
from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.downtimes import Drain
from gridmanager.core.edit_rules import EditRules
from gridmanager.core.failover import Record
from gridmanager.core.fairness import Quota
from gridmanager.core.health import Health
from gridmanager.core.ids import Site, job_of
from gridmanager.core.jobs import ENDED, LocalJob, RemoteAd, Status
from gridmanager.core.lifecycle import Circumstances, Step
from gridmanager.core.plans.facts import Ruling
from gridmanager.core.retries import Attempts
from gridmanager.core.site.calls import Part
from gridmanager.core.site.credentials import Credential
from gridmanager.core.site.machine import SiteMachine, Timing
from gridmanager.core.site.reachability import Reachability
from gridmanager.core.tracking import Job, State
from gridmanager.core.verdicts import BAD, DEGRADED, Standing
from gridmanager.drivers import GRID_TYPES
from gridmanager.drivers.interface import GridType, Target
from gridmanager.service.clock import Clock
from gridmanager.settings.schema import SiteSettings

NOWHERE = Site("", "", "", "", "")  # Where jobs that name no usable site are kept.


class StepQueue(NamedTuple):
    """Where jobs wait for a step. A `suspect` shared a transfer that failed, and others failed on their `own`."""

    step: Step
    trouble: Literal["suspect", "own"] | None = None


class Logged(NamedTuple):
    """The event that the job's present status calls for is in its log."""

    status: Status | None
    entered: int

    def is_about(self, local: LocalJob) -> bool:
        return self.status is local.status and (self.entered == local.entered or local.status in ENDED)


@dataclass(slots=True, eq=False)
class TrackedJob(Job):
    """A job, with what manage mode has lately tried. None of that is needed after a restart."""

    resource: "Resource" = field(init=False)
    counts_at_site: bool = False
    counts_for_stock: bool = False  # Against stock's limit: until its copy is gone, but not while it is held.
    at_start: bool = False  # It was at its site before we started, and no poll has shown it yet.
    foreign: bool = False  # It came into our scope while the stock gridmanager had it.
    inherited: bool = False  # Stock had it, and logs a start or an eviction seconds before it tells the queue.
    departed: bool = False
    lost_copy: str | None = None  # The remote id that it had when it was held as missing.
    queued: StepQueue | None = None
    tried: Attempts | None = None  # Most jobs need no step for hours.
    logged: Logged | None = None
    ruling: Ruling | None = None
    started_at: float | None = None
    usage_at: float | None = None
    lease_due_at: float = 0.0  # Leases
    group: str | None = None
    counted: int = 0  # Ledger: a hash of what it last saw of the job
    last_copy: str | None = None  # Ledger: the remote id that it last had
    remains: tuple[str | None, Remains] | None = None  # The last fetch: the remote id, and what it found
    running_since: int = 0  # Ledger: in seconds since the epoch, or 0

    @property
    def attempts(self) -> Attempts:
        """For reading. Only `tried` is kept."""
        return self.tried or Attempts()

    @property
    def proxy_expiry(self) -> float | None:
        return self.resource.proxy_expiry or self.resource.proxies.get(self.local.proxy)

    @property
    def current_state(self) -> State:
        return self.state(self.resource.site.answering)


class Condition(NamedTuple):
    """`since` is in seconds since the epoch."""

    health: Health
    reason: str | None
    since: float


@dataclass(slots=True)
class Work:
    """What manage mode is doing at one resource."""

    submitting: set[TrackedJob] = field(default_factory=set)
    fetching: int = 0  # Batches.
    workers: Counter[StepQueue] = field(default_factory=Counter)
    incoming: int = 0
    queues: dict[StepQueue, dict[TrackedJob, None]] = field(default_factory=dict)
    failures: dict[Step, int] = field(default_factory=dict)
    paused_until: dict[Step, float] = field(default_factory=dict)
    full_until: float = 0.0
    emptied_at: dict[StepQueue, float] = field(default_factory=dict)  # When a batch last took all of its jobs.
    swept_in: Circumstances | None = None  # Those of the last sweep since a good poll.

    @property
    def to_submit(self) -> Iterator[TrackedJob]:
        return (job for queue, jobs in self.queues.items() if queue.step is Step.SUBMIT for job in jobs)

    def enqueue(self, job: TrackedJob, queue: StepQueue | None) -> None:
        """The job keeps its place if it is in that queue already."""
        if queue != job.queued:
            if job.queued:
                del (waiting := self.queues[job.queued])[job]
                if not waiting:
                    waiting.clear()  # Only this gives back the room that a long queue took.
            if queue:
                self.queues.setdefault(queue, {})[job] = None
            job.queued = queue


@dataclass(eq=False)
class Resource:
    """The jobs that share a site, an owner and a credential. `Registry` writes the fields that name no other owner."""

    site: "SiteState"
    identity: Identity
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    submitted: int = 0
    counted_for_stock: int = 0
    submitters: set[str] = field(default_factory=set)  # The names of our schedd that its own jobs give.
    made_at: float = field(init=False)
    wanted_at: float = field(init=False)
    credential: Credential = field(init=False)  # SiteLoop, with the next
    condition: Condition = field(init=False)
    stale_copies: dict[str, str] = field(default_factory=dict)  # StaleCopies: global ids by remote id
    kept_until: float = 0.0  # MisreportWatch: its site is still to be asked about jobs that have left
    proxies: dict[str | None, float] = field(default_factory=dict)  # ProxyWatch: expiries by path
    work: Work = field(default_factory=Work)  # Manage mode
    standings: dict[str | None, Standing] = field(default_factory=dict)  # Judge: its own, and each group's
    allowance: Allowance | None = None  # quality.limits, with the next
    served_at: float = 0.0
    early_limit: Limit | None = None  # EarlyJobs: while it has such jobs

    def __post_init__(self) -> None:
        self.made_at = self.wanted_at = self.site.clock.now()
        self.credential, self.condition = (
            Credential(self.identity),
            Condition(Health.UNKNOWN, None, self.site.clock.wall()),
        )

    @property
    def health(self) -> Health:
        return self.condition.health

    @property
    def reason(self) -> str | None:
        return self.condition.reason

    @property
    def since(self) -> float:
        return self.condition.since

    @cached_property
    def key(self) -> str:
        return msgspec.json.encode([self.site.key, self.identity]).decode()

    @property
    def target(self) -> Target:
        return Target(self.identity, self.site.name, self.site.health.address or "")

    @property
    def inspection(self) -> Inspection | None:
        return self.credential.inspection

    @property
    def poll_failure(self) -> str | None:
        """Why its part of the last poll failed, while others were answered."""
        failing, view = self.site.machine.failing, self.credential.view or ""
        failure = failing.get(Part(view, self.identity.owner)) or (failing.get(Part(view)) if view else None)
        return f"polls fail: {failure.reason}" if failure else None

    @property
    def user(self) -> str | None:
        return self.inspection.user if self.inspection else None

    @property
    def expiry(self) -> float | None:
        return self.inspection.expiry if self.inspection else None

    @property
    def proxy_expiry(self) -> float | None:
        return self.inspection.proxy_expiry if self.inspection else None

    @property
    def capacity(self) -> int:
        if self.work.full_until > self.site.clock.now():
            return 0
        return max(self.site.settings.submit.max_jobs - self.against_limit, 0)

    @property
    def against_limit(self) -> int:
        """The jobs that count against `submit.max_jobs`, with those that are on their way."""
        if self.site.settings.stock_limit:
            return self.counted_for_stock + sum(not job.counts_for_stock for job in self.work.submitting)
        return self.submitted + sum(not job.counts_at_site for job in self.work.submitting)

    @property
    def why_full(self) -> str:
        settings = self.site.settings
        return f"full: it has its {settings.submit.max_jobs:,} ({settings.stock_limit or 'submit.max_jobs'})"

    def drain(self, group: str | None = None) -> Drain | None:
        """The drain in force for all of its jobs, or for this group's, that lasts longest."""
        drains = self.site.drains
        return downtimes.longest(each for each in drains if each.covers(self.identity.owner, group)) if drains else None

    def standing_for(self, group: str | None) -> Standing | None:
        """A group with no verdict shares the resource's, unless that is explained by another group's.

        A resource with none shares its owner's at the site in the same way. Other owners' jobs never count here.
        """
        own, whole = self.standings.get(group), self.standings.get(None)
        if own and own.verdict:
            return own
        explained = group and any(name and each.verdict in DEGRADED for name, each in self.standings.items())
        if explained:
            return None
        return whole if whole and whole.verdict else self.owners_standing or whole

    @property
    def owners_standing(self) -> Standing | None:
        """Its owner's bad verdict at the site, over all credentials, if no one resource accounts for that."""
        standing = self.site.standings.get(self.identity.owner)
        return standing if standing and standing.spread and standing.verdict in BAD else None

    @property
    def degraded(self) -> bool:
        """Whether it is, or any of its groups."""
        return any(each and each.verdict in DEGRADED for each in (self.standing_for(None), *self.standings.values()))

    def obstacle(self) -> str | None:
        """Why no job can be submitted here now."""
        if self.health in (Health.DOWN, Health.DENIED):
            return f"{self.health}: {self.reason}"
        if self.drain():
            return "drained"
        if self.health is Health.UNKNOWN:
            return "not asked yet"
        if self.work.full_until > self.site.clock.now():
            return f"full: its {self.site.kind.noun} takes no more jobs"
        return None if self.capacity else self.why_full


@dataclass(slots=True)
class Orphan:
    ad: RemoteAd
    resource: Resource


@dataclass(eq=False)
class SiteState:
    """One site. `Registry` writes the fields that name no other owner."""

    name: Site
    settings: SiteSettings
    clock: Clock
    added_by: str  # The owner against whose share of `limits.sites` it counts.
    address: InitVar[str | None] = None
    machine: SiteMachine = field(init=False)  # SiteLoop
    drains: list[Drain] = field(default_factory=list)  # Downtimes: those in force
    notices: list[Drain] = field(default_factory=list)  # Downtimes: those under way that stop no jobs
    resources: dict[Identity, Resource] = field(default_factory=dict)
    submitted: int = 0
    may_have_copies: bool = False
    submitters: dict[str, set[str]] = field(default_factory=dict)  # By owner.
    made_at: float = field(init=False)
    down_since: float | None = None  # SiteLoop: in seconds since the epoch
    orphans: dict[str, Orphan] = field(default_factory=dict)  # OrphanWatch
    let_go: dict[str, float] = field(default_factory=dict)  # Whoever removes a copy: until when it may still show
    standing: Standing = field(default_factory=Standing)  # Judge, with the next
    standings: dict[str, Standing] = field(default_factory=dict)  # Each owner's, over all credentials.
    record: Record = field(default_factory=Record)  # Whoever sees a wait or a failure adds it.

    def __post_init__(self, address: str | None) -> None:
        self.machine = SiteMachine(self.key, self.timing, self.kind.directory, address, bool(self.kind.heartbeat))
        self.made_at = self.clock.now()

    @property
    def key(self) -> str:
        return self.name.key

    @property
    def timing(self) -> Timing:
        poll, ping = self.settings.poll, self.settings.ping
        return Timing(
            poll.interval, poll.probe_interval if self.kind.probes else None, ping.interval, ping.max_interval
        )

    @property
    def health(self) -> Reachability:
        return self.machine.reach

    @property
    def submitter_names(self) -> list[str]:
        return sorted(set().union(*self.submitters.values()))

    @property
    def kind(self) -> GridType:
        return GRID_TYPES.get(self.name.grid_type) or next(iter(GRID_TYPES.values()))

    def removed(self, remote_ids: Iterable[str]) -> None:
        """The site has been told to remove these copies, so they are no orphans."""
        if self.kind.removal_takes:
            self.let_go.update(dict.fromkeys(remote_ids, self.clock.now() + self.kind.removal_takes))

    @property
    def answering(self) -> bool:
        return self.machine.answering

    def jobs(self) -> Iterator[TrackedJob]:
        for resource in self.resources.values():
            yield from resource.jobs.values()

    def reader(self, view: str | None = None) -> Resource | None:
        """The resource whose credential is used for queries in that view, or in any."""
        credential = self.machine.credentials.reader(view)
        return self.resources[credential.identity] if credential else None


@dataclass(slots=True)
class SetAside:
    """`step` failed because of the job. With no `reason`, it is only one of those among which the culprit is sought."""

    step: str
    reason: str | None
    retry_at: float

    def __str__(self) -> str:
        if self.reason is None:
            return f"set aside for a moment: we could not {self.step} for its owner, and are looking for the cause"
        return f"set aside: we could not {self.step}: {self.reason}"


@dataclass(slots=True)
class FeedState:
    """`source` is fit for anyone to see. `last_read` is when the copy was made, in seconds since the epoch."""

    format: str
    source: str
    last_read: float | None
    problem: str | None
    downtimes: list[Drain] = field(default_factory=list)


@dataclass
class Fleet:
    """Written by `Registry`. It is `known` once the local queue has been read.

    Until then, `early` are the jobs that have come or changed since that read began.
    """

    known: bool = False
    early: set[TrackedJob] = field(default_factory=set)
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    sites: dict[str, SiteState] = field(default_factory=dict)
    site_quota: Quota = field(default_factory=Quota)
    by_identity: dict[Identity, dict[Resource, None]] = field(default_factory=dict)
    drains: list[Drain] = field(default_factory=list)  # Downtimes: those in force
    feeds: dict[str, FeedState] = field(default_factory=dict)  # Feeds
    edit_rules: EditRules = field(default_factory=EditRules)  # PolicyPass: as last read
    set_aside: dict[str, SetAside] = field(default_factory=dict)  # Isolation: by job id

    def job_behind(self, global_id: str | None) -> TrackedJob | None:
        """The local job that a copy was made for, if it is still in the queue."""
        job = self.jobs.get(job_of(global_id or "") or "")
        return job if job and job.local.global_id == global_id else None

    def real_sites(self) -> list[SiteState]:
        return [site for site in self.sites.values() if site.name != NOWHERE]

    def resources(self) -> list[Resource]:
        return [resource for site in self.real_sites() for resource in site.resources.values()]
