"""Shows that a schedd has a manager. Two services with different state folders share nothing but its spool.

Anyone who can read a folder can lock it. So a manager takes a shared lock, which nobody can keep from it, and then
looks at who else has one.
"""

import contextlib
import fcntl
import os
import re
from pathlib import Path

from gridmanager.access_point.processes import belongs_to

_MANAGING, _LOOKING = 0, 1  # The byte that is locked.
_HELD = re.compile(r"^\d+: POSIX +\w+ +\w+ +(\d+) (\S+) (\d+) ", re.MULTILINE)


class LockError(Exception):
    """The message says why there can be no lock."""


class SpoolLock:
    """Raises LockError. A process must have only one for a spool, since closing either would undo both."""

    def __init__(self, spool: str | None, managing: bool) -> None:
        if spool is None:
            raise LockError("the schedd does not run on this host, where its jobs' files would have to be.")
        try:
            with contextlib.ExitStack() as on_failure:
                self._folder = os.open(spool, os.O_RDONLY | os.O_DIRECTORY)
                on_failure.callback(self.close)
                fcntl.lockf(self._folder, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, _MANAGING if managing else _LOOKING)
                on_failure.pop_all()
        except OSError as error:
            problem = f"the schedd's spool can't be locked against a second manager: {spool}: {error.strerror}."
            raise LockError(problem) from None

    def close(self) -> None:
        os.close(self._folder)

    def managers(self, anyone: bool = False) -> list[int]:
        """The ids of the other processes that claim it: root's, HTCondor's and this account's, or `anyone`'s."""
        locks = [(int(pid), file, int(byte)) for pid, file, byte in _HELD.findall(Path("/proc/locks").read_text())]
        inode, owner = (status := os.fstat(self._folder)).st_ino, status.st_uid
        # The device is not always the one that `stat` gives, so it is taken from our own lock.
        spool = {file for pid, file, _ in locks if pid == os.getpid() and file.endswith(f":{inode}")}
        others = {pid for pid, file, byte in locks if file in spool and byte == _MANAGING and pid != os.getpid()}
        trusted = (0, owner, os.geteuid())
        return sorted(pid for pid in others if anyone or (belongs_to(pid, trusted) and _holds(pid, spool)))


def _holds(pid: int, files: set[str]) -> bool:
    """A lock can outlive the process that took it, whose id may since have gone to one of root's."""
    try:
        descriptors = list(Path(f"/proc/{pid}/fdinfo").iterdir())
    except OSError as error:
        return isinstance(error, PermissionError)
    for descriptor in descriptors:
        try:
            if files.intersection(descriptor.read_text(errors="replace").split()):
                return True
        except PermissionError:  # Only root sees another account's files.
            return True
        except OSError:  # It has been closed.
            continue
    return False
