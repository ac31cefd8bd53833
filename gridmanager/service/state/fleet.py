"""The jobs, resources and sites that the service knows. Fields that end in `_at` or `_until` are monotonic times."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failover import Record
from gridmanager.core.health import Health, SiteHealth, Verification
from gridmanager.core.ids import Site, job_of
from gridmanager.core.jobs import RemoteAd
from gridmanager.core.lifecycle import Step
from gridmanager.core.tracking import Job, State
from gridmanager.drivers.interface import Target
from gridmanager.settings.schema import SiteSettings

NOWHERE = Site("", "", "", "", "")  # Where jobs that name no usable site are kept.


@dataclass(slots=True, eq=False)
class TrackedJob(Job):
    """A job, with what manage mode has lately tried. None of that is needed after a restart."""

    resource: "Resource" = field(init=False)
    takes_room: bool = False
    at_start: bool = False  # It was at its site before we started, and no poll has shown it yet.
    foreign: bool = False  # It came into our scope while the stock gridmanager had it.
    departed: bool = False
    lost_copy: str | None = None  # The remote id that it had when it was held as missing.
    queued: Step | None = None
    last_step: Step | None = None
    last_at: float = 0.0
    repeats: int = 0
    failed_step: Step | None = None
    failures: int = 0
    retry_at: float = 0.0
    trouble: str | None = None
    spooled_at: float | None = None
    usage_at: float | None = None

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

    submitting: int = 0
    incoming: int = 0
    waiting: dict[Step, dict[TrackedJob, None]] = field(default_factory=dict)
    setbacks: int = 0
    paused_until: float = 0.0
    full_until: float = 0.0


@dataclass(eq=False)
class Resource:
    """The jobs that share a site, an owner and a credential. `Registry` writes the fields that name no other owner."""

    site: "SiteState"
    identity: Identity
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    submitted: int = 0
    made_at: float = field(default_factory=time.monotonic)
    wanted_at: float = field(default_factory=time.monotonic)
    inspection: Inspection | None = None  # CredentialWatch
    verification: Verification = field(default_factory=Verification)  # Verifier
    condition: Condition = field(default_factory=lambda: Condition(Health.UNKNOWN, None, time.time()))  # HealthReporter
    stale_copies: dict[str, str] = field(default_factory=dict)  # StaleCopies: global ids by remote id
    work: Work = field(default_factory=Work)  # Manage mode

    @property
    def health(self) -> Health:
        return self.condition.health

    @property
    def reason(self) -> str | None:
        return self.condition.reason

    @property
    def since(self) -> float:
        return self.condition.since

    @property
    def key(self) -> str:
        return msgspec.json.encode([self.site.key, self.identity]).decode()

    @property
    def target(self) -> Target:
        return Target(self.identity, self.site.name, self.site.health.address or "")

    @property
    def has_credential(self) -> bool:
        return self.inspection is not None and self.inspection.problem is None

    @property
    def expiry(self) -> float | None:
        return self.inspection.expiry if self.inspection else None

    @property
    def proxy_expiry(self) -> float | None:
        return self.inspection.proxy_expiry if self.inspection else None

    @property
    def room(self) -> int:
        if self.work.full_until > time.monotonic():
            return 0
        return max(self.site.settings.submit.max_jobs - self.submitted - self.work.submitting, 0)

    def obstacle(self) -> str | None:
        """Why no job can be submitted here now."""
        if self.health in (Health.DOWN, Health.DENIED):
            return f"{self.health}: {self.reason}"
        if self.site.drained:
            return "drained"
        if self.health is Health.UNKNOWN:
            return "not asked yet"
        if self.work.full_until > time.monotonic():
            return "full: its schedd takes no more jobs"
        return None if self.room else f"full: it has its {self.site.settings.submit.max_jobs:,} (submit.max_jobs)"


@dataclass(slots=True)
class Orphan:
    ad: RemoteAd
    resource: Resource


@dataclass(eq=False)
class SiteState:
    """One site. `Registry` writes the fields that name no other owner."""

    name: Site
    settings: SiteSettings
    health: SiteHealth  # Watcher
    drained: bool = False
    resources: dict[Identity, Resource] = field(default_factory=dict)
    submitters: set[str] = field(default_factory=set)
    made_at: float = field(default_factory=time.monotonic)
    down_since: float | None = None  # HealthReporter: in seconds since the epoch
    orphans: dict[str, Orphan] = field(default_factory=dict)  # OrphanWatch
    record: Record = field(default_factory=Record)  # Whoever sees a wait or a failure adds it.

    @property
    def key(self) -> str:
        return self.name.key

    @property
    def answering(self) -> bool:
        return self.health.poll_failure is None and self.health.outage is None and self.polling_resource() is not None

    def jobs(self) -> Iterator[TrackedJob]:
        for resource in self.resources.values():
            yield from resource.jobs.values()

    def polling_resource(self) -> Resource | None:
        """The resource whose credential the shared queries use: one that the site has accepted, if there is one."""
        usable = [each for each in self.resources.values() if each.has_credential and not each.verification.refusal]
        return min(usable, key=lambda each: (each.verification.accepted is None, each.identity.owner), default=None)


@dataclass
class Fleet:
    """Written by `Registry`. It is `known` once the local queue has been read."""

    known: bool = False
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    sites: dict[str, SiteState] = field(default_factory=dict)

    def job_behind(self, global_id: str | None) -> TrackedJob | None:
        """The local job that a copy was made for, if it is still in the queue."""
        job = self.jobs.get(job_of(global_id or "") or "")
        return job if job and job.local.global_id == global_id else None

    def real_sites(self) -> list[SiteState]:
        return [site for site in self.sites.values() if site.name != NOWHERE]

    def resources(self) -> list[Resource]:
        return [resource for site in self.real_sites() for resource in site.resources.values()]
