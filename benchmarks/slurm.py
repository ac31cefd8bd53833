"""Jobs for a one-node Slurm with accounting, on this host and over ssh: submission, the lag of an end, and the cost.

Most of the jobs wait in a partition that is down, since starting them would take the processor from what is measured.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks import meters
from benchmarks.sides import TUNED, Side, sandboxed
from benchmarks.tasks import Bench
from gridmanager.drivers.slurm.submission import AT_ONCE
from gridmanager_sandbox.blahp import SHARED_CACHE
from gridmanager_sandbox.condor_config import render
from gridmanager_sandbox.host import owners
from gridmanager_sandbox.slurm import Slurm

ROUND_TRIP = 0.05
GAP = 2.03  # Seconds. It is out of step with the polls.
# Each job waits at a pipe of its own, which costs nothing, and ends when that is opened.
PAYLOAD = '#!/bin/sh\nread -r _ < "$1"\nexit 0\n'
Seen = dict[tuple[int, str], float]


@dataclass(frozen=True)
class Size:
    jobs: int
    endings: int  # Further jobs, which run. One ends every `GAP`, so 30 meet every age of the blahp's cache.
    interval: int  # Seconds between polls, on both sides.
    window: int  # Seconds after which the jobs that are not yet submitted are removed.
    quiet_interval: int  # Stock's while it submits.
    stock_over_ssh: int  # Jobs. Of 1,000 it submits none within the window.


@dataclass(frozen=True)
class Way:
    """To the cluster, where the `owner` has that `account`."""

    name: str
    resource: str
    owner: str
    account: str
    folder: Path


def run(size: Size, bench: Bench) -> None:
    # Left alone, stock looks at five jobs a second, however many there are.
    tuning = {**TUNED, "GRIDMANAGER_JOB_PROBE_INTERVAL": size.interval, "GRIDMANAGER_JOB_PROBE_RATE": 10_000}
    settings = {"grid_types": ["slurm"], "poll": {"interval": size.interval}}
    with _without_caches(), sandboxed(bench.side, tuning, settings) as side:
        slurm = side.box.slurm("cluster", 2 * size.endings, accounting=True, settings={"JobAcctGatherFrequency": 0})
        slurm.run("scontrol", "update", "partition=main", "state=down")
        if bench.side == "ours":
            bench.report("sbatch alone", _ceiling(slurm, min(size.jobs, 200)))
        ways = _connect(side, slurm)
        with meters.following(way.folder / "log" for way in ways) as seen:
            side.start()
            running = {way: _start(side, way, size.endings) for way in ways}
            _await(seen, meters.EXECUTE, [job for jobs in running.values() for job in jobs])
            if not side.service:  # It asks squeue about each job that its cache lacks, which would slow it down.
                side.poll_every(size.quiet_interval)
            for way in ways:
                own = size if side.service or way is ways[0] else replace(size, jobs=size.stock_over_ssh)
                bench.say(f"submitting {own.jobs:,} jobs {way.name}")
                bench.report(f"submission {way.name}", _submit(side, slurm, way, own, seen))
            if not side.service:
                side.poll_every(size.interval)
                time.sleep(size.quiet_interval)  # Each job's next look is at the old interval.
            bench.say("ending jobs")
            _end(side, slurm, running, seen, bench)
        assert not side.outages(), "an outage was reported"


def _connect(side: Side, slurm: Slurm) -> list[Way]:
    box = side.box
    blahp, login = box.blahp(slurm, cache_for=None), box.login_node(slurm, ROUND_TRIP)
    blahp.configure("blah_run_in_workdir=yes")
    side.access.configure(render(blahp.settings | login.settings))
    if side.service:
        login.serve(side.service)
    here, far = box.owners[:2]
    return [
        Way("here", slurm.resource, here, here, box.workdir(here)),
        Way("over ssh", login.with_blahp(blahp), far, login.account, box.workdir(far)),
    ]


@contextlib.contextmanager
def _without_caches() -> Iterator[None]:
    """The blahp is at its best only with its cache in the usual place."""
    caches = [SHARED_CACHE.format(account=each) for each in owners()]
    if found := next(filter(os.path.exists, caches), None):
        raise FileExistsError(f"{found} is another cluster's")
    try:
        yield
    finally:
        for each in caches:
            shutil.rmtree(each, ignore_errors=True)


def _description(way: Way) -> str:
    lines = f"universe = grid\ngrid_resource = {way.resource}\nexecutable = payload\nlog = log\nrequest_memory = 10\n"
    return f"{lines}arguments = {way.folder}/pipe$(Process)\noutput = out$(Cluster).$(Process)\n"


def _start(side: Side, way: Way, count: int) -> list[str]:
    (way.folder / "payload").write_text(PAYLOAD)
    (way.folder / "payload").chmod(0o755)
    for index in range(count):
        os.mkfifo(way.folder / f"pipe{index}")
    return side.access.submit(f"{_description(way)}batch_queue = long\nqueue {count}", way.owner, way.folder)


def _await(seen: Seen, code: int, jobs: list[str]) -> None:
    def done() -> bool:
        assert not any((meters.HELD, job) in seen for job in jobs), "a job was held"
        return all((code, job) in seen for job in jobs)

    meters.seconds_until(done, time.monotonic(), f"event {code} of each job", 300, pause=0.2)


def _host_cpu() -> float:
    """Of the whole machine, so with Slurm's tools and daemons, the schedd and both ends of ssh."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _submit(side: Side, slurm: Slurm, way: Way, size: Size, seen: Seen) -> dict[str, float]:
    requests, cpu, own_cpu, began = slurm.requests(way.account), _host_cpu(), side.cpu(), time.monotonic()
    jobs = side.access.submit(f"{_description(way)}queue {size.jobs}", way.owner, way.folder)
    while time.monotonic() - began < size.window and not all((meters.GRID_SUBMIT, job) in seen for job in jobs):
        time.sleep(0.2)
    seconds, sent = time.monotonic() - began, sum((meters.GRID_SUBMIT, job) in seen for job in jobs)
    assert sent, "no job was submitted in time"
    figures = {
        "submitted": sent,
        "submitted_per_s": sent / seconds,
        "host_cpu_s_per_job": (_host_cpu() - cpu) / sent,
        "own_cpu_s_per_job": (side.cpu() - own_cpu) / sent,
        "requests_per_job": (slurm.requests(way.account) - requests) / sent,
    }
    assert not any((meters.HELD, job) in seen for job in jobs), "a job was held"
    if unsent := [job for job in jobs if (meters.GRID_SUBMIT, job) not in seen]:
        side.access.run("condor_rm", *unsent)
        removed = "JobStatus == 3"
        meters.seconds_until(lambda: not side.access.jobs(removed, ["ProcId"]), time.monotonic(), "their removal", 300)
    return figures


