"""The locks that HTCondor's own writers take when log locking is on."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# An append is safe without the lock on a local disk, so a stuck holder only delays the event.
PATIENCE_SECONDS = 5.0


def lock_path(folder: str, log: str) -> str:
    """HTCondor names a lock file after the sdbm hash of the log's real path, taken over signed bytes."""
    digest = 0
    for byte in memoryview(os.fsencode(os.path.realpath(log))).cast("b"):
        digest = (digest * 65599 + byte) % 2**64
    digits = str(digest)
    return os.path.join(folder, digits[:2], digits[2:4], f"{digits[4:]}.lockc")


@contextmanager
def locked(descriptor: int, log: str, folder: str | None) -> Iterator[None]:
    """Locks the log's lock file in `folder`, or failing that the log itself."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with ExitStack() as stack:
        if not (folder and _hold_lock_file(lock_path(folder, log), deadline, stack)) and _lock(descriptor, deadline):
            stack.callback(fcntl.lockf, descriptor, fcntl.LOCK_UN)
        yield


def _hold_lock_file(path: str, deadline: float, stack: ExitStack) -> bool:
    while time.monotonic() < deadline:
        try:
            descriptor = _create_for_everyone(path)
        except OSError:
            return False
        # A holder deletes the file when it is done, and a lock on a deleted file keeps nobody out.
        if _lock(descriptor, deadline) and os.fstat(descriptor).st_nlink:
            stack.callback(os.close, descriptor)
            stack.callback(_remove, path)
            return True
        os.close(descriptor)
    return False


def _create_for_everyone(path: str) -> int:
    umask = os.umask(0)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    finally:
        os.umask(umask)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _lock(descriptor: int, deadline: float) -> bool:
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        except OSError:
            return False
        else:
            return True
