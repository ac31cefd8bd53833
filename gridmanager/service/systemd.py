"""Tells systemd how the service is doing. Outside systemd it does nothing."""

import os
import socket
import time
from contextlib import suppress

from gridmanager.core.text import printable

# systemd drops a message of over 4096 bytes, and a character takes up to four.
_LONGEST_STATUS = 1000


class Notifier:
    """Make one before starting any child: it takes systemd's variables out of the environment.

    `watchdog_interval` is how often to call `watchdog`, in seconds: half of WatchdogSec, or None if there is none.
    """

    def __init__(self) -> None:
        self._address = _socket_address(os.environ.pop("NOTIFY_SOCKET", ""))
        interval = _watchdog_interval(os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", ""))
        self.watchdog_interval: float | None = interval if self._address else None

    def ready(self) -> None:
        """After start-up, and again after each reload, whether or not it worked."""
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def status(self, text: str) -> None:
        self._send(f"STATUS={printable(text)[:_LONGEST_STATUS]}")

    def watchdog(self) -> None:
        self._send("WATCHDOG=1")

    def _send(self, message: str) -> None:
        if self._address is None:
            return
        # A socket for each message leaves none open for a forked child to inherit.
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL, self._address)


def _socket_address(name: str) -> str | None:
    if name.startswith("@"):
        return "\0" + name[1:]
    return name if name.startswith("/") else None


def _watchdog_interval(microseconds: str, watched_process: str) -> float | None:
    if watched_process not in ("", str(os.getpid())):
        return None
    try:
        seconds = int(microseconds) / 1e6
    except (ValueError, OverflowError):
        return None
    return seconds / 2 if seconds > 0 else None
