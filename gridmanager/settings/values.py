"""The kinds of value that a setting can have.

Each reader takes the text as it was written and raises ValueError with advice. Going by the text keeps YAML's own
guesses out: to YAML, `010` is 8, `1:30` is 90 and `no` is false.
"""

import difflib
import ipaddress
import os
import re
import time
from collections.abc import Collection
from datetime import UTC
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gridmanager.bindings.syntax import expression_error, single_line
from gridmanager.core.cron import next_firing
from gridmanager.core.durations import parse_duration
from gridmanager.core.events import LEVELS
from gridmanager.drivers import GRID_TYPES

# Anything shorter would make a busy loop of a timer.
SHORTEST_DURATION = 0.01
LARGEST_COUNT = 1_000_000_000
SMALLEST_SIZE = 100_000  # Bytes. An empty history takes half of that.


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


def suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:60].lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def read_choice(text: str, choices: Collection[str]) -> str:
    choice = text.strip().lower()
    if choice not in choices:
        raise ValueError(f"{quoted(text)} is not known; {suggestion(choice, choices)}")
    return choice


def read_event(text: str) -> str:
    return read_choice(text, LEVELS)


def read_duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < SHORTEST_DURATION:
        raise ValueError(f"{quoted(text)} is too short; the shortest duration is 10ms")
    return seconds


def read_count(text: str, least: int = 1) -> int:
    digits = re.fullmatch(r"\+?([0-9]{1,12}|[0-9]{1,3}(?:_[0-9]{3}){1,3})(?:\.0)?", text.strip())
    if digits is None or not least <= int(digits[1]) <= LARGEST_COUNT:
        raise ValueError(f"{quoted(text)} won't do; write a whole number from {least} to {LARGEST_COUNT}, digits only")
    return int(digits[1])


def read_count_or_zero(text: str) -> int:
    return read_count(text, least=0)


def read_switch(text: str) -> bool:
    return read_choice(text, ("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")


def read_share(text: str) -> float:
    found = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]*)?|\.[0-9]+) ?(%?)", text.strip())
    if found is None or not 0 < (share := float(found[1]) / (100 if found[2] else 1)) <= 1:
        raise ValueError(f"{quoted(text)} is not a share; write a number above 0 and up to 1, such as 0.8, or 80%")
    return share


def read_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if found is None:
        raise ValueError(f"{quoted(text)} is not a size; write a number of bytes, or a text such as 500MB or 4GiB")
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if size < SMALLEST_SIZE:
        raise ValueError(f"{quoted(text)} is too small; the smallest size is 100kB")
    return size


def read_cron(text: str) -> str:
    schedule = " ".join(text.split())
    if next_firing(schedule, time.time(), UTC) is None:
        raise ValueError(f"{quoted(text)} never comes; check its day and month")
    return schedule


def read_attribute(text: str) -> str:
    name = text.strip().removeprefix("+").removeprefix("MY.")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise ValueError(f"{quoted(text)} is not the name of an attribute; write one such as GlideinEntryName")
    return name


def read_argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("an argument can't hold a NUL character; take it out")
    return text


def read_name(text: str) -> str:
    name = " ".join(text.split())
    if not name or not name.isprintable():
        raise ValueError(f"{quoted(text)} is empty or has a control character; write a name")
    return name


def read_path(text: str) -> Path:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{quoted(text)} is empty or has a control character; write a path")
    return Path(os.path.expanduser(text.strip()))


def read_source(text: str) -> str | Path:
    """A URL, or a path. An error doesn't quote a URL, which may hold a password."""
    source = text.strip()
    if not re.match(r"[a-z]+://|https?:", source, re.IGNORECASE):
        return read_path(text)
    try:
        url = urlsplit(source)
        if url.scheme == "file" and url.netloc in ("", "localhost"):
            return read_path(unquote(url.path))
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and re.fullmatch(r"[!-~]+", source):
            return source
    except ValueError:
        pass
    raise ValueError("this URL won't do; write one such as https://example.org/downtimes, or the path of a file")


def read_constraint(text: str) -> str:
    """On one line and without comments, since it goes into queries and into HTCondor's configuration."""
    expression = single_line(text)
    # To HTCondor, YAML's other words for true and false would be attributes that no job has.
    if expression.lower() in ("true", "yes", "on"):
        return "true"
    if expression.lower() in ("false", "no", "off"):
        return "false"
    if error := expression_error(expression):
        raise ValueError(
            f"{quoted(text)} is not a ClassAd expression: {error}; write one such as 'Owner == \"alice\"', or true"
        )
    return expression


def split_address(text: str) -> tuple[str, int]:
    """The host, without brackets, and the port."""
    parts = re.fullmatch(r"(?:\[([^\]]+)\]|([A-Za-z0-9_][A-Za-z0-9_.-]*)):([0-9]{1,5})", text)
    if parts is None:
        raise ValueError(f'{quoted(text)} is not HOST:PORT; write it like 127.0.0.1:9745 or "[::1]:9745"')
    host, port = parts[1] or parts[2], int(parts[3])
    if not 1 <= port <= 65535:
        raise ValueError(f"there is no port {port}; choose one from 1 to 65535")
    try:
        if parts[1]:
            ipaddress.IPv6Address(host)
        elif host.replace(".", "").isdigit():
            ipaddress.IPv4Address(host)
    except ValueError:
        raise ValueError(f'{quoted(host)} is not an IP address; write it like 127.0.0.1:9745 or "[::1]:9745"') from None
    return host, port


def read_address(text: str) -> str:
    split_address(text.strip())
    return text.strip()


def read_grid_type(text: str) -> str:
    return read_choice(text, tuple(GRID_TYPES))
