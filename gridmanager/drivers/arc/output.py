"""Fetches the output of finished copies from an ARC CE, by way of a staging folder."""

import os
import time
from dataclasses import dataclass, field

from gridmanager.bindings.ads import Ad, parse_ad
from gridmanager.core.causes import Remains
from gridmanager.core.failures import CallError, Cause, clipped
from gridmanager.core.jobs import Status
from gridmanager.core.plans.facts import Result
from gridmanager.drivers import files, transfers
from gridmanager.drivers.arc import staging, usage
from gridmanager.drivers.arc.connection import HttpError, body, in_parallel
from gridmanager.drivers.arc.names import FAILED_AT_SITE
from gridmanager.drivers.arc.rest import Folder, Info, Rest, decoded, listed, session_path
from gridmanager.drivers.interface import Results, Task
from gridmanager.drivers.output import delivery
from gridmanager.drivers.output.delivery import Delivered, Destination
from gridmanager.drivers.output.staging import Staging, fetch_staged
from gridmanager.drivers.transfers import STAGE_OUT_FAILED, File, UnfitError

DEEPEST = 50  # Folders within folders.
LONGEST_NAME = 255  # Bytes, of one step of a path.
_CURE = "The output is kept at the site: mend that, then release the job"


@dataclass(eq=False)
class _Finished:
    """Each of its `places` is staged under its number in that list. `output` and `error` may share one."""

    task: Task
    info: Info
    ad: Ad
    wanted: list[File]
    places: list[str]
    lacking: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)

    def locate(self, name: str, is_folder: bool) -> Destination:
        number, _, chosen = name.partition("/")
        return Destination(self.places[int(number)], chosen)


def fetch(rest: Rest, ended: list[tuple[Task, Info]], name: str) -> Results:
    fit = []
    for task, info in ended:
        ad = parse_ad(task.ad)
        try:
            wanted = [each for each in staging.outputs(ad) if not each.is_url and each.place != os.devnull]
            places = list(dict.fromkeys(each.place for each in wanted))
            if problem := delivery.write_problem(places):
                raise UnfitError(problem)
            fit.append(_Finished(task, info, ad, wanted, places))
        except UnfitError as error:
            yield task.local.id, _unfit(error)
    by_id = {job.task.local.id: job for job in fit}
    folders = {job.task.local.id: files.iwd_of(job.ad) for job in fit}
    yield from fetch_staged(name, folders, lambda folder, ids: _fetch_into(folder, rest, [by_id[each] for each in ids]))


def _fetch_into(folder: Staging, rest: Rest, jobs: list[_Finished]) -> Results:
    done, failure = list[tuple[_Finished, Result | None]](), None
    folder.empty_for(job.task.remote_id for job in jobs)
    try:
        done.extend(in_parallel(lambda job: _download_all(rest, job, folder.folder_of(job.task.remote_id)), jobs))
    except CallError as error:
        failure = error
    yield from ((job.task.local.id, problem) for job, problem in done if problem)
    fetched = [job for job, problem in done if problem is None]
    arrivals = [(job.task.remote_id, job.ad, job.locate) for job in fetched]
    for job, delivered in zip(fetched, delivery.deliver(folder, arrivals, sites_modes=False), strict=True):
        if job.lacking and not _surely_lacks(rest, job):
            yield job.task.local.id, Result(trouble="the site denied having the job while its output was fetched")
        else:
            yield job.task.local.id, _result(job, delivered)
    if failure:
        raise failure


def _surely_lacks(rest: Rest, job: _Finished) -> bool:
    """A site whose file system is away says the same of a job's files as of one that the job never made."""
    remote_id = job.task.remote_id
    return bool(rest.states([remote_id])) and not any(rest.has_file(remote_id, name) for name in job.lacking)


def _unfit(error: UnfitError | str) -> Result:
    return Result(unfit=f"{STAGE_OUT_FAILED}: {error}. {_CURE}.")


def _result(job: _Finished, delivered: Delivered) -> Result:
    info, lacking = job.info, job.lacking
    if delivered.obstacle:
        return _unfit(delivered.obstacle)
    if delivered.trouble:
        return Result(trouble=delivered.trouble)
    if info.failed_in == "FINISHING":
        cure = "What it left for this host has been fetched. Remove the job"
        problem = f"the site could not send an output to its URL: {info.error or 'for unknown reason'}"
        return Result(unfit=f"{STAGE_OUT_FAILED}: {problem}. {cure}.")
    if lacking and info.exit_code is not None:
        cure = "Correct transfer_output_files and release the job, or remove it"
        problem = f"Transfer of {os.path.basename(lacking[0])} failed: Not Found. The job left no {', '.join(lacking)}"
        return Result(unfit=f"{STAGE_OUT_FAILED}: {problem}. {cure}.")
    counted = job.task.local.grid_status in (Status.RUNNING, Status.COMPLETED)
    values = usage.at_end(job.ad, info, counted, int(time.time()))
    failed = f"{FAILED_AT_SITE}: {info.error}" if info.error else f"{FAILED_AT_SITE} for unknown reason"
    refused = job.refused + delivered.refused
    return Result(
        values=values,
        site_status=info.site_status,
        failed=failed if info.exit_code is None else None,
        refused=refused,
        remains=Remains(info.node, info.diagnosis),
    )


def _download_all(rest: Rest, job: _Finished, folder: str) -> Result | None:
    """Returns the job's problem, if it has one."""
    numbers = {place: str(number) for number, place in enumerate(job.places)}
    for file in job.wanted:
        try:
            _download(rest, job, file.name, os.path.join(folder, numbers[file.place]))
        except UnfitError as error:
            return _unfit(error)
        except OSError as error:
            return Result(trouble=clipped(f"can't write {file.place}: {error.strerror}"))
        except HttpError as error:
            if error.status == 404:
                job.lacking.append(file.name)
            elif error.failure.cause is Cause.REJECTED:
                return Result(trouble=clipped(f"Transfer of {file.name} failed: {error.phrase}"))
            else:
                raise
    return None


def _download(rest: Rest, job: _Finished, name: str, staged: str) -> None:
    with rest.connection.stream("GET", session_path(job.task.remote_id, name)) as reply:
        if reply.headers.get("Content-Type") != "application/json":
            with open(staged, "ab") as target:
                target.writelines(reply.iter_raw())
            return
        folder = decoded(body(reply), Folder)
    if name.count("/") >= DEEPEST:
        raise UnfitError(f"its folders are nested more than {DEEPEST} deep")
    os.makedirs(staged, exist_ok=True)
    for entry in dict.fromkeys((*listed(folder.file), *listed(folder.dir))):
        if transfers.is_plain(entry) and len(os.fsencode(entry)) <= LONGEST_NAME:
            _download(rest, job, f"{name}/{entry}", os.path.join(staged, entry))
        else:
            job.refused.append(clipped(f"{entry!r} in {name}, which is no name of a file in that folder"))
