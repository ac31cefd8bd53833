"""Queues as a gridmanager would have left them."""

from dataclasses import dataclass

from tests.harness.queues import cluster

IDLE_JOB = "executable = /bin/true\ntransfer_executable = false\n"


@dataclass
class Pair:
    id: str
    remote_id: str
    global_id: str


def grid_jobs(box, access, resource, count=1, extra="", owner=None):
    owner = owner or box.owners[0]
    description = f"universe = grid\ngrid_resource = {resource}\n{IDLE_JOB}{extra}\nqueue {count}"
    return access.submit(description, owner, box.workdir(owner))


def local_jobs(box, access, resource, count=1, owner=None, extra=""):
    """Returns the global id of each, by id."""
    jobs = grid_jobs(box, access, resource, count, extra, owner)
    ads = access.jobs(f"ClusterId == {cluster(jobs)}", ["ProcId", "GlobalJobId"])
    return {jobs[ad["ProcId"]]: ad["GlobalJobId"] for ad in sorted(ads, key=lambda ad: ad["ProcId"])}


def plant_copies(box, site, global_ids, owner=None, extra=""):
    """Idle jobs at the site that say they came from these. Returns their ids."""
    owner = owner or box.owners[0]
    rows = "\n".join(f"{each.partition('#')[0]} {each}" for each in global_ids)
    description = (
        'executable = /bin/true\nrequirements = false\n+SubmitterId = "$(submitter)"\n'
        f'+SubmitterGlobalJobId = "$(origin)"\n{extra}\nqueue submitter, origin from (\n{rows}\n)'
    )
    return site.submit(description, owner, box.workdir(owner))


def link(access, job, resource, remote_id):
    access.run("condor_qedit", job, "GridJobId", f'"{resource} {remote_id}"')


def seed(box, access, site, count=1, owner=None, extra="", resource=None):
    """Jobs that are at the site. Call it before the service starts: for a moment their copies are true orphans."""
    resource = resource or site.resource
    jobs = local_jobs(box, access, resource, count, owner, extra)
    remote_ids = plant_copies(box, site, jobs.values(), owner)
    pairs = [Pair(job, remote_id, jobs[job]) for job, remote_id in zip(jobs, remote_ids, strict=True)]
    for pair in pairs:
        link(access, pair.id, resource, pair.remote_id)
    return pairs


def placed_jobs(box, access, site, count=1, extra=""):
    """Jobs that name their copies from birth, and whose copies name only this schedd. Returns the ids of both."""
    owner = box.owners[0]
    copies = site.submit(f'{IDLE_JOB}+SubmitterId = "{access.name}"\nqueue {count}', owner, box.workdir(owner))
    link = f'+GridJobId = "{site.resource} {cluster(copies)}.$(Process)"\n{extra}'
    return grid_jobs(box, access, site.resource, count, link), copies
