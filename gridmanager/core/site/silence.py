"""Tells a frozen site from a slow one by heartbeats, which cost a socket where a call costs a process."""

from dataclasses import dataclass

from gridmanager.core.pacing import NEVER

OVERDUE = 2.0  # Seconds after which a call prompts a heartbeat, and after which an unanswered one means silence.


@dataclass(slots=True)
class Silence:
    """It is `trusted` only at an address that has answered a heartbeat. A site is `away` if it has refused or hung."""

    due_at: float = NEVER
    sent_at: float = NEVER  # Of the heartbeat that is under way.
    tried: bool = False
    trusted: bool = False
    away: bool = False

    @property
    def begins_at(self) -> float:
        return self.sent_at + OVERDUE if self.trusted else NEVER

    def send_by(self, latest: float) -> None:
        if self.sent_at == NEVER:
            self.due_at = min(self.due_at, latest)

    def sent(self, now: float) -> None:
        self.due_at, self.sent_at, self.tried = NEVER, now, True

    def ended(self, answered: bool, now: float) -> bool:
        """Returns whether the site is back after being away."""
        was_away = self.away or now >= self.sent_at + OVERDUE
        self.sent_at, self.trusted, self.away = NEVER, self.trusted or answered, not answered
        return answered and was_away

    def call_answered(self, now: float) -> bool:
        """Returns whether the site was thought silent. It must then answer a new heartbeat to be trusted again."""
        if misjudged := now >= self.begins_at:
            self.sent_at, self.tried, self.trusted = NEVER, False, False
        self.away = False
        if not self.tried:
            self.send_by(now)
        return misjudged
