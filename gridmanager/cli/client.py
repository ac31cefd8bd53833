"""The commands' end of the control socket."""

import errno
import os
import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from gridmanager.service.api.peer import peer_uid
from gridmanager.service.api.protocol import Command, Exit, RefusalError, socket_path
from gridmanager.settings.schema import Settings

READ_TIMEOUT = 150.0  # Seconds. Longer than the daemon's own deadline for a scan of the local history.


class NoDaemonError(RefusalError):
    def __init__(self, cause: str, advice: str | None = None) -> None:
        super().__init__(Exit.UNKNOWN, f"{cause}. {advice}" if advice else cause)
        self.cause = cause


def _connect(settings: Settings, timeout: float | None, trusted_only: bool = False) -> socket.socket:
    """A daemon is root's, this account's or, unless `trusted_only`, that of its folder's owner."""
    problems = []
    for folder in settings.state_folders():
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(timeout)
        try:
            with socket_path(folder) as path:
                connection.connect(path)
                owner = 0 if trusted_only else os.stat(os.path.dirname(path)).st_uid
            if (uid := peer_uid(connection)) not in (0, os.geteuid(), owner):
                raise PermissionError(errno.EPERM, f"uid {uid} listens there, and the folder is not that account's")
        except OSError as error:
            connection.close()
            problems.append(f"{folder}: {error.strerror or 'timed out'}")
        else:
            return connection
    advice = "Start it with systemctl or `gridmanager run`, or use `gridmanager audit`, which needs none."
    raise NoDaemonError(f"no daemon answers ({'; '.join(problems)})", advice)


def lines(
    settings: Settings, command: Command, timeout: float | None = READ_TIMEOUT, trusted_only: bool = False
) -> Iterator[bytes]:
    """The daemon's lines, of which the last is the reply."""
    with _connect(settings, timeout, trusted_only) as connection, connection.makefile("rb", 2**18) as replies:
        try:
            try:
                connection.sendall(msgspec.json.encode(command) + b"\n")
            except UnicodeEncodeError:
                raise RefusalError(Exit.USAGE, "an argument is not valid text") from None
            except (BrokenPipeError, ConnectionResetError):
                pass  # It has refused the request already, and its reply says why.
            while (line := replies.readline()).endswith(b"\n"):
                if line.startswith(b'{"error"'):
                    refusal = msgspec.json.decode(line)
                    raise RefusalError(Exit(refusal["status"]), refusal["error"])
                yield line
                if is_reply(line):
                    return
        except TimeoutError:
            raise NoDaemonError(f"the daemon gave no answer in {timeout:g} s") from None
        except OSError:
            pass
    raise NoDaemonError("the daemon went away before it had answered")


def is_reply(line: bytes) -> bool:
    return line.startswith(b'{"result"')


def ask_for_text(
    settings: Settings, command: Command, timeout: float | None = READ_TIMEOUT, trusted_only: bool = False
) -> bytes:
    """The result as the JSON that the daemon wrote."""
    (reply,) = lines(settings, command, timeout, trusted_only)
    return bytes(msgspec.json.decode(reply, type=dict[str, msgspec.Raw])["result"])


def ask(settings: Settings, command: Command, timeout: float | None = READ_TIMEOUT, trusted_only: bool = False) -> Any:
    return msgspec.json.decode(ask_for_text(settings, command, timeout, trusted_only))
