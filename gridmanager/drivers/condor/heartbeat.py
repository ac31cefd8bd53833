"""Waits for a sign of life from a schedd, without the bindings and so without a child.

The kernel accepts connections for a schedd that is frozen. Only the schedd itself closes one, which it does at once
after the command to do nothing. That needs no credential.
"""

import asyncio
import contextlib
import ipaddress
from urllib.parse import parse_qs, urlsplit

from gridmanager.bindings import cedar
from gridmanager.drivers.interface import Target

CONNECT_PATIENCE = 5.0  # Seconds. TCP's own retries soon come too seldom.
REPLY_PATIENCE = 30.0  # Seconds. A host that has rebooted knows nothing of the connection, and never closes it.
_DO_NOTHING = 60011  # DC_NOP


async def heartbeat(target: Target) -> bool:
    address = target.address
    try:
        parts = urlsplit("//" + address.strip("<>"))
        host, port, options = str(ipaddress.ip_address(parts.hostname or "")), parts.port, parse_qs(parts.query)
    except ValueError:
        return False
    if not port or "CCBID" in options or "PrivNet" in options:  # It isn't reached at this address.
        return False
    while True:
        try:
            await _exchange(host, port, cedar.routing(address) + cedar.message(_DO_NOTHING))
        except TimeoutError:
            continue
        except OSError:
            return False
        return True


async def _exchange(host: str, port: int, request: bytes) -> None:
    async with asyncio.timeout(CONNECT_PATIENCE):
        reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer):
        writer.write(request)
        async with asyncio.timeout(REPLY_PATIENCE):
            await reader.read(1)
