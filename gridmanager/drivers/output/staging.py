"""The private folders into which output is fetched. All of this runs as the jobs' owner.

Each lies in the `initialdir` of one of its jobs. So output counts against its owner's disk and never fills the
schedd's, and putting a file in place is a rename.
"""

import contextlib
import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache

from gridmanager.core.failures import clipped
from gridmanager.core.plans.facts import Result
from gridmanager.drivers.interface import Results

PREFIX = ".gridmanager-"
SPARE_FOLDER = "/var/tmp"  # For a job whose own can't be written to.

# It removes every staging folder whose path begins with an argument, and any file that was on its way out of one.
# It begins when its input ends, so that it does its work however the process that started it comes to an end.
_REMOVAL = """
read -r _
failed=0
for start do for folder in "$start"*; do
    [ -O "$folder" ] || continue
    for link in "$folder"/copying/*; do [ ! -h "$link" ] || rm -f -- "$link/${folder##*/}part"; done
    rm -rf -- "$folder" || { chmod -R u+rwx -- "$folder"; rm -rf -- "$folder"; } || failed=1
done; done
exit $failed
"""


def _start_removal(starts: Iterable[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(["/bin/sh", "-c", _REMOVAL, "sh", *starts], stdin=subprocess.PIPE, env={"PATH": os.defpath})


def _finish(removal: subprocess.Popen[bytes]) -> bool:
    removal.communicate()
    return removal.returncode == 0


def remove_left(name: str, folders: Iterable[str]) -> bool:
    """Removes what the fetch with that name may have left in these jobs' folders."""
    return _finish(_start_removal(os.path.join(folder, PREFIX + name) for folder in (*folders, SPARE_FOLDER)))


def inheritance(folder: str) -> Hashable:
    """Folders for which this is equal give a new file the same disk, group and ACL, and are open to the same people."""
    status = os.stat(folder)
    try:
        acl = os.getxattr(folder, "system.posix_acl_default")
    except OSError:
        acl = b""
    return status.st_dev, status.st_uid, status.st_gid, status.st_mode & 0o3022, acl


def _grouped(folders: Mapping[str, str]) -> dict[str, list[str]]:
    """The jobs that can share a staging folder, by the place for it."""

    @cache
    def place_for(folder: str) -> tuple[Hashable, str]:
        with contextlib.suppress(OSError):
            if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK):
                return inheritance(folder), folder
        return None, SPARE_FOLDER

    places: dict[Hashable, str] = {}
    groups: dict[str, list[str]] = defaultdict(list)
    for job, folder in folders.items():
        groups[places.setdefault(*place_for(folder))].append(job)
    return groups


class Staging:
    """A site writes only below `incoming`, where each job has a folder."""

    def __init__(self, path: str) -> None:
        self._path, self.incoming = path, os.path.join(path, "incoming")
        self._drafts: dict[str, str] = {}
        os.mkdir(path, 0o700)
        os.mkdir(self.incoming)
        self.inheritance = inheritance(os.path.dirname(path))

    def folder_of(self, remote_id: str) -> str:
        return os.path.join(self.incoming, remote_id)

    def empty_for(self, remote_ids: Iterable[str]) -> None:
        """Makes these jobs' folders, with nothing of an earlier try in the staging folder."""
        if os.listdir(self.incoming):
            _finish(_start_removal([self.incoming]))
            os.mkdir(self.incoming)
        for remote_id in remote_ids:
            os.mkdir(self.folder_of(remote_id))

    def copy_to(self, folder: str, staged: str) -> str:
        """Copies a file to a hidden name in a folder that no rename can reach, and returns that path."""
        if folder not in self._drafts:
            os.makedirs(links := os.path.join(self._path, "copying"), exist_ok=True)
            os.symlink(folder, os.path.join(links, str(len(self._drafts))))
            self._drafts[folder] = os.path.join(folder, f"{os.path.basename(self._path)}part")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._drafts[folder])
        with open(staged, "rb") as source, open(self._drafts[folder], "xb", opener=_private) as draft:
            shutil.copyfileobj(source, draft)
        return self._drafts[folder]


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def fetch_staged(name: str, folders: Mapping[str, str], fetch: Callable[[Staging, list[str]], Results]) -> Results:
    """Takes each job's own folder, by its id. Calls `fetch` for those that share a staging folder, and removes that."""
    began = time.monotonic()
    for place, jobs in _grouped(folders).items():
        # A call that is tried again keeps its name, while its last try may still be being removed.
        path, waiting = os.path.join(place, f"{PREFIX}{name}-{os.getpid()}."), set(jobs)
        removal = _start_removal([path])
        try:
            for job, result in fetch(Staging(path), jobs):
                waiting.remove(job)
                result.seconds = time.monotonic() - began
                yield job, result
        except OSError as error:
            yield from ((job, Result(trouble=clipped(f"can't write to {place}: {error.strerror}"))) for job in waiting)
        finally:
            if not _finish(removal):
                _finish(_start_removal([path]))
