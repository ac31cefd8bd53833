"""Submits jobs to their site. A copy is held until its input arrives, and the input goes only after we have its id."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from gridmanager.access_point.eventlog import Kind
from gridmanager.bindings.ads import text
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.jobs import LocalJob
from gridmanager.drivers import files
from gridmanager.drivers.condor import copy as remote_job
from gridmanager.drivers.condor import usage
from gridmanager.drivers.condor.actions import following, holds, parting
from gridmanager.drivers.condor.actions.batch import Batch, remote_id
from gridmanager.drivers.condor.names import parse_resource

# How the bindings report that the schedd took only so many: -4 is a limit on one submission, others on the queue.
_NO_MORE = re.compile(r"expected next ProcId to be (\d+), but Schedd says (-[2-4])\b")
_REFUSAL = re.compile(r"Unable to commit transaction.*SCHEDD:|Submit:-?\d+:")

Copies = list[tuple[LocalJob, dict[str, str]]]


def submit(batch: Batch, jobs: list[LocalJob]) -> None:
    now = int(time.time())
    unfit = []
    alike: dict[Hashable, Copies] = defaultdict(list)
    for job, ad in batch.with_ads(jobs):
        if reason := remote_job.unsupported(ad):
            unfit.append(holds.Hold(job, reason))
        elif problem := files.input_problem(ad, batch.request.spool):
            cure = "Restore the file or correct the job, then release it"
            unfit.append(holds.Hold(job, f"Error sending files to schedd: {problem}. {cure}."))
        else:
            copy = remote_job.build(job, ad, job.lease and now + job.lease, batch.request.spool)
            alike[remote_job.cluster_key(copy)].append((job, copy))
    holds.hold(batch, unfit)
    batch.update((job, usage.to_keep(ad)) for job, ad in batch.with_ads(jobs))
    batch.update((job, {"JobLeaseExpiration": now + job.lease}) for job in jobs if job.lease)
    for copies in alike.values():
        _submit(batch, copies)


def _submit(batch: Batch, copies: Copies) -> None:
    try:
        with batch.remote.queue.calling() as schedd:
            description, rows = remote_job.description([copy for _, copy in copies])
            result = schedd.submit(description, spool=True, itemdata=iter(rows))
    except CallError as error:
        _submit_fewer(batch, copies, error)
    else:
        _start(batch, [job for job, _ in copies], result)


def _submit_fewer(batch: Batch, copies: Copies, error: CallError) -> None:
    if limit := _NO_MORE.search(error.failure.reason):
        room = int(limit[1])
        if room and limit[2] == "-4":
            for start in range(0, len(copies), room):
                _submit(batch, copies[start : start + room])
            return
        if room:
            _submit(batch, copies[:room])
        raise CallError(Failure(Cause.FULL, "its queue is full, or holds all that it allows this owner"))
    if not _REFUSAL.search(error.failure.reason):
        raise error
    if len(copies) > 1:
        _submit(batch, copies[: len(copies) // 2])
        _submit(batch, copies[len(copies) // 2 :])
    else:
        reason = f"The site refused the job: {error.failure.reason}. Correct the job, then release it."
        holds.hold(batch, [holds.Hold(copies[0][0], reason)])


def _start(batch: Batch, jobs: list[LocalJob], result: Any) -> None:
    began = time.time()
    for proc, job in enumerate(jobs, result.first_proc()):
        job.grid_job_id = f"{parse_resource(job.grid_resource)} {result.cluster()}.{proc}"
        batch.set([job], "GridJobId", job.grid_job_id)
    stored = batch.local.fetch([job.id for job in jobs], ["ClusterId", "ProcId", "GridJobId"])
    recorded = {job for job, ad in stored.items() if text(ad, "GridJobId")}
    if len(recorded) < len(jobs):
        # A job has left the queue, and its copy must not start. Input goes to a whole cluster or to none of it.
        parting.restage(batch, jobs)
        batch.remote.release([remote_id(job) for job in jobs if job.id not in recorded])
        return
    try:
        with batch.remote.queue.calling() as schedd:
            schedd.spool(result)
    except CallError as error:
        blamed = re.search(r"target job (\d+\.\d+)", error.failure.reason)
        if not blamed or error.failure.cause is not Cause.REJECTED:
            raise
        batch.remote.queue.answers()
        batch.troubles.update((job.id, error.failure.reason) for job in jobs if remote_id(job) == blamed[1])
        return
    batch.log(Kind.GRID_SUBMIT, jobs)
    seconds = round(time.time() - began, 3)
    for job in jobs:
        batch.note(job, "job_submitted", "Submitted the job to its site.", remote_id=remote_id(job), seconds=seconds)
    batch.set(jobs, "LastRemoteStatusUpdate", int(began))
    batch.update(
        (job, following.delegation(batch, began + (following.proxy_lifetime(ad) or math.inf)))
        for job, ad in batch.with_ads(jobs)
        if job.proxy
    )
