"""When a copy's lease is renewed. Times are monotonic, and a `lease` is its length in seconds."""

from gridmanager.core.jobs import DONE, ENDED, LocalJob
from gridmanager.core.tracking import Presence

LONGEST_RETRY = 30.0  # Seconds.


def is_kept(local: LocalJob, presence: Presence) -> bool:
    """Whatever else the job is doing or waiting for. A held job's copy needs its lease too."""
    is_ours = local.managed != DONE and not local.other_manager
    return bool(local.lease) and is_ours and local.status not in ENDED and presence is not Presence.MISSING


def due_at(lease: int, granted_at: float) -> float:
    return granted_at + lease / 3


def joins(lease: int, due: float, now: float) -> bool:
    """A lease that would soon need a call of its own goes with the one that is being made."""
    return due <= now + lease / 6


def retry_at(lease: int, now: float) -> float:
    return now + min(lease / 20, LONGEST_RETRY)
