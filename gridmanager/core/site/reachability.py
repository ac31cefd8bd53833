"""Whether a site is up, and when to ping it. Fields that end in `_at`, and every `now`, are monotonic times."""

from dataclasses import dataclass

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.pacing import NEVER, backoff

SIGN_OF_LIFE_GAP = 30.0  # Seconds for which a site that showed life, and then failed its ping, gets no second chance.


@dataclass(slots=True)
class Reachability:
    """Only a ping declares an outage, and while one is due no other call begins.

    `address` is None until the site's directory has given one, and empty for a site that needs none.
    `last_poll` is in seconds since the epoch.
    """

    address: str | None = None
    reached: bool = False
    outage: Failure | None = None
    poll_failure: Failure | None = None
    last_poll: float | None = None
    polled_at: float | None = None
    progress_at: float = -NEVER
    returned_at: float = -NEVER
    ping_at: float = NEVER
    failed_pings: int = 0

    def __post_init__(self) -> None:
        if not self.address:
            self.ping_at = 0.0

    @property
    def awaits_ping(self) -> bool:
        return self.ping_at < NEVER

    def is_only_busy(self, failure: Failure, asked_at: float) -> bool:
        """Another call of ours got somewhere meanwhile, so the site is alive although it kept this one waiting."""
        return failure.cause is Cause.TIMED_OUT and self.progress_at >= asked_at

    def call_failed(self) -> None:
        """During an outage the pings keep their own pace."""
        if not self.outage:
            self.ping_at = 0.0

    def showed_life(self, now: float) -> bool:
        """After a silence or a refusal, a ping need not sit out the back-off. Returns whether one is due for that."""
        if now - self.returned_at < SIGN_OF_LIFE_GAP or not self.awaits_ping:
            return False
        self.returned_at = self.ping_at = now
        return True

    def ping_failed(self, failure: Failure, now: float, first: float, longest: float, jitter: float = 0.0) -> None:
        """Our own host's failure is no outage, nor is a refusal, and one crash of a child may be ours too."""
        if not self.failed_pings:
            self.returned_at = -NEVER  # That sign of life belongs to an earlier silence.
        self.failed_pings += 1
        self.ping_at = now + backoff(first, self.failed_pings, max(longest, first), jitter)
        if failure.cause is Cause.DENIED and not failure.local:
            self.outage = None
        elif not failure.local and (failure.cause is not Cause.CRASHED or self.failed_pings > 1):
            self.outage = failure

    def ping_answered(self) -> None:
        self.poll_failure = self.poll_failure or self.outage  # What we knew stays unconfirmed until the next poll.
        self.outage, self.reached, self.failed_pings, self.ping_at = None, True, 0, NEVER

    def poll_answered(self, asked_at: float, wall: float) -> None:
        self.outage = self.poll_failure = None
        self.reached, self.polled_at, self.last_poll = True, asked_at, wall


def likeliest_cause(direct: Failure | None, lookup: Failure, directory: str) -> Failure:
    """What to report when the site's last address fails, or there is none, and its directory gives no other."""
    if lookup.cause is Cause.NOT_LISTED or lookup.local:
        return lookup
    if lookup.cause is Cause.TIMED_OUT:
        lookup = Failure(Cause.NO_DIRECTORY, f"its {directory} does not answer ({lookup.reason})")
    return Failure(direct.cause, f"{direct.reason}, and {lookup.reason}") if direct else lookup
