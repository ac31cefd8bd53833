"""Whether a site is up and accepts a credential, and when to ask again.

Fields that end in `_at`, and every `now`, are monotonic times. Other times are in seconds since the epoch.
"""

from dataclasses import dataclass
from enum import StrEnum

from gridmanager.core.credentials import Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.pacing import NEVER, backoff

SIGN_OF_LIFE_GAP = 30.0  # Seconds for which a site that stirred, and then failed its ping, gets no second such chance.


class Health(StrEnum):
    UNKNOWN = "unknown"
    UP = "up"
    DOWN = "down"
    DENIED = "denied"


@dataclass(slots=True)
class SiteHealth:
    """What calls to one site have shown. Only a ping declares an outage, and while one is due nothing else is asked."""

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
        if self.address is None:
            self.ping_at = 0.0

    @property
    def awaits_ping(self) -> bool:
        return self.ping_at < NEVER

    def saw_progress(self, now: float) -> None:
        """A call of ours got somewhere, so the site is alive even if it keeps other calls waiting."""
        self.progress_at = now

    def is_only_busy(self, failure: Failure, asked_at: float) -> bool:
        return failure.cause is Cause.TIMED_OUT and self.progress_at >= asked_at

    def call_failed(self) -> None:
        """During an outage the pings keep their own pace."""
        if not self.outage:
            self.ping_at = 0.0

    def showed_life(self, now: float) -> bool:
        """After a silence or a refusal, a ping need not sit out the back-off. Returns whether that applies."""
        if now - self.returned_at < SIGN_OF_LIFE_GAP:
            return False
        self.returned_at = now
        if self.awaits_ping:
            self.ping_at = now
        return True

    def moved(self, address: str) -> None:
        self.address = address

    def ping_failed(
        self, failure: Failure, asked_at: float, now: float, first: float, longest: float, jitter: float = 0.0
    ) -> None:
        """Our own host's failure is no outage, nor is a refusal, and one crash of a child may be ours too."""
        if not self.failed_pings and self.returned_at <= asked_at:
            self.returned_at = -NEVER  # That sign of life belongs to an earlier silence.
        self.failed_pings += 1
        delay = backoff(first, self.failed_pings, max(longest, first), jitter)
        self.ping_at = now if self.returned_at > asked_at else now + delay
        if failure.cause is Cause.DENIED and not failure.local:
            self.outage = None
        elif not failure.local and (failure.cause is not Cause.CRASHED or self.failed_pings > 1):
            self.outage = failure

    def ping_answered(self) -> None:
        self.poll_failure = self.poll_failure or self.outage  # What we knew stays unconfirmed until the next poll.
        self.outage, self.reached, self.failed_pings, self.ping_at = None, True, 0, NEVER

    def poll_failed(self, failure: Failure) -> None:
        self.poll_failure = failure

    def poll_answered(self, asked_at: float, wall: float) -> None:
        self.outage = self.poll_failure = None
        self.reached, self.polled_at, self.last_poll = True, asked_at, wall


@dataclass(slots=True)
class Verification:
    """A site's verdict on one credential. `accepted` is the fingerprint of the last that it took.

    A site may let anyone read, so queries go on until they are refused themselves. For the same reason, only a ping
    that presents the credential shows whether a certificate that it `distrusts` has been mended.
    """

    accepted: str | None = None
    refusal: str | None = None
    refusals: int = 0
    again_at: float | None = None
    reads_refused: bool = False
    distrusts: bool = False

    def due_at(self, inspection: Inspection | None) -> float:
        if inspection is None or inspection.problem:
            return NEVER
        if self.again_at is not None:
            return self.again_at
        return NEVER if self.accepted == inspection.fingerprint else 0.0

    def accept(self, fingerprint: str) -> None:
        self.accepted, self.refusal, self.refusals, self.again_at = fingerprint, None, 0, None
        self.reads_refused = self.distrusts = False

    def refuse(self, reason: str, now: float, first: float, longest: float, by_site: bool = True) -> None:
        self.refusal, self.refusals = f"the site refuses it: {reason}" if by_site else reason, self.refusals + 1
        self.again_at = now + backoff(first, self.refusals, longest)

    def ask_again(self, at: float) -> None:
        self.again_at = at

    def credential_changed(self, now: float) -> None:
        """A new credential need not sit out the old one's back-off."""
        self.reads_refused = False
        if self.again_at is not None:
            self.again_at = now


def judge(inspection: Inspection | None, site: SiteHealth, verification: Verification) -> tuple[Health, str | None]:
    """A resource's health, and the reason to give."""
    if inspection and inspection.problem:
        return Health.DENIED, inspection.problem
    if site.outage:
        return Health.DOWN, site.outage.reason
    if verification.refusal:
        return Health.DENIED, verification.refusal
    if site.reached and verification.accepted is not None:
        if site.poll_failure:
            return Health.UP, f"polls fail: {site.poll_failure.reason}"
        return Health.UP, inspection.warning if inspection else None
    return Health.UNKNOWN, None
