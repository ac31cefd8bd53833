"""The little of HTCondor's wire format that we speak without the bindings."""

import struct
from urllib.parse import parse_qs, urlsplit

HEADER = struct.Struct("!?I")  # Whether a packet ends its message, and its length.
_CONNECT_TO = 75  # SHARED_PORT_CONNECT


def message(*values: int | str | bytes) -> bytes:
    body = b""
    for each in values:
        if isinstance(each, int):
            body += struct.pack("!q", each)
        else:
            body += each.encode() + b"\0" if isinstance(each, str) else each
    return HEADER.pack(True, len(body)) + body


def routing(address: str) -> bytes:
    """What a shared port must hear first, if the address is behind one."""
    names = parse_qs(urlsplit("//" + address.strip("<>")).query).get("sock", ())[:1]
    return b"".join(message(_CONNECT_TO, name, "gridmanager", -1, 0) for name in names)
