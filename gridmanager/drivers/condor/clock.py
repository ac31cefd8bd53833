"""A site ends a lease by its own clock, which may be far from ours."""

import math
import time

import htcondor2

from gridmanager.bindings.ads import number
from gridmanager.bindings.queue import Queue

ASK_AGAIN_AFTER = 60.0  # Seconds.

_leads: dict[str, tuple[int, float]] = {}  # By address, with when each was measured. They last as long as the child.


def lead(queue: Queue) -> int:
    """By how many seconds the site's clock is ahead. In doubt it is too many, so that no lease is cut short."""
    known, measured_at = _leads.get(queue.address, (0, -math.inf))
    if time.monotonic() - measured_at < ASK_AGAIN_AFTER:
        return known
    asked = int(time.time())
    with queue.calling(reading=True) as schedd:
        theirs = number(schedd.query("false", limit=0, opts=htcondor2.QueryOpt.SummaryOnly)[0], "ServerTime")
    found = 0 if theirs is None or asked <= theirs <= time.time() else theirs + 1 - asked
    _leads[queue.address] = found, time.monotonic()
    return found
