"""The verdicts on whether a site runs the jobs that it is given, and the recent outcomes that each rests on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

import msgspec

from gridmanager.core.outcomes import Evidence, Outcome
from gridmanager.core.text import plural, span

SLICES = 30  # Of the window. Outcomes leave it a slice at a time.
MOST_RUNS = 100  # That are kept with their times.
MOST_SAMPLES = 3


class Verdict(StrEnum):
    GOOD = "good"
    FAILING = "failing"
    HOLDING = "holding"
    STALLED = "stalled"
    BLACK_HOLE = "black_hole"
    FLAKY = "flaky"
    BAD_JOBS = "bad_jobs"


DEGRADED = frozenset({Verdict.FAILING, Verdict.HOLDING, Verdict.STALLED, Verdict.BLACK_HOLE})  # May be throttled.
BAD = DEGRADED | {Verdict.FLAKY}
TROUBLED = BAD | {Verdict.BAD_JOBS}


class Rules(Protocol):
    """The `quality` settings."""

    @property
    def window(self) -> float: ...
    @property
    def min_jobs(self) -> int: ...
    @property
    def bad_share(self) -> float: ...
    @property
    def flaky_share(self) -> float: ...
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

    @property
    def kind(self) -> Verdict:
        """Of most of the bad outcomes."""
        return Verdict.HOLDING if self.held > self.failed else Verdict.FAILING

    def of(self, kind: Verdict) -> int:
        return self.held if kind is Verdict.HOLDING else self.failed


class Sample(NamedTuple):
    job: str
    remote_id: str | None
    reason: str | None


class Run(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One attempt, which may still be running. Only if it has `exited` do its `seconds` say how long the job takes."""

    start: int
    seconds: int
    bad: bool = False
    exited: bool = False

    @property
    def end(self) -> int:
        return self.start + self.seconds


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
    runs: list[Run] = []  # The latest outcomes.
    runs_cleared: int = 0  # How many of them are from before the last recovery.
    too_short: float | None = None  # At a black hole, a run of at most this many seconds is a bad outcome.
    most_running: int = 0  # Since the last start.
    last_full: float = 0.0  # When that many were last running.
    finding: str | None = None  # The evidence for a bad verdict, as of the last review.
    suspicion: str | None = None  # The evidence for one that waits until jobs elsewhere show whose fault it is.
    affected: int = 0  # Jobs, since the bad verdict began.
    spread: bool = False  # An owner's bad verdict at a site began when no one resource of theirs had one.

    def note(self, outcome: Outcome, sample: Sample, rules: Rules) -> None:
        if outcome.started:
            self.last_start, self.most_running = max(self.last_start, outcome.time), 0
            if self.waiting_since is not None:
                self.waiting_since = max(self.waiting_since, outcome.time)
        if outcome.evidence or outcome.count:
            self.trials.pop(sample.job, None)
        if outcome.evidence is None:
            return
        width, seconds = max(int(rules.window / SLICES), 1), int(outcome.seconds)
        self.slices.setdefault(int(outcome.time) // width * width, [0, 0, 0, 0])[outcome.evidence.value] += 1
        bad = outcome.evidence in (Evidence.FAILED, Evidence.HELD)
        self.runs.append(Run(int(outcome.time) - seconds, seconds, bad, outcome.exited))
        self._drop_runs(len(self.runs) - MOST_RUNS)
        if bad or (self.too_short is not None and outcome.exited and seconds <= self.too_short):
            self.streak, self.last_bad = 0, max(self.last_bad, outcome.time)
            self.samples = [sample, *self.samples[: MOST_SAMPLES - 1]]
            self.affected += self.verdict in BAD
        else:
            self.streak += 1

    def _drop_runs(self, count: int) -> None:
        if count > 0:
            del self.runs[:count]
            self.runs_cleared = max(self.runs_cleared - count, 0)

    def age(self, now: float, rules: Rules) -> None:
        earliest = now - rules.window
        over = earliest - rules.window / SLICES
        for start in [start for start in self.slices if start < over]:
            del self.slices[start]
            self.excused.pop(start, None)
        for job in [job for job, sent in self.trials.items() if sent < earliest]:
            del self.trials[job]
        self._drop_runs(next((place for place, run in enumerate(self.runs) if run.end >= earliest), len(self.runs)))

    def excuse(self, now: float) -> None:
        """What went wrong so far is no longer held against the site."""
        self.excused = {start: list(counts) for start, counts in self.slices.items()}
        self.cleared, self.samples, self.runs_cleared = now, [], len(self.runs)

    @property
    def counts(self) -> Counts:
        return Counts.sum(self.slices.values())

    @property
    def charges(self) -> Counts:
        """The outcomes since the last recovery."""
        if not self.excused:
            return self.counts
        return Counts(*(a - b for a, b in zip(self.counts, Counts.sum(self.excused.values()), strict=True)))


def explain(standing: Standing, now: float, rules: Rules) -> str | None:
    """The evidence for the verdict, as the end of a sentence."""
    verdict = standing.verdict
    if verdict is None:
        return None
    if verdict is Verdict.STALLED:
        return f"jobs have waited for {span(now - (standing.waiting_since or now))}, and none has started"
    if verdict is Verdict.GOOD:
        counts = standing.counts
        return (
            f"{counts.total - counts.bad:,} of {plural(counts.total, 'job')} ran well in the last {span(rules.window)}"
        )
    return with_reason(standing.finding or describe(standing.charges, rules), standing)


def with_reason(text: str, standing: Standing) -> str:
    reasons = Counter(sample.reason for sample in standing.samples if sample.reason)
    return f"{text}: {reasons.most_common(1)[0][0]}" if reasons else text


def in_words(verdict: Verdict | None) -> str:
    """As it follows "is"."""
    return "a black hole" if verdict is Verdict.BLACK_HOLE else str(verdict)


def describe(counts: Counts, rules: Rules) -> str:
    parts = [f"{count:,} {what}" for count, what in ((counts.failed, "failed"), (counts.held, "were held")) if count]
    if not parts:
        return "it still holds jobs, and none has run since"
    return f"of {plural(counts.total, 'job')} in the last {span(rules.window)}, {' and '.join(parts)}"
