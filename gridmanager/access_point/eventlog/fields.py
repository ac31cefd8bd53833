"""Values from a job ad, in a shape that can neither forge nor break an event."""

import codecs
import math
import re

from gridmanager.bindings.ads import Ad, value
from gridmanager.core.stray_bytes import as_bytes
from gridmanager.core.text import without_controls

Scalar = str | int | float | bool

# Some of HTCondor's readers keep a line in 8 KiB, label included.
LONGEST_TEXT_BYTES = 8000
# HTCondor reads codes and seconds into a C int.
LARGEST_INTEGER = 2**31 - 1

_WORD = re.compile(r"[^\s,]+")
_DOTS = re.compile(r"\.{3,}")


def one_line(text: str) -> str:
    """Runs of dots are spaced out, since glideinWMS ends an event at three of them, wherever in a line they are."""
    shown = _DOTS.sub(lambda dots: " ".join(dots[0]), without_controls(text[:LONGEST_TEXT_BYTES]))
    if len(data := as_bytes(shown)) <= LONGEST_TEXT_BYTES:
        return shown
    return codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(data[:LONGEST_TEXT_BYTES])  # Whole letters.


def scalar(ad: Ad, name: str) -> Scalar | None:
    found = value(ad, name)
    if isinstance(found, str):
        return one_line(found)
    return None if isinstance(found, float) and not math.isfinite(found) else found


def line(ad: Ad, name: str) -> str:
    found = scalar(ad, name)
    return found if isinstance(found, str) else ""


def integer(ad: Ad, name: str, default: int = 0) -> int:
    found = scalar(ad, name)
    if found is None or isinstance(found, str):
        return default
    return max(-LARGEST_INTEGER, min(int(found), LARGEST_INTEGER))


def words(listing: str | None) -> list[str]:
    """The items of one of HTCondor's lists, which commas or spaces separate."""
    return _WORD.findall(listing) if listing else []


def attribute_names(listing: str | None) -> list[str]:
    return [word for word in words(listing) if word.isascii() and word.isidentifier()]


def literal(field: Scalar) -> str:
    """The value in the old ClassAd syntax of text logs, where a backslash escapes nothing but a quote."""
    if isinstance(field, str):
        return '"' + field.replace('"', '\\"') + '"'
    if isinstance(field, float):
        digits = format(field, ".16G")  # HTCondor's digits, which are not always the fewest that give the value.
        return f"{digits}.0" if digits.lstrip("-").isdigit() else digits
    return str(field).lower()
