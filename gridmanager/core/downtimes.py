"""Drains: who gets no new jobs where, and from when to when. Times are in seconds since the epoch."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, tzinfo

import msgspec

from gridmanager.core.cron import next_firing
from gridmanager.core.durations import parse_duration
from gridmanager.core.text import span

_CLOCK = re.compile(r"\d\d?:\d\d")
_DATE = re.compile(r"\d{4}-")
_ADVICE = "write a duration from now such as 4h, or a time such as 14:30, 2031-03-02T08:00 or 2031-03-02T08:00+01:00"


class Drain(msgspec.Struct, frozen=True, omit_defaults=True):
    """`match` is a whole GridResource, or a glob. `cron` is set on one that the settings give. A stored format."""

    match: str
    owner: str | None = None
    group: str | None = None
    start: float | None = None
    until: float | None = None
    by: str | None = None
    reason: str | None = None
    cron: str | None = None

    def in_force(self, now: float) -> bool:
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


def parse_time(text: str, now: float, zone: tzinfo) -> float:
    """A time to come, or a duration from now. Raises ValueError with a message for the person who wrote it."""
    text = text.strip()
    if text.lower() == "now":
        return now
    if not _CLOCK.match(text) and not _DATE.match(text):
        try:
            return now + parse_duration(text)
        except ValueError as error:
            raise ValueError(f"{str(error).partition(';')[0]}; {_ADVICE}") from None
    try:
        written = re.sub(r"\s*UTC$", "Z", text.upper())
        written = re.sub(r" (?=[-+]\d\d:?\d\d$)", "", re.sub(r"(^|[ T])(\d:)", r"\g<1>0\2", written))
        moment = _today(written, now, zone) if _CLOCK.match(text) else datetime.fromisoformat(written)
        readings = _readings(moment, zone)
    except (ValueError, OverflowError):
        raise ValueError(f"{text[:40]!r} is not a time; {_ADVICE}") from None
    if not readings:
        raise ValueError(f"{text!r} does not exist in {zone}, where the clocks skip it; give another time")
    if len(readings) > 1:
        both = " or ".join(local_time(each, zone) for each in readings)
        raise ValueError(f"{text!r} is ambiguous, since the clocks go back then; write {both}")
    if readings[0] <= now:
        past = f"{local_time(readings[0], zone)} is in the past, by {span(now - readings[0])}"
        raise ValueError(f"{past}; give a time to come, with its date")
    return readings[0]


def _today(clock: str, now: float, zone: tzinfo) -> datetime:
    written = time.fromisoformat(clock)
    today: date = datetime.fromtimestamp(now, written.tzinfo or zone).date()
    return datetime.combine(today, written)


def _readings(moment: datetime, zone: tzinfo) -> list[float]:
    """The instants at which a clock shows this."""
    if moment.tzinfo:
        return [moment.astimezone(UTC).timestamp()]
    folds = sorted({moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)})
    return [each for each in folds if datetime.fromtimestamp(each, zone).replace(tzinfo=None) == moment]


def local_time(moment: float, zone: tzinfo | None = None) -> str:
    """With its zone, in a form that `parse_time` reads. The zone is by default the host's."""
    return datetime.fromtimestamp(moment, UTC).astimezone(zone).isoformat(" ", "seconds")


def describe(drain: Drain, now: float) -> str:
    """Such as `by root until 2031-03-02 08:00:00+01:00 (4h from now): new disks`."""
    scope = "".join(f" for {kind} {name}" for kind, name in (("owner", drain.owner), ("group", drain.group)) if name)
    start = f" from {local_time(drain.start)}" if drain.start and drain.start > now else ""
    until = f"until {local_time(drain.until)} ({span(drain.until - now)} from now)" if drain.until else "until resumed"
    by = f" by {drain.by}" if drain.by else ""
    return f"{scope}{by}{start} {until}{f': {drain.reason}' if drain.reason else ''}".lstrip()
