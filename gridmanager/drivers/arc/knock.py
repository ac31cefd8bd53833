"""Waits for a sign of life from an ARC CE, without a child and without a credential.

The kernel accepts connections for a server that is frozen. Only the server itself answers a TLS greeting.
"""

import asyncio
import ssl
from urllib.parse import urlsplit

PATIENCE = 30.0  # Seconds. A host that has rebooted knows nothing of the connection, and never closes it.


async def knock(address: str) -> bool:
    place, trusting_nobody = urlsplit(address), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    while True:
        try:
            async with asyncio.timeout(PATIENCE):
                await asyncio.open_connection(place.hostname, place.port, ssl=trusting_nobody)
        except TimeoutError:
            continue
        except (OSError, ValueError) as error:
            return isinstance(error, ssl.SSLCertVerificationError)
