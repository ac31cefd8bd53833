"""Finds a job's tally. They are kept as two numbers, since there is one for every job."""

import hashlib
from collections.abc import Mapping

from gridmanager.core.jobs import LocalJob
from gridmanager.core.outcomes import Tally


def key_of(local: LocalJob) -> int:
    """This is a stored format."""
    name = f"{local.id} {local.global_id}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 4


def tally_of(tallies: Mapping[int, int], key: int) -> Tally:
    return Tally.unpacked(tallies.get(key, 0))
