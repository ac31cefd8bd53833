"""A job's dates and counts at a site that keeps none for us. They are kept as the stock gridmanager keeps them."""

from gridmanager.bindings.ads import Ad, number
from gridmanager.core.events import Field
from gridmanager.core.jobs import Status


def so_far(ad: Ad, status: Status | None, now: int) -> dict[str, Field]:
    """`ShadowBday` is set while a run is counted and not over, so this can be repeated."""
    counted = number(ad, "ShadowBday")
    if status is not Status.RUNNING:
        if not counted or status is Status.COMPLETED:
            return {}
        wall = float((number(ad, "RemoteWallClockTime") or 0) + max(now - counted, 0))
        return {"ShadowBday": None, **({"RemoteWallClockTime": wall} if status is Status.IDLE else {})}
    if counted:
        return {}
    last, starts = number(ad, "JobCurrentStartDate"), (number(ad, "NumJobStarts") or 0) + 1
    return {
        **({"JobLastStartDate": last} if last else {}),
        **dict.fromkeys(("ShadowBday", "JobCurrentStartDate", "JobCurrentStartExecutingDate"), now),
        **dict.fromkeys(("NumJobStarts", "JobRunCount"), starts),
        "JobStartDate": number(ad, "JobStartDate") or now,
    }
