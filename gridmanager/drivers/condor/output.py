"""Fetches the output of finished copies from a remote schedd, and makes sure that it is on disk."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from gridmanager.bindings import listing
from gridmanager.bindings.ads import Ad, number, parse_ad
from gridmanager.bindings.expressions import acting_among
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.plans.facts import Result
from gridmanager.drivers import files
from gridmanager.drivers.condor import copy
from gridmanager.drivers.condor.usage import usage
from gridmanager.drivers.interface import Results, Task


class _Finished(NamedTuple):
    task: Task
    ad: Ad
    copy: Ad


def fetch(queue: Queue, copies: list[tuple[Task, Ad]]) -> Results:
    began, fit = time.monotonic(), []
    for task, remote in copies:
        ad = parse_ad(task.ad)
        if problem := files.output_problem(ad, remote):
            cure = "The output is kept at the site: mend that, then release the job"
            yield task.local.id, Result(unfit=f"Error receiving files from schedd: {problem}. {cure}.")
            continue
        fit.append(_Finished(task, ad, remote))
        for name, wanted in copy.before_fetching(ad, remote).items():
            queue.set([task.remote_id], name, wanted)
    tasks = [each.task for each in fit]
    crowded = any(map(listing.is_crowded, {files.iwd_of(each.ad) for each in fit}))
    troubles = {} if crowded and _retrieve_without_listing(queue, tasks) else dict(_retrieve(queue, tasks))
    troubles |= _left_out(queue, [each for each in fit if each.task.local.id not in troubles])
    fetched = [each for each in fit if each.task.local.id not in troubles]
    problems = files.make_durable([(each.ad, each.copy) for each in fetched])
    seconds = time.monotonic() - began
    for each, problem in zip(fetched, problems, strict=True):
        yield (
            each.task.local.id,
            Result(trouble=problem) if problem else Result(values=usage(each.copy), seconds=seconds),
        )
    for job, trouble in troubles.items():
        yield job, Result(trouble=trouble)


def _retrieve_without_listing(queue: Queue, tasks: list[Task]) -> bool:
    """Whether that worked for all of them."""
    queue.takes_writes()  # The transfer resumes this session. Making one may need a listing, as of a folder of tokens.
    try:
        with queue.calling() as schedd:
            listing.unable_to_list(lambda: schedd.retrieve(acting_among(task.remote_id for task in tasks)))
    except CallError as error:
        if error.failure.cause not in (Cause.REJECTED, Cause.DENIED):
            raise
        return False
    return True


def _retrieve(queue: Queue, tasks: list[Task]) -> Iterator[tuple[str, str]]:
    """Yields each job that fails, with the reason."""
    if not tasks:
        return
    try:
        with queue.calling() as schedd:
            schedd.retrieve(acting_among(task.remote_id for task in tasks))
    except CallError as error:
        if error.failure.cause is not Cause.REJECTED:
            raise
        queue.takes_writes()
        if len(tasks) == 1:
            yield tasks[0].local.id, error.failure.reason
        else:
            yield from _retrieve(queue, tasks[: len(tasks) // 2])
            yield from _retrieve(queue, tasks[len(tasks) // 2 :])


def _left_out(queue: Queue, finished: list[_Finished]) -> dict[str, str]:
    """A site leaves out, with no error, a job that has gone or that it takes for someone else's."""
    after = queue.fetch([each.task.remote_id for each in finished], ["ClusterId", "ProcId", "StageOutStart"])
    return {
        each.task.local.id: "the site sent no output for it; the credential may now map to another account"
        for each in finished
        if (now := after.get(each.task.remote_id)) is None
        or (number(now, "StageOutStart") or 0) < (number(each.copy, "ServerTime") or 1)
    }
