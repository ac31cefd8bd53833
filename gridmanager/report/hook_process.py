"""One run of a hook's command. It blocks, so it belongs on a thread."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

STDERR_BYTES = 500  # The end of it, where programs say what went wrong.
CHECK_EVERY = 0.02  # Seconds between looks at the process.
REAP_PATIENCE = 1.0
# A hook must not speak to systemd in the service's name.
PRIVATE_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")


class Failure(NamedTuple):
    reason: str
    stderr: str = ""


def run(command: Sequence[str], lines: Iterable[bytes], timeout: float, stop: threading.Event) -> Failure | None:
    """Runs the command with the lines on its stdin, until it is done, `timeout` seconds pass or `stop` is set."""
    try:
        process = _start(command, lines)
    except (OSError, ValueError) as error:
        return Failure(f"could not be started: {error}")
    assert process.stderr is not None
    with process.stderr:
        finished, said = _watch(process.pid, process.stderr, time.monotonic() + timeout, stop)
    if not finished:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(REAP_PATIENCE)
    stderr = said.decode(errors="replace").strip()
    if not finished:
        return Failure("was cut off at shutdown" if stop.is_set() else f"was cut off after {timeout:g}s", stderr)
    if process.returncode < 0:
        return Failure(f"was killed by signal {-process.returncode}", stderr)
    return Failure(f"exited with status {process.returncode}", stderr) if process.returncode else None


def _start(command: Sequence[str], lines: Iterable[bytes]) -> subprocess.Popen[bytes]:
    # Unlike a pipe, a file in memory needs no reader, and unlike a temporary file, no room on a disk.
    with open(os.memfd_create("events"), "w+b") as stdin:
        stdin.writelines(line + b"\n" for line in lines)
        stdin.seek(0)
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name not in PRIVATE_VARIABLES},
            start_new_session=True,
        )


def _watch(pid: int, stderr: IO[bytes], deadline: float, stop: threading.Event) -> tuple[bool, bytes]:
    """Whether the process exited and its stderr was closed in time, and the end of that stderr."""
    poller = select.poll()
    poller.register(stderr, select.POLLIN)
    said = b""
    while time.monotonic() < deadline and not stop.is_set():
        if not poller.poll(CHECK_EVERY * 1000):
            continue
        if chunk := os.read(stderr.fileno(), 1 << 16):
            said = (said + chunk)[-STDERR_BYTES:]
        # Left unreaped, its id can't pass to another process group before we are done with it.
        elif os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return True, said
        else:
            stop.wait(CHECK_EVERY)
    return False, said
