"""The log: one line per event, as text or JSON, to stderr or a file."""

import errno
import json
import math
import os
import re
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gridmanager.core import stray_bytes
from gridmanager.core.events import Event, Field, Level
from gridmanager.core.text import iso, printable
from gridmanager.report.log_summary import Summary, SummaryWhenThick

SUMMARY_INTERVAL = 10.0  # Seconds for which events gather.
FILE_MODE = 0o640  # What a hook writes as it fails may hold its secrets.
_STDERR = 2
_PRIORITIES: dict[Level, int] = {"error": 3, "warning": 4, "info": 6, "debug": 7}
# The journal splits a line at 48 KiB, and would take the rest for an entry of its own.
_LONGEST_JOURNAL_LINE = 40_000
_BARE_VALUE = re.compile(r"""[^\s"'=\\]+""")
_LOOKS_LIKE_A_FIELD = re.compile(r"(?<=\w)=")


def as_json(event: Event) -> dict[str, Field]:
    """`time`, `level`, `event`, `message` and then the event's fields, in a form that any JSON library can write."""
    record: dict[str, Field] = {
        "time": iso(event.time),
        "level": event.level,
        "event": event.name,
        "message": _json_value(event.message),
    }
    for name, value in event.fields.items():
        record.setdefault(name, _json_value(value))
    return record


def _json_value(value: Field) -> Field:
    if isinstance(value, str) and not value.isascii():
        return stray_bytes.shown(value).encode(errors="backslashreplace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _as_text(event: Event) -> str:
    """The line, less its time. Messages quote jobs and sites, so a `key=` in one must not pass for a field."""
    message = _LOOKS_LIKE_A_FIELD.sub(r"\\=", printable(event.message))
    fields = "".join(f" {name}={_text_value(value)}" for name, value in event.fields.items())
    return f"{event.level} {event.name} {message}{fields}"


def _text_value(value: Field) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str):
        return str(round(value, 3))
    if value != "null" and value.isprintable() and _BARE_VALUE.fullmatch(value):
        return value
    return '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def stderr_is_journal() -> bool:
    """The variable alone proves nothing: it is inherited by programs whose stderr goes elsewhere."""
    try:
        status = os.fstat(_STDERR)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


class _File:
    """A file that is appended to, and opened again when its name leads elsewhere."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._open()

    def _open(self) -> None:
        # Without O_NONBLOCK, a named pipe that nobody reads would hang the daemon.
        flags, folder = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, os.stat(self.path.parent)
        # In a folder such as /var/log/condor, another account could put a link to any file in the log's place.
        wary = os.geteuid() == 0 and bool(folder.st_uid or folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
        descriptor = os.open(self.path, flags | os.O_NOFOLLOW if wary else flags, FILE_MODE)
        status = os.fstat(descriptor)
        if wary and (status.st_nlink > 1 or status.st_uid not in (0, folder.st_uid)):
            os.close(descriptor)
            raise OSError(errno.EPERM, "another account has put a file of its choice there")
        self._descriptor, self._status = descriptor, status

    def descriptor(self) -> int:
        with suppress(OSError):
            if os.path.samestat(os.stat(self.path), self._status):
                return self._descriptor
        previous = self._descriptor
        # If a new file can't be made, the moved one is still better than none.
        with suppress(OSError):
            self._open()
            os.close(previous)
        return self._descriptor

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)


class Log:
    """Starts as text on stderr at level info. Lines are not buffered, and any thread may write."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._file: _File | None = None
        self._failing = False
        self._line_cut_short = False
        self._summary: Summary | None = None
        self._timer: threading.Timer | None = None
        self.configure("info", "text", None)

    def configure(
        self,
        level: Level,
        format: Literal["text", "json"],
        file: Path | None,
        jobs: Literal["auto", "each", "summary"] = "each",
    ) -> None:
        """Raises OSError, having changed nothing, if the file can't be opened."""
        priority = _PRIORITIES[level]
        opened = None if file is None else _File(file)
        with self._lock:
            self.close()
            self._file, self._priority, self._format = opened, priority, format
            self._journal, self._summary = stderr_is_journal(), Summary() if jobs == "summary" else None
            if jobs == "auto" and format == "text" and level != "debug":
                self._summary = SummaryWhenThick()

    def write(self, event: Event) -> None:
        """Never raises because of the destination: a line that can't be written is lost."""
        if _PRIORITIES[event.level] > self._priority:
            return
        with self._lock:
            if event.name == "stopped":
                self._write_summary()
            if not (self._summary and self._summary.offer(event)):
                self._write(event)
            self._start_interval()

    def close(self) -> None:
        """Later events go to stderr."""
        with self._lock:
            self._write_summary()
            if self._file is not None:
                self._file.close()
                self._file = None

    def _start_interval(self) -> None:
        if self._timer is None and self._summary and not self._summary.is_idle:
            self._timer = threading.Timer(SUMMARY_INTERVAL, self._end_interval)
            self._timer.daemon = True
            self._timer.start()

    def _end_interval(self) -> None:
        with self._lock:
            self._write_summary()
            self._start_interval()

    def _write_summary(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        for event in self._summary.take(time.time()) if self._summary else ():
            self._write(event)

    def _write(self, event: Event) -> None:
        try:
            self._send(self._line(event))
        except OSError as error:
            self._report_failure(error)
        else:
            self._failing = False

    def _line(self, event: Event) -> bytes:
        to_journal = self._journal and self._file is None
        if self._format == "json":
            line = json.dumps(as_json(event))
        else:
            line = _as_text(event) if to_journal else f"{iso(event.time)} {_as_text(event)}"
        if to_journal:
            return f"<{_PRIORITIES[event.level]}>{line}".encode()[:_LONGEST_JOURNAL_LINE] + b"\n"
        return line.encode() + b"\n"

    def _send(self, line: bytes) -> None:
        descriptor = _STDERR if self._file is None else self._file.descriptor()
        rest = b"\n" + line if self._line_cut_short else line
        while rest:
            rest = rest[os.write(descriptor, rest) :]
            self._line_cut_short = bool(rest)

    def _report_failure(self, error: OSError) -> None:
        if self._file is not None and not self._failing:
            prefix = f"<{_PRIORITIES['error']}>" if self._journal else ""
            notice = printable(f"{prefix}gridmanager: can't write to {self._file.path}: {error.strerror}")
            with suppress(OSError):
                os.write(_STDERR, f"{notice}; log lines are lost until that is mended\n".encode())
        self._failing = True
