"""Three kinds of site: like a schedd, like an ARC CE and like Slurm. Each is a `GridType` and a `Driver`, no more."""

import asyncio
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

from benchmarks.simulation.files import File
from benchmarks.simulation.plan import SERVICE
from benchmarks.simulation.sites import ROUND_TRIP, Copy, Site
from benchmarks.simulation.world import Blocked, Daemon, World
from gridmanager.core import attributes, ids
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.jobs import ACTIVE, ENDED, Ending, RemoteAd, Status
from gridmanager.core.plans.facts import WHOLE_LIFE, Delegation, Result
from gridmanager.core.site.copies import COUNTED
from gridmanager.drivers.interface import Answer, Driver, Effort, GridType, Known, Results, Target, Task

WAITING = (Status.IDLE, Status.HELD)  # The copies that a move may take away unforced.


def _fail(cause: Cause, reason: str) -> CallError:
    return CallError(Failure(cause, reason))


class InMemory(Driver):
    """What the kinds have in common. A call takes several steps, and a fault can come between any two."""

    words: ClassVar[Mapping[Status, str]] = {}  # Its own for the statuses. Such a site shows a user only their jobs.

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._world, self._user = World.current, target.identity.owner
        self._credential: File | None = None
        self._waiting: list[Task] = []
        self._made: dict[str, Copy] = {}  # By job id.

    def _connect(self, daemon: Daemon | None) -> None:
        """Of the sites that don't exist, half refuse the connection and half never answer."""
        world, child = self._world, self._world.child
        if daemon is None and self.target.site.schedd[-1] in "02468":
            raise Blocked
        if daemon and daemon.frozen and not child.steps:
            raise Blocked(daemon.frozen)
        child.steps += 1
        world.pass_by(SERVICE, self.target.site.schedd)
        if not (daemon and daemon.up):
            raise _fail(Cause.REFUSED, "connection refused")

    def _step(self, write: bool = False) -> Site:
        world, child, identity = self._world, self._world.child, self.target.identity
        site = world.sites.get(self.target.site.schedd)
        self._credential = world.files.present(identity, needed=write or isinstance(self, ArcLike))
        self._user = self._credential.user if self._credential else identity.owner
        self._connect(site)
        assert site is not None
        child.spent += site.round_trip
        if self.target.address not in ("", site.address):
            raise _fail(Cause.REFUSED, "connection refused")
        if site.cuts_replies and world.random.random() < 0.4:
            raise _fail(Cause.CUT_SHORT, "the reply was cut short")
        if (session := child.sessions.get(key := (site.name, write))) not in (None, site.lives):
            del child.sessions[key]
            raise _fail(Cause.TIMED_OUT, "timed out, or dropped the connection")
        is_refused = site.refuses == identity.owner or (site.demands and not self._credential)
        if session is None and is_refused and (write or site.demands):
            raise _fail(Cause.DENIED, "not authorized")
        child.sessions[key] = site.lives
        return site

    def _shown(self, site: Site) -> Iterator[Copy]:
        return (
            each for each in site.copies.values() if not each.hidden and (not self.words or each.user == self._user)
        )

    def _ad(self, copy: Copy, detailed: bool = True) -> RemoteAd:
        ad = RemoteAd(
            copy.id, copy.status, copy.global_id, copy.entered, not copy.staged, copy.status in ENDED, copy.hold
        )
        if self.words:
            ad.site_status, ad.user, ad.entered, ad.hold = self.words[copy.status], copy.user, 0, None
        if detailed:
            ad.kept, ad.hold_reason = copy.kept and copy.status in ENDED, ad.hold and "held at the site"
        return ad

    def _answer(self, copies: Iterator[Copy], detailed: bool) -> Answer:
        ads = [self._ad(copy, detailed) for copy in copies]
        return Answer(self._world.child.began_at, ads, view=self.view())

    def _listing(self, submitters: Collection[str], since: int = 0) -> Answer:
        site = self._step()
        copies = [each for each in self._shown(site) if ids.submitter_of(each.global_id) in submitters]
        if any(each.record.account == site.bloated_by and each.stamp > since for each in copies):
            raise _fail(Cause.TOO_LARGE, "the reply does not fit in memory")
        answer = self._answer((each for each in copies if each.stamp > since), detailed=False)
        answer.cursor = None if self.words else site.stamp
        return answer

    def _copies(self, tasks: Collection[Task], write: bool = True) -> tuple[Site, list[tuple[Task, Copy]]]:
        site = self._step(write)
        shown = {copy.id: copy for copy in self._shown(site)}
        pairs = [(task, copy) for task in tasks if (copy := shown.get(task.remote_id))]
        pairs = [(task, copy) for task, copy in pairs if copy.global_id == task.local.global_id]
        for _, copy in pairs if write else ():
            self._world.acting_for(copy.record.account, "acted on a copy")
        return site, pairs

    def view(self) -> str:
        return self._user if self.words else ""

    def ping(self, write: bool) -> None:
        self._step(write)

    def poll(self, submitters: Collection[str], limit: int, known: Known) -> Answer:
        return self._listing(submitters)

    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        return self._answer((each for each in self._shown(self._step()) if each.id in remote_ids), detailed=True)

    def discard(self, submitters: Collection[str], copies: Mapping[str, str | None], reason: str) -> list[str]:
        """It refuses to remove another user's."""
        site, refused = self._step(write=True), set()
        for copy in self._shown(site):
            if copy.id in copies and copies[copy.id] in (None, copy.global_id):
                if copy.user == self._user:
                    site.let_leave(copy)
                else:
                    refused.add(copy.id)
        self._step()
        return [each for each in copies if each not in refused]

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        self._step(write=True)
        self._waiting = list(tasks)
        return iter(())

    def create(self, budget: int, effort: Effort) -> Results:
        site, records = self._step(write=True), self._world.records
        tasks, self._waiting = self._waiting[: max(budget, 1)], self._waiting[max(budget, 1) :]
        self._made = {
            each.local.id: site.create(records[each.local.id], each.local.global_id, self._user) for each in tasks
        }
        effort.units, effort.seconds = len(tasks), site.round_trip
        self._step()
        for task in tasks:
            copy = self._made[task.local.id]
            values: dict[str, Any] = {attributes.SITE_USER: self._user} if self.words else {}
            if task.local.lease:
                copy.lease_expiry = values["JobLeaseExpiration"] = int(self._world.timeline.wall()) + task.local.lease
            yield task.local.id, Result(values=values, remote_id=copy.id, grid_job_id=f"{site.resource} {copy.id}")

    def start(self, tasks: Collection[Task]) -> Results:
        for task in tasks:
            site, copy = self._step(write=True), self._made[task.local.id]
            if task.local.id in self._world.files.hanging_jobs:
                raise Blocked
            if not site.has(copy) or copy.status is not Status.HELD:
                raise _fail(Cause.REJECTED, "it did not take the input")
            site.start(copy)
            delegation = self._delegate(task, copy)
            self._step()
            yield (
                task.local.id,
                Result(remote_id=copy.id, delegation=delegation, site_status=self.words.get(Status.IDLE)),
            )

    def _delegate(self, task: Task, copy: Copy) -> Delegation | None:
        if not (task.local.proxy and self._credential):
            return None
        copy.proxy_expiry = self._credential.expiry
        return WHOLE_LIFE

    def refresh_credential(self, tasks: Collection[Task]) -> Results:
        for task, copy in self._copies(tasks)[1]:
            yield task.local.id, Result(delegation=self._delegate(task, copy))

    def inspect(self, tasks: Collection[Task]) -> Results:
        for task, copy in self._copies(tasks, write=False)[1]:
            yield task.local.id, Result(self._ad(copy), {"NumJobStarts": copy.starts})

    def _afterwards(self, tasks: Collection[Task]) -> Results:
        return ((task.local.id, Result(self._ad(copy))) for task, copy in self._copies(tasks, write=False)[1])

    def cancel(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for _, copy in pairs:
            site.remove(copy)
            site.let_leave(copy)
        return self._afterwards(tasks)

    def _to_withdraw(self, pairs: list[tuple[Task, Copy]]) -> Iterator[Copy]:
        for task, copy in pairs:
            if copy.status in WAITING or (task.local.intent and task.local.intent.force and copy.status not in ENDED):
                yield copy

    def withdraw(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for copy in self._to_withdraw(pairs):
            site.let_leave(copy)
        return self._afterwards(tasks)

    def cancel_unstarted(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for _, copy in pairs:
            if not copy.staged:
                site.remove(copy)
        return self._afterwards(tasks)

    def fetch_output(self, tasks: Collection[Task], staging_name: str) -> Results:
        for task, copy in self._copies(tasks)[1]:
            if copy.status is not Status.COMPLETED:
                yield task.local.id, Result(self._ad(copy))
                continue
            self._step()
            if task.local.id in self._world.files.hanging_jobs:
                raise Blocked
            copy.record.outputs = [copy.name]
            values = {"ExitCode": copy.exit_code, "ExitBySignal": False}
            yield task.local.id, Result(values=values, site_status=self.words.get(Status.COMPLETED))

    def purge(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for _, copy in pairs:
            site.let_leave(copy)
        self._step()
        return iter(())


class ScheddLike(InMemory):
    def locate(self) -> str:
        self._world.files.present(self.target.identity, needed=False)
        site = self._world.sites.get(self.target.site.schedd)
        try:
            self._connect(site and site.directory)
        except CallError:
            raise _fail(Cause.NO_DIRECTORY, "its directory does not answer") from None
        assert site is not None
        return site.address

    def probe(self, submitters: Collection[str]) -> list[int]:
        counts = Counter(copy.status for copy in self._step().copies.values())
        return [counts[status] for status in COUNTED]

    def changes_since(self, submitters: Collection[str], cursor: int, limit: int) -> Answer:
        return self._listing(submitters, cursor)

    def endings(self, submitters: Collection[str], remote_ids: Collection[str]) -> list[Ending]:
        return [each for each in reversed(self._step().history) if each.id in remote_ids]

    def hold(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for _, copy in pairs:
            if copy.status in ACTIVE:
                site.hold(copy)
        return self._afterwards(tasks)

    def release(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for _, copy in pairs:
            if copy.status is Status.HELD and copy.staged:
                site.start(copy)
        return self._afterwards(tasks)

    def renew_lease(self, tasks: Collection[Task]) -> Results:
        for task, copy in self._copies(tasks)[1]:
            copy.lease_expiry = task.local.lease_expiry
            yield task.local.id, Result()


class ArcLike(InMemory):
    """It denies having a copy whose files are away, and shows one that was killed as over."""

    words: ClassVar = {
        Status.HELD: "ACCEPTED",
        Status.IDLE: "QUEUING",
        Status.RUNNING: "RUNNING",
        Status.COMPLETED: "FINISHED",
        Status.REMOVED: "KILLED",
    }
    statuses: ClassVar = {word: status for status, word in words.items()} | {
        "ACCEPTED": Status.IDLE,
        "KILLED": Status.COMPLETED,
    }

    def _ad(self, copy: Copy, detailed: bool = True) -> RemoteAd:
        ad = super()._ad(copy, detailed)
        ad.status, ad.kept = self.statuses[ad.site_status or ""] if copy.staged else copy.status, ad.output_ready
        return ad

    def drop_made(self, besides: Collection[str]) -> None:
        site = self._step(write=True)
        for job in sorted(self._made.keys() - set(besides)):
            site.let_leave(self._made[job])

    def discard(self, submitters: Collection[str], copies: Mapping[str, str | None], reason: str) -> list[str]:
        return [each for each in super().discard(submitters, copies, reason) if not self._is_denied(each)]

    def _is_denied(self, remote_id: str) -> bool:
        copy = self._world.sites[self.target.site.schedd].copies.get(remote_id)
        return copy is None or copy.hidden

    def purge(self, tasks: Collection[Task]) -> Results:
        super().purge(tasks)
        return ((task.local.id, Result(left_behind=True)) for task in tasks if self._is_denied(task.remote_id))

    cancel = purge

    def kill(self, tasks: Collection[Task]) -> Results:
        site, pairs = self._copies(tasks)
        for _, copy in pairs:
            if copy.status not in ENDED:
                site.remove(copy)
        self._step()
        killed = {task.local.id for task, _ in pairs}
        return ((task.local.id, Result(trouble="the site denies it")) for task in tasks if task.local.id not in killed)

    def withdraw(self, tasks: Collection[Task]) -> Results:
        """One call asks the site to kill a copy, and a later one finds that it has."""
        site, pairs = self._copies(tasks)
        dying, shown = list(self._to_withdraw(pairs)), {task.local.id: copy for task, copy in pairs}
        for copy in dying:
            site.remove(copy)
        self._step()
        for task in tasks:
            if (copy := shown.get(task.local.id)) is None:
                is_final = task.local.intent and task.local.intent.is_final
                yield task.local.id, Result(left_behind=True) if is_final else Result(trouble="the site denies it")
                continue
            ad = self._ad(copy)
            if copy.status is Status.REMOVED:
                ad.status, ad.output_ready = Status.REMOVED, copy not in dying
            yield task.local.id, Result(ad, to_purge=copy.status is Status.REMOVED and ad.output_ready)

    def fetch_output(self, tasks: Collection[Task], staging_name: str) -> Results:
        for job, result in super().fetch_output(tasks, staging_name):
            is_killed = result.copy and result.copy.site_status == "KILLED"
            yield job, Result(failed="The job failed: it was killed", site_status="KILLED") if is_killed else result


class SlurmLike(InMemory):
    """It knows only accounts, a proxy goes there as a file, and a GridJobId doesn't name the cluster."""

    words: ClassVar = {
        Status.HELD: "HELD",
        Status.IDLE: "PENDING",
        Status.RUNNING: "RUNNING",
        Status.COMPLETED: "COMPLETED",
        Status.REMOVED: "CANCELLED",
    }

    def create(self, budget: int, effort: Effort) -> Results:
        for job, result in super().create(budget, effort):
            result.values[attributes.COPY] = json.dumps([result.remote_id, str(self.target.site), ""])
            yield job, result

    def _delegate(self, task: Task, copy: Copy) -> Delegation | None:
        if not task.local.proxy:
            return None
        copy.proxy_expiry = self._world.files.by_path[task.local.proxy].expiry
        return WHOLE_LIFE


async def heartbeat(target: Target) -> bool:
    site = World.current.sites.get(target.site.schedd)
    await asyncio.sleep(site.round_trip if site else ROUND_TRIP)
    if site and site.frozen:
        site.frozen.waiting.append((thawed := asyncio.Event()).set)
        await thawed.wait()
    return bool(site and site.up and target.address in ("", site.address))


def _parse_resource(name: str, prefix: str, text: str) -> ids.Site:
    words = text.removeprefix(prefix).split()
    if len(words) != 1:
        raise ids.MalformedError(f"{text[:100]!r} is not of the form '{prefix} <site>'")
    return ids.Site(f"{prefix} {words[0]}", name, f"{prefix} {words[0]}", words[0], "", (words[0],))


def _grid_type(name: str, prefix: str, driver: type[Driver], **traits: Any) -> GridType:
    parse = partial(_parse_resource, name, prefix)

    def parse_job_id(text: str) -> tuple[ids.Site | None, str]:
        resource, _, remote_id = text.rpartition(" ")
        return None if driver is SlurmLike else parse(resource), remote_id

    words = (name, "site", f"{prefix} <site>", f"{prefix} <site> <id>")
    return GridType(name, prefix, f"{__name__}:{driver.__name__}", parse, parse_job_id, *words, **traits)


SCHEDD_LIKE = _grid_type(
    "pool",
    "pool",
    ScheddLike,
    directory="directory",
    heartbeat=f"{__name__}:heartbeat",
    holds=True,
    leases=True,
    probes=True,
    busy_while_creating=True,
)
ARC_LIKE = _grid_type(
    "ce",
    "ce",
    ArcLike,
    failure_prefix="The job failed",
    heartbeat=f"{__name__}:heartbeat",
    needs_credential=True,
    view_of=lambda identity, inspection: inspection.user,
    statuses=ArcLike.statuses,
    removal_takes=30,
    denial_polls=2,
)
SLURM_LIKE = _grid_type(
    "cluster",
    "batch cluster",
    SlurmLike,
    takes_credentials=False,
    view_of=lambda identity, inspection: identity.owner,
    statuses={word: status for status, word in SlurmLike.words.items()},
    runs_owners_programs=True,
)
GRID_TYPES = {each.name: each for each in (SCHEDD_LIKE, ARC_LIKE, SLURM_LIKE)}
