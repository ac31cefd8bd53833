"""What the metrics are made from at a scrape."""

from collections.abc import Sequence

import msgspec


class ResourceSample(msgspec.Struct, frozen=True):
    schedd: str
    pool: str
    owner: str
    state: str
    drained: bool
    jobs: dict[tuple[str, str | None], int]
    """Counts by job state and remote status."""
    orphans: int
    credential_expiry: float | None
    held: int = 0
    verdict: str | None = None
    throttled: bool = False
    degraded_groups: int = 0
    outcomes: dict[str, int] = {}
    """Counts within `quality.window`, by kind."""


class SiteSample(msgspec.Struct, frozen=True):
    schedd: str
    pool: str
    last_poll: float | None
    poll_interval: float
    verdict: str | None = None


class FeedSample(msgspec.Struct, frozen=True):
    format: str
    source: str
    up: bool


class Snapshot(msgspec.Struct, frozen=True):
    """Read on another thread, so it must share nothing that the loop goes on changing."""

    mode: str
    local_up: bool
    reload_ok: bool
    invalid_jobs: int
    resources: Sequence[ResourceSample]
    sites: Sequence[SiteSample]
    feeds: Sequence[FeedSample] = ()