def _end(side: Side, slurm: Slurm, running: dict[Way, list[str]], seen: Seen, bench: Bench) -> None:
    """The requests include all polls meanwhile, and those also cover the jobs that wait."""
    requests, cpu, began = {way: slurm.requests(way.account) for way in running}, _host_cpu(), time.monotonic()
    ended = {}
    for index, jobs in enumerate(zip(*running.values(), strict=True)):
        time.sleep(GAP)
        for way, job in zip(running, jobs, strict=True):
            (way.folder / f"pipe{index}").write_text("\n")
            ended[job] = time.monotonic()
    _await(seen, meters.TERMINATED, list(ended))
    bench.report("following", {"host_cores": (_host_cpu() - cpu) / (time.monotonic() - began)})
    for way, jobs in running.items():
        lags = [seen[meters.TERMINATED, job] - ended[job] for job in jobs]
        per_job = (slurm.requests(way.account) - requests[way]) / len(jobs)
        figures = {"median_s": statistics.median(lags), "worst_s": max(lags), "requests_per_job": per_job}
        bench.report(f"end {way.name}", figures)


def _ceiling(slurm: Slurm, jobs: int) -> dict[str, float]:
    """How fast Slurm takes jobs from a bare loop, with as many calls at once as ours."""
    command = [slurm.bin / "sbatch", "-o", os.devnull, "--wrap", "true"]
    cpu, began = _host_cpu(), time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as lanes:
        list(lanes.map(lambda _: subprocess.run(command, cwd="/", capture_output=True, check=True), range(jobs)))
    figures = {"submitted_per_s": jobs / (time.monotonic() - began), "host_cpu_s_per_job": (_host_cpu() - cpu) / jobs}
    slurm.run("scancel", "-u", "root")
    return figures
