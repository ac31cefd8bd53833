"""A link in front of a schedd."""

import ipaddress
import random
import re

from gridmanager_sandbox.host import LOOPBACK
from gridmanager_sandbox.link import Link
from gridmanager_sandbox.pool import Pool
from gridmanager_sandbox.schedd import Schedd


class Relay(Link):
    """Listed in the pool's collector as a schedd of its own, so only jobs sent to its `resource` go through it.

    The collector stays near.
    """

    def __init__(self, pool: Pool, schedd: Schedd, name: str, round_trip: float) -> None:
        self.name = f"{name}@localhost"
        self.address = pool.address
        self.resource = f"condor {self.name} {pool.address}"
        # FS channel binding takes any loopback address for the schedd's own, but no other port.
        host = str(ipaddress.IPv4Address("127.1.0.0") + random.SystemRandom().randrange(2**23))
        port = int(re.split(r"[:?>]", schedd.sinful())[1])
        self.sinful = schedd.sinful().replace(LOOPBACK, host)
        schedd.keep_address()
        super().__init__(host, port, port, round_trip)
