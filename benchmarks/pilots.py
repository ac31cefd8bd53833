"""Sends jobs to sites through their manager, and ends them there."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import meters
from benchmarks.client import Client
from gridmanager_sandbox import Schedd

RUNNING, COMPLETED, HELD = 2, 4, 5
OUTPUT = "hello\n" * 200
# A finished job's usage. Most of it differs from job to job, as it does in life, and each value costs us a write.
USAGE = {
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
}

# With these, a job has a glideinWMS pilot's 130 attributes, its long arguments, and its policy.
OF_A_FACTORY = {
    "arguments": " ".join(f"-param_GLIDEIN_Setting{number} value{number}" for number in range(30)),
    "periodic_remove": "(JobStatus == 1 && time() - QDate > 604800)"
    " || (JobStatus == 2 && time() - EnteredCurrentStatus > 172800)",
    **{f"MY.GlideinValue{number}": f'"a value of the usual length, {number}"' for number in range(50)},
}


def description(folder: Path, resource: str) -> dict[str, str]:
    if not (folder / "pilot.sh").exists():
        (folder / "pilot.sh").write_text("#!/bin/sh\necho hello\n")
    return {
        "universe": "grid",
        "grid_resource": resource,
        "executable": "pilot.sh",
        "log": "pilots.log",
        "output": "out.$(Cluster).$(Process)",
    }


def submit(client: Client, access: Schedd, sites: Mapping[str, Schedd], each: int, pause: float) -> float:
    """`sites` are by their `GridResource`. Returns the jobs a second, until all are known to be idle there."""
    os.sync()
    began = time.monotonic()
    for resource in sites:
        client.submit(access, description(client.folder, resource), each)
    seconds = meters.seconds_until(
        lambda: all(arrived(client, access, *pair) for pair in sites.items()),
        began,
        "the jobs to be idle at their sites",
        pause=pause,
    )
    copies = sum(len(client.query(site, "true", ["ProcId"])) for site in sites.values())
    assert copies == each * len(sites), f"the sites have {copies} jobs"
    return copies / seconds


def arrived(client: Client, access: Schedd, resource: str, site: Schedd) -> bool:
    waiting = f'GridJobStatus =!= "IDLE" && GridResource == "{resource}"'
    return not client.has(access, waiting) and not client.has(site, "JobStatus != 1")


def complete(client: Client, access: Schedd, sites: Sequence[Schedd], each: int, pause: float) -> float:
    """Two cores can't run thousands of jobs at once, so they are ended in the sites' queues, as a shadow would.

    Returns the jobs a second, from their end until all are completed locally with their output.
    """
    chosen = f'int(split(split(SubmitterGlobalJobId, "#")[1], ".")[1]) < {each}'
    for site in sites:
        for folder, name in client.query(site, chosen, ["Iwd", "Out"]):
            write_output(client, Path(folder, name))
        client.edit(site, chosen, USAGE)
    with meters.following([client.folder / "pilots.log"]) as seen:

        def completed() -> bool:
            """Each query makes the schedd fork, which slows what is measured. So the log must have them all first."""
            logged = sum(code == meters.TERMINATED for code, _ in list(seen))
            unfinished = f"ProcId < {each} && JobStatus != {COMPLETED}"
            return logged >= each * len(sites) and not client.has(access, unfinished)

        os.sync()
        began = time.monotonic()
        for site in sites:
            client.enter(site, chosen, COMPLETED)
        seconds = meters.seconds_until(completed, began, "the jobs to complete", pause=pause)
    fetched = sum(path.stat().st_size > 0 for path in client.folder.glob("out.*"))
    assert fetched == each * len(sites), f"{fetched} outputs arrived"
    return fetched / seconds


def write_output(client: Client, path: Path) -> None:
    path.write_text(OUTPUT)
    owner = client.folder.stat()
    os.chown(path, owner.st_uid, owner.st_gid)
