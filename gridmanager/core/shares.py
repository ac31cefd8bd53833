"""Shares of jobs, and whether one is larger than another by more than chance."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

CLEARLY = 1e-5  # The chance that a site which is like the others looks this much worse.
OUTLIER = 1e-3  # A site this unlikely to be like the middle one is left out of what is usual.


class Share(NamedTuple):
    part: float = 0
    whole: float = 0

    @classmethod
    def of(cls, marks: Iterable[bool]) -> "Share":
        found = list(marks)
        return cls(sum(found), len(found))

    @classmethod
    def sum(cls, many: Iterable["Share"]) -> "Share":
        return cls(*map(sum, zip(*many, strict=True)))

    @property
    def rate(self) -> float:
        return self.part / self.whole if self.whole else 0.0

    def scaled(self, whole: float) -> "Share":
        return Share(self.rate * whole, whole)


def by_chance(here: Share, there: Share) -> float:
    """How often `here` would get at least its part of both, if the two were alike: Fisher's test, one-sided."""
    a, b, c, d = (round(each) for share in (here, there) for each in (share.part, share.whole - share.part))
    if a * d <= b * c:
        return 1.0
    margins = sum(math.lgamma(each + 1) for each in (a + b, c + d, a + c, b + d))
    term = math.exp(margins - sum(math.lgamma(each + 1) for each in (a, b, c, d, a + b + c + d)))
    total = 0.0
    while term > total * 1e-6:
        total += term
        term *= b * c / ((a + 1) * (d + 1))
        a, b, c, d = a + 1, b - 1, c - 1, d + 1
    return total


def known(rate: float) -> Share:
    """A rate that is taken as exact."""
    return Share(rate * 1e6, 1e6)


def votes(sites: Iterable[Share], least: float) -> list[Share]:
    """Each site has one, or a single black hole's many jobs would outweigh the rest. Small sites share a vote."""
    found = list(sites)
    merged = [*(each for each in found if each.whole >= least), Share.sum(each for each in found if each.whole < least)]
    return [each for each in merged if each.whole >= least]


def usual(sites: Sequence[Share]) -> Share:
    """All of them together, less those that stand out as worse. One bad site must not excuse the next."""
    if not sites:
        return Share()
    middle = sorted(sites, key=lambda each: each.rate)[(len(sites) - 1) // 2]
    return Share.sum(each for each in sites if each.rate < 2 * middle.rate or by_chance(each, middle) > OUTLIER)


def matched(owners: Sequence[tuple[Share, Share]]) -> tuple[Share, Share]:
    """Sums of each owner's jobs here and elsewhere, with the owners mixed elsewhere as they are here.

    Plain sums would blame a site for being the favourite of an owner whose jobs often fail.
    """
    here = Share.sum(own for own, _ in owners)
    if not here.whole:
        return here, Share()
    rate = sum(own.whole * there.rate for own, there in owners) / here.whole
    whole = here.whole**2 / sum(own.whole**2 / there.whole for own, there in owners)
    return here, Share(rate * whole, whole)


def reaches(owners: Sequence[Share], threshold: float, min_jobs: int) -> bool:
    """Whether the owners' jobs together reach the threshold. No owner can bring that about against the others.

    Each counts as `min_jobs` jobs at most, and without the worst off the rest must still reach half of it.
    """
    capped = sorted(each if each.whole <= min_jobs else each.scaled(min_jobs) for each in owners)
    rest = Share.sum(capped[:-1])
    is_confirmed = rest.whole < min_jobs / 2 or rest.rate >= threshold / 2
    return is_confirmed and Share.sum(capped).rate >= threshold - 1e-9
