"""Which files get a job's event, and the writing of them."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from gridmanager.access_point.condor_account import condor_account
from gridmanager.access_point.eventlog.events import Event, describe, information
from gridmanager.access_point.eventlog.fields import attribute_names, integer, one_line, words
from gridmanager.access_point.eventlog.formats import Job, Style, parse_style, render
from gridmanager.access_point.eventlog.locks import locked
from gridmanager.access_point.eventlog.needs import past_of, path_of
from gridmanager.access_point.eventlog.scan import TooFarError, events_since
from gridmanager.access_point.requests import GLOBAL_LOG, LogEntry, LogFailure
from gridmanager.bindings.ads import Ad, parse_ad, text, value
from gridmanager.bindings.configuration import configured, is_on
from gridmanager.core.plans.changes import Kind
from gridmanager.core.plans.log_state import AWAITS_THE_SCHEDD, SUBMIT, Logged, lacking, may_be_released, state_of
from gridmanager.core.stray_bytes import as_bytes

LOG_MODE = 0o664
GLOBAL_LOG_MODE = 0o644
FINAL_KINDS = (Kind.TERMINATED, Kind.ABORTED)

_LATEST_HOLD = (SUBMIT, Kind.HELD, Kind.RELEASED)
_APPEND = os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


@dataclass
class _Batch:
    """What one call adds to one file."""

    entries: dict[Job, str] = field(default_factory=dict)
    sync: bool = False
    mend: bool = False  # A crash may have left half an event at its end.


class EventLog:
    """Construct it with the service's privileges, and call `write` as the jobs' owner."""

    def __init__(self) -> None:
        # HTCondor lets only the job choose XML or JSON for its log, whatever the default options say.
        default = parse_style(_setting("DEFAULT_USERLOG_FORMAT_OPTIONS"), Style.ISO_DATE) & ~(Style.XML | Style.JSON)
        self._styles = [default | choice for choice in range(4)]
        self._sync = is_on("ENABLE_USERLOG_FSYNC")
        self._lock = is_on("ENABLE_USERLOG_LOCKING")
        self._lock_folder = _lock_folder()
        self._global_path = _setting("EVENT_LOG")
        self._global_style = parse_style(_setting("EVENT_LOG_FORMAT_OPTIONS"), Style(0))
        if is_on("EVENT_LOG_USE_XML"):
            self._global_style = self._global_style & ~Style.JSON | Style.XML
        self._global_attributes = attribute_names(_setting("EVENT_LOG_JOB_AD_INFORMATION_ATTRS"))
        self._global_sync = is_on("EVENT_LOG_FSYNC")
        self._global_lock = is_on("EVENT_LOG_LOCKING")
        _create_global(self._global_path)
        self._global_inode = _inode(self._global_path)
        self._global = _open_global(self._global_path)
        self._global_trouble = "it can't be opened" if self._global is None and self._global_path else None

    def close(self) -> None:
        if self._global is not None:
            os.close(self._global)
            self._global = None

    def write_all(self, entries: Sequence[LogEntry], reach: int | None = None) -> dict[str, LogFailure] | None:
        """Returns None, having written nothing, if the global log has been rotated and this account can't open it.

        `reach` is how many bytes from the end of a log may be searched.
        """
        if not self._follow_global():
            return None
        ads = {entry.job: parse_ad(entry.ad) for entry in entries}
        failures: dict[str, LogFailure] = {}
        found = self._search([entry for entry in entries if entry.local], ads, reach, failures)
        for kind in Kind:
            wanted, only = [], {}
            for entry in entries:
                if entry.job in failures and not failures[entry.job].hopeless:
                    continue  # It will be tried again, and its events must stay in order.
                if entry.local:
                    only[entry.job] = [path for path, kinds in found[entry.job].items() if kind in kinds]
                if only.get(entry.job, kind in entry.kinds):
                    wanted.append(ads[entry.job])
            if wanted:
                failures |= self.write(kind, wanted, only)
        if self._global_trouble:
            failures[GLOBAL_LOG] = LogFailure(one_line(f"{self._global_path}: {self._global_trouble}"))
        return failures

    def _follow_global(self) -> bool:
        if self._global_path and _inode(self._global_path) != self._global_inode:
            if (current := _open_global(self._global_path)) is None:
                return False
            self.close()
            self._global, self._global_inode = current, os.fstat(current).st_ino
        return True

    def _search(
        self, entries: Sequence[LogEntry], ads: Mapping[str, Ad], reach: int | None, failures: dict[str, LogFailure]
    ) -> dict[str, dict[str, set[Kind]]]:
        """For each job, the events that each of its logs lacks. Each file is read once for all of its jobs."""
        readers: dict[str, dict[Job, LogEntry]] = defaultdict(dict)
        for entry in entries:
            ad = ads[entry.job]
            own = filter(None, (path_of(ad, name) for name in ("UserLog", "DAGManNodesLog")))
            for path in (*own, *([GLOBAL_LOG] if self._global is not None else [])):
                readers[path][_job(ad)] = entry
        found: dict[str, dict[str, set[Kind]]] = defaultdict(dict)
        for path, jobs in readers.items():
            try:
                events = self._events(path, jobs, reach)
            except TooFarError as error:
                far = LogFailure(one_line(f"{path} is too long to search"), unsearched=error.size)
                failures |= {entry.job: far for entry in jobs.values()}
                continue
            except OSError as error:
                if path != GLOBAL_LOG and not _is_hopeless(path, error):
                    failures |= {entry.job: _failure(path, error) for entry in jobs.values()}
                events = {}
            for job, entry in jobs.items():
                assert entry.local is not None
                state, past = state_of(events.get(job, ()), entry.copy_age), past_of(ads[entry.job])
                found[entry.job][path] = lacking(state, entry.local, past, entry.kinds, now := time.time())
                if entry.local.schedd_is_logging_hold(now) and not state.held:
                    failures.setdefault(entry.job, LogFailure(AWAITS_THE_SCHEDD))
        return found

    def _events(self, path: str, jobs: Mapping[Job, LogEntry], reach: int | None) -> dict[Job, list[Logged]]:
        firsts = {job: _LATEST_HOLD if entry.recent else (SUBMIT,) for job, entry in jobs.items()}
        events = self._read(path, firsts, reach)
        further = {
            job: (SUBMIT,)
            for job, entry in jobs.items()
            if entry.recent and entry.local and may_be_released(events.get(job, ()), entry.local)
        }
        return events | self._read(path, further, reach) if further else events

    def _read(self, path: str, firsts: Mapping[Job, Collection[int]], reach: int | None) -> dict[Job, list[Logged]]:
        """Nothing, of a log that is not there yet or that the write will find to be no log."""
        if path == GLOBAL_LOG and self._global is not None:
            return events_since(self._global, firsts, reach)
        if not os.path.isabs(path) or "\0" in path:
            return {}
        with suppress(FileNotFoundError, PermissionError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    return events_since(descriptor, firsts, reach)
            finally:
                os.close(descriptor)
        return {}

    def write(self, kind: Kind, ads: Sequence[Ad], only: Mapping[str, Collection[str]] = {}) -> dict[str, LogFailure]:
        """Logs one event for each job, and returns the reason for each whose own log or node log failed.

        For a job in `only`, a search has shown which files lack the event.
        """
        moment = time.time()
        batches: defaultdict[str, _Batch] = defaultdict(_Batch)
        global_batch = _Batch(sync=self._global_sync)
        failures: dict[Job, LogFailure] = {}
        for ad in ads:
            job = _job(ad)
            if min(job) < 0:
                failures[job] = LogFailure("the job ad has no ClusterId or no ProcId", hopeless=True)
                continue
            paths = only.get(f"{job[0]}.{job[1]}")
            logs = [log for log in self._logs(kind, ad) if paths is None or log[0] in paths]
            if not logs and self._global is None:
                continue
            event = describe(kind, ad)
            for path, style, attributes, sync in logs:
                batches[path].entries.setdefault(job, _entry(event, ad, job, moment, style, attributes))
                batches[path].sync |= sync and kind in FINAL_KINDS
                batches[path].mend |= paths is not None
            # The schedd logs a removal as it drops the job, and by then this is the only log that it knows of.
            is_ours = kind is not Kind.ABORTED or value(ad, "LeaveJobInQueue") is True
            if self._global is not None and is_ours and (paths is None or GLOBAL_LOG in paths):
                global_batch.entries[job] = _entry(event, ad, job, moment, self._global_style, self._global_attributes)
                global_batch.mend |= paths is not None
        for path, batch in batches.items():
            try:
                self._write_own(path, batch)
            except (OSError, ValueError) as error:
                failure = _failure(path, error)
                for job in batch.entries:
                    if job not in failures or failures[job].hopeless:
                        failures[job] = failure
        for job, failure in failures.items():
            if not failure.hopeless:  # It will be tried again.
                global_batch.entries.pop(job, None)
        self._write_global(global_batch)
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

    def _write_own(self, path: str, batch: _Batch) -> None:
        if not os.path.isabs(path):
            raise ValueError("the path is relative, and the job has no absolute Iwd")
        descriptor = os.open(path, _APPEND | os.O_CREAT | (os.O_RDWR if batch.mend else os.O_WRONLY), LOG_MODE)
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                with locked(descriptor, path, self._lock_folder) if self._lock else nullcontext():
                    _append(descriptor, batch)
            elif stat.S_ISCHR(status.st_mode):
                _append(descriptor, _Batch(batch.entries))
            else:
                raise ValueError("it is not a regular file")
        finally:
            os.close(descriptor)

    def _write_global(self, batch: _Batch) -> None:
        """As in HTCondor, trouble with the global log is never a job's trouble."""
        if self._global is None or not batch.entries:
            return
        lock = locked(self._global, self._global_path, self._lock_folder) if self._global_lock else nullcontext()
        try:
            with lock:
                _append(self._global, batch)
        except (OSError, ValueError) as error:
            self._global_trouble = getattr(error, "strerror", None) or str(error)
        else:
            self._global_trouble = None


