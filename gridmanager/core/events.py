"""The things that the service announces."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec

Level: TypeAlias = Literal["debug", "info", "warning", "error"]
Field: TypeAlias = str | int | float | bool | None

LEVELS: dict[str, Level] = {
    "started": "info",
    "stopped": "info",
    "reloaded": "info",
    "reload_failed": "error",
    "stock_settings": "info",
    "summary": "info",
    "poll": "debug",
    "poll_failed": "warning",
    "job_seen": "debug",
    "job_local_status": "debug",
    "job_left": "debug",
    "job_status": "info",
    "job_invalid": "warning",
    "job_set_aside": "warning",
    "job_missing": "warning",
    "job_misreported": "warning",
    "job_fate": "info",
    "job_found": "info",
    "job_submitted": "info",
    "job_completed": "info",
    "job_removed": "info",
    "job_held": "warning",
    "job_released": "info",
    "job_retry": "info",
    "job_moved": "info",
    "job_move_dropped": "warning",
    "job_stranded": "warning",
    "move_requested": "info",
    "job_abandoned": "info",
    "orphan": "warning",
    "orphan_removed": "info",
    "copy_removed": "info",
    "proxy_refreshed": "debug",
    "action_failed": "warning",
    "transfer_stalled": "warning",
    "output_refused": "warning",
    "resource_down": "warning",
    "resource_denied": "warning",
    "resource_up": "info",
    "resource_full": "info",
    "resource_degraded": "warning",
    "resource_recovered": "info",
    "site_degraded": "warning",
    "site_recovered": "info",
    "owner_degraded": "warning",
    "owner_recovered": "info",
    "jobs_failing": "warning",
    "site_forgotten": "info",
    "resource_drained": "info",
    "resource_resumed": "info",
    "drain_planned": "info",
    "drain_cancelled": "info",
    "feed_failed": "warning",
    "feed_recovered": "info",
    "credential_expiring": "warning",
    "credential_unusable": "warning",
    "chore_failed": "warning",
    "local_down": "warning",
    "local_up": "info",
    "manage_paused": "error",
    "manage_resumed": "info",
    "limit_reached": "error",
    "history_failed": "error",
    "history_recovered": "info",
    "history_trimmed": "warning",
    "hook_failed": "warning",
    "internal_error": "error",
}


class Event(msgspec.Struct, frozen=True):
    """One announcement. `time` is in seconds since the epoch."""

    name: str
    message: str
    fields: dict[str, Field]
    time: float

    @property
    def level(self) -> Level:
        """A verdict that is `part_of` a wider one is no further trouble."""
        return "info" if self.fields.get("part_of") else LEVELS[self.name]


Emit: TypeAlias = Callable[[Event], None]
