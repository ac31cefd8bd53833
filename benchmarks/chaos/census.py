"""Measures the service's processes from outside."""

import contextlib
import os

import psutil

from benchmarks.chaos.evidence import CHILD, FORK_SERVER, MAIN, Sample, Usage


class Census:
    def __init__(self) -> None:
        self._sessions: set[int] = set()  # Each fork server begins one, by which its orphans are known too.

    def take(self, pid: int, settled: bool) -> Sample | None:
        """None while the service is starting, or is replacing its fork server."""
        with contextlib.suppress(psutil.Error, ProcessLookupError, StopIteration):
            main = psutil.Process(pid)
            server = next(each for each in main.children() if os.getsid(each.pid) == each.pid)
            self._sessions.add(server.pid)
            children, family = server.children(), main.children(recursive=True)
            # It has a socket for each of the fork server's children, and none for what those start. But a child lives
            # on for a moment after its socket is closed, so no more are taken off than there are.
            sockets = min(sum(map(_lives, children)), len(main.net_connections("unix")))
            usage = {MAIN: Usage(main.memory_info().rss / 2**20, main.num_fds() - sockets)}
            for process in filter(_lives, family):
                with contextlib.suppress(psutil.Error):
                    usage[f"{FORK_SERVER if process == server else CHILD} {process.pid}"] = _usage(process)
            orphans = [each for each in psutil.process_iter() if each not in family and self._began_here(each)]
            strays = len(orphans) + sum(map(_is_zombie, family))
            return Sample(usage, len(family) + len(orphans), strays, settled)
        return None

    def _began_here(self, process: psutil.Process) -> bool:
        with contextlib.suppress(ProcessLookupError):
            return os.getsid(process.pid) in self._sessions
        return False


def _usage(process: psutil.Process) -> Usage:
    """Without the pages of libraries, which a forked child takes up as it first runs them."""
    memory = process.memory_info()
    return Usage((memory.rss - memory.shared) / 2**20, process.num_fds())


def _is_zombie(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return False


def _lives(process: psutil.Process) -> bool:
    return process.is_running() and not _is_zombie(process)
