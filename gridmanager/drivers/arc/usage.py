"""What an ARC CE says that a job has used, once it has ended."""

from gridmanager.bindings.ads import Ad, has, number
from gridmanager.core.events import Field
from gridmanager.core.jobs import Status
from gridmanager.drivers.arc.rest import Info
from gridmanager.drivers.runs import so_far


def at_end(ad: Ad, info: Info, counted: bool, now: int) -> dict[str, Field]:
    """`counted` is whether the job is known to have run at this site. ARC can't tell a signal from an exit code."""
    run = {} if counted else so_far(ad, Status.RUNNING, min(info.started or now, now))
    exited: dict[str, Field] = {"ExitBySignal": False, "ExitCode": info.exit_code}
    used: dict[str, Field] = {"RemoteWallClockTime": float(info.wall), "RemoteUserCpu": float(info.cpu)}
    # Each of these is written only if it adds something, or has an earlier attempt's value.
    cores = max(number(ad, "RequestCpus") or 1, 1)
    rare: dict[str, tuple[Field, object]] = {
        "LastRemoteWallClockTime": (float(info.wall), False),
        "CpusProvisioned": (info.slots, info.slots != cores),
        "ExitReason": (info.diagnosis, info.diagnosis and info.exit_code is not None),
    }
    used |= {name: found for name, (found, is_news) in rare.items() if is_news or has(ad, name)}
    return {**run, **used, **({} if info.exit_code is None else exited), "ShadowBday": None}
