"""The one writer of the local queue: carries out the plans of all sites and owners together.

A write by id is cheap, but a guard or a read makes the schedd walk its whole queue. So the plans advance side by side,
and those that wait at the same guarded write share it. The walks of a round don't grow with its jobs or their sites.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from gridmanager.access_point import eventlog
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.mail import letters
from gridmanager.access_point.recent_ads import RecentAds
from gridmanager.access_point.requests import JobPlan, Write, Written
from gridmanager.access_point.screening import Screen, careful_job, read_carefully
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, has, is_written_as, job_id, print_ad, value
from gridmanager.bindings.expressions import Expression, literal, status_in
from gridmanager.bindings.queue import Action, Queue
from gridmanager.core.attributes import ABORT_LOGGED, STAGED
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.jobs import (
    ABORT_IS_OURS,
    ACTIVE,
    CLAIM,
    DISAPPEARED,
    DONE_UNLESS_REMOVED,
    ENDED,
    EXTERNAL,
    FOUND_AGAIN,
    LocalJob,
    Status,
)
from gridmanager.core.plans.changes import Change, Dequeue, Enter, Guard, Release, Set, SetIf
from gridmanager.drivers.files import iwd_of

MOST_VALUES = 2  # Of one attribute that get a guarded write each. More than that go by way of a staged attribute.
FEW_NEW = 200  # Jobs that are read whole as they are claimed, which saves the walk for their submission.

_ACTIVE = status_in(*sorted(ACTIVE))
GUARDS = {
    Guard.UNCLAIMED: f"{_ACTIVE} && Managed =!= {literal(EXTERNAL)}",
    Guard.ACTIVE: _ACTIVE,
    Guard.TO_HOLD: f"{_ACTIVE} && HoldReason =!= undefined && ReleaseReason =?= undefined",
    Guard.NOT_HELD_SINCE: _ACTIVE,
    Guard.HELD: status_in(Status.HELD),
    Guard.NOT_OVER: f"!{status_in(*sorted(ENDED))}",
}
_HELD_AS_MISSING = f"substr(HoldReason, 0, {len(DISAPPEARED)}) =?= {literal(DISAPPEARED)}"
# The order in which plans make their guarded writes. Serving the earliest lets its plans catch up with the others.
_ORDER = ("Managed", "HoldReasonSubCode", "HoldReasonCode", "HoldReason", "RemoveReason", "JobStatus", "GridJobId")

_event_names: set[str] = {*eventlog.ATTRIBUTES, "JobNotification"}  # It grows by what jobs ask to have logged.


@dataclass(eq=False)
class _Job:
    """`ad` is None if its plan is not checked. `staged` has the values that its ad so far only refers to.

    `reason` is that of the hold that it is to get, and `holds` how many it has had as far as its plan knows.
    """

    id: str
    changes: deque[Change]
    ad: Ad | None
    holds: int | None
    made: bool = True
    staged: dict[str, Field] = field(default_factory=dict)
    reason: Field = None
    written: set[str] = field(default_factory=set)

    def has(self, name: str, wanted: Field) -> bool:
        if self.ad is None or name in self.written or not has(self.ad, name):
            return False
        return value(self.ad, name) == wanted

    @property
    def leaving(self) -> bool:
        return self.ad is None or value(self.ad, "LeaveJobInQueue") is not True

    def stop(self) -> None:
        self.made = False
        self.changes.clear()


class Round:
    def __init__(self, queue: Queue, request: Write, recent: RecentAds | None = None) -> None:
        self._queue, self._request, self._recent = queue, request, recent or RecentAds()
        self._troubles: dict[str, str] = {}
        self._walking, self._reads = 0.0, 0
        self._set_aside = {each.local.id for each in request.plans if each.set_aside}

    def write(self) -> Written:
        plans = {each.local.id: each for each in self._request.plans}
        for moment, ids in self._request.polled:
            self._write(ids, "LastRemoteStatusUpdate", moment, durable=False)
        jobs = self._begin(plans.values())
        self._advance(jobs)
        self._settle([job for job in jobs if job.staged and job.made])
        return self._read_back(plans, {job.id: job for job in jobs if job.made})

    def _write(
        self, jobs: list[str], name: str, to: Field | Expression, where: str | None = None, durable: bool = True
    ) -> int:
        self._recent.writing(jobs, name)
        return self._queue.set(jobs, name, to, where, durable)

    def _act(self, action: Action, jobs: list[str], reason: str, where: str | None = None) -> None:
        self._recent.forget(jobs)
        self._queue.act(action, jobs, reason, where)

    def _read(self, jobs: Collection[str], names: Sequence[str] = ()) -> Iterator[tuple[str, Ad]]:
        """The schedd is asked only for those that are not known. It is then also asked for what their events need."""
        if not jobs:
            return
        usual = set(jobs) - self._set_aside
        known = self._recent.find(usual, names)
        yield from known.items()
        names = names and _projection({*names, *_event_names})
        yield from self._recent.keep(self._ask(usual - known.keys(), names), names)
        yield from self._ask(self._set_aside.intersection(jobs))

    def _ask(self, jobs: Collection[str], names: Sequence[str] = (), where: str = "true") -> Iterator[tuple[str, Ad]]:
        """A page at a time. Of a job that is set aside it reads only what is safe, whatever the `names`."""
        self._reads += bool(jobs)
        ads = Screen(self._queue, self._set_aside).select(jobs, names, where, cap=False)
        careful = read_carefully(self._queue, self._set_aside.intersection(jobs), where)
        return ((job_id(ad), ad) for ad in chain(ads, careful))

    def _begin(self, plans: Collection[JobPlan]) -> list[_Job]:
        """Leaves out the jobs for which their plan may no longer be right."""
        checked = {each.local.id: each for each in plans if each.checked and each.changes}
        names = {name for each in checked.values() for change in each.changes for name in _names(change)}
        ads = dict(self._read(checked, _projection({*names, "LeaveJobInQueue"})))
        jobs = []
        for plan in plans:
            ad = ads.get(plan.local.id)
            if plan.local.id not in checked or (ad is not None and local_job(ad).agrees_with(plan.local)):
                jobs.append(_Job(plan.local.id, deque(plan.changes), ad, plan.local.hold_count))
        return jobs

    def _advance(self, jobs: list[_Job]) -> None:
        while jobs := [job for job in jobs if job.changes]:
            if sets := [(job, change) for job in jobs if isinstance(change := job.changes[0], Set)]:
                for job, _ in sets:
                    job.changes.popleft()
                values = [
                    (job, each.values) for job, each in sets if not (each.if_kept if job.leaving else each.if_leaving)
                ]
                self._set(values, any(change.durable for _, change in sets))
                continue
            first = min(_place(job.changes[0]) for job in jobs)
            turn = [(job, job.changes.popleft()) for job in jobs if _place(job.changes[0]) == first]
            match turn[0][1]:
                case Enter(status, guard):
                    self._enter([job for job, _ in turn], status, guard)
                case SetIf(name, _, guard):
                    self._set_if([(job, each.value) for job, each in turn if isinstance(each, SetIf)], name, guard)
                case Dequeue():
                    self._act("RemoveX", [job.id for job, _ in turn if job.leaving], "")
                case Release():
                    self._act("Release", [job.id for job, _ in turn], FOUND_AGAIN, _HELD_AS_MISSING)

    def _set(self, changes: Iterable[tuple[_Job, dict[str, Field]]], durable: bool = False) -> None:
        """One transaction for all the jobs that get the same value. Syncing the last one syncs them all."""
        groups: dict[tuple[str, type, Field], list[_Job]] = defaultdict(list)
        for job, values in changes:
            for name, to in values.items():
                if not job.has(name, to):
                    job.written.add(name)
                    groups[name, type(to), to].append(job)
        for left, ((name, _, to), jobs) in enumerate(groups.items(), 1 - len(groups)):
            written, last = _as_written(name, to), durable and not left
            self._edit(jobs, lambda ids, n=name, v=written, d=last: self._write(ids, n, v, durable=d))

    def _enter(self, jobs: list[_Job], status: Status, guard: Guard) -> None:
        # The time goes first: periodic policy must never see the new status with the old one's age.
        now = int(time.time())
        self._set((job, {"EnteredCurrentStatus": now}) for job in jobs)
        self._guarded([job for job in jobs if job.made], "JobStatus", int(status), guard)

    def _set_if(self, changes: list[tuple[_Job, Field]], name: str, guard: Guard) -> None:
        groups: dict[Field, list[_Job]] = defaultdict(list)
        for job, to in changes:
            groups[to].append(job)
            if name == "HoldReason":
                job.reason = to
        # The schedd counts a hold at each write of its code. There are few codes.
        if len(groups) <= MOST_VALUES or name == "HoldReasonCode":
            for to, jobs in groups.items():
                self._guarded(jobs, name, _as_written(name, to), guard)
            return
        self._set((job, {STAGED + name: to}) for job, to in changes)
        self._guarded([job for job, _ in changes if job.made], name, Expression(STAGED + name), guard)
        for job, to in changes:
            job.staged[name] = to

    def _settle(self, jobs: list[_Job]) -> None:
        """Puts each staged value in its reference's place, unless a user has written there since."""
        ads = dict(self._read([job.id for job in jobs], _projection({name for job in jobs for name in job.staged})))
        # It goes by the reference and not by its value, which the job's owner may have edited.
        self._set(
            (job, {name: to for name, to in job.staged.items() if is_written_as(ads[job.id], name, STAGED + name)})
            for job in jobs
            if job.id in ads
        )
        self._set((job, {STAGED + name: None for name in job.staged}) for job in jobs if job.made)

    def _guarded(self, jobs: list[_Job], name: str, to: Field | Expression, guard: Guard) -> None:
        began, durable = time.monotonic(), name in ("JobStatus", "GridJobId", "Managed")
        where = f"{GUARDS[guard]} && {_no_further_hold(jobs)}" if guard is Guard.NOT_HELD_SINCE else GUARDS[guard]
        count = self._edit(jobs, lambda ids: self._write(ids, name, to, where, durable))
        for job in jobs:
            job.written.add(name)
        if count < len(jobs):
            ids = [job.id for job in jobs] if count else []
            took = dict(self._ask(ids, _projection(()), f"{name} =?= {literal(to)}"))
            for job in jobs:
                ad = took.get(job.id)
                # A user may have brought about the same status, but with a reason of their own.
                if ad is None or (name == "JobStatus" and job.reason not in (None, value(ad, "HoldReason"))):
                    job.stop()
        self._walking += time.monotonic() - began

    def _edit(self, jobs: list[_Job], edit: Callable[..., int]) -> int:
        """The schedd refuses a transaction as a whole, so halve one until the job that it objects to is alone."""
        try:
            return edit([job.id for job in jobs if job.made])
        except CallError as error:
            if error.failure.cause is not Cause.REJECTED:
                raise
            self._queue.answers()
            if len(jobs) > 1:
                return self._edit(jobs[: len(jobs) // 2], edit) + self._edit(jobs[len(jobs) // 2 :], edit)
            self._troubles[jobs[0].id] = f"the local schedd refused a change: {error.failure.reason}"
            jobs[0].stop()
            return 0

    def _read_back(self, plans: dict[str, JobPlan], made: dict[str, _Job]) -> Written:
        written = Written(time.monotonic(), {}, set(made), {}, self._troubles, {}, self._walking)
        whole = {job for job in made if plans[job].whole_ad}
        if len(new := [job for job in made if _is_new(plans[job])]) <= FEW_NEW:
            whole.update(new)
        known, again = frozenset(_event_names), set()
        for job, ad in self._read(plans.keys() - whole, _projection(known)):
            self._take(written, plans[job], ad)
            if job in written.ads and (more := set(eventlog.further_attributes(ad)) - known):
                _event_names.update(sorted(more)[: max(eventlog.MOST_ATTRIBUTES - len(_event_names), 0)])
                again.add(job)
            elif job in made and plans[job].logs and letters.is_wanted(ad):
                again.add(job)
        for job, ad in self._read(whole | again):
            self._take(written, plans[job], ad)
            if job in made and plans[job].logs and (letter := letters.due(ad, time.time())):
                written.letters[job] = letter
        for job in made.keys() - written.jobs.keys():
            if (last := made[job].ad) is not None and plans[job].logs and plans[job].local.status is Status.REMOVED:
                self._take(written, plans[job], last)
                written.forced_out.add(job)
        written.reads = self._reads
        written.made = {job for job in made if _stands(plans[job], written.jobs.get(job))}
        written.ads = {job: each for job, each in written.ads.items() if job in written.made}
        return written

    def _take(self, written: Written, plan: JobPlan, ad: Ad) -> None:
        job, view = plan.local.id, careful_job(ad) if plan.set_aside else local_job(ad)
        view.os_user = plan.local.os_user  # Only the reader asks for it.
        written.jobs[job] = view = plan.local if view.unread else view
        if job not in written.made:
            return
        if logs := plan.logs and eventlog.is_wanted(ad):
            written.logs[job] = eventlog.files_of(ad)
        if plan.whole_ad:
            written.ads[job], written.folders[job] = print_ad(ad), os.fsencode(iwd_of(ad))
        elif logs:
            written.ads[job] = eventlog.printed_for_events(ad)


def _is_new(plan: JobPlan) -> bool:
    return plan.local.awaits_submission and not (plan.local.claimed or plan.set_aside)


def _no_further_hold(jobs: Iterable[_Job]) -> str:
    """The counts are in one string, because the schedd visits each part of a constraint for each job in its queue."""
    counts = literal(",".join(f"{job.id}:{job.holds}" for job in jobs if job.holds))
    own = 'strcat(ClusterId, ".", ProcId, ":", int(NumHolds))'
    return f"((NumHolds >= 1) =!= true || stringListMember({own}, {counts}))"


def _stands(plan: JobPlan, view: LocalJob | None) -> bool:
    """A plan that changes nothing is checked only now. One for a job that has gone worked only if it was to go."""
    if view is None:
        return any(isinstance(change, Dequeue) for change in plan.changes)
    if plan.checked and not plan.changes:
        return view.agrees_with(plan.local)
    return view.global_id == plan.local.global_id


def _as_written(name: str, to: Field) -> Field | Expression:
    ours = (("Managed", CLAIM), ("Managed", DONE_UNLESS_REMOVED), (ABORT_LOGGED, ABORT_IS_OURS))
    return Expression(str(to)) if (name, to) in ours else to


def _names(change: Change) -> Iterable[str]:
    return change.values if isinstance(change, Set) else ()


def _projection(names: Iterable[str]) -> list[str]:
    """A reply spells each name as it was asked for, and `local_job` relies on its own spellings."""
    known = {name.lower() for name in attributes.LOCAL}
    return [*attributes.LOCAL, *(name for name in names if name.lower() not in known)]


def _place(change: Change) -> tuple[int, str, int]:
    match change:
        case Enter(status, guard):
            return _ORDER.index("JobStatus"), guard, status
        case SetIf(name, _, guard):
            return _ORDER.index(name), guard, 0
    return len(_ORDER), type(change).__name__, 0
