"""Drains: who gets no new jobs where, and from when to when. Times are in seconds since the epoch."""

from collections.abc import Iterable
from datetime import tzinfo

import msgspec

from gridmanager.core.cron import next_firing
from gridmanager.core.text import span
from gridmanager.core.times import local_time


class Drain(msgspec.Struct, frozen=True, omit_defaults=True):
    """`match` is a whole GridResource, a site's name, or a glob. This is a stored format.

    `cron` is set on one that the settings give. On one that a `feed` announces, `match` is a host, and `entry` is the
    feed's own id. That stops jobs only if it is an outage, and no operator has `overridden` it.
    """

    match: str
    owner: str | None = None
    group: str | None = None
    start: float | None = None
    until: float | None = None
    by: str | None = None
    reason: str | None = None
    cron: str | None = None
    feed: str | None = None
    entry: str | None = None
    severity: str | None = None
    overridden: str | None = None

    @property
    def stops_jobs(self) -> bool:
        return self.severity in (None, "outage") and not self.overridden

    def in_force(self, now: float) -> bool:
        return self.stops_jobs and self.is_under_way(now)

    def is_under_way(self, now: float) -> bool:
        return (self.start or 0) <= now and not self.is_over(now)

    def is_over(self, now: float) -> bool:
        return self.until is not None and self.until <= now

    def covers(self, owner: str, group: str | None) -> bool:
        return self.owner in (None, owner) and self.group in (None, group)


def occurrence(cron: str, duration: float, now: float, zone: tzinfo) -> tuple[float, float] | None:
    """The start and end of the downtime that is under way, or else of the next."""
    start = next_firing(cron, int(now - duration) + 1, zone)
    return None if start is None else (start, start + duration)


def longest(drains: Iterable[Drain]) -> Drain | None:
    return max(drains, key=lambda drain: drain.until or float("inf"), default=None)


def next_change(drains: Iterable[Drain], now: float) -> float | None:
    moments = (moment for drain in drains for moment in (drain.start, drain.until))
    return min((moment for moment in moments if moment is not None and moment > now), default=None)


def describe(drain: Drain, now: float) -> str:
    """Such as `by root until 2031-03-02 08:00:00+01:00 (4h from now): new disks`."""
    scope = "".join(f" for {kind} {name}" for kind, name in (("owner", drain.owner), ("group", drain.group)) if name)
    start = f" from {local_time(drain.start)}" if drain.start and drain.start > now else ""
    until = f"until {local_time(drain.until)} ({span(drain.until - now)} from now)" if drain.until else "until resumed"
    by = f" by {drain.by}" if drain.by else ""
    return f"{scope}{by}{start} {until}{f': {drain.reason}' if drain.reason else ''}".lstrip()
