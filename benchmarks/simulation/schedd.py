"""The local schedd. `Connection` stands where the bindings' `Schedd` does, so constraints are really evaluated."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import classad2
import htcondor2

from benchmarks.chaos.event_order import called_for
from benchmarks.chaos.evidence import ABORTED_EVENT, COMPLETED, HELD, IDLE, REMOVED, RUNNING, Move
from benchmarks.simulation.plan import ACCESS_POINT, SERVICE
from benchmarks.simulation.timeline import Script
from benchmarks.simulation.world import Blocked, Daemon, TimedRecord, World
from gridmanager.core.jobs import CLAIM

NAME = "access.example"
DROPS_AFTER = 1.0  # Seconds for which a job that is free to leave stays.
POLICY_INTERVAL = 10  # Its PERIODIC_EXPR_INTERVAL.
LONG_TEXT, MOST_LONG_TEXTS = 40_000, 5  # A child's memory, scaled down: a reply with more of these doesn't fit.
HELD_EVENT, RELEASED_EVENT = 12, 13

expression = lru_cache(maxsize=2048)(classad2.ExprTree)
_UNDEFINED = expression("undefined")
_CLAIM = expression(CLAIM)  # Only as it logs a hold does the schedd find anything but "External" in this.
_CLUSTERS = re.compile(r"\(ClusterId (?:== (\d+)|>= (\d+)(?: && ClusterId <= (\d+))?) &&")  # How a list of ids begins.


@lru_cache(maxsize=2048)
def _parsed(text: str) -> Any:
    """Edits are in the old syntax."""
    if text == CLAIM:
        return _CLAIM
    if text.startswith('"'):
        return text[1:-1].replace('\\"', '"')
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text, expression(text))


@lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    return {name.lower(): name for name in names}


class QueuedJob:
    """`values` has what `ad` has, by names in lower case, since a projection is far cheaper to make from that."""

    def __init__(self, record: TimedRecord, values: dict[str, Any]) -> None:
        self.record, self.cluster = record, values["ClusterId"]
        self.ad = classad2.ClassAd(values)
        self.values = {name.lower(): each for name, each in values.items()}
        self.refuses_edits = False
        self.stored_copy: str | None = None  # The last that the queue has durably named at its present site.

    def get(self, name: str) -> Any:
        found = self.values.get(name.lower())
        if name == "Managed" and type(found) is classad2.ExprTree and found is not _CLAIM:
            return self.ad.eval(name)
        return None if found is _UNDEFINED else "External" if found is _CLAIM else found

    def written(self, name: str) -> Any:
        found = self.values.get(name.lower())
        return None if found is _UNDEFINED else found

    def put(self, name: str, value: Any) -> None:
        self.ad[name] = self.values[name.lower()] = _UNDEFINED if value is None else value

    def projected(self, names: tuple[str, ...]) -> Any:
        """A schedd adds whatever the attributes refer to."""
        if not names:
            return classad2.ClassAd(repr(self.ad))
        wanted, values = _spellings(names), self.values
        found = {wanted[name]: each for name, each in values.items() if name in wanted}
        for each in [
            each
            for each in found.values()
            if type(each) is classad2.ExprTree and each is not _UNDEFINED and each is not _CLAIM
        ]:
            referred = (name for name in _words(each) if name.lower() in values and name.lower() not in wanted)
            found |= {name: values[name.lower()] for name in referred}
        return classad2.ClassAd(found)


def _words(tree: Any) -> list[str]:
    with contextlib.suppress(UnicodeDecodeError):
        return re.findall(r"[A-Za-z]\w*", str(tree))
    return []


class Schedd(Daemon):
    """Its job queue log is a real file, with only the service's values. A kill undoes writes that were not synced."""

    def __init__(self, world: World, spool: Path) -> None:
        super().__init__()
        self._world, self.journal = world, spool / "job_queue.log"
        self.jobs: dict[str, QueuedJob] = {}
        self._clusters = self.changes = 0
        self._unsynced: list[tuple[QueuedJob, str, Any, Any]] = []  # With the old value and the new.
        self._begin_journal()

    @property
    def address(self) -> str:
        return f"<127.0.0.1:{self.lives}>"

    def _begin_journal(self) -> None:
        self.journal.unlink(missing_ok=True)
        self._file = os.open(self.journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._append(f"107 {self.lives:08}")

    def _append(self, line: str) -> None:
        self.changes += 1
        os.write(self._file, f"{line}\n".encode())

    def close(self) -> None:
        os.close(self._file)

    def kill(self, seconds: float) -> Script:
        while self._unsynced:
            job, name, old, _ = self._unsynced.pop()
            job.put(name, old)
        yield from super().kill(seconds)
        self.close()
        self._begin_journal()
        for job in list(self.jobs.values()):
            if job.get("JobStatus") == RUNNING and job.get("Managed") != "External":
                job.put("JobStatus", IDLE)
            self._tidy(job)

    def answering(self) -> Script:
        while not self.up or self.frozen:
            yield 0.5

    def reach(self, address: str | None = None, *places: str) -> None:
        """One step of a child's call."""
        child = self._world.child
        if self.frozen and not child.steps:
            raise Blocked(self.frozen)
        child.steps += 1
        self._world.pass_by(*places)
        if not self.up or address not in (None, self.address):
            raise htcondor2.HTCondorException("CEDAR:6001")

    def write(self, job: QueuedJob, name: str, value: Any, text: str = "") -> None:
        if name == "JobStatus" and value != (last := job.get(name)):
            self.write(job, "LastJobStatus", last, str(last))
        self._unsynced.append((job, name, job.written(name), value))
        job.put(name, value)
        self._append(f"103 {job.record.id} {name} {text}")
        if name == "HoldReasonCode" and value is not None:
            self.write(job, "NumHolds", (job.get("NumHolds") or 0) + 1)
        if name in ("JobStatus", "Managed", "GridJobId") and job.get("JobStatus") in (REMOVED, COMPLETED):
            self._world.timeline.after(DROPS_AFTER, self._tidy, job)

    def sync(self) -> None:
        for job, name, old, new in self._unsynced:
            record = job.record
            record.called_for.update(called_for(name, old, None if new is _UNDEFINED else new))
            if name == "JobStatus" and new in (REMOVED, COMPLETED):
                record.over_at = min(record.over_at, self._world.timeline.now)
            elif name == "GridJobId" and isinstance(new, str):
                job.stored_copy = new.split()[-1]
            elif name == "GridResource" and new != old:
                record.moves.append(Move(new.split()[-1], job.stored_copy))
                job.stored_copy = None
        self._unsynced.clear()

    def submit(self, jobs: Sequence[tuple[TimedRecord, dict[str, Any]]]) -> None:
        self._clusters, now = self._clusters + 1, int(self._world.timeline.wall())
        for proc, (record, values) in enumerate(jobs):
            record.id, owner = f"{self._clusters}.{proc}", record.account
            ids = {"ClusterId": self._clusters, "ProcId": proc, "GlobalJobId": f"{NAME}#{record.id}#{now}"}
            files = {"Owner": owner, "User": f"{owner}@example", "Iwd": f"/home/{owner}", "UserLog": "job.log"}
            state = {"JobUniverse": 9, "JobStatus": IDLE, "QDate": now, "EnteredCurrentStatus": now}
            self.jobs[record.id] = QueuedJob(record, ids | files | state | values)
            self._world.records[record.id] = self._world.evidence.jobs[record.job.name] = record
            self._append(f"101 {record.id}")
        self.sync()

    def _enter(self, job: QueuedJob, status: int, **values: Any) -> None:
        for name, each in {
            "JobStatus": status,
            "EnteredCurrentStatus": int(self._world.timeline.wall()),
            **values,
        }.items():
            self.write(job, name, each)
        self.sync()

    def hold(self, job: QueuedJob, reason: str) -> bool:
        if held := job.get("JobStatus") in (IDLE, RUNNING):
            self._enter(job, HELD, HoldReason=reason, HoldReasonCode=1, ReleaseReason=None)
            job.record.log += [] if job.values.get("managed") == "External" else [HELD_EVENT]
        return held

    def release(self, job: QueuedJob, reason: str) -> bool:
        if released := job.get("JobStatus") == HELD:
            self.write(job, "LastHoldReasonCode", job.get("HoldReasonCode"))
            self._enter(job, IDLE, HoldReason=None, HoldReasonCode=None, ReleaseReason=f"{reason} (by user someone)")
            job.record.log.append(RELEASED_EVENT)
        return released

    def remove(self, job: QueuedJob) -> bool:
        if removed := job.get("JobStatus") not in (REMOVED, COMPLETED):
            if job.get("HoldReasonCode") is not None:
                self.write(job, "LastHoldReasonCode", job.get("HoldReasonCode"))
            self._enter(job, REMOVED, RemoveReason="via condor_rm")
            self._tidy(job)
        return removed

    def _tidy(self, job: QueuedJob) -> None:
        managed, is_over = job.get("Managed"), job.get("JobStatus") in (REMOVED, COMPLETED)
        if self.up and is_over and (managed == "ScheddDone" or (managed != "External" and not job.get("GridJobId"))):
            self.drop(job)

    def drop(self, job: QueuedJob) -> None:
        if self.jobs.pop(job.record.id, None):
            self.sync()
            self._append(f"102 {job.record.id}")
            self.note_ending(job)
            if job.record.status == REMOVED and job.get("UserLog"):
                job.record.log.append(ABORTED_EVENT)

    def note_ending(self, job: QueuedJob) -> None:
        record = job.record
        record.queued, record.status, record.exit_code = (
            record.id in self.jobs,
            job.get("JobStatus"),
            job.get("ExitCode"),
        )
        record.expired = record.status == REMOVED and "PeriodicRemove" in str(job.get("RemoveReason"))

    def matching(self, constraint: str) -> Iterator[QueuedJob]:
        jobs, now = list(self.jobs.values()), int(self._world.timeline.wall())
        if found := _CLUSTERS.match(constraint):
            first, last = int(found[1] or found[2]), int(found[1] or found[3] or self._clusters)
            jobs = [job for job in jobs if first <= job.cluster <= last]
        test = expression(constraint)
        for job in jobs:
            if job.record.job.pilot:
                job.put("ServerTime", now)  # For its policy: ClassAds' own `time()` is the real one.
            if test.eval(job.ad) is True:
                yield job


class Connection:
    def __init__(self, location: Any) -> None:
        self._address, self._schedd = location["MyAddress"], World.current.schedd

    def query(self, constraint: str, projection: Sequence[str] = (), limit: int = -1, opts: Any = None) -> list[Any]:
        self._schedd.reach(self._address)
        jobs, names = [], tuple(projection)
        for job in self._schedd.matching(constraint):
            jobs.append(job)
            if len(jobs) == limit:
                break
        if opts == htcondor2.QueryOpt.SummaryOnly:
            return [classad2.ClassAd({"Jobs": len(jobs)})]
        if opts == htcondor2.QueryOpt.GroupBy:
            kinds = Counter(tuple((name, job.get(name)) for name in names) for job in jobs)
            rows = ({**dict(kind), "Id": at, "JobCount": kinds[kind]} for at, kind in enumerate(kinds))
            return list(map(classad2.ClassAd, rows))
        long_texts = sum(len(job.values.get("gridalternatives", "")) >= LONG_TEXT for job in jobs)
        if long_texts > MOST_LONG_TEXTS and (not names or "GridAlternatives" in names):
            raise MemoryError
        return [job.projected(names) for job in jobs]

    def _chosen(self, which: str | list[str]) -> list[QueuedJob]:
        """A user or a fault that lies in wait comes first."""
        schedd, is_list = self._schedd, isinstance(which, list)
        ids = which if is_list else [job.record.id for job in schedd.matching(which)]
        before = schedd.changes
        schedd.reach(self._address, SERVICE, ACCESS_POINT, *ids)
        if not is_list and schedd.changes != before:
            return list(schedd.matching(which))
        return [schedd.jobs[each] for each in ids if each in schedd.jobs]

    def edit(self, which: str | list[str], name: str, text: str, flags: Any) -> int:
        jobs = self._chosen(which)
        if not jobs or (isinstance(which, list) and len(jobs) < len(which)) or any(job.refuses_edits for job in jobs):
            raise htcondor2.HTCondorException("Unable to edit jobs" + " matching constraint" * isinstance(which, str))
        for job in jobs:
            self._schedd.write(job, name, _parsed(text), text)
        if not flags & htcondor2.TransactionFlag.NonDurable:
            self._schedd.sync()
        return len(jobs)

    def act(self, action: Any, which: str | list[str], reason: tuple[str, int]) -> Any:
        for job in self._chosen(which):
            if action == htcondor2.JobAction.Release:
                self._schedd.release(job, reason[0])
            elif action == htcondor2.JobAction.RemoveX and job.get("JobStatus") == REMOVED:
                self._schedd.drop(job)
        return classad2.ClassAd()
