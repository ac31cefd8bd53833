"""The locks that HTCondor's own writers take when log locking is on."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# An append is safe without the lock on a local disk, so a stuck holder only delays the event.
PATIENCE_SECONDS = 5.0
_FOLDER = os.O_PATH | os.O_DIRECTORY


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
            folder, descriptor = _create_for_everyone(Path(path))
        except OSError:
            return False
        with ExitStack() as held:
            held.callback(os.close, folder)
            held.callback(os.close, descriptor)
            # A holder deletes the file when it is done, and a lock on a deleted file keeps nobody out.
            if _lock(descriptor, deadline) and os.fstat(descriptor).st_nlink:
                held.callback(_remove, os.path.basename(path), folder)
                stack.push(held.pop_all())
                return True
    return False


def _create_for_everyone(path: Path) -> tuple[int, int]:
    """Opens its folder and the file. Anyone can put a link in these folders, so only root's to the top is followed."""
    top, umask = path.parents[2], os.umask(0)
    with ExitStack() as stack:
        stack.callback(os.umask, umask)
        top.mkdir(parents=True, exist_ok=True)
        folder = os.open(top, _FOLDER if top.lstat().st_uid == 0 else _FOLDER | os.O_NOFOLLOW)
        stack.callback(os.close, folder)
        for name in path.parts[-3:-1]:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            folder = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, folder)
        descriptor = os.open(path.name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
        return os.dup(folder), descriptor


def _remove(name: str, folder: int) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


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
