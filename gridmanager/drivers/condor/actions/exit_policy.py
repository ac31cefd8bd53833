"""The policy that judges a job as it ends.

`on_exit_remove` also carries `max_retries`, `retry_until` and `success_exit_code`. The periodic holds get a last look
here, since the schedd's next pass would come too late for them to see the job's final usage.
"""

from gridmanager.bindings.ads import Ad, number, parsed, source, text, value
from gridmanager.bindings.configuration import configured
from gridmanager.core.jobs import LocalJob
from gridmanager.drivers.condor.actions.holds import Hold

JOB_POLICY = 3  # Hold codes.
SYSTEM_POLICY = 26
_SETTING = "GridManagerSetting"  # Never written to a queue.


def _truth(ad: Ad, name: str) -> bool | None:
    found = value(ad, name)
    return None if found is None or isinstance(found, str) else bool(found)


def hold_for(job: LocalJob, ad: Ad) -> Hold | None:
    return _own_hold(job, ad, "PeriodicHold") or _system_hold(job, ad) or _own_hold(job, ad, "OnExitHold")


def _own_hold(job: LocalJob, ad: Ad, name: str) -> Hold | None:
    if not _truth(ad, name):
        return None
    expression = next(each for spelled, each in source(ad).items() if spelled.lower() == name.lower())
    reason = text(ad, f"{name}Reason") or f"The job attribute {name} expression '{expression}' evaluated to TRUE"
    return Hold(job, reason, JOB_POLICY, number(ad, f"{name}SubCode") or 0)


def _system_hold(job: LocalJob, ad: Ad) -> Hold | None:
    names = str(configured("SYSTEM_PERIODIC_HOLD_NAMES") or "").replace(",", " ").split()
    for setting in (*(f"SYSTEM_PERIODIC_HOLD_{name}" for name in names), "SYSTEM_PERIODIC_HOLD"):
        if _truth(_with_setting(ad, setting), _SETTING):
            usual = f"The system macro {setting} expression '{configured(setting)}' evaluated to TRUE"
            reason = text(_with_setting(ad, f"{setting}_REASON"), _SETTING) or usual
            return Hold(job, reason, SYSTEM_POLICY, number(_with_setting(ad, f"{setting}_SUBCODE"), _SETTING) or 0)
    return None


def _with_setting(ad: Ad, setting: str) -> Ad:
    """Puts the setting's expression into our copy of the ad. One that doesn't parse is ignored, as by the schedd."""
    ad[_SETTING] = parsed(str(configured(setting) or "undefined"))
    return ad


def runs_again(ad: Ad) -> bool:
    return _truth(ad, "OnExitRemove") is False
