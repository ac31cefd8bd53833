"""`on_exit_hold`, and `on_exit_remove`, which also carries `max_retries`, `retry_until` and `success_exit_code`."""

from gridmanager.condor.actions.holds import Hold
from gridmanager.condor.ads import Ad, number, source, text, value
from gridmanager.core.jobs import LocalJob

JOB_POLICY = 3  # The hold code.


def _truth(ad: Ad, name: str) -> bool | None:
    found = value(ad, name)
    return None if found is None or isinstance(found, str) else bool(found)


def hold_for(job: LocalJob, ad: Ad) -> Hold | None:
    if not _truth(ad, "OnExitHold"):
        return None
    expression = next(each for name, each in source(ad).items() if name.lower() == "onexithold")
    reason = text(ad, "OnExitHoldReason") or f"The job attribute OnExitHold expression '{expression}' evaluated to TRUE"
    return Hold(job, reason, JOB_POLICY, number(ad, "OnExitHoldSubCode") or 0)


def runs_again(ad: Ad) -> bool:
    return _truth(ad, "OnExitRemove") is False
