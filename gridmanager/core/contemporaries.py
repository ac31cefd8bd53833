"""Whether an owner's jobs that started elsewhere, at the time of some trouble at one site, did better.

When the work dries up or a broken pilot goes out, that happens everywhere at once, and the busiest site shows it first.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import TypeAlias

from gridmanager.core import shares
from gridmanager.core.shares import CLEARLY, Share

Marks: TypeAlias = list[tuple[int, bool]]  # For each job at a site: its start, and whether it had the trouble.

ABOUT_THEN = 300  # Seconds between two starts.
A_FEW = 2  # Jobs elsewhere. They will do if every job here had the trouble, so that nothing shows a change in them.


class Unknown(Enum):
    NO_JOBS = auto()
    UNCLEAR = auto()


def did_better(own: Marks, here: Share, sites: Sequence[Marks], least: float) -> bool | Unknown:
    """Some of the site's `own` jobs had the trouble. It takes `least` jobs to speak for a site."""
    starts = sorted(start for start, is_troubled in own if is_troubled)
    early, first, middle, late = (starts[len(starts) * sixths // 6] for sixths in (1, 2, 3, 4))
    last = starts[-1]
    if _between(own, last + ABOUT_THEN).whole >= least:
        return Unknown.UNCLEAR  # It seems to be over, and was perhaps over elsewhere before more jobs started there.

    def is_better(share: Share) -> bool:
        return share.whole >= least and share.rate <= here.rate / 3

    # A site that has been bad all along may have trouble of its own. It is left out, if the others clearly are better.
    # Jobs that started after the last one with the trouble can't show that, since it may have ended everywhere.
    best = [before if is_better(before := _between(site, 0, early - 1)) else _between(site, 0, last) for site in sites]
    rest = [site for site, share in zip(sites, best, strict=True) if share.whole < least or is_better(share)]
    if len(rest) < len(sites):
        better = list(filter(is_better, shares.votes(best, least)))
        if 2 * len(better) < len(sites) - len(rest):
            return False
        if shares.by_chance(here, Share.sum(better)) > CLEARLY:
            return Unknown.UNCLEAR
    for period in ((early, middle), (late, last + ABOUT_THEN)):
        then = Share.sum(_between(site, *period) for site in rest)
        if then.part > 1 and then.rate > here.rate / 3:
            return False if then.whole >= least and then.rate > here.rate / 2 else Unknown.UNCLEAR
    for period in ((first, late), (early, last + ABOUT_THEN), (early - ABOUT_THEN, last + ABOUT_THEN)):
        then = Share.sum(_between(site, *period) for site in rest)
        if then.whole >= least:
            # They may all have started after the trouble was over, here too.
            theirs = sorted(start for site in rest for start, _ in site if period[0] <= start <= period[1])
            ours = _between(own, theirs[len(theirs) // 4], theirs[-1] + ABOUT_THEN)
            return (is_better(then) and (ours.whole < 2 or ours.rate > here.rate / 2)) or Unknown.UNCLEAR
        if then.rate > here.rate / 3:
            return Unknown.UNCLEAR
    since = Share.sum(_between(site, early - ABOUT_THEN) for site in sites)
    if since.part:
        return Unknown.UNCLEAR
    return (since.whole >= A_FEW and len(starts) == len(own)) or Unknown.NO_JOBS


def _between(site: Marks, earliest: float = 0, latest: float = math.inf) -> Share:
    return Share.of(is_troubled for start, is_troubled in site if earliest <= start <= latest)
