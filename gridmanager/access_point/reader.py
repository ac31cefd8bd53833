"""Questions for the local schedd and its collector."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import classad2
import htcondor2
import psutil
from msgspec.structs import replace

from gridmanager.access_point import policy, queue_log, stock_configuration, users
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.processes import belongs_to
from gridmanager.access_point.requests import (
    Copies,
    Describe,
    LocalRead,
    LocalSchedd,
    Page,
    Paging,
    QueueRead,
    ReadLocal,
)
from gridmanager.access_point.screening import Screen, careful_job, read_carefully
from gridmanager.bindings import attributes, handshake
from gridmanager.bindings.ads import Ad, ending, job_id, number, text, value
from gridmanager.bindings.collector import find_schedd
from gridmanager.bindings.errors import classify
from gridmanager.bindings.expressions import among, in_clusters, operand
from gridmanager.bindings.queue import LONGEST_HISTORY_CONSTRAINT, Queue
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.fairness import Quota
from gridmanager.core.jobs import Ending, LocalJob
from gridmanager.core.policy import SystemPolicy
from gridmanager.core.text import printable

MOST_CHANGES = 20_000  # Beyond this many changed jobs, a full read is cheaper.
LONGEST_GROUP = 100
MOST_KINDS = 20_000  # Of jobs, in a count of copies.
_QUOTE = operand('"')
_NAMES_ITS_SITE = (  # In a short string, and not by an expression that may refer to something huge.
    "((size(unparse(GridResource)) < 1000 && unparse(GridResource) =?="
    f" strcat({_QUOTE}, split(unparse(GridResource), {_QUOTE})[0], {_QUOTE})) =?= true)"
)
_SCHEDD = htcondor2.DaemonType.Schedd


def location(name: str | None) -> Ad:
    try:
        found = find_schedd(htcondor2.Collector(), name) if name else htcondor2.Collector().locate(_SCHEDD)
    except htcondor2.HTCondorException as error:
        raise CallError(Failure(Cause.NOT_LISTED, f"can't be located: {classify(str(error)).reason}", True)) from None
    if found is None:
        raise CallError(Failure(Cause.NOT_LISTED, f"the collector lists no schedd named {name}", local=True))
    return found


class _RunningSettings(htcondor2.RemoteParam):  # type: ignore[misc]
    """Each value is a call of its own, and the schedd can go away between two."""

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except UnicodeDecodeError as error:
            return os.fsdecode(error.object)
        except htcondor2.HTCondorException:
            raise CallError(Failure(Cause.CUT_SHORT, "it went away while its settings were read", local=True)) from None


def running_settings(where: Ad) -> Any:
    """The configuration that the schedd is running with, which may not be the one on disk."""
    try:
        return _RunningSettings(where)
    except htcondor2.HTCondorException:
        Queue(text(where, "MyAddress") or "").answers()
        return {}


def describe(request: Describe) -> LocalSchedd:
    name = request.name
    where = location(name)
    settings = running_settings(where)
    log = settings.get("JOB_QUEUE_LOG")
    pid = settings.get("PID")
    is_here = runs_here(settings)
    here = name is None or is_here
    delay = str(settings.get("GRIDMANAGER_CONTACT_SCHEDD_DELAY") or "")
    return LocalSchedd(
        name=text(where, "Name") or name or "",
        address=text(where, "MyAddress") or "",
        journal=log if here and log and os.access(log, os.R_OK) else None,
        spool=settings.get("SPOOL") if here else None,
        stock_delay=int(delay) if delay.isdecimal() else 5,
        policy=policy.system_policy(settings),
        pid=int(pid) if is_here else None,
        maps_users=users.maps_users(text(where, "CondorVersion") or ""),
        stock_settings=stock_configuration.read(settings, request.grid_types, request.unused_too) if pid else None,
    )


def read_policy(queue: Queue) -> SystemPolicy:
    settings = running_settings(queue.location)
    if not settings.get("PID"):  # To have no word of its rules is not to have none.
        raise CallError(Failure(Cause.CUT_SHORT, "it does not reveal its settings", local=True))
    return policy.system_policy(settings)


def runs_here(settings: Any) -> bool:
    """Whether the schedd that has these settings is a process of this host."""
    try:
        pid = int(settings.get("PID") or 0)
        return psutil.Process(pid).name() == "condor_schedd" and belongs_to(pid, [int(settings.get("REAL_UID") or 0)])
    except (psutil.Error, ValueError):
        return False


def read(queue: Queue, request: ReadLocal) -> QueueRead:
    ours, journal, cursor = f"({request.constraint})", request.journal, request.cursor
    names = (*attributes.LOCAL, *re.findall(r"\w+", request.constraint), *filter(None, [request.group_by]))
    jobs = _Jobs(queue, request.group_by, request.set_aside)
    found = queue_log.changes(journal, cursor, names, request.set_aside) if journal and cursor else None
    if request.trial:
        result = QueueRead.of(
            time.monotonic(), jobs.of(jobs.screen.select(request.also, jobs.names, ours)), request.also
        )
    elif request.page:
        result = _read_page(request.page, ours, request.limit, jobs)
    else:
        result = _catch_up(request, found and _with_clusters_jobs(queue, found), jobs)
    if result.asked == []:
        queue.answers()
    result.groups, result.refused = jobs.groups, jobs.screen.refused
    result.edited = sorted(found.edited) if found else []
    return result


def _with_clusters_jobs(queue: Queue, found: queue_log.Changes) -> queue_log.Changes | None:
    """An edit of a cluster changes all its jobs. None if a full read is cheaper."""
    if found.clusters and len(found.jobs) <= MOST_CHANGES:
        ads = queue.query(in_clusters(found.clusters), ("ClusterId", "ProcId"), MOST_CHANGES + 1)
        found.jobs.update(map(job_id, ads))
    return found if len(found.jobs) <= MOST_CHANGES else None


def _catch_up(request: ReadLocal, found: queue_log.Changes | None, jobs: "_Jobs") -> QueueRead:
    ours, cursor, paging = f"({request.constraint})", request.cursor, None
    if request.whole or (request.whole is None and not found):
        cursor = queue_log.end(request.journal) if request.journal else None
        total, pages = jobs.screen.measure(ours, jobs.names)
        if pages == 1:
            return replace(_read_page(Page(0, 1), ours, request.limit, jobs), cursor=cursor)
        paging = Paging(total + len(request.set_aside), pages, behind=not found)
    if found:
        cursor, jobs.accounts = found.cursor, found.cursor.accounts
    asked, asked_at = list({*(found.jobs if found else ()), *request.also}), time.monotonic()
    return replace(QueueRead.of(asked_at, jobs.among(asked, ours), asked), cursor=cursor, paging=paging)


def group_of(ad: Ad, group_by: str) -> str | None:
    found = value(ad, group_by)
    return None if found is None or found == "" else printable(str(found)[:LONGEST_GROUP])[:LONGEST_GROUP]


class _Jobs:
    """Turns ads into jobs, and notes their groups."""

    def __init__(self, queue: Queue, group_by: str | None, set_aside: Iterable[str]) -> None:
        self._queue, self._group_by, self.screen = queue, group_by, Screen(queue, set_aside)
        is_known = group_by is None or group_by.lower() in map(str.lower, attributes.LOCAL)
        self.names = attributes.LOCAL if is_known else (*attributes.LOCAL, str(group_by))
        self.groups: dict[str, str] = {}
        self.accounts: dict[str, str | None] = {}

    def among(self, ids: Collection[str], where: str) -> list[LocalJob]:
        jobs = self.of(self.screen.select(ids, self.names, where))
        return jobs + self.set_aside(self.screen.set_aside.intersection(ids), where)

    def of(self, ads: Iterable[Ad]) -> list[LocalJob]:
        return self._with_accounts([job for ad in ads if (job := self.screen.job(ad, self._job))])

    def _job(self, ad: Ad, printed: str) -> LocalJob:
        job = local_job(ad, printed)
        if group := self._group_by and group_of(ad, self._group_by):
            self.groups[job.id] = group
        return job

    def set_aside(self, ids: Collection[str], where: str) -> list[LocalJob]:
        return self._with_accounts(list(map(careful_job, read_carefully(self._queue, ids, where))))

    def _with_accounts(self, jobs: list[LocalJob]) -> list[LocalJob]:
        users.set_accounts(self._queue, jobs, self.accounts)
        return jobs


def _read_page(page: Page, ours: str, limit: int, reader: _Jobs) -> QueueRead:
    asked_at, screen = time.monotonic(), reader.screen
    jobs = reader.of(_one_by_one(screen.page(page, ours, reader.names)))
    its_own = [job for job in screen.set_aside if Page.holding(job, page.of).number == page.number]
    jobs += reader.set_aside(its_own, f"{page.constraint} && {ours}")
    kept = within_limit(jobs, limit)
    return replace(QueueRead.of(asked_at, kept, None), left_out=len(jobs) - len(kept))


def _one_by_one(ads: list[Ad]) -> Iterator[Ad]:
    """Lets go of each, so that its memory serves for the jobs that are made."""
    ads.reverse()
    while ads:
        yield ads.pop()


def within_limit(jobs: list[LocalJob], limit: int) -> list[LocalJob]:
    """Jobs that are at a site come first: those are the ones that can come to harm."""
    if len(jobs) <= limit:
        return jobs
    kept, quota = [], Quota()
    for job in sorted(jobs, key=lambda job: (job.grid_job_id is None, len(job.id), job.id)):
        if quota.admits(job.account, limit):
            quota.add(job.account)
            kept.append(job)
    return kept


def list_owners(queue: Queue) -> dict[str, list[str]]:
    owners = defaultdict(list)
    for ad in Screen(queue).query("JobUniverse =?= 9", ("ClusterId", "ProcId", "Owner")):
        owners[text(ad, "Owner") or ""].append(job_id(ad))
    return dict(owners)


def count_jobs(queue: Queue, constraints: list[str]) -> list[int]:
    return [number(queue.summary(each), "Jobs") or 0 for each in constraints]


def count_copies(queue: Queue, constraint: str) -> list[Copies]:
    where, names = f"GridJobId =!= undefined && ({constraint})", ("Owner", "User", "JobStatus")
    ads = queue.count_by(f"{where} && {_NAMES_ITS_SITE}", ("GridResource", *names), MOST_KINDS)
    ads += queue.count_by(f"{where} && !{_NAMES_ITS_SITE}", names, MOST_KINDS)
    jobs = [local_job(ad) for ad in ads]
    users.set_accounts(queue, jobs, {})
    return [
        Copies(job.grid_resource, job.account, job.status, number(ad, "JobCount") or 0)
        for job, ad in zip(jobs, ads, strict=True)
    ]


def _selected(selectors: list[str]) -> str:
    clusters = [int(each) for each in selectors if "." not in each]
    return f"({among(each for each in selectors if '.' in each)} || {in_clusters(clusters)})"


def read_jobs(queue: Queue, selectors: list[str] | None, constraint: str, set_aside: Iterable[str] = ()) -> LocalRead:
    asked_at, reader, where = time.monotonic(), _Jobs(queue, None, set_aside), f"({constraint})"
    jobs = reader.of(
        reader.screen.query(where if selectors is None else f"{_selected(selectors)} && {where}", reader.names)
    )
    wanted = set(selectors or ())
    rest = [job for job in reader.screen.set_aside if selectors is None or {job, job.partition(".")[0]} & wanted]
    return LocalRead(asked_at, jobs + reader.set_aside(rest, where), selectors)


def read_jobs_at(queue: Queue, name: str, constraint: str) -> LocalRead:
    pattern = operand(re.sub(r"[^\w@-]", ".", name, flags=re.ASCII))
    there = " || ".join(f'regexp({pattern}, {each}, "i") =?= true' for each in ("GridResource", "GridJobId"))
    return read_jobs(queue, None, f"({there}) && ({constraint})")


def endings(queue: Queue, selectors: list[str]) -> list[Ending]:
    constraint = _selected(selectors)
    if len(constraint) > LONGEST_HISTORY_CONSTRAINT and len(selectors) > 1:
        middle = len(selectors) // 2
        return endings(queue, selectors[:middle]) + endings(queue, selectors[middle:])
    most = len(selectors) if all("." in each for each in selectors) else -1
    names = (*attributes.ENDING, "GlobalJobId", "GridResource", "Iwd", "Err", "Owner")
    return [ending(ad, "GlobalJobId") for ad in queue.history(constraint, names, most)]


def advertise(ads: list[dict[str, Field]]) -> bool:
    complete = [classad2.ClassAd({name: each for name, each in ad.items() if each is not None}) for ad in ads]
    with handshake.explained(over_tls=False, local=True):
        htcondor2.Collector().advertise(complete, "UPDATE_GRID_AD")
    return True
