"""Durations as people write them."""

import re

# Ten years. Anything longer is a slip, and far longer ones overflow dates and timers.
LONGEST = 3650 * 86400.0

_UNITS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1.0, "s sec secs second seconds"),
        (60.0, "m min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86400.0, "d day days"),
        (604800.0, "w week weeks"),
    )
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SECONDS = re.compile(rf"\+?{_NUMBER}(?:[eE][-+]?[0-9]+)?")
_PART = re.compile(rf"({_NUMBER})\s*([A-Za-z]+)\s*")
_ADVICE = "write a number of seconds, or a text such as 500ms, 30s, 5m, 1h30m or 7d"


def parse_duration(text: str) -> float:
    """Seconds, from zero to ten years. Raises ValueError with a message for the person who wrote the text."""
    text = text.strip()
    if text.startswith("-"):
        raise ValueError(f"a duration can't be negative; {_ADVICE}")
    seconds = float(text) if _SECONDS.fullmatch(text) else _sum_of_parts(text)
    if seconds > LONGEST:
        raise ValueError(f"{text[:40]!r} is too long; the longest duration is 3650d")
    return seconds


def _sum_of_parts(text: str) -> float:
    seconds, position, previous = 0.0, 0, float("inf")
    while position == 0 or position < len(text):
        part = _PART.match(text, position)
        if part and part[2] == "M":
            raise ValueError(f"{text[:40]!r} could mean minutes or months; write m for minutes, or count in days (d)")
        unit = _UNITS.get(part[2].lower()) if part else None
        if part is None or unit is None or unit >= previous:
            raise ValueError(f"{text[:40]!r} is not a duration; {_ADVICE}")
        seconds, position, previous = seconds + float(part[1]) * unit, part.end(), unit
    return seconds
