"""When to poll and probe one site. Times are monotonic, in seconds."""

from dataclasses import dataclass

from gridmanager.core.pacing import NEVER, backoff, next_slot, slot_from


@dataclass(slots=True)
class PollSchedule:
    """Regular polls come from the site's slots, early ones from what probes can't explain, and the first at once.

    All sites have the same slots for probes, so that their news shares the writer's walks of the local queue. A poll
    takes a probe's place only if it `is_large`. A small one needs the child that probes, which is busy just then.
    """

    key: str
    interval: float
    probe_interval: float | None
    is_large: bool = False
    early_at: float = 0.0
    probe_at: float = NEVER
    _regular_at: float = NEVER
    _began_at: float = -NEVER
    _early_polls: int = 0
    _probes_fail: bool = False

    @property
    def poll_at(self) -> float:
        return min(self.early_at, self._regular_at)

    def configure(self, interval: float, probe_interval: float | None, now: float) -> None:
        """It moves no poll unless the interval has changed."""
        has_changed, self.interval, self.probe_interval = interval != self.interval, interval, probe_interval
        if has_changed and self._regular_at < NEVER:
            self._regular_at = self._slot(max(self._began_at + interval / 2, now))

    def _slot(self, earliest: float) -> float:
        probes = self.probe_interval if self.is_large else None
        return slot_from(self.key, self.interval, earliest, step=probes if probes and probes < self.interval else 0)

    def poll_by(self, latest: float) -> None:
        self.early_at = min(self.early_at, latest)

    def polled(self, began_at: float, now: float) -> None:
        """A slot within half an interval is left out. A site that is slow to answer gets that rest after the answer."""
        self._regular_at = self._slot(max(began_at, now - 1) + self.interval / 2)
        self._began_at, self.early_at, self.probe_at, self._probes_fail = began_at, NEVER, NEVER, False

    def bring_forward(self) -> None:
        """The gap between early polls doubles, so that a site that never adds up isn't polled without pause."""
        if self.early_at == NEVER:
            first = self.probe_interval or self.interval
            gap = backoff(first, self._early_polls, self.interval) if self._early_polls else 0.0
            self.early_at, self._early_polls = self._began_at + gap, self._early_polls + 1

    def probe_failed(self) -> None:
        """Only a poll can tell why."""
        self._probes_fail = True
        self.bring_forward()

    def all_quiet(self) -> None:
        """Counts that stand still while an early poll is pending are the same ones that did not add up."""
        if self.early_at == NEVER:
            self._early_polls = 0

    def plan_probe(self, now: float) -> None:
        if self.probe_interval is None or self._probes_fail:
            self.probe_at = NEVER
            return
        half = self.probe_interval / 2
        after = max(self.probe_at, now - half) if self.probe_at <= now else now  # Its turn may have come late.
        self.probe_at = next_slot("", self.probe_interval, after)
        if self.poll_at <= self.probe_at + half:  # So near a poll, it could gain little.
            self.probe_at = next_slot("", self.probe_interval, max(self.poll_at, now))
