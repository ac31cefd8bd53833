"""Reaches the verdicts. One is harder to leave than to reach, so a site near a threshold doesn't flap.

A group, a resource and an owner at a site are judged by one owner's jobs, and a whole site by all of its owners'.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gridmanager.core import shares
from gridmanager.core.comparison import MOMENTS, Census, Comparison
from gridmanager.core.shares import CLEARLY, Share
from gridmanager.core.text import plural, span
from gridmanager.core.verdicts import BAD, DEGRADED, MOST_SAMPLES, TROUBLED, Counts, Rules, Standing, Verdict, describe

FLUKE = 1e-4  # The chance that a site which is still bad has the run of successes that clears it.
FULL_FOR = 12  # Times `stalled_after`. After this long, a site that only seems to run our jobs is stalled too.

_BY_SHARE = (Verdict.FAILING, Verdict.HOLDING, Verdict.BAD_JOBS)


class _Finding(NamedTuple):
    """One that is `pending` waits for jobs elsewhere to show whose fault it is."""

    verdict: Verdict
    text: str | None = None
    jobs: float = 0
    too_short: float | None = None
    pending: bool = False


def review(jobs: Comparison, now: float, rules: Rules) -> None:
    """Brings the verdict on one owner's jobs up to date."""
    standing, old = jobs.standing, jobs.standing.verdict
    found = seeming = _failing(standing, [jobs], rules)
    if found and not (old in DEGRADED and now - standing.since > rules.window):
        if jobs.go_wrong_everywhere(found.verdict, old is Verdict.BAD_JOBS):
            only_here: bool | None = False
        elif old in DEGRADED:
            only_here = True
        elif _holds(standing, [jobs.bad], rules.bad_share, False, rules) and _is_worse([jobs]):
            only_here = jobs.fail_only_here(found.verdict)
        else:
            only_here = None
        if only_here is False or (only_here is None and old is Verdict.BAD_JOBS):
            found = _Finding(Verdict.BAD_JOBS, f"{found.text}, as this owner's jobs do at other sites")
        elif only_here is None:
            found = None
    _decide(standing, jobs.census, [jobs], found, seeming, now, rules)


def review_site(standing: Standing, owners: Sequence[Comparison], now: float, rules: Rules) -> None:
    """The same for a whole site, after its owners' reviews. Jobs that go wrong everywhere say nothing of it."""
    standing.age(now, rules)
    old, census = standing.verdict, Census.sum([each.census for each in owners])
    telling = [each for each in owners if each.standing.verdict is not Verdict.BAD_JOBS]
    found = seeming = _failing(standing, telling, rules)
    if found and old not in DEGRADED:
        kind = found.verdict
        rest = [
            each
            for each in telling
            if each.bad.rate < rules.bad_share / 2
            or each.standing.verdict in DEGRADED
            or (not each.go_wrong_everywhere(kind, False) and each.fail_only_here(kind))
        ]
        found = _failing(standing, rest, rules) if _is_worse(rest) else None
    _decide(standing, census, telling, found, seeming, now, rules)
    if standing.verdict in BAD:
        standing.samples = [sample for each in telling for sample in each.standing.samples][:MOST_SAMPLES]
    elif standing.cleared == now:
        for each in telling:
            if each.standing.verdict is None:
                each.standing.excuse(now)


