"""One owner's jobs at one site, beside the same owner's jobs elsewhere.

Two things mislead a plain comparison. Failures are known at once and successes only when they end, so jobs that
still run count too. And an owner's jobs change, so those elsewhere must have started at about the same time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

from gridmanager.core import shares
from gridmanager.core.contemporaries import Marks, Unknown, did_better
from gridmanager.core.shares import Share
from gridmanager.core.verdicts import BAD, MOST_RUNS, Counts, Rules, Run, Standing, Verdict

MOST_SITES = 12  # That one is compared with, so that the cost stays linear.
MOMENTS = 300  # Seconds. Jobs that take longer are in no black hole, however long they take elsewhere.
FAR_LONGER = 8  # Times.
SHORTEST_LONG_RUN = 12  # Seconds. Below this, the sites' own overheads differ too much.
SEVERAL_SECONDS = 30  # A busy node or a slow transfer can add this much to a run that does nothing.
SLOWER = 2  # Times as long may a job take to fail at another site.
PATIENCE = 1200  # Seconds for jobs that wait elsewhere to start, and show whether they fare better.


class Census(NamedTuple):
    """The jobs that are at the site now. `answering` is whether that is fresh news."""

    idle: int = 0
    held: int = 0
    oldest_idle: float | None = None
    answering: bool = True
    running: Sequence[Run] = ()
    hold_reason: str | None = None  # Of one of them.

    @classmethod
    def sum(cls, many: Sequence["Census"]) -> "Census":
        if len(many) == 1:
            return many[0]
        fresh = [each for each in many if each.answering]
        return cls(
            sum(each.idle for each in fresh),
            sum(each.held for each in many),
            min((each.oldest_idle for each in fresh if each.oldest_idle is not None), default=None),
            bool(fresh),
            [run for each in fresh for run in each.running],
            next((each.hold_reason for each in many if each.hold_reason), None),
        )

    def as_outcomes(self, standing: Standing) -> Counts | None:
        """Where nothing has happened lately, jobs that were held before anyone looked speak for themselves."""
        if self.held and not (standing.slices or standing.streak or standing.cleared):
            return Counts(ran=len(self.running), held=self.held)
        return None


class Elsewhere(NamedTuple):
    """The same owner's jobs at one other site, and whether they were bad there a short while ago."""

    counts: Counts
    lately_bad: bool = False
    ended: Sequence[Run] = ()
    running: Sequence[Run] = ()
    idle: int = 0
    is_bad: bool = False

    @classmethod
    def of(cls, standing: Standing, census: Census, now: float, rules: Rules) -> "Elsewhere":
        # Those that still run would be too many, if they were counted from further back than those that have ended.
        earliest = standing.runs[0].end if len(standing.runs) == MOST_RUNS else now - rules.window
        running = [run for run in census.running if run.start >= earliest]
        lately_bad = standing.verdict is Verdict.BAD_JOBS or now - standing.cleared < rules.window
        return cls(
            census.as_outcomes(standing) or standing.counts,
            lately_bad,
            standing.runs,
            running,
            census.idle,
            standing.verdict in BAD,
        )

    @classmethod
    def sum(cls, many: Sequence["Elsewhere"]) -> "Elsewhere":
        ended, running = [run for each in many for run in each.ended], [run for each in many for run in each.running]
        return cls(Counts.sum(each.counts for each in many), False, ended, running, sum(each.idle for each in many))


