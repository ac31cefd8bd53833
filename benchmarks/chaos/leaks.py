"""Tells growth from the normal swing, by comparing the first and the last quarter of a series of samples."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.chaos.evidence import Sample, Usage

FEWEST_SAMPLES = 40  # With fewer, a quarter of them may hold no quiet moment.
# The history database's page cache fills up to 2 MB, and a killed child's descriptor stays open for a while.
ALLOWED_USAGE = Usage(megabytes=6, descriptors=8)
ALLOWED_DESCENDANTS = 12  # Children are kept for reuse, and more of them when more sites have work.
ALLOWED_STRAYS = 2


class Trend(NamedTuple):
    what: str
    first: float
    last: float
    allowed: float

    def __str__(self) -> str:
        return f"{self.what}: {self.first:g} to {self.last:g}"


def trends(samples: Sequence[Sample]) -> Iterator[Trend]:
    """A level is a median, or the quietest moment. Each process is compared with itself."""
    yield from _trend("zombies and orphans", [each.strays for each in samples], min, ALLOWED_STRAYS)
    # Their quietest moment may be just after the last kill.
    descendants = [each.descendants for each in samples if each.settled]
    yield from _trend("descendants", descendants, median, ALLOWED_DESCENDANTS)
    lives: dict[str, list[Usage]] = defaultdict(list)
    for sample in samples:
        for name, usage in sample.usage.items():
            lives[name].append(usage)
    for name, life in lives.items():
        yield from _trend(f"megabytes of {name}", [each.megabytes for each in life], median, ALLOWED_USAGE.megabytes)
        yield from _trend(f"descriptors of {name}", [each.descriptors for each in life], min, ALLOWED_USAGE.descriptors)


def _trend(
    what: str, series: Sequence[float], level: Callable[[Sequence[float]], float], allowed: float
) -> Iterator[Trend]:
    if len(series) >= FEWEST_SAMPLES:
        quarter = len(series) // 4
        yield Trend(what, round(level(series[:quarter]), 1), round(level(series[-quarter:]), 1), allowed)
