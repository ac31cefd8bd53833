"""Processor time, memory and traffic of whole process trees."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterable

import psutil

from gridmanager.sandbox import SandboxError, Schedd

# The sandbox hurries HTCondor for the tests' sake. These are HTCondor's own values.
AS_SHIPPED = {
    "SCHEDD_INTERVAL": 300,
    "SCHEDD_MIN_INTERVAL": 5,
    "PERIODIC_EXPR_INTERVAL": 60,
    "PERIODIC_EXPR_TIMESLICE": 0.01,
    "CONDOR_FSYNC": "true",
    "GRIDMANAGER_JOB_PROBE_INTERVAL": 60,
    "GRIDMANAGER_CONTACT_SCHEDD_DELAY": 5,
    "C_GAHP_CONTACT_SCHEDD_DELAY": 5,
    "MAX_JOBS_PER_OWNER": 1_000_000,
}


def progress(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def stock_processes(schedd: Schedd) -> list[psutil.Process]:
    found = []
    for child in psutil.Process(schedd.pid()).children():
        with contextlib.suppress(psutil.Error):
            if "gridmana" in child.name():
                found += tree(child.pid)
    return found


def cpu(processes: Iterable[psutil.Process]) -> float:
    """Seconds used so far by these processes and by all their children that have ended."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def schedd_cpu(schedds: Iterable[Schedd]) -> float:
    return cpu(psutil.Process(schedd.pid()) for schedd in schedds)


def ended_children_cpu(schedd: Schedd) -> float:
    """A schedd keeps starting a stock gridmanager that finds nothing to do. This counts those, and its workers."""
    return sum(psutil.Process(schedd.pid()).cpu_times()[2:4])


def pss(processes: Iterable[psutil.Process]) -> float:
    """Megabytes."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def loopback() -> float:
    """Megabytes so far, of the whole machine."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 1e6


def watch_memory(processes: Callable[[], list[psutil.Process]], seconds: float) -> dict[str, float]:
    """Samples once a second for that long."""
    samples, deadline = [], time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        samples.append(pss(processes()))
        time.sleep(min(left, 1.0))
    return {"memory_mb": statistics.mean(samples), "peak_memory_mb": max(samples)}


def has(schedd: Schedd, constraint: str) -> bool:
    return bool(
        schedd.run("condor_q", "-allusers", "-limit", "1", "-constraint", constraint, "-af", "ClusterId").strip()
    )


def seconds_until(
    condition: Callable[[], bool], began: float, what: str, limit: float = 3600, pause: float = 1
) -> float:
    while not condition():
        if time.monotonic() - began > limit:
            raise SandboxError(f"gave up after {limit:g} s waiting for {what}")
        time.sleep(pause)
    return time.monotonic() - began
