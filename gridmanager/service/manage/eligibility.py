"""Why a job can't be moved or abandoned on request. None means that it can."""

from gridmanager.core.health import Health
from gridmanager.core.ids import Site
from gridmanager.core.jobs import DONE, ENDED, STARTED, Status, name_of
from gridmanager.core.tracking import Presence
from gridmanager.service.state.fleet import NOWHERE, TrackedJob


def _out_of_reach(job: TrackedJob) -> str | None:
    if job.departed:
        return "it has left the queue"
    return "condor_gridmanager manages it" if job.foreign else None


def to_moving(job: TrackedJob, target: Site, force: bool) -> str | None:
    local = job.local
    if reason := _out_of_reach(job):
        return reason
    if local.status in ENDED:
        return f"it is {name_of(local.status)}"
    if job.resource.site.name is NOWHERE or job.invalid:
        return f"{job.invalid or 'its site is one too many (limits.sites)'}; correct it with condor_qedit"
    if local.intent and local.intent.kind not in ("move", "stop"):
        return "its last attempt is being cleared away; try again"
    if job.site == target and not (local.intent and local.intent.to):
        return "it is at that site already"
    if (
        job.remote_id
        and not job.resource.site.kind.proves_absence
        and job.presence in (Presence.SUSPECT, Presence.MISSING)
    ):
        return None if force else "its site denies having it, but it might be running there; --force moves it anyway"
    if job.remote_id is None or job.presence is Presence.MISSING:
        return None
    return _to_withdrawing(job, force)


def _to_withdrawing(job: TrackedJob, force: bool) -> str | None:
    health = job.resource.health
    if health is not Health.UP:
        state = "has not answered yet" if health is Health.UNKNOWN else f"is {health}"
        return None if force else f"its site {state}, and it might be running there; --force moves it anyway"
    if job.local.intent and job.local.intent.kind == "stop":
        return None
    if job.remote_status is Status.COMPLETED:
        return "it has finished at its site"
    return "it is running; --force stops it there first" if job.remote_status in STARTED and not force else None


def to_abandoning(job: TrackedJob) -> str | None:
    local = job.local
    if reason := _out_of_reach(job):
        return reason
    if local.status not in ENDED:
        return f"it is {name_of(local.status)}; remove it with condor_rm first"
    return "it is already free to leave" if local.managed == DONE or not local.grid_job_id else None
