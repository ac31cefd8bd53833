"""Which jobs a question covers. A site may show a job only in one view, and to any other say that there is none."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from gridmanager.core.credentials import Inspection
from gridmanager.core.jobs import ENDED
from gridmanager.core.site.calls import Part
from gridmanager.drivers.interface import Answer, Known
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob


def view_of(resource: Resource, inspection: Inspection) -> str | None:
    """None if queries aren't worth trying. Many sites answer them whatever the files hold."""
    kind = resource.site.kind
    if not inspection.fingerprint or (kind.needs_credential and inspection.problem):
        return None
    return kind.view_of(resource.identity, inspection) if kind.view_of else ""


def jobs_by_part(site: SiteState, jobs: Iterable[TrackedJob] | None = None) -> dict[Part, list[TrackedJob]]:
    """Each job is listed under its view, and under its owner's part of that, if the owner has a credential of it."""
    found, owners = defaultdict(list), site.machine.credentials.owners
    for job in site.jobs() if jobs is None else jobs:
        owner = job.resource.identity.owner
        view = job.site_user or job.resource.credential.view if site.kind.view_of else ""
        if view is not None and (not site.kind.view_of or owner in owners(view)):
            found[Part(view)].append(job)
            found[Part(view, owner)].append(job)
    return found


def known(
    asker: Resource, view: str, jobs: Iterable[TrackedJob], with_stale: bool = False
) -> tuple[dict[TrackedJob, str], Known]:
    """The jobs' copies, and what to tell the driver. Stale copies are those that are to be removed.

    An owner can edit a job's id and user, and write any user into a token. So the `asker` lends its credential only to
    those whom the site has taken for the same user.
    """
    site = asker.site
    may_ask = cache(lambda owner: owner == asker.identity.owner or site.machine.credentials.is_held_by(owner, view))
    here = (job for job in jobs if job.resource.site is site and may_ask(job.resource.identity.owner))
    copies = {job: job.remote_id for job in here if job.remote_id}
    found = Known(uploading={copy for job, copy in copies.items() if job in job.resource.work.submitting})
    for credential in site.machine.credentials.of_view(view) if with_stale else ():
        if may_ask(credential.owner):
            found.copies |= dict.fromkeys(site.resources[credential.identity].stale_copies)
    found.copies |= {copy: _last_status(job) for job, copy in copies.items() if copy not in found.uploading}
    found.over = {copy for job, copy in copies.items() if job.local.status in ENDED}
    found.exit_files = {copy: job.local.exit_file for job, copy in copies.items() if job.local.exit_file}
    return copies, found


def covered(copies: dict[TrackedJob, str], asked: Known, answer: Answer) -> list[TrackedJob]:
    """The jobs of which the answer tells. It loses its ads of copies that were still getting their input."""
    answer.ads = [ad for ad in answer.ads if ad.id not in asked.uploading]
    return [job for job, copy in copies.items() if copy == job.remote_id not in asked.uploading and not job.departed]


def _last_status(job: TrackedJob) -> str | None:
    if job.ad:
        return None if job.ad.never_started else job.ad.site_status
    return job.local.grid_site_status
