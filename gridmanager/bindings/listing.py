"""Keeps a transfer from listing the job's folder.

For each job, HTCondor's library stats every file in its `Iwd`, for a catalog that only an upload would use. So fetching
many jobs into one folder takes time that grows with their square. If it can't list the folder, it goes on without.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

CROWDED = 100  # Entries. Looking at that many costs about as much as the rest of a small job's transfer.

# From linux/landlock.h, and the same on every architecture.
_CREATE_RULESET, _RESTRICT_SELF = 444, 446
_READ_DIR = 1 << 3
_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None)


def is_crowded(folder: str) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(islice(entries, CROWDED, None))
    return False


def unable_to_list(call: Callable[[], object]) -> None:
    """Makes the call in a thread that can list no folder. On a kernel without Landlock it still can."""
    with ThreadPoolExecutor(1, initializer=_forbid_listing) as thread:
        thread.submit(call).result()


def _forbid_listing() -> None:
    """For good, but only in this thread."""
    forbidden = ctypes.c_uint64(_READ_DIR)
    if (ruleset := _libc.syscall(_CREATE_RULESET, ctypes.byref(forbidden), ctypes.sizeof(forbidden), 0)) >= 0:
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _libc.syscall(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
