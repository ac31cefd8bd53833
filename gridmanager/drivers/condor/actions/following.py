"""Keeps a local job and its remote copy in step while it waits and runs."""

import math
import time
from collections.abc import Collection

from gridmanager.access_point.eventlog import Kind
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, Scalar, value
from gridmanager.bindings.configuration import configured
from gridmanager.bindings.expressions import status_in
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.jobs import OUR_HOLD, STARTED, LocalJob, Status, name_of
from gridmanager.core.lifecycle import SCHEDD, mirrored_status
from gridmanager.drivers.condor.actions import holds
from gridmanager.drivers.condor.actions.batch import ACTIVE, Batch, remote_id, remote_ids
from gridmanager.drivers.condor.usage import usage

SHORTEST_PROXY_GAP = 60  # Seconds between two sendings of one proxy, however short a life the job asks for.


def adopt(batch: Batch, jobs: list[LocalJob]) -> None:
    """While a job isn't `External`, the schedd itself applies its periodic policy and logs its holds."""
    batch.set([job for job in jobs if job.status is not Status.HELD], "Managed", SCHEDD, ACTIVE)
    held = batch.set([job for job in jobs if job.status is Status.HELD], "Managed", SCHEDD, status_in(Status.HELD))
    batch.log(Kind.HELD, held)


def mark(batch: Batch, jobs: list[LocalJob]) -> None:
    """Marks outages on the jobs, and logs each start and end."""
    down = [job for job in jobs if batch.orders[job.id].marks[0] and not job.marked_down]
    up = [job for job in jobs if not batch.orders[job.id].marks[0] and job.marked_down]
    unknown = [job for job in jobs if batch.orders[job.id].marks[1] and not job.marked_unknown]
    known = [job for job in jobs if not batch.orders[job.id].marks[1] and job.marked_unknown]
    batch.log(Kind.RESOURCE_DOWN, batch.set(down, "GridResourceUnavailableTime", int(time.time())))
    batch.log(Kind.STATUS_UNKNOWN, batch.set(unknown, "CurrentStatusUnknown", True))
    batch.log(Kind.RESOURCE_UP, batch.set(up, "GridResourceUnavailableTime", None))
    batch.log(Kind.STATUS_KNOWN, batch.set(known, "CurrentStatusUnknown", False))


def copy_usage(batch: Batch, copies: Collection[tuple[LocalJob, Ad]]) -> None:
    batch.with_ads([job for job, _ in copies])
    batch.update((job, usage(copy)) for job, copy in copies)


def mirror(batch: Batch, jobs: list[LocalJob]) -> None:
    # A job that has only just arrived has no usage to copy, and these come by the thousand.
    arrived = {
        job.id: job
        for job in jobs
        if (seen := batch.orders[job.id].ad) and seen.status is job.status is Status.IDLE and job.grid_status is None
    }
    batch.set(arrived.values(), "GridJobStatus", Status.IDLE.name)
    copies = [
        (job, ad, whole)
        for job, ad, whole in batch.whole_copies([job for job in jobs if job.id not in arrived])
        if ad.status not in (None, Status.COMPLETED) and not ad.never_started
    ]
    copy_usage(batch, [(job, whole) for job, _, whole in copies])

    site_holds, changes = [], []
    for job, ad, _ in copies:
        if job.status is Status.HELD:
            continue
        if ad.hold and ad.hold != OUR_HOLD and (job.grid_status is not Status.HELD or job.hold_reason):
            site_holds.append(holds.Hold(job, ad.hold_reason or "", *ad.hold))
        elif (wanted := mirrored_status(job.status, ad.status)) is not job.status:
            changes.append((job, wanted))
    started = batch.enter([job for job, wanted in changes if wanted is Status.RUNNING], Status.RUNNING, ACTIVE)
    stopped = batch.enter([job for job, wanted in changes if wanted is Status.IDLE], Status.IDLE, ACTIVE)
    holds.prepare(batch, site_holds)
    batch.update((job, {"GridJobStatus": name_of(ad.status)}) for job, ad, _ in copies)
    holds.commit(batch, [hold.job for hold in site_holds])
    # A schedd that restarts sets its running jobs to idle. Setting them back is no new start.
    batch.log(Kind.EXECUTE, [job for job in started if job.grid_status not in STARTED])
    batch.log(Kind.EVICTED, stopped)


def renew_lease(batch: Batch, jobs: list[LocalJob]) -> None:
    now = int(time.time())
    there = [job for job, _ in batch.copies(jobs)]
    for lease in {job.lease for job in there if job.lease}:
        same = [job for job in there if job.lease == lease]
        # Ours first: we must never think a lease over while the site still honours it.
        batch.set(same, "JobLeaseExpiration", now + lease)
        batch.remote.queue.set(remote_ids(same), "TimerRemove", now + lease)


def delegation(batch: Batch, expiry: float) -> dict[str, Scalar]:
    """What to record on a job whose site now holds a proxy that lasts until `expiry`."""
    source, now = int(batch.request.proxy_expiry or 0), time.time()
    sent = int(min(expiry, source))
    spare = float(configured("DELEGATE_JOB_GSI_CREDENTIALS_REFRESH", 0.25))
    due = int(max(sent - spare * (sent - now), now + SHORTEST_PROXY_GAP))
    return {attributes.PROXY_DUE: due, "DelegatedProxyExpiration": sent, attributes.PROXY_SOURCE: source}


def proxy_lifetime(ad: Ad) -> int:
    """Seconds for which a delegated proxy is to last, or 0 for as long as the file's."""
    asked = value(ad, "DelegateJobGSICredentialsLifetime")
    if not configured("DELEGATE_JOB_GSI_CREDENTIALS", True):
        return 0
    return int(asked if isinstance(asked, int) else configured("DELEGATE_JOB_GSI_CREDENTIALS_LIFETIME") or 0)


def refresh_proxy(batch: Batch, jobs: list[LocalJob]) -> None:
    now, done = time.time(), []
    try:
        for job, ad in batch.with_ads([job for job, _ in batch.copies(jobs)]):
            lifetime = proxy_lifetime(ad)
            try:
                with batch.remote.queue.calling() as schedd:
                    schedd.refreshGSIProxy(*remote_id(job).split("."), job.proxy, lifetime)
            except CallError as error:
                if error.failure.cause is not Cause.REJECTED:
                    raise
                batch.troubles[job.id] = error.failure.reason
                continue
            done.append((job, delegation(batch, now + lifetime if lifetime else math.inf)))
            batch.note(job, "proxy_refreshed", "Sent the renewed proxy to the site.", credential=job.proxy)
    finally:
        batch.update(done)
