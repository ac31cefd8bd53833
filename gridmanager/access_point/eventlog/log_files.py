"""Which files get a job's event, and the writing of them."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from gridmanager.access_point.eventlog.events import Event, describe, information
from gridmanager.access_point.eventlog.fields import attribute_names, integer, one_line, words
from gridmanager.access_point.eventlog.formats import Job, Style, parse_style, render
from gridmanager.access_point.eventlog.locks import locked
from gridmanager.access_point.eventlog.needs import path_of
from gridmanager.access_point.eventlog.scan import already_logged
from gridmanager.access_point.requests import GLOBAL_LOG, LogEntry, LogFailure
from gridmanager.bindings.ads import Ad, parse_ad, text, value
from gridmanager.bindings.configuration import configured
from gridmanager.core.plans.changes import OWED, Kind
from gridmanager.core.stray_bytes import as_bytes

LOG_MODE = 0o664
FINAL_KINDS = (Kind.TERMINATED, Kind.ABORTED)

_APPEND = os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


@dataclass
class _Batch:
    """What one call adds to one file."""

    entries: dict[Job, str] = field(default_factory=dict)
    sync: bool = False


class EventLog:
    """Construct it with the service's privileges, and call `write` as the jobs' owner."""

    def __init__(self) -> None:
        # HTCondor lets only the job choose XML or JSON for its log, whatever the default options say.
        default = parse_style(_setting("DEFAULT_USERLOG_FORMAT_OPTIONS"), Style.ISO_DATE) & ~(Style.XML | Style.JSON)
        self._styles = [default | choice for choice in range(4)]
        self._sync = _enabled("ENABLE_USERLOG_FSYNC")
        self._lock = _enabled("ENABLE_USERLOG_LOCKING")
        self._lock_folder = _lock_folder()
        self._global_path = _setting("EVENT_LOG")
        self._global_style = parse_style(_setting("EVENT_LOG_FORMAT_OPTIONS"), Style(0))
        if _enabled("EVENT_LOG_USE_XML"):
            self._global_style = self._global_style & ~Style.JSON | Style.XML
        self._global_attributes = attribute_names(_setting("EVENT_LOG_JOB_AD_INFORMATION_ATTRS"))
        self._global_sync = _enabled("EVENT_LOG_FSYNC")
        self._global_lock = _enabled("EVENT_LOG_LOCKING")
        self._global_inode = _inode(self._global_path)
        self._global = _open_global(self._global_path)
        self._global_trouble = "it can't be opened" if self._global is None and self._global_inode else None

    def close(self) -> None:
        if self._global is not None:
            os.close(self._global)
            self._global = None

    def write_all(self, entries: Sequence[LogEntry]) -> dict[str, LogFailure] | None:
        """Returns None, having written nothing, if the global log has been rotated and this account can't open it."""
        if not self._follow_global():
            return None
        failures: dict[str, LogFailure] = {}
        ads = {entry.job: parse_ad(entry.ad) for entry in entries}
        for place in range(max((len(entry.kinds) for entry in entries), default=0)):
            groups: dict[tuple[Kind, bool], list[Ad]] = defaultdict(list)
            for entry in entries:
                for kind in entry.kinds[place : place + 1]:
                    groups[kind, kind in entry.once].append(ads[entry.job])
            for (kind, once), some in groups.items():
                failures |= self.write(kind, some, once)
        if self._global_trouble:
            failures[GLOBAL_LOG] = LogFailure(one_line(f"{self._global_path}: {self._global_trouble}"))
        return failures

    def _follow_global(self) -> bool:
        if self._global_path and _inode(self._global_path) not in (None, self._global_inode):
            if (current := _open_global(self._global_path)) is None:
                return False
            self.close()
            self._global, self._global_inode = current, os.fstat(current).st_ino
        return True

    def write(self, kind: Kind, ads: Sequence[Ad], once: bool = False) -> dict[str, LogFailure]:
        """Logs one event for each job, and returns the reason for each whose own log or node log failed.

        With `once`, a file that has had this kind of event since the job was submitted doesn't get another, and
        the end of an outage goes only to a file in which one is open.
        """
        moment = time.time()
        batches: defaultdict[str, _Batch] = defaultdict(_Batch)
        global_batch = _Batch(sync=self._global_sync)
        failures: dict[Job, LogFailure] = {}
        for ad in ads:
            job = (integer(ad, "ClusterId", -1), integer(ad, "ProcId", -1))
            if min(job) < 0:
                failures[job] = LogFailure("the job ad has no ClusterId or no ProcId", hopeless=True)
                continue
            logs = list(self._logs(kind, ad))
            if not logs and self._global is None:
                continue
            event = describe(kind, ad)
            for path, style, attributes, sync in logs:
                batches[path].entries.setdefault(job, _entry(event, ad, job, moment, style, attributes))
                batches[path].sync |= sync and kind in FINAL_KINDS
            # The schedd logs a removal as it drops the job, and by then this is the only log that it knows of.
            if self._global is not None and (kind is not Kind.ABORTED or value(ad, "LeaveJobInQueue") is True):
                global_batch.entries[job] = _entry(event, ad, job, moment, self._global_style, self._global_attributes)
        for path, batch in batches.items():
            try:
                self._write_own(path, kind, batch, once)
            except (OSError, ValueError) as error:
                reason = one_line(f"cannot write the job event log {path}: {getattr(error, 'strerror', None) or error}")
                hopeless = _is_hopeless(path, error)
                for job in batch.entries:
                    if job not in failures or failures[job].hopeless:
                        failures[job] = LogFailure(reason, hopeless)
        for job, failure in failures.items():
            if kind in OWED.values() and not failure.hopeless:  # It will be tried again.
                global_batch.entries.pop(job, None)
        self._write_global(kind, global_batch, once)
        return {f"{cluster}.{proc}": reason for (cluster, proc), reason in failures.items()}

    def _logs(self, kind: Kind, ad: Ad) -> Iterator[tuple[str, Style, Sequence[str], bool]]:
        """The path, style and extra attributes of each log that wants the event, and whether to sync it."""
        choice = integer(ad, "UserLogUseXML") % len(self._styles)  # condor_submit writes `true` for XML.
        if path := path_of(ad, "UserLog"):
            yield path, self._styles[choice], attribute_names(text(ad, "JobAdInformationAttrs")), self._sync
        # DAGMan recovers from its node log, so HTCondor syncs that one whatever the settings say.
        if path := path_of(ad, "DAGManNodesLog"):
            mask = words(text(ad, "DAGManNodesMask"))
            if not mask:
                yield path, self._styles[choice], attribute_names(text(ad, "JobAdInformationAttrs")), True
            elif str(int(kind)) in [word.lstrip("0") for word in mask]:
                yield path, self._styles[choice] & ~Style.XML, (), True

    def _write_own(self, path: str, kind: Kind, batch: _Batch, once: bool) -> None:
        if not os.path.isabs(path):
            raise ValueError("the path is relative, and the job has no absolute Iwd")
        descriptor = os.open(path, _APPEND | os.O_CREAT | (os.O_RDWR if once else os.O_WRONLY), LOG_MODE)
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                with locked(descriptor, path, self._lock_folder) if self._lock else nullcontext():
                    _append(descriptor, kind, batch, once)
            elif stat.S_ISCHR(status.st_mode):
                _append(descriptor, kind, _Batch(batch.entries), once=False)
            else:
                raise ValueError("it is not a regular file")
        finally:
            os.close(descriptor)

    def _write_global(self, kind: Kind, batch: _Batch, once: bool) -> None:
        """As in HTCondor, trouble with the global log is never a job's trouble."""
        if self._global is None or not batch.entries:
            return
        lock = locked(self._global, self._global_path, self._lock_folder) if self._global_lock else nullcontext()
        try:
            with lock:
                _append(self._global, kind, batch, once)
        except (OSError, ValueError) as error:
            self._global_trouble = getattr(error, "strerror", None) or str(error)
        else:
            self._global_trouble = None


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None


