"""The ways in which a job and its remote copy part: removed, lost, moved, run again, or never started."""

from collections.abc import Collection

import msgspec

from gridmanager.access_point.eventlog import Kind
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Scalar, number, value
from gridmanager.bindings.expressions import status_in
from gridmanager.core.jobs import SPOOLING, STARTED, Intent, LocalJob, Status, name_of
from gridmanager.core.lifecycle import DONE
from gridmanager.drivers.condor.actions import holds
from gridmanager.drivers.condor.actions.batch import ACTIVE, NOT_OVER, Batch, remote_id, remote_ids

_OF_THE_COPY = (
    "GridJobStatus",
    "JobLeaseExpiration",
    "DelegatedProxyExpiration",
    attributes.PROXY_SOURCE,
    attributes.ATTEMPT,
)


def remove(batch: Batch, jobs: list[LocalJob]) -> None:
    left = batch.remote.cancel(remote_ids(job for job, _ in batch.copies(jobs)), "removed at the access point")
    for job in jobs:
        if (ad := left.get(remote_id(job))) and ad.status is not Status.REMOVED:
            batch.troubles[job.id] = "the site did not remove it"
    batch.looked_at.clear()
    drop(batch, [job for job in jobs if job.id not in batch.troubles])


def drop(batch: Batch, jobs: list[LocalJob]) -> None:
    """Lets jobs that are over leave the local queue, with their last event in the log."""
    completed = [job for job in jobs if job.status is Status.COMPLETED]
    batch.log(Kind.TERMINATED, completed, once=True)
    removed = batch.with_ads([job for job in jobs if job.status is Status.REMOVED])
    # A forced removal makes the schedd log the event and drop the job at once, but overrides `leave_in_queue`.
    # GridJobStatus records that it was tried; a job that is still here after that, we see off ourselves.
    forced = {
        job.id: job
        for job, ad in removed
        if job.grid_status is not Status.REMOVED and value(ad, "LeaveJobInQueue") is not True
    }
    batch.set(forced.values(), "GridJobStatus", Status.REMOVED.name)
    batch.local.act("RemoveX", forced, "")
    lingering = [job for job, _ in removed if job.id not in forced]
    batch.log(Kind.ABORTED, lingering, once=True)
    # A schedd logs the removal again if it restarts while the job is there, and newer ones when they drop it.
    no_logs: dict[str, Scalar] = {"UserLog": None, "DAGManNodesLog": None}
    batch.update((job, no_logs) for job, ad in batch.with_ads(lingering) if value(ad, "LeaveJobInQueue") is not True)
    batch.set(completed + lingering, "Managed", DONE)
    for job, _ in removed:
        batch.note(job, "job_removed", "The job is removed.")


def intend(batch: Batch, jobs: Collection[LocalJob], intent: Intent, where: str) -> list[LocalJob]:
    done = batch.set(jobs, attributes.INTENT, msgspec.json.encode(intent).decode(), where)
    for job in done:
        job.intent = intent
    return done


def lose(batch: Batch, jobs: list[LocalJob]) -> None:
    holds.prepare(batch, [holds.Hold(job, batch.orders[job.id].reason) for job in jobs])
    leave_behind(batch, intend(batch, jobs, Intent("lost", hold=True), ACTIVE))


def request_move(batch: Batch, jobs: list[LocalJob]) -> None:
    for intent in {order.intent for order in batch.orders.values() if order.intent}:
        same = [job for job in jobs if batch.orders[job.id].intent == intent]
        for job in intend(batch, same, intent, NOT_OVER):
            order = batch.orders[job.id]
            fields = {"to": intent.to, "force": intent.force, "by": order.by, "reason": order.reason or None}
            batch.note(job, "move_requested", f"The job is to move to {intent.to}.", **fields)


def detach(batch: Batch, jobs: list[LocalJob]) -> None:
    """Takes the copies away, and forgets those that are known to be over."""
    copies = batch.copies(jobs)
    batch.remote.release([ad.id for job, ad in copies if job.intent and job.intent.kind == "rerun"])
    moving = [(job, job.intent.force) for job, _ in copies if job.intent and job.intent.kind == "move"]
    left = {}
    # The site tests the status as it removes, so a job that has just started is left alone.
    for force, where in ((False, status_in(Status.IDLE, Status.HELD)), (True, NOT_OVER)):
        if ids := remote_ids(job for job, forced in moving if forced is force):
            left.update(batch.remote.cancel(ids, "moved to another site", where))

    free, too_late = [], []
    for job in jobs:
        ad = left.get(remote_id(job))
        if ad is None or (ad.status is Status.REMOVED and ad.output_ready):
            free.append(job)
        elif ad.status is Status.COMPLETED or (ad.status in STARTED and job.intent and not job.intent.force):
            too_late.append(job)
            batch.note(job, "job_move_dropped", f"The job stays: it is {name_of(ad.status)} at its site.")
        elif ad.status is not Status.REMOVED:
            batch.troubles[job.id] = "the site did not remove it"
    batch.set(too_late, attributes.INTENT, None)
    leave_behind(batch, free)


def leave_behind(batch: Batch, jobs: list[LocalJob]) -> None:
    """The local half of every intent. Each write can be repeated, and the intent goes last."""
    holds.commit(batch, [job for job in jobs if job.intent and job.intent.hold])
    pairs = batch.with_ads(jobs)
    no_exit: dict[str, Scalar] = {"ExitBySignal": False, "ExitCode": None, "ExitSignal": None}
    batch.update(
        (job, no_exit if job.intent.hold else {**no_exit, "NumJobCompletions": attempt})
        for job, ad in pairs
        if job.intent and job.intent.kind == "rerun" and (attempt := number(ad, attributes.ATTEMPT))
    )
    running = [job for job, ad in pairs if number(ad, "JobStatus") == Status.RUNNING]
    batch.log(Kind.EVICTED, batch.enter(running, Status.IDLE, status_in(Status.RUNNING)))
    freed = forget(batch, jobs)
    moved = [(job, job.intent.to) for job in freed if job.intent and job.intent.to]
    batch.update(
        (job, {attributes.ORIGIN: job.origin or job.grid_resource, attributes.MOVES: job.moves + 1})
        for job, to in moved
        if to != job.grid_resource
    )
    batch.update((job, {"GridResource": to}) for job, to in moved)
    batch.set(jobs, attributes.INTENT, None)
    for job, to in moved:
        batch.note(job, "job_moved", f"The job moves from {job.grid_resource} to {to}.", to=to)


def forget(batch: Batch, jobs: Collection[LocalJob]) -> list[LocalJob]:
    """A job that was removed meanwhile keeps its GridJobId, or the schedd would drop it with no event."""
    of_the_copy: dict[str, Scalar] = dict.fromkeys(_OF_THE_COPY)
    batch.update((job, of_the_copy) for job, _ in batch.with_ads(jobs))
    batch.set([job for job in jobs if job.grid_job_id], "LastRemoteStatusUpdate", 0)
    return batch.set(jobs, "GridJobId", None, NOT_OVER)


def restage(batch: Batch, jobs: list[LocalJob]) -> None:
    """Gives up copies that never got their input. They stay in the site's queue, as proof, until we have."""
    stalled = [job for job, ad in batch.copies(jobs) if ad.never_started]
    waiting = f"{status_in(Status.HELD)} && HoldReasonCode =?= {SPOOLING}"
    batch.remote.queue.act("Remove", remote_ids(stalled), "its input never arrived", waiting)
    dead = [job for job, ad in batch.copies(stalled) if ad.status is Status.REMOVED and ad.never_started]
    batch.remote.release(remote_ids(forget(batch, dead)))
