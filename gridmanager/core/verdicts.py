"""Whether a site runs the jobs that it is given, judged by their recent outcomes.

A verdict is harder to leave than to reach, so one near the threshold doesn't flap.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

import msgspec

from gridmanager.core.outcomes import Evidence
from gridmanager.core.text import plural, span

SLICES = 30  # Of the window. Outcomes leave it a slice at a time.
FLUKE = 1e-4  # The chance that a site which is still bad has the run of successes that clears it.
MOST_SAMPLES = 3


class Verdict(StrEnum):
    GOOD = "good"
    FAILING = "failing"
    HOLDING = "holding"
    STALLED = "stalled"
    BAD_JOBS = "bad_jobs"


DEGRADED = frozenset({Verdict.FAILING, Verdict.HOLDING, Verdict.STALLED})
TROUBLED = DEGRADED | {Verdict.BAD_JOBS}


class Rules(Protocol):
    """The `quality` settings."""

    @property
    def window(self) -> float: ...
    @property
    def min_jobs(self) -> int: ...
    @property
    def bad_share(self) -> float: ...
    @property
    def stalled_after(self) -> float: ...


class Counts(NamedTuple):
    succeeded: int = 0
    ran: int = 0
    failed: int = 0
    held: int = 0

    @classmethod
    def sum(cls, many: Iterable[Sequence[int]]) -> "Counts":
        return cls(*map(sum, zip(*many, strict=True)))

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def bad(self) -> int:
        return self.failed + self.held

    def of(self, kind: Verdict) -> int:
        return self.held if kind is Verdict.HOLDING else self.failed


class Sample(NamedTuple):
    job: str
    remote_id: str | None
    reason: str | None


class Census(NamedTuple):
    """The jobs that are at the site now. `answering` is whether that is fresh news."""

    idle: int = 0
    held: int = 0
    oldest_idle: float | None = None
    answering: bool = True


class Elsewhere(NamedTuple):
    """The same owner's outcomes in one other place, and whether they were bad there a short while ago."""

    counts: Counts
    lately_bad: bool = False


