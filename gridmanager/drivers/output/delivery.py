"""Moves fetched files from the staging folder to where their job asked for them. All of this runs as its owner.

A path that the job names is its owner's word, and links on it are followed. A name that the site chose is a stranger's.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeAlias

from gridmanager.bindings.ads import Ad, text, value
from gridmanager.core.failures import clipped
from gridmanager.disk import flush_folder
from gridmanager.drivers import files
from gridmanager.drivers.output.staging import PREFIX, Staging, inheritance

MOST_LINKS = 40  # On one path, as in Linux.
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOENT, errno.EMFILE, errno.ENFILE)
_PROTECTED = {
    "Cmd": "executable",
    "ScitokensFile": "token",
    "x509userproxy": "proxy",
    "UserLog": "event log",
    "DAGManNodesLog": "event log",
}


class Destination(NamedTuple):
    """`named` is an absolute path that the job gave. `chosen` is the rest of the way, which the site gave."""

    named: str
    chosen: str = ""


Locate: TypeAlias = Callable[[str, bool], Destination | None]
"""Takes a path below a job's staging folder, and whether it is a folder. None is for what the job did not ask for."""


@dataclass
class Delivered:
    """`placed` are paths below the staging folder. A `trouble` may pass, and an `obstacle` takes a person."""

    placed: set[str] = field(default_factory=set)
    refused: list[str] = field(default_factory=list)
    trouble: str | None = None
    obstacle: str | None = None
    folders: set[str] = field(default_factory=set)  # Those whose entries have changed.


class _RefusedError(Exception):
    """The message says what the site sent, and why it is left out."""


def deliver(staging: Staging, jobs: Iterable[tuple[str, Ad, Locate]], sites_modes: bool) -> list[Delivered]:
    """Takes each job's remote id and ad. What it placed for one with no `trouble` is on disk.

    Without `sites_modes`, a file that replaces another keeps that one's mode.
    """
    delivery = _Delivery(staging, sites_modes)
    results = [delivery.of_job(*job) for job in jobs]
    flushed = cache(_flush_trouble)  # Jobs share folders.
    for each in results:
        each.trouble = each.trouble or next(filter(None, map(flushed, sorted(each.folders))), None)
    return results


def write_problem(paths: list[str]) -> str | None:
    """For a look before anything is fetched."""
    for path in paths:
        nearest = path  # The missing folders on the way will be made.
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if os.access(nearest, os.W_OK):
            continue
        if os.path.exists(nearest) and os.statvfs(nearest).f_flag & os.ST_RDONLY:
            return (
                f"can't write {path}: {nearest} is read-only for the service. If its owner can write there,"
                " ReadOnlyPaths in gridmanager's systemd unit covers it: add it to ReadWritePaths"
            )
        return f"can't write {path}: {nearest} is not writable by the job's owner"
    return None


