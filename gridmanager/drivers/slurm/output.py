"""Finishes jobs that have ended at a cluster. On this host their output is in place; over ssh it is fetched."""

import os
import shutil
import time
from dataclasses import dataclass
from shlex import quote

from gridmanager.bindings.ads import Ad, number
from gridmanager.core.causes import Remains
from gridmanager.core.events import Field
from gridmanager.core.failures import clipped
from gridmanager.core.jobs import LocalJob, Status
from gridmanager.core.plans.facts import Result
from gridmanager.drivers import files, runs, transfers
from gridmanager.drivers.interface import Results
from gridmanager.drivers.output import delivery
from gridmanager.drivers.output.delivery import Destination
from gridmanager.drivers.output.staging import Staging, fetch_staged
from gridmanager.drivers.slurm import job, marks, sandboxes
from gridmanager.drivers.slurm.ends import End
from gridmanager.drivers.slurm.names import FAILED_AT_SITE, sandbox_in
from gridmanager.drivers.slurm.shell import Shell
from gridmanager.drivers.transfers import STAGE_OUT_FAILED, UnfitError


@dataclass(eq=False)
class Finished:
    local: LocalJob
    remote_id: str
    ad: Ad
    end: End


def sandbox_word(sandbox: str) -> str:
    """Its path, for the shell at the cluster."""
    return f'"$gm_sandboxes"/{quote(marks.sandbox_path(sandbox))}'


def folder_word(local: LocalJob, ad: Ad) -> str:
    return quote(own) if (own := job.own_folder(ad)) else sandbox_word(sandbox_in(local.grid_job_id) or "")


def here(each: Finished) -> Result:
    """The script has moved the outputs. Any that it could not are still where the job ran."""
    for name, path in job.outputs(each.ad, job.local_folder(each.ad), False).items() if each.end.unmoved else ():
        left = os.path.join(each.end.unmoved or "", name)
        try:
            if os.path.lexists(left) and not (os.path.exists(path) and os.path.samefile(left, path)):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.move(left, path)
        except OSError as error:
            return _unfit(f"can't move {left} to {path}: {error.strerror or error}")
    return _result(each)


def fetch(shell: Shell, finished: list[Finished], staging_name: str) -> Results:
    wanted: dict[str, dict[str, str]] = {}
    for each in finished:
        try:
            wanted[each.local.id] = _wanted(each.ad)
        except UnfitError as error:
            yield each.local.id, _unfit(str(error))
    by_id = {each.local.id: each for each in finished}

    def fetch_some(staging: Staging, ids: list[str]) -> Results:
        staging.empty_for(by_id[each].remote_id for each in ids)
        sandboxes.ask_for(shell, [(folder_word(by_id[each].local, by_id[each].ad), wanted[each]) for each in ids])
        downloads = {each: _download(shell, staging.folder_of(by_id[each].remote_id), wanted[each]) for each in ids}
        whole = [each for each in ids if not downloads[each].trouble]
        arrivals = [(by_id[each].remote_id, by_id[each].ad, _locator(wanted[each])) for each in whole]
        delivered = dict(zip(whole, delivery.deliver(staging, arrivals, sites_modes=True), strict=True))
        for each in ids:
            yield each, _fetched(by_id[each], downloads[each], delivered.get(each) or delivery.Delivered())

    yield from fetch_staged(staging_name, {each: transfers.iwd(by_id[each].ad) for each in wanted}, fetch_some)


def _wanted(ad: Ad) -> dict[str, str]:
    """Paths on this host, by the names at the cluster."""
    found = {each.name: each.place for each in transfers.outputs(ad, job.STREAMS) if each.place != os.devnull}
    for name in (os.path.normpath(each) for each in files.listed(ad, "TransferOutput") if each.endswith("/")):
        if found.get(name) == os.path.join(transfers.iwd(ad), os.path.basename(name)):  # It stands for what is in it.
            found[name] = transfers.iwd(ad)
    if job.stream_at(ad, "Err", "", True) == job.STREAMS["Out"]:
        found.pop(job.STREAMS["Err"], None)
    if url := next((name for name, place in found.items() if not place.startswith("/")), None):
        raise UnfitError(f"{url} is to go to a URL, and only files can be written")
    if problem := delivery.write_problem(list(found.values())):
        raise UnfitError(problem)
    return found


def _download(shell: Shell, folder: str, wanted: dict[str, str]) -> sandboxes.Download:
    """Each name is staged under its number."""
    return sandboxes.Download(shell, {name: os.path.join(folder, str(index)) for index, name in enumerate(wanted)})


def _locator(wanted: dict[str, str]) -> delivery.Locate:
    places = list(wanted.values())

    def locate(name: str, is_folder: bool) -> Destination:
        index, _, chosen = name.partition("/")
        return Destination(places[int(index)], chosen)

    return locate


def _unfit(problem: str) -> Result:
    cure = "The output is kept at the cluster: mend that, then release the job"
    return Result(unfit=clipped(f"{STAGE_OUT_FAILED}: {problem}. {cure}."))


def _fetched(each: Finished, download: sandboxes.Download, delivered: delivery.Delivered) -> Result:
    """A job that Slurm cut short owes no output."""
    if delivered.obstacle:
        return _unfit(delivered.obstacle)
    if (trouble := download.trouble or delivered.trouble) and (download.has_folder or not each.end.failure):
        return Result(trouble=trouble)
    if download.lacking and not each.end.failure:
        cure = "Correct transfer_output_files and release the job, or remove it"
        return Result(unfit=clipped(f"{STAGE_OUT_FAILED}: the job left no {', '.join(download.lacking)}. {cure}."))
    result = _result(each)
    result.refused = download.refused + delivered.refused
    return result


def _result(each: Finished) -> Result:
    end = each.end
    return Result(
        values=usage(each.ad, end, each.local.grid_status, int(time.time())),
        site_status="COMPLETED",
        failed=end.failure and f"{FAILED_AT_SITE}: {end.failure}",
        never_ran=bool(end.failure and not end.started),
        remains=Remains(clipped(end.node) or None, end.failure),
    )


def usage(ad: Ad, end: End, last_status: Status | None, now: int) -> dict[str, Field]:
    """The run is added to the job's time once, however often this is repeated."""
    values: dict[str, Field] = {}
    counted = last_status in (Status.RUNNING, Status.COMPLETED)
    if not counted and (end.started or not end.failure):
        values |= runs.so_far(ad, Status.RUNNING, min(end.started or now, now))
    if not counted or number(ad, "ShadowBday"):
        began = end.started or number(ad, "ShadowBday") or now
        wall = float(max((end.ended or now) - began, 0))
        values |= {
            "RemoteWallClockTime": (number(ad, "RemoteWallClockTime") or 0) + wall,
            "LastRemoteWallClockTime": wall,
        }
    if end.cpu:
        values |= {"RemoteUserCpu": round(end.cpu[0], 3), "RemoteSysCpu": round(end.cpu[1], 3)}
    if end.cpus and end.started:
        values["CpusProvisioned"] = end.cpus
    if not end.failure:
        how: dict[str, Field] = {"ExitCode": end.code} if end.signal is None else {"ExitSignal": end.signal}
        values |= {"ExitBySignal": end.signal is not None, **how}
    return {**values, "ShadowBday": None}
