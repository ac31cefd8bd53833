"""What a sandbox takes from its host: accounts, ports, files and time."""

import os
import pwd
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gridmanager_sandbox.install import SandboxError

T = TypeVar("T")
LOOPBACK = "127.0.0.1"


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        if time.monotonic() > deadline:
            raise SandboxError(f"gave up after {timeout:g} s waiting for {what}")
        # A condition that runs a tool is asked less often, as it takes the processor from what it waits for.
        pause = min(pause * 1.5, max(0.1, 10 * (time.monotonic() - asked)), 0.6)
        time.sleep(pause)


def reserve_port() -> socket.socket:
    """While this socket is open the kernel gives its port to nobody, yet a server that asks for it can listen."""
    holder = socket.socket()
    holder.bind((LOOPBACK, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def current_user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def owners() -> list[str]:
    """Accounts that can submit. A schedd takes no jobs from root."""
    return ["nobody", "games", "man"] if os.geteuid() == 0 else [current_user()]


def daemon_user() -> str:
    return "daemon" if os.geteuid() == 0 else current_user()


def make_folder(path: Path, owner: str | None = None, mode: int = 0o755) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)
    if owner:
        account = pwd.getpwnam(owner)
        os.chown(path, account.pw_uid, account.pw_gid if os.geteuid() == 0 else -1)
    return path


def write_public(path: Path, text: str) -> None:
    """Replaces a file in one step, as a daemon may be reading it."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text, errors="surrogateescape")
    draft.chmod(0o644)
    draft.replace(path)


def write_program(path: Path, commands: str) -> None:
    write_public(path, f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)


def write_secret(path: Path, content: bytes, owner: str) -> Path:
    """Writes in place, as the tools that rotate credentials do."""
    account = pwd.getpwnam(owner)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        os.fchown(file.fileno(), account.pw_uid, account.pw_gid if os.geteuid() == 0 else -1)
        file.write(content)
    return path


def tail(path: Path, lines: int = 30) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1000 * lines))
        return "\n".join(file.read().decode(errors="backslashreplace").splitlines()[-lines:])


class LogReader:
    """Hands out each whole line of a growing file once, and starts again when the file is rotated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode = 0
        self._offset = 0

    def new_lines(self) -> list[str]:
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return []
        with file:
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._inode, self._offset = status.st_ino, 0
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        return [line.decode(errors="backslashreplace") for line in lines]
