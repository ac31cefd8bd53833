"""When to ask again. Times are monotonic, in seconds."""

import math
import zlib

NEVER = math.inf
LONGEST_RETRY_DELAY = 600.0


def slot_from(key: str, interval: float, earliest: float, step: float = 0.0) -> float:
    """Each key has a fixed offset within the interval, so that slots are spread out and never drift.

    With a `step`, the offset is a multiple of that.
    """
    offset = zlib.crc32(key.encode()) / 2**32 * interval
    offset -= offset % step if step else 0.0
    return offset + math.ceil((earliest - offset) / interval) * interval


def next_slot(key: str, interval: float, after: float) -> float:
    """Between a half and one and a half intervals from `after`."""
    return slot_from(key, interval, after + interval / 2)


def backoff(first: float, failures: int, longest: float = LONGEST_RETRY_DELAY, jitter: float = 0.0) -> float:
    """Doubles from `first` up to `longest`. A `jitter` from 0 to 1 takes off up to a quarter."""
    return min(first * 2.0 ** min(max(failures - 1, 0), 40), longest) * (1 - jitter / 4)
