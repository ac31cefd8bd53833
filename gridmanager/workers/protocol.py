"""How the service and its children talk: MessagePack in frames, over a socket."""

import struct
from enum import IntEnum
from typing import TypeAlias

import msgspec

from gridmanager.access_point.requests import LocalRequest
from gridmanager.bindings.requests import DescribeCredential, Inspect
from gridmanager.core import stray_bytes
from gridmanager.drivers.requests import Act, FindCauses, ReadEnd, RemoveStaging, SiteQuestion
from gridmanager.feeds.requests import ReadFeed

HEADER = struct.Struct("!BI")  # A `Frame`, and the length of what follows.
GREETING = struct.Struct("!i")  # A new child's process id.
REUSE_FOR = 1800  # Seconds for which a child is kept, and its security sessions last. The bindings leak.
RELOAD = b"r"  # Tells the fork server to read HTCondor's configuration again.


class Frame(IntEnum):
    CALL = 0
    REPLY = 1
    FAILURE = 2
    BUG = 3  # What was raised, and where.
    LAST_REPLY = 4  # The child is of no further use.


def framed(kind: Frame, message: object) -> bytes:
    data = msgspec.msgpack.encode(message) if kind is Frame.CALL else stray_bytes.pack(message)
    return HEADER.pack(kind, len(data)) + data


AnyRequest: TypeAlias = (
    LocalRequest | ReadFeed | Inspect | DescribeCredential | SiteQuestion | Act | RemoveStaging | FindCauses | ReadEnd
)


class Call(msgspec.Struct):
    """`owner` is the account to act as, or None for the service's own."""

    owner: str | None
    local_address: str | None
    maps_users: bool
    timeout: float
    reused: bool
    request: AnyRequest
    settings: dict[str, str] = {}  # HTCondor's, in place of those that a tool has.
