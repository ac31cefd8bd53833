"""The jobs, resources and sites that the service knows. Fields that end in `_at` or `_until` are monotonic times."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import msgspec

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failover import Record
from gridmanager.core.failures import Failure
from gridmanager.core.ids import Site
from gridmanager.core.jobs import RemoteAd
from gridmanager.core.lifecycle import Step
from gridmanager.core.tracking import Job, State
from gridmanager.settings.schema import SiteSettings
from gridmanager.workers.messages import Target

NOWHERE = Site("", "", "")  # Where jobs that name no usable site are kept.


class Health(StrEnum):
    UNKNOWN = "unknown"
    UP = "up"
    DOWN = "down"
    DENIED = "denied"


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


@dataclass(eq=False)
class Resource:
    """The jobs that share a remote schedd, an owner and a credential. `since` is in seconds since the epoch."""

    site: "SiteState"
    identity: Identity
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    made_at: float = field(default_factory=time.monotonic)
    wanted_at: float = field(default_factory=time.monotonic)
    health: Health = Health.UNKNOWN
    reason: str | None = None
    since: float = field(default_factory=time.time)
    inspection: Inspection | None = None
    verified: str | None = None  # The fingerprint of the credential that the site last gave its verdict on.
    refusal: str | None = None
    refusals: int = 0
    verify_at: float | None = None
    leftovers: dict[str, str] = field(default_factory=dict)  # Copies to remove: remote id to global id.
    submitted: int = 0
    submitting: int = 0
    incoming: int = 0
    waiting: dict[Step, dict[TrackedJob, None]] = field(default_factory=dict)
    setbacks: int = 0
    paused_until: float = 0.0
    full_until: float = 0.0

    @property
    def key(self) -> str:
        return msgspec.json.encode([self.site.key, self.identity]).decode()

    @property
    def target(self) -> Target:
        return Target(self.identity, self.site.name.schedd, self.site.address or "")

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
        if self.full_until > time.monotonic():
            return 0
        return max(self.site.settings.submit.max_jobs - self.submitted - self.submitting, 0)

    def judge(self) -> tuple[Health, str | None]:
        if self.inspection and self.inspection.problem:
            return Health.DENIED, self.inspection.problem
        if self.site.outage:
            return Health.DOWN, self.site.outage.reason
        if self.refusal:
            return Health.DENIED, self.refusal
        if self.site.reached and self.verified is not None:
            return Health.UP, f"polls fail: {self.site.poll_failure.reason}" if self.site.poll_failure else None
        return Health.UNKNOWN, None

    def obstacle(self) -> str | None:
        """Why no job can be submitted here now."""
        if self.health in (Health.DOWN, Health.DENIED):
            return f"{self.health}: {self.reason}"
        if self.site.drained:
            return "drained"
        if self.health is Health.UNKNOWN:
            return "not asked yet"
        if self.full_until > time.monotonic():
            return "full: its schedd takes no more jobs"
        return None if self.room else f"full: it has its {self.site.settings.submit.max_jobs:,} (submit.max_jobs)"


@dataclass(slots=True)
class Orphan:
    ad: RemoteAd
    resource: Resource


@dataclass(eq=False)
class SiteState:
    """A remote schedd. `last_poll` and `down_since` are in seconds since the epoch."""

    name: Site
    settings: SiteSettings
    resources: dict[Identity, Resource] = field(default_factory=dict)
    submitters: set[str] = field(default_factory=set)
    address: str | None = None
    reached: bool = False
    outage: Failure | None = None
    down_since: float = 0.0
    poll_failure: Failure | None = None
    last_poll: float | None = None
    made_at: float = field(default_factory=time.monotonic)
    polled_at: float | None = None
    drained: bool = False
    orphans: dict[str, Orphan] = field(default_factory=dict)
    former_owners: dict[str, Resource] = field(default_factory=dict)  # By remote id, of jobs that left a copy here.
    record: Record = field(default_factory=Record)

    @property
    def key(self) -> str:
        return self.name.key

    @property
    def answering(self) -> bool:
        return self.poll_failure is None and self.outage is None and self.speaker() is not None

    def jobs(self) -> Iterator[TrackedJob]:
        for resource in self.resources.values():
            yield from resource.jobs.values()

    def speaker(self) -> Resource | None:
        """The resource whose credential the shared queries use: one that the site has accepted, if there is one."""
        usable = [each for each in self.resources.values() if each.has_credential and not each.refusal]
        return min(usable, key=lambda each: (each.verified is None, each.identity.owner), default=None)


@dataclass
class Fleet:
    jobs: dict[str, TrackedJob] = field(default_factory=dict)
    sites: dict[str, SiteState] = field(default_factory=dict)

    def real_sites(self) -> list[SiteState]:
        return [site for site in self.sites.values() if site.name != NOWHERE]

    def resources(self) -> list[Resource]:
        return [resource for site in self.real_sites() for resource in site.resources.values()]