def other_sites(sites: Mapping[str, Elsewhere], min_jobs: int) -> Callable[[str], list[Elsewhere]]:
    """From an owner's jobs at each site, what any one of those sites is compared with."""
    enough = {name: each for name, each in sites.items() if each.counts.total + len(each.running) >= min_jobs / 2}
    chosen = sorted(enough)[:: len(enough) // MOST_SITES + 1]
    small = [name for name in sites if name not in enough][: MOST_SITES * min_jobs]

    def besides(site: str) -> list[Elsewhere]:
        rest = Elsewhere.sum([sites[name] for name in small if name != site])
        return [*(sites[name] for name in chosen if name != site), rest]

    return besides


def _is_bad_unlike(counts: Counts, kind: Verdict, share: float) -> bool:
    return counts.kind is not kind and counts.bad >= max(share * counts.total, 1)


class Comparison:
    """For one review. Nothing is worked out until it is asked for, and a site that does well is asked little."""

    def __init__(
        self, standing: Standing, census: Census, elsewhere: Callable[[], Sequence[Elsewhere]], now: float, rules: Rules
    ) -> None:
        self.standing, self.census = standing, census
        self._elsewhere, self._now, self._rules = elsewhere, now, rules
        self._least = rules.min_jobs / 2
        standing.age(now, rules)
        self._ended = standing.runs[standing.runs_cleared :]

    @cached_property
    def elsewhere(self) -> Sequence[Elsewhere]:
        return self._elsewhere()

    @cached_property
    def _time_to_fail(self) -> int:
        """Most failures have come within this many seconds of their start."""
        lengths = sorted(run.seconds for run in self._ended if run.bad)
        return lengths[len(lengths) * 3 // 4] if lengths else 0

    def _with_running(self, counts: Counts, ended: Sequence[Run], running: Sequence[Run], age: int) -> Counts:
        """Jobs that have outlived the failures, at that `age`, stand in for successes that are yet to come.

        They come on top of the successes that started with them, and in the place of those that started earlier.
        """
        latest = self._now - age
        earliest = latest - self._rules.window
        outlived = sum(earliest <= run.start <= latest and not run.bad for run in (*ended, *running))
        return counts._replace(ran=max(counts.ran, outlived - counts.succeeded))

    @cached_property
    def outcomes(self) -> int:
        return self.standing.counts.total

    @cached_property
    def counts(self) -> Counts:
        charges = self.standing.charges
        if charges.bad:
            return self._with_running(charges, self._ended, self.census.running, self._time_to_fail)
        return self.census.as_outcomes(self.standing) or charges

    @cached_property
    def bad(self) -> Share:
        return Share(self.counts.bad, self.counts.total)

    @cached_property
    def bad_elsewhere(self) -> Share:
        """What is usual for the owner."""
        return self._usual(self.elsewhere)

    @cached_property
    def bad_where_alike(self) -> Share:
        """The same without the sites that seem bad in another way than this one, and have no verdict yet."""
        share, kind = self._rules.bad_share, self.counts.kind
        return self._usual([each for each in self.elsewhere if not _is_bad_unlike(each.counts, kind, share)])

    def _usual(self, elsewhere: Sequence[Elsewhere]) -> Share:
        sites = []
        for each in elsewhere:
            counts = self._with_running(each.counts, each.ended, each.running, SLOWER * self._time_to_fail)
            if not (each.is_bad and counts.bad):
                sites.append(Share(counts.bad, counts.total))
        return shares.usual(shares.votes(sites, self._least))

    @property
    def awaits_jobs_elsewhere(self) -> bool:
        """Whether the failures here are new, and enough jobs to compare them with are under way."""
        first = min((run.end for run in self._ended if run.bad), default=0)
        coming = sum(each.idle + len(each.running) for each in self.elsewhere if not each.is_bad)
        return self._now < first + PATIENCE and coming >= self._least

    def go_wrong_everywhere(self, kind: Verdict, already: bool) -> bool:
        """In this way. Once such jobs are mended, the quietest site is the last to show it."""
        threshold = self._rules.bad_share
        sites = [Share(each.counts.of(kind), each.counts.total) for each in self.elsewhere]
        if already:
            sites = [Share(s.whole, s.whole) if e.lately_bad else s for s, e in zip(sites, self.elsewhere, strict=True)]
        votes = Share.of(each.rate >= threshold / (2 if already else 1) for each in shares.votes(sites, self._least))
        return votes.rate >= threshold if votes.whole else already

    def fail_only_here(self, kind: Verdict) -> bool | None:
        """Whether jobs that started elsewhere with the failures here did better. None if that will soon be known."""

        def marks(site: Elsewhere) -> Marks:
            alike = kind is Verdict.FLAKY or 2 * site.counts.of(kind) >= site.counts.bad
            outlived = [(run.start, False) for run in site.running if run.seconds >= SLOWER * self._time_to_fail]
            return [*((run.start, run.bad and alike) for run in site.ended), *outlived]

        own = Elsewhere(Counts(), ended=self._ended, running=self.census.running)
        return self._only_here([run for run in self._ended if run.bad], marks(own), self.bad, marks)

    @cached_property
    def _exits(self) -> list[Run]:
        """Jobs that began before the window say nothing of what a job finds now."""
        earliest = self._now - self._rules.window
        return [run for run in self._ended if run.exited and run.start >= earliest]

    @cached_property
    def usual_run(self) -> int | None:
        return median_low(run.seconds for run in self._exits) if self._exits else None

    @cached_property
    def too_short(self) -> float:
        """A third of what would be far longer than the runs here. Where those vary, it takes in most of them."""
        if self.standing.too_short is not None:
            return self.standing.too_short
        usual = max(FAR_LONGER * min(self.usual_run or 0, MOMENTS), SHORTEST_LONG_RUN) / 3
        lengths = sorted(run.seconds for run in self._exits)
        most = lengths[math.ceil(self._rules.bad_share * len(lengths)) - 1] if lengths else 0
        return max(usual, most) if most <= SEVERAL_SECONDS else usual

    @cached_property
    def short(self) -> Share:
        """Of the jobs here. One that is running is long once it has outlived the usual run."""
        usual, limit = self.usual_run or 0, self.too_short
        is_full = len(self.standing.runs) == MOST_RUNS
        earliest = self.standing.runs[0].start if is_full else self._now - self._rules.window
        outlived = sum(earliest <= run.start <= self._now - usual for run in self.census.running)
        return Share(sum(run.seconds <= limit for run in self._exits), len(self._exits) + outlived)

    @property
    def longest_short_run(self) -> int:
        return max((run.seconds for run in self._exits if run.seconds <= self.too_short), default=0)

    def _lengths(self, site: Elsewhere) -> Marks:
        """The start of each job, and whether it fell short of running far longer."""
        long, earliest = 3 * self.too_short, self._now - self._rules.window - 3 * self.too_short
        runs = [run for run in (*site.ended, *site.running) if run.start >= earliest]
        return [(run.start, run.seconds < long) for run in runs if run.exited or run.seconds >= long]

    @cached_property
    def short_elsewhere(self) -> Share:
        sites = (Share.of(short for _, short in self._lengths(each)) for each in self.elsewhere if not each.is_bad)
        return shares.usual(shares.votes(sites, self._least))

    @property
    def is_outlived_elsewhere(self) -> bool:
        """Whether jobs there have run for longer than those here, and may yet run far longer."""
        running = (run for each in self.elsewhere if not each.is_bad for run in each.running)
        return sum(self.too_short < run.seconds < 3 * self.too_short for run in running) >= self._least

    def are_short_only_here(self) -> bool | None:
        short = [run for run in self._exits if run.seconds <= self.too_short]
        own = [(run.start, run.seconds <= self.too_short) for run in self._exits]
        own += [(run.start, False) for run in self.census.running if run.seconds > self.too_short]
        return self._only_here(short, own, self.short, self._lengths)

    def _only_here(
        self, troubled: Sequence[Run], own: Marks, here: Share, marks: Callable[[Elsewhere], Marks]
    ) -> bool | None:
        if not troubled:
            return not self._ended or None
        starts = sorted(run.start for run in troubled)
        earliest = starts[len(starts) // 6] - self._rules.window
        # A site that has been found bad itself is no sign that the jobs are.
        sites = [[mark for mark in marks(each) if mark[0] >= earliest] for each in self.elsewhere if not each.is_bad]
        if any(sites) and max(run.end for run in troubled) < self._now - self._rules.window * 3 / 4:
            return None  # What happened elsewhere at the time is leaving the window.
        found = did_better(own, here, sites, self._least)
        if found is not Unknown.NO_JOBS:
            return None if found is Unknown.UNCLEAR else found
        is_coming = any(each.idle or each.running for each in self.elsewhere if not each.is_bad)
        return None if is_coming and self._now < starts[len(starts) // 3] + PATIENCE else True
