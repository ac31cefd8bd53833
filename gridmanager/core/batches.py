"""How many jobs go into the next call to a site, from how long the last ones took. Times are monotonic, in seconds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

GROWTH = 4  # The most by which one quick call multiplies the size.
FORGET_AFTER = 600.0  # What was measured says little about a site's load or its route after this long.
BYTES_PER_UNIT = 32_000  # Of a job's ad. About what a distant site takes in during one round trip.
GAP_SHARE = 0.1  # Of the time for which we had a site to ourselves, it then has to itself.
WORTH_A_CALL = 20  # Jobs. A call for fewer is mostly overhead, for the site too.
LONGEST_GATHERING = 4.0  # Seconds.


class Limits(NamedTuple):
    """Below `least`, a call's time is that of its round trips, so making a slow one smaller would gain nothing."""

    target: float
    first: int
    most: int
    least: int = 1


@dataclass
class BatchSize:
    """In units, of which an ordinary job is one."""

    limits: Limits
    _size: int = 0
    _measured_at: float = -math.inf

    def size(self, now: float) -> int:
        return self._size if now - self._measured_at < FORGET_AFTER else self.limits.first

    def measured(self, units: int, seconds: float, now: float) -> None:
        """Takes all of the time to grow with the batch. Part of it doesn't, so growth never overshoots the target."""
        limits, size = self.limits, self.size(now)
        fits = int(units * min(limits.target / max(seconds, 1e-3), GROWTH))
        # A small batch is slow for its size, so a quick one says nothing against a large one.
        size = max(size, fits) if seconds <= limits.target else min(size, max(fits, limits.least))
        self._size, self._measured_at = min(size, limits.most), now

    def timed_out(self, units: int, now: float) -> None:
        """How long it would have taken is unknown, so start again from the bottom."""
        self._size, self._measured_at = max(min(units // 2, self.limits.first), 1), now


def units_of(ad_bytes: int) -> int:
    return 1 + ad_bytes // BYTES_PER_UNIT


def gathering(waiting: int, since_emptied: float, poll_interval: float) -> float:
    """Seconds for which a queue is left to fill, so that a steady trickle of jobs doesn't get a call for each.

    The first job in a while waits for nothing, and nor does the rest of a long queue.
    """
    pause = min(poll_interval / 15, LONGEST_GATHERING)
    return 0.0 if waiting >= WORTH_A_CALL else max(pause - since_emptied, 0.0)


def share(waiting: int, connections: int, size: int, least: int) -> int:
    """How many of the waiting jobs one of several connections takes, so that they all have work."""
    return min(size, max(math.ceil(waiting / connections), least))