def _is_hopeless(path: str, error: Exception) -> bool:
    """What is there is no log, or nothing is and nothing can be made."""
    if not os.path.isabs(path) or "\0" in path:
        return True
    try:
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFCHR)
    except (FileNotFoundError, NotADirectoryError):
        return isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
    except OSError:
        return False


def _setting(name: str) -> str:
    return str(configured(name, ""))


def _enabled(name: str) -> bool:
    return _setting(name).lower() in ("true", "1")


def _lock_folder() -> str | None:
    if not _enabled("CREATE_LOCKS_ON_LOCAL_DISK"):
        return None
    temporary = _setting("TMP_DIR") or _setting("TEMP_DIR") or "/tmp"
    return _setting("LOCAL_DISK_LOCK_DIR") or os.path.join(temporary, "condorLocks")


def _open_global(path: str) -> int | None:
    """The file is the condor account's, so a link in its place must not lead root's writes elsewhere."""
    try:
        descriptor = os.open(path, _APPEND | os.O_RDWR | os.O_NOFOLLOW)
    except OSError:
        return None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        return descriptor
    os.close(descriptor)
    return None


def _entry(event: Event, ad: Ad, job: Job, moment: float, style: Style, attributes: Sequence[str]) -> str:
    entry = render(event, job, moment, style)
    return entry + render(information(event, ad, attributes), job, moment, style) if attributes else entry


def _append(descriptor: int, kind: Kind, batch: _Batch, once: bool) -> None:
    logged = already_logged(descriptor, kind, batch.entries) if once else set()
    data = as_bytes("".join([entry for job, entry in batch.entries.items() if job not in logged]))
    if once and data[:1].isdigit():
        data = _missing_end(descriptor) + data
    if data and (written := os.write(descriptor, data)) < len(data):
        _take_back(descriptor, written)
        raise ValueError("the disk is full, or a quota or file size limit was reached")
    if batch.sync:
        os.fdatasync(descriptor)


def _missing_end(descriptor: int) -> bytes:
    """Ends a text event that a crash cut short, which would otherwise swallow the next one."""
    tail = os.pread(descriptor, 5, max(0, os.fstat(descriptor).st_size - 5))
    if tail in (b"", b"\n...\n"):
        return b""
    return b"...\n" if tail.endswith(b"\n") else b"\n...\n"


def _take_back(descriptor: int, written: int) -> None:
    """Half an event would stop the log's readers. It has to stay if someone else has appended since."""
    end = os.lseek(descriptor, 0, os.SEEK_CUR)
    if os.fstat(descriptor).st_size == end:
        os.ftruncate(descriptor, end - written)
