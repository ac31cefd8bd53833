"""Turns a job's recorded events into its attempts, and the time spent in each phase."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gridmanager.core.events import Event

PHASES = ("waiting", "running", "transferring", "held")
_BY_REMOTE_STATUS = {
    "IDLE": "waiting",
    "RUNNING": "running",
    "SUSPENDED": "running",
    "TRANSFERRING_OUTPUT": "transferring",
    "COMPLETED": "transferring",  # Its output is still to be fetched.
    "HELD": "held",
}
_BY_EVENT = {"job_seen": "waiting", "job_retry": "waiting", "job_moved": "waiting", "job_held": "held"}
_ENDS = frozenset({"job_completed", "job_removed", "job_left"})


@dataclass
class Attempt:
    """One remote copy, with the wait before it was made. Times are in seconds."""

    began: float
    resource: str | None = None
    remote_id: str | None = None
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    def is_copy(self, resource: object, remote_id: object) -> bool:
        return (self.resource, self.remote_id) == (resource, remote_id)


def _phase_after(event: Event, phase: str | None) -> str | None:
    local = event.fields.get("local_status")
    if event.name in _ENDS or local in ("COMPLETED", "REMOVED"):
        return None
    if local == "HELD":
        return "held"
    if event.name == "job_local_status" and local == "RUNNING" and phase in ("waiting", "held"):
        return "running"  # Its copy ran on while it was held.
    if event.name == "job_local_status" and event.fields.get("previous") == "HELD":
        return "waiting"
    if event.name in ("job_status", "job_found"):
        return _BY_REMOTE_STATUS.get(str(event.fields.get("remote_status")), phase)
    return "waiting" if event.name == "job_missing" and phase != "held" else _BY_EVENT.get(event.name, phase)


def attempts(events: Sequence[Event], now: float) -> list[Attempt]:
    """`now` closes the last phase of a job that is still under way."""
    if not events:
        return []
    found = [Attempt(events[0].time)]
    phase, since, over = None, events[0].time, False
    for event in events:
        current = found[-1]
        if phase:
            current.seconds[phase] += max(event.time - since, 0.0)
        since = event.time
        resource, remote_id = event.fields.get("resource"), event.fields.get("remote_id")
        if remote_id and event.name in ("job_submitted", "job_status"):
            parted = current.remote_id is None and any(each.is_copy(resource, remote_id) for each in found)
            if parted and event.name == "job_status":
                continue  # Late news of a copy that the job has parted from.
            if current.remote_id and not current.is_copy(resource, remote_id):
                found.append(current := Attempt(event.time))
            current.resource, current.remote_id = str(resource), str(remote_id)
        if event.name in ("job_retry", "job_moved") and current.remote_id:
            found.append(Attempt(event.time))
        if event.name == "job_submitted" and isinstance(took := event.fields.get("seconds"), int | float):
            current.seconds["waiting"] = max(current.seconds["waiting"] - took, 0.0)
            current.seconds["transferring"] += took
            phase = "waiting"
        over = over or event.name in _ENDS
        phase = None if over else _phase_after(event, phase)
    if phase:
        found[-1].seconds[phase] += max(now - since, 0.0)
    return found
