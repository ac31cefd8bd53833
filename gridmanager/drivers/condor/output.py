"""Fetches the output of finished copies from a remote schedd, by way of a staging folder."""

import os
from dataclasses import dataclass, field

from gridmanager.bindings import confinement
from gridmanager.bindings.ads import Ad, number, parse_ad, text
from gridmanager.bindings.expressions import acting_among
from gridmanager.bindings.queue import Queue
from gridmanager.core.causes import Remains
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause, clipped
from gridmanager.core.plans.facts import Result
from gridmanager.drivers import files
from gridmanager.drivers.condor import redirection
from gridmanager.drivers.condor.destinations import Destinations
from gridmanager.drivers.condor.names import cannot_receive
from gridmanager.drivers.condor.site import node_of
from gridmanager.drivers.condor.usage import SPOOLED, is_copied, usage
from gridmanager.drivers.interface import Results, Task
from gridmanager.drivers.output import delivery
from gridmanager.drivers.output.delivery import Delivered
from gridmanager.drivers.output.staging import Staging, fetch_staged

LONGEST_LIST = 2**20  # Characters, of the names in `SpooledOutputFiles`.
_NO_SESSION = "the site takes the credential and refuses the transfer, as when it resumes no security session"
_ANOTHER_ACCOUNT = "the credential may now map to another account"


@dataclass(eq=False)
class _Finished:
    """`unlisted` are the names that we took off the copy's list, since the job did not ask for them."""

    task: Task
    ad: Ad
    copy: Ad
    destinations: Destinations
    unlisted: list[str] = field(default_factory=list)


def fetch(queue: Queue, copies: list[tuple[Task, Ad]], name: str) -> Results:
    fit = []
    for task, copy in copies:
        ad = parse_ad(task.ad)
        job = _Finished(task, ad, copy, Destinations(ad, copy))
        if problem := delivery.write_problem(job.destinations.named()):
            yield task.local.id, _unfit(task, problem)
        else:
            fit.append(job)
    refused = redirection.redirect(queue, {job.task.remote_id: (job.ad, job.copy) for job in fit})
    for job in fit:
        if job.task.remote_id in refused:
            yield job.task.local.id, Result(trouble=f"the site won't let its copy be changed; {_ANOTHER_ACCOUNT}")
    by_id = {job.task.local.id: job for job in fit if job.task.remote_id not in refused}
    folders = {each: files.iwd_of(job.ad) for each, job in by_id.items()}
    yield from fetch_staged(
        name, folders, lambda folder, ids: _fetch_into(folder, queue, [by_id[each] for each in ids])
    )


def _fetch_into(folder: Staging, queue: Queue, jobs: list[_Finished]) -> Results:
    """A transfer fails as a whole, so one that does is halved until the job at fault is alone."""
    if (trouble := _retrieve(folder, queue, jobs)) is None:
        left_out = _left_out(queue, jobs)
        for job in left_out:
            yield job.task.local.id, Result(trouble=f"the site sent no output for it; {_ANOTHER_ACCOUNT}")
        sent = [job for job in jobs if job not in left_out]
        arrivals = [(job.task.remote_id, job.ad, job.destinations.locate) for job in sent]
        for job, delivered in zip(sent, delivery.deliver(folder, arrivals, sites_modes=True), strict=True):
            yield job.task.local.id, _result(job, delivered)
    elif len(jobs) > 1:
        yield from _fetch_into(folder, queue, jobs[: len(jobs) // 2])
        yield from _fetch_into(folder, queue, jobs[len(jobs) // 2 :])
    elif not jobs[0].unlisted and _unlist_unasked(queue, jobs[0]):
        yield from _fetch_into(folder, queue, jobs)
    else:
        yield jobs[0].task.local.id, Result(trouble=trouble)


def _retrieve(folder: Staging, queue: Queue, jobs: list[_Finished], is_retry: bool = False) -> str | None:
    """Returns why it failed, if that may be one job's fault.

    The confined thread can't read the credential, so it relies on the security session of an earlier call.
    """
    remote_ids = [job.task.remote_id for job in jobs]
    folder.empty_for(remote_ids)
    try:
        with queue.calling() as schedd:
            confinement.run_in(folder.incoming, lambda: schedd.retrieve(acting_among(remote_ids)))
    except CallError as error:
        if error.failure.cause not in (Cause.REJECTED, Cause.DENIED):
            raise
        queue.takes_writes()  # It also makes a new session, if the last has just run out.
        if error.failure.cause is Cause.REJECTED:
            return error.failure.reason
        return f"{_NO_SESSION}: {error.failure.reason}" if is_retry else _retrieve(folder, queue, jobs, is_retry=True)
    # The bindings make any folder that the site names, so files that went astray inside may have raised nothing.
    return None if set(os.listdir(folder.incoming)) == set(remote_ids) else "the site sent its files to another folder"


def _unlist_unasked(queue: Queue, job: _Finished) -> bool:
    """A name that the site can't send, or that the bindings won't take, must not cost the job its proper output."""
    listed = files.listed(job.copy, SPOOLED)
    job.unlisted = [name for name in listed if not job.destinations.may_ask_for(name)]
    rest = ",".join(name for name in listed if name not in job.unlisted)
    return bool(job.unlisted) and not queue.set_each([job.task.remote_id], SPOOLED, rest)


def _left_out(queue: Queue, finished: list[_Finished]) -> list[_Finished]:
    """A site leaves out, with no error, a job that has gone or that it takes for someone else's."""
    after = queue.fetch([each.task.remote_id for each in finished], ["ClusterId", "ProcId", "StageOutStart"])
    return [
        each
        for each in finished
        if (now := after.get(each.task.remote_id)) is None
        or (number(now, "StageOutStart") or 0) < (number(each.copy, "ServerTime") or 1)
    ]


def _unfit(task: Task, problem: str) -> Result:
    cure = "The output is kept at the site: mend that, then release the job"
    return Result(unfit=cannot_receive(task.local.grid_job_id or "", f"{problem}. {cure}."))


def _result(job: _Finished, delivered: Delivered) -> Result:
    if delivered.obstacle:
        return _unfit(job.task, delivered.obstacle)
    if delivered.trouble:
        return Result(trouble=delivered.trouble)
    refused = [*delivered.refused, *(clipped(f"{name}, which the job did not ask for") for name in job.unlisted)]
    return Result(
        values={**usage(job.copy), **_spooled(job, delivered)}, refused=refused, remains=Remains(node_of(job.copy))
    )


def _spooled(job: _Finished, delivered: Delivered) -> dict[str, Field]:
    """condor_transfer_data sends what this lists, so it has only what we put in place.

    Without it, the schedd goes by the job's own list, or by what is new. That is right where a part of it would not be.
    """
    if text(job.copy, SPOOLED) is None or not is_copied(SPOOLED):
        return {}
    names = ",".join(name for name in files.listed(job.copy, SPOOLED) if name in delivered.placed)
    return {SPOOLED: names if len(names) <= LONGEST_LIST and names.isprintable() else None}
