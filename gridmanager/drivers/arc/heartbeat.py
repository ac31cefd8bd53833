"""Waits for a sign of life from an ARC CE, without a child and without a credential.

The kernel accepts connections for a server that is frozen. Only the server itself answers a TLS greeting.
"""

import asyncio
import contextlib
import ssl
from urllib.parse import urlsplit

from gridmanager.drivers.interface import Target

PATIENCE = 30.0  # Seconds. A host that has rebooted knows nothing of the connection, and never closes it.


async def heartbeat(target: Target) -> bool:
    place = urlsplit(target.site.key)
    while True:
        try:
            async with asyncio.timeout(PATIENCE):
                reader, writer = await asyncio.open_connection(place.hostname, place.port)
                with contextlib.closing(writer):
                    writer.write(_greeting(place.hostname))
                    return bool(await reader.read(1))
        except TimeoutError:
            continue
        except (OSError, ValueError):
            return False


def _greeting(host: str | None) -> bytes:
    """asyncio's own TLS would leave a third of a megabyte to the garbage collector after each heartbeat."""
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=host).do_handshake()
    return outgoing.read()