def _decide(
    standing: Standing,
    census: Census,
    owners: Sequence[Comparison],
    failing: _Finding | None,
    seeming: _Finding | None,
    now: float,
    rules: Rules,
) -> None:
    """`seeming` is what the counts alone say, and `failing` what is left of that beside the jobs elsewhere."""
    old, stalled = standing.verdict, _is_stalled(standing, census, now, rules)
    found = _black_hole(standing, owners, rules)
    if found and found.pending:
        found, seeming = None, seeming or found
    if not found and failing and old is not Verdict.BLACK_HOLE:
        eased = failing.verdict in DEGRADED and old in DEGRADED and _has_eased(owners, rules)
        flaky = _flaky(standing, owners, rules) if eased else None
        found = flaky if flaky and not flaky.pending else failing
    if not found and stalled:
        found = _Finding(Verdict.STALLED, jobs=census.idle)
    if not found and (old is Verdict.FLAKY or old not in TROUBLED):
        found = _flaky(standing, owners, rules)
        if found and found.pending:
            found, seeming = None, seeming or found
    if (not found or found.verdict is Verdict.STALLED) and old in TROUBLED and old is not Verdict.STALLED:
        standing.excuse(now)
    enough = sum(each.outcomes for each in owners) >= rules.min_jobs
    standing.suspicion = seeming.text if seeming and not found and standing.cleared != now else None
    new = found.verdict if found else Verdict.GOOD if enough and not standing.suspicion else None
    if new is not old and not (new in DEGRADED and old in DEGRADED):
        standing.since = now
        standing.trials.clear()
    if found:
        standing.affected = max(round(found.jobs), standing.affected if old in BAD else 0)
    if new is Verdict.BLACK_HOLE and old is not new:
        standing.streak, standing.last_bad = 0, now
    standing.verdict = new
    standing.finding, standing.too_short = (found.text, found.too_short) if found else (None, None)


def _streak_to_clear(share: float, rules: Rules) -> int:
    by_chance = math.log(FLUKE) / math.log(1 - share) if share < 1 else 0
    return max(rules.min_jobs, math.ceil(by_chance))


def _holds(standing: Standing, owners: Sequence[Share], share: float, already: bool, rules: Rules) -> bool:
    """Whether this share of the jobs go badly or, if they did `already`, there is no sign of a recovery."""
    total = Share.sum(owners)
    if not total.part or standing.streak >= _streak_to_clear(share, rules):
        return False
    if total.whole < rules.min_jobs:
        return already
    return shares.reaches(owners, share / 2 if already else share, rules.min_jobs)


def _failing(standing: Standing, owners: Sequence[Comparison], rules: Rules) -> _Finding | None:
    old = standing.verdict
    if old is not Verdict.HOLDING and not any(each.bad.part for each in owners):
        return None
    counts = Counts.sum(each.counts for each in owners)
    kind = counts.kind
    if old in (Verdict.FAILING, Verdict.HOLDING) and old and 2 * counts.of(old) >= counts.of(kind):
        kind = old
    # Silence is no recovery while the site sits on the jobs that it held.
    still_holds = old is Verdict.HOLDING and not counts.total and any(each.census.held for each in owners)
    if still_holds or _holds(standing, [each.bad for each in owners], rules.bad_share, old in _BY_SHARE, rules):
        if counts.total and not any(each.standing.slices for each in owners):
            reason = next((f": {each.census.hold_reason}" for each in owners if each.census.hold_reason), "")
            reason = "" if standing.samples else reason
            return _Finding(kind, f"it holds {counts.held:,} of {plural(counts.total, 'job')}{reason}", counts.held)
        return _Finding(kind, describe(counts, rules), counts.bad)
    return None


def _is_worse(owners: Sequence[Comparison]) -> bool:
    """Than a run of bad luck would make it, at the rate that is usual for these owners."""
    here = Share.sum(each.bad for each in owners)
    expected = sum(each.bad.whole * each.bad_where_alike.rate for each in owners)
    return expected > here.whole / 2 or shares.by_chance(here, shares.known(Share(expected, here.whole).rate)) < CLEARLY


def _has_eased(owners: Sequence[Comparison], rules: Rules) -> bool:
    """A flaky site's first few jobs can make it look as if it were failing."""
    here = Share.sum(each.bad for each in owners)
    return shares.by_chance(shares.known(rules.bad_share), here) < CLEARLY


def _flaky(standing: Standing, owners: Sequence[Comparison], rules: Rules) -> _Finding | None:
    already, share = standing.verdict is Verdict.FLAKY, rules.flaky_share
    if not _holds(standing, [each.bad for each in owners], share, already, rules):
        return None
    compared = [each for each in owners if each.bad.whole and each.bad_elsewhere.whole]
    here, there = shares.matched([(each.bad, each.bad_elsewhere) for each in compared])
    only_here: bool | None
    if already:
        only_here = here.rate >= 1.5 * there.rate
    elif not compared:
        only_here = None if any(each.awaits_jobs_elsewhere for each in owners) else False
    elif here.rate < max(share, 2 * there.rate) or shares.by_chance(here, there) > CLEARLY:
        only_here = False
    else:
        only_here = _mostly([(each.bad.part, each.fail_only_here(Verdict.FLAKY)) for each in compared])
    if only_here is False:
        return None
    counts = Counts.sum(each.counts for each in owners)
    contrast = f", against {there.rate:.0%} of the same owners' jobs elsewhere" if compared else ""
    text = f"{describe(counts, rules)} ({counts.bad / counts.total:.0%}){contrast}"
    return _Finding(Verdict.FLAKY, text, counts.bad, pending=only_here is None)


