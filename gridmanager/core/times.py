"""Times as people write them: a duration, a clock time, a date and time, or seconds since the epoch.

The parsers return seconds since the epoch, and raise ValueError with a message for the person who wrote the text.
"""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

from gridmanager.core.durations import LONGEST, parse_duration
from gridmanager.core.text import span

LATEST = 2**37  # In the year 6325. A count of milliseconds is beyond it.

_CLOCK = re.compile(r"\d\d?:\d\d")
_DATE = re.compile(r"\d{4}-")
_NUMBER = re.compile(r"(@?)([0-9]+(?:\.[0-9]*)?)")
_TIMES = "a time such as 14:30, 2031-03-02T08:00 or 2031-03-02T08:00+01:00, or seconds since the epoch"


def parse_time(text: str, now: float, zone: tzinfo, may_be_past: bool = False) -> float:
    """A duration counts from now, and a clock time is today's."""
    moment = _parse(text, now, zone, ahead=True)
    if moment < now and not may_be_past:
        past = f"{local_time(moment, zone)} is in the past, by {span(now - moment)}"
        raise ValueError(f"{past}; give a time to come, with its date")
    return moment


def parse_past(text: str, now: float, zone: tzinfo) -> float:
    """A duration counts back from now, and a clock time is the latest at which the clock showed that."""
    moment = _parse(text, now, zone, ahead=False)
    return _parse(text, now, zone, ahead=False, days=-1) if moment > now and _is_clock(text) else moment


def parse_end(text: str, since: str | None, now: float, zone: tzinfo) -> float:
    """Like `parse_past`, but a clock time is the first after `since`, unless that is a duration."""
    if not (since and _is_clock(text)) or _instant(since.strip(), now, zone, 0) is None:
        return parse_past(text, now, zone)
    start = parse_past(since, now, zone)
    moment = _parse(text, start, zone, ahead=False)
    return moment if moment > start else _parse(text, start, zone, ahead=False, days=1)


def local_time(moment: float, zone: tzinfo | None = None) -> str:
    """With its zone, in a form that the parsers read. The zone is by default the host's."""
    return datetime.fromtimestamp(moment, UTC).astimezone(zone).isoformat(" ", "seconds")


def short_time(moment: float, form: str = "%Y-%m-%d %H:%M") -> str:
    """In the host's zone, which it doesn't name."""
    return datetime.fromtimestamp(moment, UTC).astimezone().strftime(form)


def short_period(since: float, until: float) -> str:
    """Such as `from 2031-03-02 08:00 to 14:30 CET`."""
    zones = [short_time(each, " %Z") for each in (since, until)]
    start, end = short_time(since), short_time(until)
    return f"from {start}{zones[0] * (zones[0] != zones[1])} to {end.removeprefix(start[:11])}{zones[1]}"


def _is_clock(text: str) -> bool:
    return bool(_CLOCK.match(text.strip()))


def _parse(text: str, now: float, zone: tzinfo, ahead: bool, days: int = 0) -> float:
    text = text.strip()
    if text.lower() == "now":
        return now
    if (moment := _instant(text, now, zone, days)) is None:
        try:
            return now + parse_duration(text) if ahead else max(now - parse_duration(text), 0.0)
        except ValueError as error:
            advice = f"write a duration {'from now ' * ahead}such as 4h, {_TIMES}"
            raise ValueError(f"{str(error).partition(';')[0]}; {advice}") from None
    if not 0 <= moment <= LATEST:
        raise ValueError(f"{text[:40]!r} is not a time: it is before 1970, or thousands of years away")
    return moment


def _instant(text: str, now: float, zone: tzinfo, days: int) -> float | None:
    """None for what can only be a duration. A clock time is that of `days` after today."""
    if (number := _NUMBER.fullmatch(text)) and (number[1] or float(number[2]) > LONGEST):
        return float(number[2])
    if not _CLOCK.match(text) and not _DATE.match(text):
        return None
    try:
        written = re.sub(r"\s*UTC$", "Z", text.upper())
        written = re.sub(r" (?=[-+]\d\d:?\d\d$)", "", re.sub(r"(^|[ T])(\d:)", r"\g<1>0\2", written))
        moment = _on_day(written, now, zone, days) if _CLOCK.match(text) else datetime.fromisoformat(written)
        readings = _readings(moment, zone)
    except (ValueError, OverflowError):
        raise ValueError(f"{text[:40]!r} is not a time; write a duration such as 4h, {_TIMES}") from None
    if not readings:
        raise ValueError(f"{text!r} does not exist in {zone}, where the clocks skip it; give another time")
    if len(readings) > 1:
        both = " or ".join(local_time(each, zone) for each in readings)
        raise ValueError(f"{text!r} is ambiguous, since the clocks go back then; write {both}")
    return readings[0]


def _on_day(clock: str, now: float, zone: tzinfo, days: int) -> datetime:
    written = time.fromisoformat(clock)
    return datetime.combine(datetime.fromtimestamp(now, written.tzinfo or zone).date() + timedelta(days), written)


def _readings(moment: datetime, zone: tzinfo) -> list[float]:
    """The instants at which a clock shows this."""
    if moment.tzinfo:
        return [moment.astimezone(UTC).timestamp()]
    folds = sorted({moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)})
    return [each for each in folds if datetime.fromtimestamp(each, zone).replace(tzinfo=None) == moment]
