"""When to poll and probe one site. Times are monotonic, in seconds."""

from dataclasses import dataclass

from gridmanager.core.failures import Cause
from gridmanager.core.pacing import NEVER, backoff, next_slot, slot_from


@dataclass(slots=True)
class PollSchedule:
    """Regular polls come from the site's slots, early ones from what probes can't explain, and the first at once."""

    key: str
    interval: float
    probe_interval: float | None
    poll_at: float = 0.0
    probe_at: float = NEVER
    _began_at: float = -NEVER
    _paced_from: float = -NEVER
    _early_polls: int = 0
    _retried: bool = False
    _probes_fail: bool = False

    def configure(self, interval: float, probe_interval: float | None) -> None:
        self.interval, self.probe_interval = interval, probe_interval

    def slot_came(self, now: float) -> None:
        """A slot within half an interval of the last poll is left out."""
        if now >= self._paced_from + self.interval / 2:
            self.poll_by(now)

    def next_regular(self, now: float) -> float:
        return slot_from(self.key, self.interval, max(self._paced_from + self.interval / 2, now))

    def poll_by(self, latest: float) -> None:
        self.poll_at = min(self.poll_at, latest)

    def polled(self, began_at: float, now: float, worked: bool) -> None:
        """A site that is slow to answer gets its rest after the answer."""
        self._began_at, self._paced_from = began_at, max(began_at, now - 1)
        self.poll_at = self.probe_at = NEVER
        self._retried, self._probes_fail = self._retried and not worked, False

    def try_again(self, cause: Cause) -> bool:
        """Whether to poll again at once: a token may have been caught mid-rewrite, or a child killed."""
        if self._retried or cause not in (Cause.DENIED, Cause.CRASHED):
            return False
        self._retried, self.poll_at = True, 0.0
        return True

    def bring_forward(self) -> None:
        """The gap between early polls doubles, so that a site that never adds up isn't polled without pause."""
        if self.poll_at == NEVER:
            first = self.probe_interval or self.interval
            gap = backoff(first, self._early_polls, self.interval) if self._early_polls else 0.0
            self.poll_at, self._early_polls = self._began_at + gap, self._early_polls + 1

    def probe_failed(self) -> None:
        """Only a poll can tell why."""
        self._probes_fail = True
        self.bring_forward()

    def all_quiet(self) -> None:
        """Counts that stand still while an early poll is pending are the same ones that did not add up."""
        if self.poll_at == NEVER:
            self._early_polls = 0

    def plan_probe(self, group: str | None, now: float) -> None:
        """Sites of one `group` share a child, and are probed in one run. With no group there is nothing to probe."""
        if group is None or self.probe_interval is None or self._probes_fail:
            self.probe_at = NEVER
            return
        half = self.probe_interval / 2
        after = max(self.probe_at, now - half) if self.probe_at <= now else now  # Its turn may have come late.
        self.probe_at = next_slot(group, self.probe_interval, after)
        if (poll_at := self.probe_deadline(now)) <= self.probe_at + half:  # So near a poll, it could gain little.
            self.probe_at = next_slot(group, self.probe_interval, max(poll_at, now))

    def probe_deadline(self, now: float) -> float:
        """A hint must not delay the real thing."""
        return min(self.poll_at, self.next_regular(now))
