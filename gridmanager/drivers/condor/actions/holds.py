"""Holds, here and at the site."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gridmanager.access_point.eventlog import Kind
from gridmanager.bindings.ads import number, text, value
from gridmanager.core.failures import clipped
from gridmanager.core.jobs import OUR_HOLD, STARTED, LocalJob, Status
from gridmanager.drivers.condor.actions.batch import ACTIVE, Batch, remote_ids


class Hold(NamedTuple):
    job: LocalJob
    reason: str
    code: int = 0
    subcode: int = 0


def prepare(batch: Batch, holds: Iterable[Hold]) -> None:
    """Writes the reasons, but never over those of a user's own hold."""
    batch.update(
        (
            (
                hold.job,
                {"HoldReasonSubCode": hold.subcode, "HoldReasonCode": hold.code, "HoldReason": clipped(hold.reason)},
            )
            for hold in holds
        ),
        ACTIVE,
    )


def commit(batch: Batch, jobs: Collection[LocalJob]) -> None:
    """Holds the jobs that still have a prepared reason. A release clears it, so a release is never undone."""
    prepared = f"{ACTIVE} && HoldReason =!= undefined"
    pairs = [(job, ad) for job, ad in batch.with_ads(jobs) if text(ad, "HoldReason")]
    dispensable = [(job, ad) for job, ad in pairs if value(ad, "Nonessential") is True]
    for job, ad in dispensable:
        batch.local.act("Remove", [job.id], clipped(text(ad, "HoldReason") or ""), prepared)
    waiting = [job for job, ad in pairs if value(ad, "Nonessential") is not True and job.status is not Status.HELD]
    held = batch.with_ads(batch.enter(waiting, Status.HELD, prepared))
    batch.log(Kind.HELD, [job for job, _ in held])
    for job, ad in held:
        reason = clipped(text(ad, "HoldReason") or "")
        batch.note(job, "job_held", "The job is held.", reason=reason, code=number(ad, "HoldReasonCode"))
    batch.update((job, {"NumSystemHolds": (number(ad, "NumSystemHolds") or 0) + 1}) for job, ad in held)


def hold(batch: Batch, holds: Collection[Hold]) -> None:
    prepare(batch, holds)
    commit(batch, [each.job for each in holds])


def hold_as_ordered(batch: Batch, jobs: list[LocalJob]) -> None:
    hold(batch, [Hold(job, batch.orders[job.id].reason) for job in jobs])


def hold_remote(batch: Batch, jobs: list[LocalJob]) -> None:
    active = [job for job, ad in batch.copies(jobs) if ad.status is Status.IDLE or ad.status in STARTED]
    batch.remote.queue.act("Hold", remote_ids(active), "held at the access point", ACTIVE, OUR_HOLD[1])


def release_remote(batch: Batch, jobs: list[LocalJob]) -> None:
    held = [job for job, ad in batch.copies(jobs) if ad.status is Status.HELD]
    batch.remote.queue.act("Release", remote_ids(held), "released at the access point")
    before = {job.id: batch.orders[job.id].ad for job in held}
    released = []
    for job, ad in batch.copies(held):
        old = before[job.id]
        if ad.status is Status.HELD and old and (ad.entered, ad.hold) == (old.entered, old.hold):
            batch.troubles[job.id] = "the site did not release it"
        else:
            released.append(job)
    # From here on, a hold at the site is a new one.
    for job in batch.set(released, "GridJobStatus", Status.IDLE.name):
        batch.note(job, "job_released", "Released the job at its site.")
