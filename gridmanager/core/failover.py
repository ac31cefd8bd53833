"""Chooses among the sites that a job lists."""

from collections.abc import Sequence
from dataclasses import dataclass

from gridmanager.core.ids import Site
from gridmanager.core.jobs import LocalJob
from gridmanager.core.text import span

HALF_LIFE = 1800.0  # Seconds after which what was seen at a site counts half as much.
TOLERABLE_WAIT = 600.0  # A wait this long, in seconds, halves a site's rank.
LONGEST_LEASE_GRACE = 300  # Seconds for the site's clock to differ, and for it to act on an expired lease.


@dataclass(slots=True)
class Record:
    """The waits and failures seen lately at a site. Times are monotonic."""

    failures: float = 0.0
    waited: float = 0.0
    waits: float = 0.0
    updated_at: float = 0.0

    def add(self, now: float, failures: float = 0.0, wait: float | None = None) -> None:
        fade = 0.5 ** (max(now - self.updated_at, 0.0) / HALF_LIFE)
        self.failures = self.failures * fade + failures
        self.waited = self.waited * fade + (wait or 0.0)
        self.waits = self.waits * fade + (wait is not None)
        self.updated_at = now

    @property
    def typical_wait(self) -> float:
        return self.waited / max(self.waits, 1.0)


@dataclass(frozen=True, slots=True)
class Candidate:
    """`obstacle` says why the site can't take the job now. `degraded` is its verdict, if that is a bad one."""

    site: Site
    obstacle: str | None
    free: int = 0
    wait: float = 0.0
    failures: float = 0.0
    degraded: str | None = None

    @property
    def rank(self) -> float:
        return self.free / (1 + self.wait / TOLERABLE_WAIT) / (1 + self.failures)

    def __str__(self) -> str:
        record = f"{self.free:,} free, waits of {span(self.wait)}, {self.failures:.1f} recent failures"
        return self.obstacle or (f"{self.degraded}, {record}" if self.degraded else record)


def best(candidates: Sequence[Candidate]) -> Candidate | None:
    """A degraded site only if there is no other. Among equals, the one listed first."""
    usable = (each for each in candidates if each.obstacle is None)
    return max(usable, key=lambda each: (not each.degraded, each.rank), default=None)


def may_move(local: LocalJob, max_moves: int, sites: int) -> bool:
    """A job that has no remote copy gets one more move for each site, since staying put may mean never running."""
    return local.moves < max_moves + (0 if local.grid_job_id else sites)


def lease_has_expired(local: LocalJob, now: float) -> bool:
    if not local.lease or not local.lease_expiry:
        return False
    return now > local.lease_expiry + min(local.lease, LONGEST_LEASE_GRACE)
