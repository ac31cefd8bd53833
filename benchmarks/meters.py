"""Processor time, memory and traffic of whole process trees, and the moments at which things happen."""

import contextlib
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

from gridmanager.access_point.stock_wrapper import STOCK
from gridmanager_sandbox import SandboxError, Schedd
from gridmanager_sandbox.host import LogReader

T = TypeVar("T")
EXECUTE, TERMINATED, HELD, GRID_SUBMIT = 1, 5, 12, 27
EVENT_HEADER = re.compile(r"^(\d{3}) \((\d+)\.(\d+)\.\d+\) ", re.MULTILINE)


def progress(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def stock_processes(schedd: Schedd) -> list[psutil.Process]:
    found = []
    for child in psutil.Process(schedd.pid()).children():
        with contextlib.suppress(psutil.Error):
            if "gridmana" in child.name() or any(each.startswith(STOCK) for each in child.cmdline()):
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


@contextlib.contextmanager
def sampling(take: Callable[[], T], pause: float) -> Iterator[list[T]]:
    """Fills the list in the background, from the start of the block to its end."""
    samples, over = [take()], threading.Event()

    def loop() -> None:
        while not over.wait(pause):
            samples.append(take())

    with ThreadPoolExecutor(1) as background:
        done = background.submit(loop)
        try:
            yield samples
        finally:
            over.set()
        done.result()


def memory_figures(samples: list[float]) -> dict[str, float]:
    return {"memory_mb": statistics.mean(samples), "peak_memory_mb": max(samples)}


def job_events(text: str) -> list[tuple[int, str]]:
    """The code and the job of each event in a job event log."""
    return [(int(code), f"{int(cluster)}.{int(proc)}") for code, cluster, proc in EVENT_HEADER.findall(text)]


@contextlib.contextmanager
def following(logs: Iterable[Path]) -> Iterator[dict[tuple[int, str], float]]:
    """When each code was first seen for each job in these job event logs. That costs the schedd nothing."""
    readers, seen = [LogReader(path) for path in logs], {}

    def read() -> None:
        for reader in readers:
            for event in job_events("\n".join(reader.new_lines())):
                seen.setdefault(event, time.monotonic())

    with sampling(read, max(0.1, len(readers) / 400)):  # Or 200 logs would take a tenth of a core.
        yield seen


def seconds_until(
    condition: Callable[[], bool], began: float, what: str, limit: float = 900, pause: float = 1
) -> float:
    while not condition():
        if time.monotonic() - began > limit:
            raise SandboxError(f"gave up after {limit:g} s waiting for {what}")
        time.sleep(pause)
    return time.monotonic() - began
