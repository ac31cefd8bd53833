"""A job's dates and counts. An ARC CE keeps none for us, so they are kept as the stock gridmanager keeps them."""

from gridmanager.bindings.ads import Ad, number
from gridmanager.core.events import Field
from gridmanager.core.jobs import Status
from gridmanager.drivers.arc.rest import Info


def so_far(ad: Ad, status: Status | None, now: int) -> dict[str, Field]:
    """`ShadowBday` is set while a run is counted and not over, so this can be repeated."""
    counted = number(ad, "ShadowBday")
    if status is not Status.RUNNING:
        return {"ShadowBday": None} if counted and status is not Status.COMPLETED else {}
    if counted:
        return {}
    last, starts = number(ad, "JobCurrentStartDate"), (number(ad, "NumJobStarts") or 0) + 1
    return {
        **({"JobLastStartDate": last} if last else {}),
        **dict.fromkeys(("ShadowBday", "JobCurrentStartDate", "JobCurrentStartExecutingDate"), now),
        **dict.fromkeys(("NumJobStarts", "JobRunCount"), starts),
        "JobStartDate": number(ad, "JobStartDate") or now,
    }


def at_end(ad: Ad, info: Info, counted: bool, now: int) -> dict[str, Field]:
    """`counted` is whether the job is known to have run at this site. ARC can't tell a signal from an exit code."""
    run = {} if counted else so_far(ad, Status.RUNNING, min(info.started or now, now))
    exited: dict[str, Field] = {"ExitBySignal": False, "ExitCode": info.exit_code, "CompletionDate": now}
    used: dict[str, Field] = {"RemoteWallClockTime": float(info.wall), "RemoteUserCpu": float(info.cpu)}
    return {**run, **used, **({} if info.exit_code is None else exited), "ShadowBday": None}
