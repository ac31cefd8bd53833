"""Fetches a job's output and ends it. The site's copy is released only after that."""

import time
from collections.abc import Collection

from gridmanager.access_point.eventlog import Kind
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, ending, number
from gridmanager.bindings.expressions import acting_among
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.jobs import STARTED, Intent, LocalJob, Status
from gridmanager.core.lifecycle import DONE, EXTERNAL
from gridmanager.core.pacing import backoff
from gridmanager.drivers import files
from gridmanager.drivers.condor import copy as remote_job
from gridmanager.drivers.condor.actions import exit_policy, following, holds, parting
from gridmanager.drivers.condor.actions.batch import ACTIVE, Batch, remote_id, remote_ids


def finish(batch: Batch, jobs: list[LocalJob]) -> None:
    began = time.monotonic()
    copies = {job.id: whole for job, ad, whole in batch.whole_copies(jobs) if ad.status is Status.COMPLETED}
    fit, unfit = [], []
    for job, ad in batch.with_ads([job for job in jobs if job.id in copies]):
        if problem := files.output_problem(ad, copies[job.id]):
            cure = "The output is kept at the site: mend that, then release the job"
            unfit.append(holds.Hold(job, f"Error receiving files from schedd: {problem}. {cure}."))
        else:
            fit.append(job)
            for name, wanted in remote_job.before_fetching(ad, copies[job.id]).items():
                batch.remote.queue.set([remote_id(job)], name, wanted)
    holds.hold(batch, unfit)
    _retrieve(batch, fit)
    fetched = _verified(batch, [job for job in fit if job.id not in batch.troubles], copies)
    pairs = batch.with_ads(fetched)
    problems = files.make_durable([(ad, copies[job.id]) for job, ad in pairs])
    batch.troubles.update((job.id, problem) for (job, _), problem in zip(pairs, problems, strict=True) if problem)
    fetched = [job for job in fetched if job.id not in batch.troubles]

    following.copy_usage(batch, [(job, copies[job.id]) for job in fetched])
    batch.set(fetched, "GridJobStatus", Status.COMPLETED.name)
    batch.log(Kind.EXECUTE, [job for job in fetched if job.grid_status not in (*STARTED, Status.COMPLETED)])
    _judge(batch, fetched, round(time.monotonic() - began, 3))


def _retrieve(batch: Batch, jobs: list[LocalJob]) -> None:
    if not jobs:
        return
    try:
        with batch.remote.queue.calling() as schedd:
            schedd.retrieve(acting_among(remote_ids(jobs)))
    except CallError as error:
        if error.failure.cause is not Cause.REJECTED:
            raise
        batch.remote.queue.answers()
        if len(jobs) == 1:
            batch.troubles[jobs[0].id] = error.failure.reason
        else:
            _retrieve(batch, jobs[: len(jobs) // 2])
            _retrieve(batch, jobs[len(jobs) // 2 :])


def _verified(batch: Batch, jobs: list[LocalJob], before: dict[str, Ad]) -> list[LocalJob]:
    """A site leaves out, with no error, a job that has gone or that it takes for someone else's."""
    after = batch.remote.queue.fetch(remote_ids(jobs), ["ClusterId", "ProcId", "StageOutStart"])
    for job in jobs:
        copy = after.get(remote_id(job))
        if copy is None or (number(copy, "StageOutStart") or 0) < (number(before[job.id], "ServerTime") or 1):
            batch.troubles[job.id] = "the site sent no output for it; the credential may now map to another account"
    return [job for job in jobs if job.id not in batch.troubles]


def _judge(batch: Batch, jobs: Collection[LocalJob], seconds: float) -> None:
    pairs = batch.with_ads(jobs)
    batch.update(
        (job, {"ExitBySignal": False, "ExitCode": 0})
        for job, ad in pairs
        if number(ad, "ExitCode") is None and number(ad, "ExitSignal") is None
    )
    complete: list[LocalJob] = []
    again: list[LocalJob] = []
    held, attempts = [], {}
    for job, ad in pairs:
        # Stored before it is counted, so that an interruption can't count one attempt twice.
        attempt = attempts[job.id] = number(ad, attributes.ATTEMPT) or (number(ad, "NumJobCompletions") or 0) + 1
        counted, ad["NumJobCompletions"] = number(ad, "NumJobCompletions") or 0, attempt
        if hold := exit_policy.hold_for(job, ad):
            held.append(hold)
        else:
            (again if exit_policy.runs_again(ad) else complete).append(job)
        ad["NumJobCompletions"] = counted

    retried = [job for job, ad in batch.with_ads(complete) if attempts[job.id] > 1 or "JobMaxRetries" in ad]
    batch.update((job, {attributes.ATTEMPT: attempts[job.id]}) for job in (*again, *retried, *(h.job for h in held)))
    batch.update((job, {"NumJobCompletions": attempts[job.id]}) for job in retried)
    _complete(batch, complete, seconds)

    now = time.time()
    delays = {job.id: backoff(batch.request.retry_delay, attempts[job.id]) for job in again}
    batch.update((job, {attributes.NOT_BEFORE: int(now + delays[job.id])}) for job in again)
    again = parting.intend(batch, again, Intent("rerun"), ACTIVE)
    for job, ad in batch.with_ads(again):
        result = ending(ad, "GlobalJobId")
        result.status = Status.COMPLETED
        message = f"Attempt {attempts[job.id]} {result}. The job will run again."
        batch.note(
            job, "job_retry", message, attempt=attempts[job.id], delay=delays[job.id], exit_code=result.exit_code
        )
    holds.prepare(batch, held)
    parting.detach(
        batch, again + parting.intend(batch, [hold.job for hold in held], Intent("rerun", hold=True), ACTIVE)
    )


def _complete(batch: Batch, jobs: list[LocalJob], seconds: float) -> None:
    # `External` keeps the schedd from dropping the job until its event is logged and its copy released.
    completed = batch.enter(batch.set(jobs, "Managed", EXTERNAL, ACTIVE), Status.COMPLETED, ACTIVE)
    batch.log(Kind.TERMINATED, completed)
    for job, ad in batch.with_ads(completed):
        result = ending(ad, "GlobalJobId")
        fields = {"exit_code": result.exit_code, "exit_signal": result.exit_signal, "seconds": seconds}
        batch.note(
            job,
            "job_completed",
            f"Fetched the output. The job {'was ' * (result.exit_code is None)}{result}.",
            **fields,
        )
    batch.remote.release(remote_ids(completed))
    batch.looked_at.difference_update(remote_ids(completed))
    batch.set(completed, "Managed", DONE)


def conclude(batch: Batch, jobs: list[LocalJob]) -> None:
    """Finishes what `_complete`, or the stock gridmanager, was cut off in."""
    batch.log(Kind.TERMINATED, jobs, once=True)
    there = [job for job, _ in batch.copies([job for job in jobs if job.grid_job_id])]
    batch.remote.cancel(remote_ids(there), "completed at the access point", ACTIVE)
    batch.remote.release(remote_ids(there))
    batch.set(jobs, "Managed", DONE)
