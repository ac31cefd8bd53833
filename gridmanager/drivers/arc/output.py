"""Fetches the output of finished copies from an ARC CE, and makes sure that it is on disk."""

import contextlib
import os
import time
from typing import NamedTuple

from gridmanager.bindings.ads import Ad, parse_ad
from gridmanager.core.failures import CallError, Cause, clipped
from gridmanager.core.jobs import FAILED_AT_SITE, Status
from gridmanager.core.plans.facts import Result
from gridmanager.drivers import files
from gridmanager.drivers.arc import staging, usage
from gridmanager.drivers.arc.connection import HttpError, body, in_parallel
from gridmanager.drivers.arc.rest import Folder, Info, Rest, decoded, listed, session_path
from gridmanager.drivers.arc.staging import File, UnfitError
from gridmanager.drivers.interface import Results, Task

DEEPEST = 50  # Folders within folders.
_CURE = "The output is kept at the site: mend that, then release the job"


class _Finished(NamedTuple):
    task: Task
    info: Info
    ad: Ad
    wanted: list[File]


class _Outcome(NamedTuple):
    lacking: list[str]
    setback: Result | None = None


def fetch(rest: Rest, ended: list[tuple[Task, Info]]) -> Results:
    began, fit = time.monotonic(), []
    for task, info in ended:
        ad = parse_ad(task.ad)
        try:
            wanted = [each for each in staging.outputs(ad) if not each.is_url and each.place != os.devnull]
            if problem := files.write_problem([each.place for each in wanted]):
                raise UnfitError(problem)
            fit.append(_Finished(task, info, ad, wanted))
        except UnfitError as error:
            yield task.local.id, _unfit(error)
    done, failure = list[tuple[_Finished, _Outcome]](), None
    try:
        done.extend(in_parallel(lambda job: _download_all(rest, job), fit))
    except CallError as error:
        failure = error
    # A site that has lost a job says the same of its files as of one that the job never made.
    there = rest.states([job.task.remote_id for job, outcome in done if outcome.lacking])
    unflushed = files.flush_all([([each.place for each in job.wanted], staging.iwd(job.ad)) for job, _ in done])
    for (job, outcome), problem in zip(done, unflushed, strict=True):
        if outcome.setback or problem:
            yield job.task.local.id, outcome.setback or Result(trouble=problem)
        elif not outcome.lacking or job.task.remote_id in there:
            yield job.task.local.id, _result(job, outcome.lacking, time.monotonic() - began)
    if failure:
        raise failure


def _unfit(error: UnfitError) -> Result:
    return Result(unfit=f"File stage-out failed: {error}. {_CURE}.")


def _result(job: _Finished, lacking: list[str], seconds: float) -> Result:
    info = job.info
    if info.failed_in == "FINISHING":
        cure = "What it left for this host has been fetched. Remove the job"
        return Result(unfit=f"File stage-out failed at the site: {info.error or 'for unknown reason'}. {cure}.")
    if lacking and info.exit_code is not None:
        cure = "Correct transfer_output_files and release the job, or remove it"
        return Result(unfit=f"File stage-out failed: the job left no {', '.join(lacking)}. {cure}.")
    counted = job.task.local.grid_status in (Status.RUNNING, Status.COMPLETED)
    values = usage.at_end(job.ad, info, counted, int(time.time()))
    failed = f"{FAILED_AT_SITE}: {info.error}" if info.error else f"{FAILED_AT_SITE} for unknown reason"
    return Result(values=values, word=info.word, failed=failed if info.exit_code is None else None, seconds=seconds)


def _download_all(rest: Rest, job: _Finished) -> _Outcome:
    lacking, written = [], set[str]()
    for file in job.wanted:
        try:
            _download(rest, job.task.remote_id, file, written)
        except UnfitError as error:
            return _Outcome([], _unfit(error))
        except OSError as error:
            return _Outcome(
                [], Result(trouble=clipped(f"can't write {error.filename or file.place}: {error.strerror}"))
            )
        except HttpError as error:
            if error.status == 404:
                lacking.append(file.name)
            elif error.failure.cause is Cause.REJECTED:
                return _Outcome([], Result(trouble=clipped(f"the site did not send {file.name}: {error}")))
            else:
                raise
    return _Outcome(lacking)


def _download(rest: Rest, remote_id: str, file: File, written: set[str]) -> None:
    """A place that is `written` already is added to: `output` and `error` may be one file."""
    with rest.connection.stream("GET", session_path(remote_id, file.name)) as reply:
        if reply.headers.get("Content-Type") != "application/json":
            with contextlib.suppress(FileExistsError):
                os.makedirs(os.path.dirname(file.place))
            with open(file.place, "ab" if file.place in written else "wb") as target:
                target.writelines(reply.iter_raw())
            written.add(file.place)
            return
        folder = decoded(body(reply), Folder)
    if file.name.count("/") >= DEEPEST:
        raise UnfitError(f"its folders are nested more than {DEEPEST} deep")
    os.makedirs(file.place, exist_ok=True)
    for name in (*listed(folder.file), *listed(folder.dir)):
        if not staging.is_plain(name):
            raise UnfitError(f"the site lists {name!r} in {file.name}, which would lead out of that folder")
        _download(rest, remote_id, File(f"{file.name}/{name}", os.path.join(file.place, name)), written)
