"""The one word that `status` has for a site or a resource, and the order of its rows."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from gridmanager.core.verdicts import BAD, TROUBLED

Row: TypeAlias = Mapping[str, Any]

PHASES = ("unsubmitted", "idle", "running", "held", "finishing", "unknown")  # They add up to a row's jobs.
TROUBLES = ("down", "denied", "black_hole", "failing", "holding", "stalled", "flaky", "degraded", "bad_jobs")
ORDER = (*TROUBLES, "suspect", "unknown", "waiting", "drained", "up", "unused")


def of_site(row: Row) -> str:
    """A black hole is often empty, so a verdict shows whether or not jobs are left. Nothing else does."""
    if row["drained"]:
        return "drained"
    if row["state"] != "up" and row["jobs"]:
        return str(row["state"])
    if row["verdict"] in BAD:
        return str(row["verdict"])
    if any(each["what"] != "drained" for each in row["troubles"]):
        return "degraded"
    if row["suspicion"]:
        return "suspect"
    if row["state"] != "up":
        return "unused"
    return "waiting" if row["no_start_since"] else "up"


def of_resource(row: Row) -> str:
    if row["state"] != "up":
        return str(row["state"]) if row["jobs"] else "unused"
    if row["drained"]:
        return "drained"
    if row["verdict"] in TROUBLED:
        return str(row["verdict"])
    return "degraded" if any(each["verdict"] in BAD for each in row["groups"]) else "up"


def is_trouble(condition: str, row: Row) -> bool:
    """A drain was planned, and is none."""
    if condition in ("drained", "up", "unused"):
        return bool(row["missing"] or row["orphans"] or (condition == "up" and row["reason"] and row["jobs"]))
    return True


def order(condition: str, row: Row) -> tuple[object, ...]:
    """Among rows of one condition: those that run nothing while jobs wait, and then those that hold most."""
    stuck = 0 if row["running"] else row["oldest_idle_seconds"] or 0
    rank = (not is_trouble(condition, row), ORDER.index(condition))
    return *rank, -row["missing"], -stuck, -row["held"], -row["orphans"], not row["jobs"]
