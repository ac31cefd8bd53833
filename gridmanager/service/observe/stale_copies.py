"""Removes the copies that a forced move or `abandon` left at a site that could not be reached."""

from gridmanager.core.failures import Failure
from gridmanager.core.ids import job_of
from gridmanager.core.lifecycle import DONE
from gridmanager.service.context import Context
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.state.fleet import Health, Resource, TrackedJob
from gridmanager.workers.messages import Discard


def may_remove(context: Context) -> bool:
    return context.managing and context.local.conflict is None


def job_behind(context: Context, global_id: str | None) -> TrackedJob | None:
    """The local job that a copy was made for, if it is still in the queue."""
    job = context.fleet.jobs.get(job_of(global_id or "") or "")
    return job if job and job.local.global_id == global_id else None


async def discard(context: Context, resource: Resource, copies: dict[str, str | None], reason: str) -> list[str]:
    """Takes global ids by remote id, and returns the remote ids that are gone now."""
    if not copies or resource.health is not Health.UP or not may_remove(context):
        return []
    request = Discard(resource.target, sorted(resource.site.submitters), copies, reason)
    gone = await context.ask(resource, request, context.lanes.actions)
    return [] if isinstance(gone, Failure) else gone


async def sweep(context: Context, local: LocalQueue, resource: Resource) -> None:
    jobs = [job_behind(context, global_id) for global_id in resource.leftovers.values()]
    if not await local.read([job.local.id for job in jobs if job]):
        return
    unwanted: dict[str, str | None] = {
        remote_id: global_id
        for remote_id, global_id in resource.leftovers.items()
        if not _may_want(job_behind(context, global_id), resource, remote_id)
    }
    for remote_id in await discard(context, resource, unwanted, "its job has moved on"):
        job = job_of(resource.leftovers.pop(remote_id, ""))
        context.store.drop_fact("leftover", f"{remote_id} {resource.key}")
        message = "The copy that was left at the site is gone."
        context.say_of_resource(resource, "copy_removed", message, job=job, remote_id=remote_id)


def _may_want(job: TrackedJob | None, resource: Resource, remote_id: str) -> bool:
    """A copy is listed before its job lets go of it, and the move may have been dropped since."""
    if job is None or job.local.managed == DONE or job.resource.site is not resource.site:
        return False
    return job.busy or job.remote_id == remote_id
