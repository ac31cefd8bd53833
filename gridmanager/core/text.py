"""Times, durations and untrusted text, as people read them."""

from collections.abc import Iterable
from datetime import UTC, datetime

from gridmanager.core import stray_bytes


def iso(moment: float) -> str:
    """Seconds since the epoch as ISO 8601 in UTC."""
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch(moment: str) -> float:
    """The reverse of `iso`."""
    return datetime.fromisoformat(moment).timestamp()


def span(seconds: float) -> str:
    """A duration in its two largest units, such as `2h5m`."""
    rest = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def printable(text: str) -> str:
    """The text on one line, with everything that a terminal would act on written as an escape."""
    return text if text.isprintable() else stray_bytes.shown(without_controls(text)).replace("\t", "\\t")


def without_controls(text: str) -> str:
    """The same, for text that goes back to a job or its log. Tabs, and bytes that aren't UTF-8, stay as they are."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char == "\t" or stray_bytes.is_stray(char) else ascii(char)[1:-1] for char in text
    )


def left_out(grid_type: str, jobs: int) -> str:
    return f"Not followed: {plural(jobs, 'job')} of grid type {grid_type}. To include them, add it to grid_types."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Iterable[str], most: int) -> str:
    """Such as `a, b and 7 more`."""
    found = list(dict.fromkeys(names))
    return ", ".join(found[:most]) + (f" and {len(found) - most:,} more" if found[most:] else "")
