"""What the service asks of a child about a feed, and what it gets back. Times are in seconds since the epoch."""

from typing import Literal, TypeAlias

import msgspec

from gridmanager.core.requests import Request

Format: TypeAlias = Literal["topology", "gocdb"]


class Entry(msgspec.Struct, frozen=True):
    """One downtime of one CE. `id` is the feed's own, which the CEs of one announcement share."""

    id: str
    host: str
    start: float
    until: float
    severity: str
    description: str


class Reading(msgspec.Struct):
    """`unreadable` has why each record that may be about a CE can't be understood, by its id, which may be empty."""

    entries: list[Entry] = []
    unreadable: dict[str, str] = {}


class ReadFeed(Request[Reading]):
    """For the downtimes that are not over at `now`. `source` is a URL, or an absolute path."""

    format: Format
    source: str
    now: float
    reply = Reading
