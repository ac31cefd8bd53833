"""How many more jobs a site may be sent: trial jobs while it is degraded, and fair shares of its limits."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gridmanager.core.verdicts import Standing, Verdict

Key = TypeVar("Key", bound=Hashable)

TRIAL_JOBS = 3
LONGEST_PAUSE = 600.0  # Seconds between two rounds of trial jobs.


class Claim(NamedTuple):
    """Jobs that are at the site, and more that are ready to go."""

    has: int
    wants: int


@dataclass(slots=True, eq=False)
class Limit:
    """`reason` says why a job waits once there is no room. A job that takes room is entered in `trials`, if given."""

    capacity: int
    reason: str
    trials: dict[str, float] | None = None


@dataclass
class Allowance:
    """A resource's limits as last counted, with its waiting jobs by group. Groups may share a limit."""

    wanted: Counter[str | None]
    waiting: int
    shared: list[Limit] = field(default_factory=list)
    by_group: dict[str | None, list[Limit]] = field(default_factory=dict)

    def add(self, group: str | None, limit: Limit) -> None:
        self.by_group.setdefault(group, []).append(limit)

    def of(self, group: str | None) -> list[Limit]:
        return [*self.by_group.get(group, ()), *self.shared]

    def demand(self, is_drained: Callable[[str | None], object]) -> int:
        """How many of the waiting jobs these limits would let go."""
        taken: Counter[Limit] = Counter()
        total = 0
        for group, wanted in self.wanted.items():
            limits = self.of(group)
            going = max(
                min([0 if is_drained(group) else wanted, *(limit.capacity - taken[limit] for limit in limits)]), 0
            )
            taken.update(dict.fromkeys(limits, going))
            total += going
        return total


def trial_capacity(standing: Standing, on_trial: int, now: float, first_pause: float, window: float) -> int:
    """Each success makes room for two more. After a failure comes a pause, or a black hole would empty the queue."""
    if now < next_trial(standing, first_pause, window):
        return 0
    streak = 0 if standing.verdict is Verdict.STALLED else standing.streak
    return max(TRIAL_JOBS + streak - on_trial, 0)


def next_trial(standing: Standing, first_pause: float, window: float) -> float:
    """The pause grows with the failures' age, and stays short enough for the window to keep some evidence."""
    if standing.streak or standing.verdict is Verdict.STALLED:
        return 0.0
    pause = max(first_pause, (standing.last_bad - standing.since) / 2)
    return standing.last_bad + min(pause, LONGEST_PAUSE, window / 4)


def share(capacity: int, claims: Mapping[Key, Claim]) -> dict[Key, int]:
    """Gives the room to those who have least, and none of it to one who can't use it. The first listed win a tie."""

    def up_to(level: int) -> dict[Key, int]:
        return {key: min(max(level - claim.has, 0), claim.wants) for key, claim in claims.items()}

    low, high = 0, max((claim.has + claim.wants for claim in claims.values()), default=0)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if sum(up_to(middle).values()) <= capacity else (low, middle - 1)
    given = up_to(low)
    rest = capacity - sum(given.values())
    for key, more in up_to(low + 1).items():
        if rest > 0 and more > given[key]:
            given[key], rest = more, rest - 1
    return given
