"""Reads the end of jobs' stdout and stderr on this host. All of this runs as their owner."""

import os
import stat
from collections.abc import Iterator
from functools import partial

from gridmanager.bindings import credentials
from gridmanager.bindings.ads import Ad, text
from gridmanager.core.causes import STDERR_BYTES, Remains, in_stderr
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.redaction import CONTEXT, end_of
from gridmanager.drivers import files
from gridmanager.drivers.interface import Stream
from gridmanager.drivers.requests import FindCauses, ReadEnd, StderrFile


def path_of(ad: Ad, stream: Stream) -> str | None:
    """Where that stream of the job is put on this host, if anywhere."""
    path = text(ad, files.sent_as(ad, stream)) or ""
    if "/" not in path:
        path = files.remaps(text(ad, "TransferOutputRemaps")).get(path, path)
    return os.path.join(files.iwd_of(ad), path) if files.is_file(path) else None


def read_end(request: ReadEnd) -> str:
    _require_own(request.account)
    found = credentials.within_deadline(partial(_end, request.path, request.most))
    if not isinstance(found, bytes):
        raise CallError(Failure(Cause.REJECTED, clipped(f"{request.path} {found or credentials.HANGS}"), local=True))
    return end_of(found, request.most)


def find_causes(request: FindCauses) -> list[Remains]:
    _require_own(request.account)
    return list(_until_one_hangs(request.files))


def with_stderr(remains: Remains, ad: Ad) -> Remains:
    """For a job whose output has just been fetched. Later on, its next attempt may have overwritten the file."""
    path = path_of(ad, "Err")
    found = Remains(line="") if path is None or credentials.has_hung() else _in_file(StderrFile(path)) or Remains()
    return Remains(remains.node or found.node, remains.diagnosis, found.line)


def _in_file(file: StderrFile) -> Remains | None:
    """None if it hangs. Its `line` is empty if the file says nothing, or can't be read."""
    found = credentials.within_deadline(partial(_end, file.path, STDERR_BYTES, file.written_by))
    if found is None:
        return None
    return in_stderr(end_of(found, STDERR_BYTES)) if isinstance(found, bytes) else Remains(line="")


def _until_one_hangs(wanted: list[StderrFile]) -> Iterator[Remains]:
    for file in wanted:
        if (found := _in_file(file)) is None:
            return
        yield found


def _require_own(account: str) -> None:
    if not credentials.is_served(Identity(account)):
        reason = f"this service doesn't run as root, so it can't read the files of {account}"
        raise CallError(Failure(Cause.DENIED, clipped(reason), local=True))


def _end(path: str, most: int, written_by: float | None = None) -> bytes | str:
    """Or else the end of a sentence about the file."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # To open a pipe or a device is to act on it.
            return "is not a regular file"
        with open(files.open_to_read(path), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() and os.path.islink(path):
                return "is a link to another account's file"
            if written_by is not None and status.st_mtime > written_by:
                return "has been written again since"
            size = min(status.st_size, most + CONTEXT)
            return os.pread(file.fileno(), size, status.st_size - size)
    except (OSError, ValueError) as error:
        return f"can't be read by the job's owner: {getattr(error, 'strerror', None) or error}"
