"""Manage mode and the tuned stock gridmanager, one after the other on the same pools with the same jobs."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import meters
from benchmarks.meters import progress
from gridmanager.sandbox import Pool, Sandbox

SITES = 4
# A finished job's usage. Most of it differs from job to job, as it does in life, and each value costs us a write.
ENDING = {
    "ExitCode": "0",
    "ExitBySignal": "false",
    "NumJobStarts": "1",
    "SpooledOutputFiles": '""',
    "JobStartDate": "QDate + ProcId % 60",
    "JobCurrentStartDate": "QDate + ProcId % 60",
    "CompletionDate": "QDate + 100 + ProcId % 30",
    "RemoteWallClockTime": "ClusterId * 1000.0 + ProcId",
    "RemoteUserCpu": "ClusterId * 900.0 + ProcId",
    "RemoteSysCpu": "real(ProcId % 20)",
    "ResidentSetSize": "25000 * (1 + ProcId % 10)",
    "BytesSent": "ClusterId * 10000.0 + ProcId",
    "JobFinishedHookDone": "1",
    "JobStatus": "4",
}


@dataclass(frozen=True)
class Size:
    jobs: int
    completions: int
    interval: int  # Seconds between polls.
    intervals: int  # How many of them the steady state is measured over.


def run(size: Size, sides: list[str]) -> dict[str, dict[str, float]]:
    tuned = {
        **meters.AS_SHIPPED,
        "SCHEDD_DEBUG": "",
        "GRIDMANAGER_JOB_PROBE_INTERVAL": size.interval,
        "GRIDMANAGER_MAX_PENDING_REQUESTS": 1000,
        "GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE": size.jobs,
        "GRIDMANAGER_CONTACT_SCHEDD_DELAY": 1,
        "C_GAHP_CONTACT_SCHEDD_DELAY": 1,
    }
    results = {}
    with Sandbox() as box:
        access = box.pool("access", extra=tuned)
        sites = [box.pool(f"site{number}", extra=tuned) for number in range(SITES)]
        for side in sides:
            if side == "stock":
                results[side] = _measure(box, access, sites, size, side, lambda: meters.stock_processes(access))
            else:
                service = box.service(access, {"mode": "manage", "poll": {"interval": size.interval}}, quick=False)
                service.take_over()
                service.start()

                def ours(pid: int = service.pid) -> list[psutil.Process]:
                    return meters.tree(pid) + meters.stock_processes(access)

                results[side] = _measure(box, access, sites, size, side, ours)
                service.stop()
                access.kill()
                service.hand_back()
            progress(f"{side}: {results[side]}")
            for pool in (access, *sites):
                pool.kill()
                pool.wipe_spool()
                pool.revive()
    return results


def _measure(
    box: Sandbox, access: Pool, sites: list[Pool], size: Size, side: str, processes: Callable[[], list[psutil.Process]]
) -> dict[str, float]:
    owner = box.owners[0]
    folder = box.workdir(owner)
    (folder / "pilot.sh").write_text("#!/bin/sh\necho hello\n")
    os.sync()

    progress(f"{side}: submitting {size.jobs:,} jobs")
    began = time.monotonic()
    for site in sites:
        description = f"universe = grid\ngrid_resource = {site.resource}\nexecutable = pilot.sh\nlog = pilots.log\n"
        access.submit(f"{description}output = out.$(Cluster).$(Process)\nqueue {size.jobs // SITES}", owner, folder)
    submission = meters.seconds_until(
        lambda: (
            not meters.has(access, 'GridJobStatus =!= "IDLE"')
            and not any(meters.has(s, "JobStatus != 1") for s in sites)
        ),
        began,
        "the jobs to be idle at their sites",
    )
    at_sites = sum(len(site.jobs(attributes=["ClusterId"])) for site in sites)
    assert at_sites == size.jobs, f"the sites have {at_sites} jobs"

    progress(f"{side}: steady state")
    time.sleep(size.interval)

    def totals() -> dict[str, float]:
        return {
            "cpu_s": meters.cpu(processes()) + meters.ended_children_cpu(access),
            "traffic_mb": meters.loopback(),
            "local_schedd_cpu_s": meters.schedd_cpu([access]),
            "remote_schedds_cpu_s": meters.schedd_cpu(sites),
        }

    before = totals()
    memory = meters.watch_memory(processes, size.interval * size.intervals)
    steady = {name: (total - before[name]) / size.intervals for name, total in totals().items()}
    count = len(processes())

    progress(f"{side}: completing {size.completions:,} jobs")
    completion = _complete(access, sites, size, owner, folder)
    rates = {"submitted_per_s": size.jobs / submission, "completed_per_s": size.completions / completion}
    return {**steady, **memory, "processes": count, **rates}


def _complete(access: Pool, sites: list[Pool], size: Size, owner: str, folder: Path) -> float:
    """Two cores can't run thousands of jobs at once, so they are ended in the sites' queues, as a shadow would."""
    each = size.completions // SITES
    chosen = f'int(split(split(SubmitterGlobalJobId, "#")[1], ".")[1]) < {each}'
    for site in sites:
        for ad in site.jobs(chosen, ["Iwd", "Out"]):
            output = Path(ad["Iwd"], ad["Out"])
            output.write_text("hello\n" * 200)
            os.chown(output, folder.stat().st_uid, folder.stat().st_gid)
    os.sync()
    began = time.monotonic()
    for site in sites:
        site.run("condor_qedit", "-constraint", chosen, *(word for pair in ENDING.items() for word in pair), user=owner)
    seconds = meters.seconds_until(
        lambda: not meters.has(access, f"ProcId < {each} && JobStatus != 4"), began, "the jobs to complete", pause=0.5
    )
    fetched = sum(path.stat().st_size > 0 for path in folder.glob("out.*"))
    assert fetched == size.completions, f"{fetched} outputs arrived"
    return seconds
