"""Sends a request's header and the start of its body in one TLS record, so that a site gets both or neither.

A-REX takes an upload that breaks off right after its header for a complete, empty file, and starts the job with it.
ADL can't state a file's size, and a further input to go last would cost a request for every job.
"""

import contextlib
import ssl
from typing import Any


class WholeRecordSocket(ssl.SSLSocket):
    """Keeps every other write back until the next, or until a read. So a request's first write never goes early."""

    _kept = b""

    def send(self, data: Any, flags: int = 0) -> int:
        if self._kept:
            self._flush(data)
        else:
            self._kept = bytes(data)
        return len(data)

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        with contextlib.suppress(OSError):  # The site may have hung up after a refusal, which is still to be read.
            self._flush(b"")
        return super().recv(buflen, flags)

    def _flush(self, more: bytes) -> None:
        rest, self._kept = memoryview(self._kept + more), b""
        while rest:
            rest = rest[super().send(rest) :]