def _black_hole(standing: Standing, owners: Sequence[Comparison], rules: Rules) -> _Finding | None:
    already = standing.verdict is Verdict.BLACK_HOLE
    quick = [each for each in owners if each.usual_run is not None and each.usual_run <= MOMENTS]
    if sum(each.short.part for each in quick) < (1 if already else rules.bad_share * rules.min_jobs):
        return None
    # Jobs that are short everywhere say nothing, and nor do short ones that run nowhere else.
    compared = [each for each in quick if each.short_elsewhere.whole and each.short_elsewhere.rate <= 0.5]
    unmatched = [each for each in quick if not each.short_elsewhere.whole]
    unmatched = [each for each in unmatched if already or (not compared and each.is_outlived_elsewhere)]
    if not compared and not unmatched:
        return None
    slow = set(owners) - set(quick)
    marks = [*(each.short for each in compared + unmatched), *(Share(0, each.short.whole) for each in slow)]
    if not _holds(standing if already else Standing(), marks, rules.bad_share, already, rules):
        return None
    here, there = shares.matched([(each.short, each.short_elsewhere) for each in compared])
    only_here: bool | None = already or None
    if compared and not already:
        is_clear = shares.by_chance(here, there) <= CLEARLY
        only_here = is_clear and _mostly([(each.short.part, each.are_short_only_here()) for each in compared])
    if only_here is False:
        return None
    total, limit = Share.sum(marks), max(each.too_short for each in compared + unmatched)
    longest = max((each.longest_short_run for each in compared + unmatched), default=0)
    text = f"{total.part:,.0f} of the last {plural(round(total.whole), 'job')} ended within {span(max(longest, 1))}"
    if compared:
        least = span(3 * min(each.too_short for each in compared))
        text += f", while {1 - there.rate:.0%} of the same owners' jobs elsewhere ran for over {least}"
    return _Finding(Verdict.BLACK_HOLE, text, total.part, limit, pending=only_here is None)


def _mostly(owners: Sequence[tuple[float, bool | None]]) -> bool | None:
    """Whether it is true of the owners who have most of the jobs in question. None if it may turn out to be."""
    half = sum(jobs for jobs, _ in owners) / 2
    if sum(jobs for jobs, is_true in owners if is_true) > half:
        return True
    return None if sum(jobs for jobs, is_true in owners if is_true is not False) > half else False


def _is_stalled(standing: Standing, census: Census, now: float, rules: Rules) -> bool:
    was = standing.verdict is Verdict.STALLED
    if not standing.last_start:
        standing.last_start = max((run.start for run in census.running), default=0)
    if not census.answering:
        # A site that is away starts nothing that we could see, so its time starts afresh when it is back.
        standing.waiting_since = standing.waiting_since if was or standing.waiting_since is None else now
    elif census.idle:
        standing.last_waiting = now
        if standing.waiting_since is None:
            standing.waiting_since = max(min(census.oldest_idle or now, now), standing.last_start)
    elif standing.last_start >= (standing.waiting_since or 0) or now - standing.last_waiting > rules.window:
        # Not at once otherwise: a factory removes pilots that have waited long, and then sends others.
        standing.waiting_since = None
    if census.running and len(census.running) >= standing.most_running and not was:
        # None of our jobs has made room for another, so the site may only be full of them.
        standing.most_running, standing.last_full = len(census.running), now
    if standing.waiting_since is None or not (was or census.idle):
        return False
    waited = now - standing.waiting_since
    return min(waited, now - standing.last_full) >= rules.stalled_after or waited >= FULL_FOR * rules.stalled_after
