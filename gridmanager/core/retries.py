"""When a job's step is tried again, and in how large a batch. Times are monotonic, in seconds."""

from dataclasses import dataclass

from gridmanager.core.lifecycle import TRANSFER_STEPS, Step
from gridmanager.core.pacing import backoff

HOLD_AFTER_FAILURES = 8  # Of one job's transfer, while its site is up. About a quarter of an hour by default.
NARROWING = 4  # A batch that fails as a whole is split into this many, until the job at fault is alone.
FIRST_PAUSE = 0.25  # Before a step that changed nothing is taken again.
LONGEST_RUN = 16  # Steps without a rest. No way through the lifecycle needs as many, so two are undoing each other.
FORGET_AFTER = 30.0  # Seconds of rest, after which the time of the last step delays nothing.
# These work for a job whose trouble is still there.
_NO_PROOF_OF_CURE = frozenset({Step.SUBMIT, Step.RESTAGE, Step.LOOK, Step.FLAG, Step.ADOPT, Step.LOG})


@dataclass(slots=True)
class Attempts:
    """What has lately been tried for one job. None of it is needed after a restart."""

    last_step: Step | None = None
    last_at: float = 0.0
    repeats: int = 0
    run: int = 0  # How often the job has changed steps since it last needed none.
    failed_step: Step | None = None
    trouble: str | None = None
    failures: int = 0
    own_failures: int = 0  # Those that were the job's alone, and no bug of ours.
    company: int | None = None  # The largest batch in which it may take the failed step.
    retry_at: float = 0.0

    def took(self, step: Step, now: float) -> None:
        self.repeats = self.repeats + 1 if step is self.last_step else 0
        self.run += self.last_step not in (None, step)
        self.last_step, self.last_at = step, now
        if step not in _NO_PROOF_OF_CURE or step is self.failed_step is not Step.SUBMIT:
            self.failed_step = self.trouble = self.company = None
            self.failures = self.own_failures = 0

    def was_cut_off(self, now: float) -> None:
        """By an outage or the like, which has its own back-off."""
        self.last_step, self.last_at = None, now

    def failed(self, step: Step, trouble: str, now: float, delay: float, among: int = 0, ours: bool = False) -> None:
        """`among` is how many jobs were in the call, if that failed as a whole. `ours` is that no job is at fault."""
        if step is not self.failed_step:
            self.failures = self.own_failures = 0
        self.was_cut_off(now)
        self.failed_step, self.trouble = step, trouble
        self.company = max(among // NARROWING, 1) if among or step in TRANSFER_STEPS else None
        self.failures += 1
        self.own_failures += among <= 1 and not ours
        count = self.failures if ours else self.own_failures
        self.retry_at = now + (backoff(delay, count - 1) if count > 1 else min(delay, 1.0))

    def rest(self) -> None:
        self.last_step, self.run = None, 0

    def is_stale(self, now: float) -> bool:
        """Whether it says no more than a new one would."""
        return self.last_step is None and self.failed_step is None and now - self.last_at > FORGET_AFTER

    def largest_batch(self, step: Step) -> int | None:
        return self.company if step is self.failed_step else None

    def is_hopeless(self, step: Step) -> bool:
        return step is self.failed_step and step in TRANSFER_STEPS and self.own_failures >= HOLD_AFTER_FAILURES

    def ready_at(self, step: Step, longest_pause: float) -> float:
        """Keeps a step that fails or changes nothing from spinning."""
        pauses = max(self.repeats + 1 if step is self.last_step else 0, self.run - LONGEST_RUN)
        rested_at = self.last_at + backoff(FIRST_PAUSE, pauses, longest_pause) if pauses > 0 else 0.0
        return max(rested_at, self.retry_at if step is self.failed_step else 0.0)