def _job(ad: Ad) -> Job:
    return integer(ad, "ClusterId", -1), integer(ad, "ProcId", -1)


def _failure(path: str, error: Exception) -> LogFailure:
    reason = f"cannot write the job event log {path}: {getattr(error, 'strerror', None) or error}"
    return LogFailure(one_line(reason), _is_hopeless(path, error))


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


def _lock_folder() -> str | None:
    if not is_on("CREATE_LOCKS_ON_LOCAL_DISK"):
        return None
    temporary = _setting("TMP_DIR") or _setting("TEMP_DIR") or "/tmp"
    return _setting("LOCAL_DISK_LOCK_DIR") or os.path.join(temporary, "condorLocks")


def _create_global(path: str) -> None:
    """If it has been deleted. It must belong to HTCondor's account, or the schedd could not write to it."""
    user, group = os.geteuid(), os.getegid()
    if not path or _inode(path) is not None or (account := condor_account()) is None:
        return
    try:
        with suppress(OSError):
            os.setegid(account.pw_gid)
            os.seteuid(account.pw_uid)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, GLOBAL_LOG_MODE))
    finally:
        os.seteuid(user)
        os.setegid(group)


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


def _append(descriptor: int, batch: _Batch) -> None:
    data = as_bytes("".join(batch.entries.values()))
    if batch.mend and data[:1].isdigit():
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
