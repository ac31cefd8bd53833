"""Looks at processes that may end while they are looked at."""

import contextlib

import psutil

from gridmanager_sandbox import wait_for

STOCK, WRAPPER = "condor_gridmana", "gridmanager-sto"  # The kernel keeps 15 characters of a name.


def children(pid, *names, argument=""):
    """Those that have one of the names, if any is given, and this text in their command line."""
    return [
        each
        for each in psutil.process_iter(["ppid", "name", "cmdline"], ad_value="")
        if each.info["ppid"] == pid
        and each.info["name"].startswith(names or "")
        and argument in " ".join(each.info["cmdline"])
    ]


def end(processes):
    """Returns once they are dead. Each may have ended by itself."""
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    wait_for(lambda: all(map(has_ended, processes)), "the processes to end")


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
