"""Whose a process is. Its name, its command line and its environment are anybody's to choose."""

import os
import stat
from collections.abc import Collection

import psutil


def belongs_to(pid: int, accounts: Collection[int]) -> bool:
    """Never true of a setuid program, which anyone can start, and which may then take root's real id too."""
    try:
        # The id comes first, or a process could become such a program between the two looks.
        return psutil.Process(pid).uids().real in accounts and not os.stat(f"/proc/{pid}/exe").st_mode & stat.S_ISUID
    except PermissionError:  # Only root sees which program another account runs.
        return True
    except (psutil.Error, OSError):  # It has ended, or is hidden from this account and so not its own.
        return False
