"""Starts processes so that none of them, and none of their descendants, can outlive the sandbox."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gridmanager_sandbox import reaper
from gridmanager_sandbox.host import wait_for
from gridmanager_sandbox.install import SandboxError


class Keeper:
    """`close` kills all that was started here.

    With a `sandbox` folder, so does the death of this process, and the folder is then removed.
    """

    def __init__(self, sandbox: Path | None) -> None:
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._requests, self._replies, self._collect = self.start_reaper(sandbox)

    @staticmethod
    def start_reaper(sandbox: Path | None) -> tuple[IO[bytes], IO[bytes], Callable[[], object]]:
        """Returns its stdin, its stdout, and what collects it once it has closed that."""
        process = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(os.getpid()), sandbox or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if sandbox else subprocess.DEVNULL,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        return process.stdin, process.stdout, process.wait

    def spawn(
        self, command: Sequence[str | Path], env: Mapping[str, str], cwd: Path, stdout: Path, stderr: Path
    ) -> "Process":
        pid = self.ask("spawn", command=list(command), env=dict(env), cwd=cwd, stdout=stdout, stderr=stderr)
        return Process(self, pid, stdout, stderr)

    def ask(self, method: str, **arguments: object) -> Any:
        with self._lock, contextlib.suppress(BrokenPipeError):
            if self._replies.closed:
                raise SandboxError("this part of the sandbox has been stopped")
            request = {"id": next(self._ids), "method": method, "arguments": arguments}
            self._requests.write(json.dumps(request, default=str).encode() + b"\n")
            self._requests.flush()
            for line in self._replies:
                reply = json.loads(line)
                if reply["id"] != request["id"]:  # Ctrl-C interrupted the request that this answers.
                    continue
                if "error" in reply:
                    raise SandboxError(reply["error"])
                return reply["result"]
        raise SandboxError("the sandbox's reaper process has died")

    def close(self) -> None:
        with self._lock:
            if not self._replies.closed:
                with contextlib.suppress(BrokenPipeError, ValueError), self._requests:  # Ctrl-C may have cut one short.
                    self._requests.write(b"\n")
                self._replies.read()
                self._replies.close()
                self._collect()


@dataclass(frozen=True)
class Process:
    """`stdout` and `stderr` are the files that its output is appended to."""

    keeper: Keeper
    pid: int
    stdout: Path
    stderr: Path

    def poll(self) -> int | None:
        """The exit status as `subprocess` gives it, or None while it lives."""
        status: int | None = self.keeper.ask("poll", pid=self.pid)
        return status

    def send_signal(self, number: int) -> None:
        self.keeper.ask("signal", pid=self.pid, number=number)

    def wait(self, timeout: float = 60) -> int:
        wait_for(lambda: self.poll() is not None, f"process {self.pid} to end", timeout)
        return self.poll() or 0

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.wait()
