"""What every step works with: both queues, the jobs' ads, and their event logs."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gridmanager.access_point import reader
from gridmanager.access_point.eventlog import EventLog, Kind
from gridmanager.bindings.ads import UNDEFINED, Ad, Scalar, local_job, remote_ad, value
from gridmanager.bindings.expressions import literal, status_in
from gridmanager.bindings.queue import Queue
from gridmanager.core.events import Field
from gridmanager.core.failures import clipped
from gridmanager.core.jobs import LocalJob, RemoteAd, Status
from gridmanager.drivers.condor.names import parse_job_id
from gridmanager.drivers.condor.site import CondorDriver
from gridmanager.workers.messages import FEW, Note, Perform

ACTIVE = status_in(Status.IDLE, Status.RUNNING, Status.TRANSFERRING_OUTPUT, Status.SUSPENDED)
NOT_OVER = f"!{status_in(Status.REMOVED, Status.COMPLETED)}"


def remote_id(job: LocalJob) -> str:
    return parse_job_id(job.grid_job_id or "")[1]


def remote_ids(jobs: Iterable[LocalJob]) -> list[str]:
    return [remote_id(job) for job in jobs]


class Batch:
    def __init__(self, request: Perform, queue: Queue, log: EventLog) -> None:
        self.request = request
        self.orders = {order.local.id: order for order in request.orders}
        self.local = queue
        self.remote = CondorDriver(request.target)
        self.notes: list[Note] = []
        self.troubles: dict[str, str] = {}
        self.looked_at: set[str] = set()  # Remote ids whose final state goes back to the service.
        self._log = log
        self._ads: dict[str, Ad] = {}

    def unchanged_jobs(self) -> list[LocalJob]:
        """The ordered jobs as they are now, less those for which the step may no longer be right."""
        if len(self.orders) > FEW:
            found = reader.read_some(self.local, self.orders).jobs
        else:
            self._ads = self.local.fetch(self.orders)
            found = [local_job(ad) for ad in self._ads.values()]
        return [job for job in found if job.agrees_with(self.orders[job.id].local)]

    def with_ads(self, jobs: Collection[LocalJob]) -> list[tuple[LocalJob, Ad]]:
        """The jobs that are still there, each with its whole ad. Our own writes are kept up in it."""
        self._ads.update(self.local.fetch([job.id for job in jobs if job.id not in self._ads]))
        return [(job, self._ads[job.id]) for job in jobs if job.id in self._ads]

    def copies(self, jobs: Collection[LocalJob]) -> list[tuple[LocalJob, RemoteAd]]:
        """The jobs that the site has now. No call goes to a remote id that wasn't first seen here to be the job's."""
        self.looked_at.update(remote_ids(jobs))
        found = {ad.id: ad for ad in self.remote.glance(remote_ids(jobs)).ads}
        pairs = [(job, found.get(remote_id(job))) for job in jobs]
        if any(ad and not ad.is_copy_of(job.global_id) for job, ad in pairs):
            self.remote.prove_name()
        return [(job, ad) for job, ad in pairs if ad and ad.is_copy_of(job.global_id)]

    def whole_copies(self, jobs: Collection[LocalJob]) -> list[tuple[LocalJob, RemoteAd, Ad]]:
        self.looked_at.update(remote_ids(jobs))
        found = self.remote.queue.fetch(remote_ids(jobs))
        triples = [(job, remote_ad(whole), whole) for job in jobs if (whole := found.get(remote_id(job))) is not None]
        return [(job, ad, whole) for job, ad, whole in triples if ad.is_copy_of(job.global_id)]

    def set(self, jobs: Collection[LocalJob], name: str, to: Scalar, where: str | None = None) -> list[LocalJob]:
        """Returns the jobs that it was set on: all, unless `where` kept it from some."""
        ids = [job.id for job in jobs]
        count = self.local.set(ids, name, to, where)
        done = list(jobs)
        if where and count < len(ids):
            took = self.local.fetch(ids if count else [], ["ClusterId", "ProcId"], f"{name} =?= {literal(to)}")
            done = [job for job in jobs if job.id in took]
        for job in done:
            if job.id in self._ads:
                self._ads[job.id][name] = UNDEFINED if to is None else to
        return done

    def update(self, changes: Iterable[tuple[LocalJob, Mapping[str, Scalar]]], where: str | None = None) -> None:
        """Writes what differs, with one transaction for all the jobs that get the same value."""
        groups: dict[tuple[str, str, Scalar], list[LocalJob]] = defaultdict(list)
        for job, values in changes:
            ad = self._ads.get(job.id)
            for name, to in values.items():
                if ad is None or value(ad, name) != to:
                    groups[name, type(to).__name__, to].append(job)
        for (name, _, to), jobs in groups.items():
            self.set(jobs, name, to, where)

    def enter(self, jobs: Collection[LocalJob], status: Status, where: str) -> list[LocalJob]:
        # The time goes first: periodic policy must never see the new status with the old one's age.
        # A guard costs the schedd a scan. The time needs one only to tell our change from a user's like one.
        users_too = status in (Status.HELD, Status.IDLE)
        entering = self.set(jobs, "EnteredCurrentStatus", int(time.time()), where if users_too else None)
        return self.set(entering, "JobStatus", int(status), where)

    def log(self, kind: Kind, jobs: Collection[LocalJob], once: bool = False) -> None:
        if jobs:
            for job, reason in self._log.write(kind, [ad for _, ad in self.with_ads(jobs)], once).items():
                message = clipped(f"Could not write to the job's event log: {reason}")
                self.notes.append(Note(job, "action_failed", message, {"step": "log"}))

    def note(self, job: LocalJob, event: str, message: str, **fields: Field) -> None:
        self.notes.append(Note(job.id, event, message, fields))
