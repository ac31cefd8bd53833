"""HTCondor's numbers, and waiting for a queue to look a certain way."""

import re

from gridmanager_sandbox import SandboxError, wait_for

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
SUBMIT, EXECUTE, EVICT, TERMINATE, ABORT, HOLD, RELEASE = 0, 1, 4, 5, 9, 12, 13
UP, DOWN, GRID_SUBMIT, INFORMATION, UNKNOWN, KNOWN = 25, 26, 27, 28, 29, 30
WHOLE_LIFE = [SUBMIT, GRID_SUBMIT, EXECUTE, TERMINATE]
PATIENCE = 180  # Seconds.
WHY_IT_STAYS = ["ClusterId", "ProcId", "JobStatus", "HoldReason", "Managed", "GridJobId", "GridJobStatus"]


def id_of(ad):
    return f"{ad['ClusterId']}.{ad['ProcId']}"


def cluster(ids):
    return ids[0].partition(".")[0]


def events_in(log, job):
    """The numbers of the job's events in a log of the text format."""
    headings = re.findall(rb"^(\d{3}) \((\d+)\.(\d+)\.", log.read_bytes(), re.MULTILINE)
    return [int(event) for event, cluster, proc in headings if f"{int(cluster)}.{int(proc)}" == job]


def wait_ad(pool, job, **wanted):
    """The job's ad, once it has these values. None stands for undefined."""

    def look():
        ad = pool.job(job)
        return ad if ad and all(ad.get(name) == value for name, value in wanted.items()) else None

    return wait_for(look, f"job {job} at {pool.name} to have {wanted}", PATIENCE)


def wait_count(pool, constraint, count):
    """The ids of the jobs that match, once there are at least that many."""

    def look():
        found = [id_of(ad) for ad in pool.jobs(constraint, ["ClusterId", "ProcId"])]
        return len(found) >= count and found

    return wait_for(look, f"{count} jobs at {pool.name} with {constraint}", PATIENCE)


def wait_gone(pool, *jobs):
    def left():
        return [ad for ad in pool.jobs(attributes=WHY_IT_STAYS) if id_of(ad) in jobs]

    try:
        wait_for(lambda: not left(), f"{' '.join(jobs)} to leave {pool.name}", PATIENCE)
    except SandboxError as error:
        raise SandboxError(f"{error}. Still there: {left()[:5]}") from None


def wait_empty(*pools):
    for pool in pools:
        wait_for(lambda pool=pool: not pool.jobs(attributes=["ClusterId"]), f"{pool.name} to empty", PATIENCE)


def copy_id(pool, job):
    def look():
        return pool.run("condor_q", job, "-af", "GridJobId").split()[3:]

    return wait_for(look, f"job {job} to be submitted", PATIENCE)[0]


def originals(ads):
    """For each copy, the id of its job at the access point."""
    return sorted(ad["SubmitterGlobalJobId"].split("#")[1] for ad in ads)


def copies(site, constraint="true"):
    """The local ids of the jobs that the site has a copy of, once for each copy."""
    return originals(site.jobs(f"SubmitterGlobalJobId =!= undefined && ({constraint})", ["SubmitterGlobalJobId"]))


def copies_ever(site):
    """The same, with the copies that have left. Ask only while none is leaving."""
    return sorted(
        copies(site) + originals(site.history("SubmitterGlobalJobId =!= undefined", ["SubmitterGlobalJobId"]))
    )


def settle(site, jobs):
    wait_for(lambda: copies(site) == sorted(jobs), f"{site.name} to have exactly {jobs}", PATIENCE)


def drop(schedd, *jobs):
    """Takes jobs out of a queue with no regard for their copies."""
    schedd.run("condor_rm", *jobs)
    schedd.run("condor_rm", "-forcex", *jobs, check=False)
    wait_gone(schedd, *jobs)
