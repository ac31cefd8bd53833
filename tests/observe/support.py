"""Seeds both queues as a gridmanager would have left them, and reads what the service makes of it."""

import json
from dataclasses import dataclass

from gridmanager.sandbox import wait_for

ALARMS = (
    "job_missing",
    "orphan",
    "resource_down",
    "resource_denied",
    "poll_failed",
    "local_down",
    "job_invalid",
    "internal_error",
)
PATIENT = {"interval": "400ms", "timeout": "30s"}  # Poll settings under which no healthy call times out.


@dataclass
class Pair:
    id: str
    remote_id: str
    global_id: str


def watch(box, access, poll=None, **settings):
    """A service that is not started yet."""
    return box.service(access, {"poll": PATIENT | (poll or {}), **settings})


def local_jobs(box, access, resource, count=1, owner=None, extra=""):
    """Returns the global id of each, by id."""
    owner = owner or box.owners[0]
    description = f"universe = grid\ngrid_resource = {resource}\nexecutable = /bin/true\n{extra}\nqueue {count}"
    cluster = access.submit(description, owner, box.workdir(owner))[0].partition(".")[0]
    ads = access.jobs(f"ClusterId == {cluster}", ["ProcId", "GlobalJobId"])
    return {f"{cluster}.{ad['ProcId']}": ad["GlobalJobId"] for ad in sorted(ads, key=lambda ad: ad["ProcId"])}


def copies(box, site, global_ids, owner=None, extra=""):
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
    remote_ids = copies(box, site, jobs.values(), owner)
    pairs = [Pair(job, remote_id, jobs[job]) for job, remote_id in zip(jobs, remote_ids, strict=True)]
    for pair in pairs:
        link(access, pair.id, resource, pair.remote_id)
    return pairs


def drop(schedd, *jobs):
    """Takes jobs out of a queue with no regard for their copies."""
    schedd.run("condor_rm", *jobs)
    schedd.run("condor_rm", "-forcex", *jobs, check=False)
    wait_for(lambda: not any(map(schedd.job, jobs)), "the jobs to leave the queue")


def mark(service):
    return len(service.events())


def polls(service, site, count=2):
    """Waits for that many more polls, and returns the last. The second is sure to have begun after this call."""
    return service.wait_event("poll", after=mark(service), count=count, schedd=site.name)


def alarms(service, after=0):
    """The name of each, with its job or else its schedd."""
    return [(each["event"], each.get("job") or each.get("schedd")) for each in service.events(ALARMS, after=after)]


def states(rows):
    return {row["id"]: (row["state"], row["remote_status"]) for row in rows}


def audit(service):
    done = service.cli("audit", "--json", timeout=120)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)
