"""How things stand on this host: the settings, the local schedd, and whether jobs may be acted on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gridmanager.access_point.requests import LocalSchedd
from gridmanager.core.health import Health
from gridmanager.settings.schema import Settings

CurrentSettings: TypeAlias = Callable[[], Settings]
"""Returns the settings in force, which a reload replaces."""


class Progress(NamedTuple):
    read: int
    total: int

    def __str__(self) -> str:
        return f"{self.read:,} of {self.total:,} jobs"


@dataclass
class LocalState:
    """Written by `LocalQueue`. `since` is in seconds since the epoch. A long read's `progress` is in jobs."""

    since: float
    schedd: LocalSchedd | None = None
    health: Health = Health.UNKNOWN
    reason: str | None = None
    progress: Progress | None = None
    in_first_read: bool = False  # Of a long queue.

    @property
    def answers(self) -> bool:
        return self.health is Health.UP or self.in_first_read


@dataclass
class Mode:
    """Written by `Takeover`. `conflict` is why manage mode is holding still. An audit looks only `once`."""

    managing: bool
    conflict: str | None = None
    once: bool = False

    @property
    def may_act(self) -> bool:
        return self.managing and self.conflict is None