class _Delivery:
    def __init__(self, staging: Staging, sites_modes: bool) -> None:
        self._staging, self._sites_modes = staging, sites_modes
        self._real, self._inheritance, self._aliases = cache(os.path.realpath), cache(inheritance), cache(_aliases)

    def of_job(self, remote_id: str, ad: Ad, locate: Locate) -> Delivered:
        """What can be placed is, whatever stands in the way of the rest."""
        result, root = Delivered(), self._staging.folder_of(remote_id)
        protected = {alias: what for path, what in _protected(ad) for alias in self._aliases(path)}
        homes, waiting = self._homes(ad), [""]
        while waiting:
            name = waiting.pop()
            staged, path = os.path.join(root, name), name
            try:
                mode = os.lstat(staged).st_mode
                if name:
                    path = self._destination(name, mode, locate, protected, homes)
                    self._place(staged, mode, path, result)
                    result.placed.add(name)
                if stat.S_ISDIR(mode):
                    os.chmod(staged, mode | stat.S_IRWXU)
                    # The streams are taken last, so that no other file takes their place.
                    entries = sorted(os.listdir(staged), key=lambda each: (not each.startswith("_condor_"), each))
                    waiting += (os.path.join(name, entry) for entry in entries)
            except _RefusedError as refusal:
                result.refused.append(clipped(str(refusal)))
            except OSError as error:
                path = error.filename if error.errno == errno.ELOOP else path
                problem = clipped(f"can't write {path}: {error.strerror}")
                if error.errno in _MAY_PASS:
                    result.trouble = result.trouble or problem
                else:
                    result.obstacle = result.obstacle or problem
        return result

    def _homes(self, ad: Ad) -> set[str]:
        """The owner's home folder, and a spool folder that condor_transfer_data will empty into it."""
        home = self._real(os.path.expanduser("~"))
        submitted_in = text(ad, "SUBMIT_Iwd")
        return {home, self._real(files.iwd_of(ad))} if submitted_in and self._real(submitted_in) == home else {home}

    def _destination(self, name: str, mode: int, locate: Locate, protected: dict[object, str], homes: set[str]) -> str:
        """A path with no link on the way to it. The folders above it have been through here already."""
        is_folder = stat.S_ISDIR(mode)
        if not (is_folder or stat.S_ISREG(mode)) or (place := locate(name, is_folder)) is None:
            raise _RefusedError(f"{name}, which the job did not ask for")
        if place.named == os.devnull:
            return os.devnull
        if place.chosen:
            path = os.path.join(self._real(place.named), place.chosen)
            if os.path.islink(path) and is_folder:  # The job asked for what is in it, so it stays at the site.
                raise OSError(errno.ELOOP, "it is a link, and the job does not name it", path)
            if os.path.islink(path) and os.path.isdir(path):
                raise _RefusedError(f"{path}, which is a link to elsewhere")
            folder, entry = os.path.split(path)
            if entry.startswith(PREFIX) or (entry.startswith(".") and folder in homes):
                raise _RefusedError(f"{path}, which is a hidden name that the job did not give")
        else:
            folder, entry = os.path.split(place.named.rstrip("/") or "/")
            path = os.path.normpath(os.path.join(self._real(folder), entry))
            path = os.path.realpath(path) if os.path.islink(path) else path
        status = _lstat(path)
        is_special = status and not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode))
        if place.chosen and status and is_special and not stat.S_ISDIR(status.st_mode):
            raise _RefusedError(f"{path}, which is a pipe, a socket or a device")
        if not is_special and (what := protected.get(path) or protected.get(status and (status.st_dev, status.st_ino))):
            raise _RefusedError(f"{path}, which is the job's {what}")
        return path

    def _place(self, staged: str, mode: int, path: str, result: Delivered) -> None:
        if path == os.devnull:
            return
        folder, old = os.path.dirname(path), _lstat(path)
        if stat.S_ISDIR(mode):
            if not os.path.isdir(path):
                _make_folders(folder, result.folders)
                os.mkdir(path, stat.S_IMODE(mode) | stat.S_IRWXU)
                result.folders.update((folder, path))
            return
        replaces_file = old is not None and stat.S_ISREG(old.st_mode)
        if old and replaces_file and not self._sites_modes:
            mode = old.st_mode
        os.chmod(staged, stat.S_IRUSR)
        if replaces_file and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if old and not replaces_file and not stat.S_ISLNK(old.st_mode):
            _write_into(staged, path)
            return
        _make_folders(folder, result.folders)
        try:
            self._replace(staged, mode, path)
        except PermissionError:
            if not replaces_file:
                raise
            _write_into(staged, path)  # Its owner may write the file, and not its folder.
        result.folders.add(folder)

    def _replace(self, staged: str, mode: int, path: str) -> None:
        """The file is on disk before it gets its name."""
        folder = os.path.dirname(path)
        if self._inheritance(folder) == self._staging.inheritance:
            try:
                return _rename(staged, mode, path)
            except OSError as error:
                os.chmod(staged, stat.S_IRUSR)
                if error.errno != errno.EXDEV:  # As between two mounts of one file system.
                    raise
        return _rename(self._staging.copy_to(folder, staged), mode, path)


def _protected(ad: Ad) -> Iterator[tuple[str, str]]:
    """The job's files that no site may replace, and what each is."""
    for name, what in _PROTECTED.items():
        for path in {text(ad, name), text(ad, files.sent_as(ad, name)), text(ad, f"SUBMIT_{name}")}:
            stays_there = name == "Cmd" and value(ad, "TransferExecutable") is False and not os.path.isabs(path or "")
            if path and files.is_file(path) and not stays_there:
                for each in (path, *_spooled_as(ad, path)):
                    yield os.path.join("/", text(ad, "Iwd") or "", each), what


def _spooled_as(ad: Ad, path: str) -> list[str]:
    """The names in a spooled job's folder that condor_transfer_data would write to this path."""
    if not (folder := text(ad, "SUBMIT_Iwd")):
        return []
    target = os.path.join(folder, path)
    places = {".": ".", **files.remaps(text(ad, "SUBMIT_TransferOutputRemaps"))}
    rests = {name: os.path.relpath(target, os.path.join(folder, place)) for name, place in places.items()}
    return [os.path.normpath(os.path.join(name, rest)) for name, rest in rests.items() if rest.split("/")[0] != ".."]


def _aliases(path: str) -> list[object]:
    """The entries whose replacement would change what the path leads to, as paths and as inodes."""
    found: list[object] = []
    for _ in range(MOST_LINKS):
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        found.append(path)
        if (status := _lstat(path)) is None:
            break
        found.append((status.st_dev, status.st_ino))
        if not stat.S_ISLNK(status.st_mode):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return found


def _lstat(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return os.lstat(path)
    return None


def _make_folders(folder: str, changed: set[str]) -> None:
    above = folder
    while not os.path.lexists(above):
        changed.add(above := os.path.dirname(above))
    if above != folder:
        os.makedirs(folder, exist_ok=True)


def _rename(source: str, mode: int, path: str) -> None:
    with open(source, "rb", buffering=0) as file:
        os.fchmod(file.fileno(), mode & 0o777)  # A site can't leave a program that runs as the owner.
        os.fsync(file.fileno())
    os.rename(source, path)


def _write_into(staged: str, path: str) -> None:
    """For what can't be replaced, such as a pipe or a device."""
    with open(staged, "rb") as source, open(path, "wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        if stat.S_ISREG(os.fstat(target.fileno()).st_mode):
            os.fsync(target.fileno())


def _flush_trouble(path: str) -> str | None:
    try:
        flush_folder(path)
    except OSError as error:
        # An owner may write to a folder that it can't read, and some file systems flush no folders.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            return clipped(f"can't flush {path} to disk: {error.strerror}")
    return None
