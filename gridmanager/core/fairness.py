"""Sharing among owners, so that none can use up what the others need."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class FairQueue(Generic[T]):
    """Work that waits, and work under way. Owners take turns, and one can't have all the places."""

    def __init__(self, for_an_owner: int, for_all: int) -> None:
        self._for_an_owner, self._for_all = for_an_owner, for_all
        self._waiting: dict[str, dict[T, None]] = {}  # The owner whose turn is next comes first.
        self._taken: dict[T, str] = {}
        self._places: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._taken)

    def __iter__(self) -> Iterator[T]:
        return chain(self._taken, *self._waiting.values())

    def has_capacity(self, owner: str) -> bool:
        return len(self._taken) < self._for_all and self._places[owner] < self._for_an_owner

    def add(self, owner: str, item: T) -> None:
        """An item that is waiting or under way already stays as it is."""
        if item not in self._taken:
            self._waiting.setdefault(owner, {})[item] = None

    def take(self) -> T | None:
        """The next that has room. It keeps its place until it is removed."""
        while len(self._taken) < self._for_all:
            if (owner := next(filter(self.has_capacity, self._waiting), None)) is None:
                break
            items = self._waiting.pop(owner)
            del items[item := next(iter(items))]
            if items:
                self._waiting[owner] = items
            if item not in self._taken:  # It may have been added for two owners.
                self._taken[item] = owner
                self._places[owner] += 1
                return item
        return None

    def remove(self, owner: str, item: T) -> None:
        """Whether it waits or is under way."""
        if (holder := self._taken.pop(item, None)) is not None:
            _count_down(self._places, holder)
        elif (items := self._waiting.get(owner)) is not None:
            items.pop(item, None)
            if not items:
                del self._waiting[owner]

    def clear_waiting(self) -> None:
        self._waiting.clear()


class Quota:
    """Counts things of which there may be only so many.

    Whoever comes first can reach the limit. After that, an owner who has less than an equal share is still admitted,
    until there are twice as many.
    """

    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[str] = Counter()

    def admits(self, owner: str, limit: int) -> bool:
        if self.total < limit:
            return True
        owners = len(self._counts) + (owner not in self._counts)
        return self.total < 2 * limit and self._counts[owner] < max(limit // owners, 1)

    def add(self, owner: str) -> None:
        self.total += 1
        self._counts[owner] += 1

    def remove(self, owner: str) -> None:
        self.total -= 1
        _count_down(self._counts, owner)


def _count_down(counts: Counter[str], owner: str) -> None:
    counts[owner] -= 1
    if not counts[owner]:
        del counts[owner]


def in_turns(by_owner: Iterable[Sequence[T]], most: int | None = None, attempt: int = 0) -> list[T]:
    """Each owner's first, then each one's second, and so on.

    With `most`, an owner has no more than that. The first is always among them, and each attempt brings further ones.
    """
    lists = []
    for first, *others in by_owner:
        start = attempt * (most - 1) % len(others) if most and others else 0
        lists.append([first, *others[start:], *others[:start]][:most])
    return [own[turn] for turn in range(max(map(len, lists), default=0)) for own in lists if turn < len(own)]
