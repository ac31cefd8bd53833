"""Schedules in crontab's notation."""

import re
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Any

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_DAY_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([1-7]))?")
_ADVICE = 'write minute, hour, day, month and day of the week, such as "0 8 * * tue"'


def next_firing(cron: str, earliest: float, zone: tzinfo) -> float | None:
    """The first time from `earliest` on. Raises ValueError, with advice, for a text that is not a schedule."""
    moment = datetime.fromtimestamp(earliest, zone)
    firings = (trigger.get_next_fire_time(None, moment) for trigger in _triggers(cron, zone))
    return min((float(firing.timestamp()) for firing in firings if firing), default=None)


@lru_cache(maxsize=1024)
def _triggers(cron: str, zone: tzinfo) -> list[Any]:
    # Imported here since every command reads the settings, and few of them have a schedule.
    from apscheduler.triggers.cron import CronTrigger

    fields = cron.lower().split()
    if len(fields) != 5:
        raise ValueError(f"{cron[:60]!r} has {len(fields)} fields, not 5; {_ADVICE}")
    minute, hour, day, month, weekdays = fields
    try:
        names = _weekday_names(weekdays)
        # Where both kinds of day are given, cron fires on either, and CronTrigger only on both at once.
        either = not day.startswith("*") and not weekdays.startswith("*")
        days = [(day, "*"), ("*", names)] if either else [(day, names)]
        return [CronTrigger(None, month, date, None, name, hour, minute, timezone=zone) for date, name in days]
    except ValueError as error:
        raise ValueError(f"{cron[:60]!r} is not a schedule ({str(error)[:120]}); {_ADVICE}") from None


def _weekday_names(field: str) -> str:
    """By name, since cron counts from Sunday and CronTrigger from Monday."""
    days: set[int] = set()
    for part in field.split(","):
        found = _DAY_RANGE.fullmatch(part)
        if found is None:
            raise ValueError(f"{part!r} is not a day of the week")
        first = _weekday(found[1] or "0")
        last = _weekday(found[2]) if found[2] else first if found[1] and not found[3] else 7
        days.update(day % 7 for day in range(first, last + 1 if last >= first else last + 8, int(found[3] or 1)))
    return ",".join(_DAYS[day] for day in sorted(days))


def _weekday(text: str) -> int:
    if text in _DAYS:
        return _DAYS.index(text)
    if re.fullmatch("[0-7]", text):
        return int(text)
    raise ValueError(f"{text!r} is not a day of the week")
