"""Sends renewed proxies to a remote schedd."""

from gridmanager.bindings.ads import Ad, parse_ad, value
from gridmanager.bindings.configuration import configured, is_on
from gridmanager.bindings.queue import Queue, spelled
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.plans.facts import Delegation, Result
from gridmanager.drivers.interface import Task


def terms(ad: Ad) -> Delegation:
    asked = value(ad, "DelegateJobGSICredentialsLifetime")
    lifetime = asked if isinstance(asked, int) else configured("DELEGATE_JOB_GSI_CREDENTIALS_LIFETIME") or 0
    spare = float(configured("DELEGATE_JOB_GSI_CREDENTIALS_REFRESH", 0.25))
    return Delegation(int(lifetime) if is_on("DELEGATE_JOB_GSI_CREDENTIALS", True) else 0, spare)


def refresh(queue: Queue, task: Task) -> Result:
    delegation = terms(parse_ad(task.ad))
    try:
        with queue.calling() as schedd, spelled(task.local.proxy or "") as path:
            schedd.refreshGSIProxy(*task.remote_id.split("."), path, delegation.lifetime)
    except CallError as error:
        if error.failure.cause is not Cause.REJECTED:
            raise
        queue.takes_writes()
        return Result(trouble=error.failure.reason)
    return Result(delegation=delegation)
