"""When to ask again. Times are monotonic, in seconds."""

import math
import zlib
from dataclasses import dataclass

NEVER = math.inf
LONGEST_RETRY_DELAY = 600.0


def next_slot(key: str, interval: float, after: float) -> float:
    """The site's next regular poll, between a half and one and a half intervals from `after`.

    Each site has a fixed offset within the interval, so polls are spread out and never drift.
    """
    offset = zlib.crc32(key.encode()) / 2**32 * interval
    return offset + math.ceil((after + interval / 2 - offset) / interval) * interval


def backoff(first: float, failures: int, longest: float = LONGEST_RETRY_DELAY, jitter: float = 0.0) -> float:
    """Doubles from `first` up to `longest`. A `jitter` from 0 to 1 takes off up to a quarter."""
    return min(first * 2.0 ** min(max(failures - 1, 0), 40), longest) * (1 - jitter / 4)


@dataclass
class EarlyPolls:
    """Spaces out the polls that probes bring forward, so that a site that never rests isn't polled without pause."""

    streak: int = 0

    def allowed_at(self, last_poll: float, probe_interval: float, interval: float) -> float:
        return last_poll + (backoff(probe_interval, self.streak, interval) if self.streak else 0.0)

    def taken(self) -> None:
        self.streak = min(self.streak + 1, 8)

    def quiet(self) -> None:
        self.streak = 0