class Standing(msgspec.Struct, omit_defaults=True):
    """All that a verdict rests on. Times are in seconds since the epoch. This is a stored format."""

    verdict: Verdict | None = None
    since: float = 0.0  # A change from one degraded verdict to another doesn't reset it.
    slices: dict[int, list[int]] = {}  # Counts, by when their slice began.
    excused: dict[int, list[int]] = {}  # Those of them from before the last recovery.
    cleared: float = 0.0
    streak: int = 0  # Good outcomes since the last bad one.
    last_bad: float = 0.0
    last_start: float = 0.0
    waiting_since: float | None = None  # Jobs have waited, and none has started, since then.
    last_waiting: float = 0.0
    samples: list[Sample] = []
    trials: dict[str, float] = {}  # When each trial job was sent whose outcome is still open.

    def note(self, evidence: Evidence, at: float, sample: Sample, rules: Rules) -> None:
        width = max(int(rules.window / SLICES), 1)
        self.slices.setdefault(int(at) // width * width, [0, 0, 0, 0])[evidence.value] += 1
        if evidence in (Evidence.FAILED, Evidence.HELD):
            self.streak, self.last_bad = 0, max(self.last_bad, at)
            self.samples = [sample, *self.samples[: MOST_SAMPLES - 1]]
        else:
            self.streak += 1

    def note_start(self, at: float) -> None:
        self.last_start = max(self.last_start, at)
        if self.waiting_since is not None:
            self.waiting_since = max(self.waiting_since, at)

    def age(self, now: float, rules: Rules) -> None:
        for start in [start for start in self.slices if start + rules.window / SLICES < now - rules.window]:
            del self.slices[start]
            self.excused.pop(start, None)
        for job in [job for job, sent in self.trials.items() if sent < now - rules.window]:
            del self.trials[job]

    @property
    def counts(self) -> Counts:
        return Counts.sum(self.slices.values())

    @property
    def charges(self) -> Counts:
        """The outcomes since the last recovery."""
        return Counts(*(a - b for a, b in zip(self.counts, Counts.sum(self.excused.values()), strict=True)))

    def as_elsewhere(self, now: float, rules: Rules) -> Elsewhere:
        return Elsewhere(self.counts, self.verdict is Verdict.BAD_JOBS or now - self.cleared < rules.window)


def review(
    standing: Standing, census: Census, elsewhere: Callable[[], Sequence[Elsewhere]], now: float, rules: Rules
) -> None:
    """Brings the verdict up to date."""
    standing.age(now, rules)
    old, kind = standing.verdict, _trouble(standing, census, rules)
    stalled = _is_stalled(standing, census, now, rules)
    if kind is None and old in (Verdict.FAILING, Verdict.HOLDING, Verdict.BAD_JOBS):
        standing.excused = {start: list(counts) for start, counts in standing.slices.items()}
        standing.cleared, standing.samples = now, []
    if kind:
        new: Verdict | None = Verdict.BAD_JOBS if _is_owners_fault(standing, kind, elsewhere(), now, rules) else kind
    elif stalled:
        new = Verdict.STALLED
    else:
        new = Verdict.GOOD if standing.counts.total >= rules.min_jobs else None
    if new is not old and not (new in DEGRADED and old in DEGRADED):
        standing.since = now
        standing.trials.clear()
    standing.verdict = new


def streak_to_clear(rules: Rules) -> int:
    by_chance = math.log(FLUKE) / math.log(1 - rules.bad_share) if rules.bad_share < 1 else 0
    return max(rules.min_jobs, math.ceil(by_chance))


def _trouble(standing: Standing, census: Census, rules: Rules) -> Verdict | None:
    counts, old = standing.charges, standing.verdict
    kind = Verdict.HOLDING if counts.held > counts.failed else Verdict.FAILING
    enough = counts.total >= rules.min_jobs
    if old not in (Verdict.FAILING, Verdict.HOLDING, Verdict.BAD_JOBS):
        reached = enough and counts.bad / counts.total >= rules.bad_share
        return kind if reached and standing.streak < streak_to_clear(rules) else None
    if standing.streak >= streak_to_clear(rules) or (enough and counts.bad / counts.total < rules.bad_share / 2):
        return None
    if not counts.bad:
        # Silence is no recovery while the site sits on the jobs that it held.
        return old if old is Verdict.HOLDING and census.held and not counts.total else None
    return old if old is not Verdict.BAD_JOBS and 2 * counts.of(old) >= counts.of(kind) else kind


def _is_stalled(standing: Standing, census: Census, now: float, rules: Rules) -> bool:
    was = standing.verdict is Verdict.STALLED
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
    if standing.waiting_since is None or not (was or census.idle):
        return False
    return now - standing.waiting_since >= rules.stalled_after


def _is_owners_fault(
    standing: Standing, kind: Verdict, elsewhere: Sequence[Elsewhere], now: float, rules: Rules
) -> bool:
    """Each other place has one vote, or a single black hole's many failures would excuse every site."""
    least = math.ceil(rules.min_jobs / 2)
    votes = [each for each in elsewhere if each.counts.total >= least]
    small = Counts.sum(each.counts for each in elsewhere if each.counts.total < least)
    votes += [Elsewhere(small)] if small.total >= least else []
    if standing.verdict is Verdict.BAD_JOBS:
        # Once the jobs are mended, the quietest site is the last to show it.
        bad = sum(each.lately_bad or each.counts.of(kind) / each.counts.total >= rules.bad_share / 2 for each in votes)
        return not votes or bad / len(votes) >= rules.bad_share
    if standing.verdict in DEGRADED and now - standing.since > rules.window:
        return False
    bad = sum(each.counts.of(kind) / each.counts.total >= rules.bad_share for each in votes)
    return bool(votes) and bad / len(votes) >= rules.bad_share


def explain(standing: Standing, now: float, rules: Rules) -> str | None:
    """The evidence for the verdict, as the end of a sentence."""
    counts, verdict, window = standing.charges, standing.verdict, span(rules.window)
    if verdict is None:
        return None
    if verdict is Verdict.STALLED:
        return f"jobs have waited for {span(now - (standing.waiting_since or now))}, and none has started"
    if verdict is Verdict.GOOD:
        counts = standing.counts
        return f"{counts.total - counts.bad:,} of {plural(counts.total, 'job')} ran well in the last {window}"
    parts = [f"{count:,} {what}" for count, what in ((counts.failed, "failed"), (counts.held, "were held")) if count]
    text = f"of {plural(counts.total, 'job')} in the last {window}, {' and '.join(parts)}"
    if not parts:
        text = "it still holds jobs, and none has run since"
    if verdict is Verdict.BAD_JOBS:
        text += ", as this owner's jobs do at other sites"
    reasons = Counter(sample.reason for sample in standing.samples if sample.reason)
    return f"{text}: {reasons.most_common(1)[0][0]}" if reasons else text
