"""What the tests of manage mode share: a user's folder with a payload, and readers for its event logs."""

import os
import pwd
import re

from gridmanager.sandbox import wait_for

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
SUBMIT, EXECUTE, EVICT, TERMINATE, ABORT, HOLD, RELEASE = 0, 1, 4, 5, 9, 12, 13
UP, DOWN, GRID_SUBMIT, INFORMATION, UNKNOWN, KNOWN = 25, 26, 27, 28, 29, 30
PATIENCE = 120  # Seconds.

# Counts its starts and waits for its gate, both in the folder that is its argument.
GATED = """#!/bin/sh
echo "$2" >> "$1/starts"
while [ ! -e "$1/gate" ]; do sleep 0.3; done
echo "done $2"
"""


class Desk:
    """A folder from which one owner submits."""

    def __init__(self, box, pool, owner=None):
        self.pool, self.owner = pool, owner or box.owners[0]
        self.folder = box.workdir(self.owner)
        self.folder.chmod(0o777)  # A site may run the payload under another account.
        self.write("gated.sh", GATED, 0o755)
        self.write("starts", "", 0o666)

    def write(self, name, content, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(content))
        path.chmod(mode)
        for each in (path, path.parent):
            os.chown(each, pwd.getpwnam(self.owner).pw_uid, -1)
        return path

    def description(self, site, lines=""):
        return (
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = gated.sh\n"
            f"arguments = {self.folder} $(Cluster).$(Process)\noutput = $(Cluster).$(Process).out\n"
            f"log = events.log\nshould_transfer_files = yes\n{lines}\n"
        )

    def submit(self, site, lines="", count=1):
        return self.pool.submit(f"{self.description(site, lines)}queue {count}", self.owner, self.folder)

    def run(self, tool, *arguments):
        return self.pool.run(tool, *arguments, user=self.owner, cwd=self.folder)

    def open_gate(self):
        self.write("gate", "")

    def starts(self):
        return sorted((self.folder / "starts").read_text().split())

    def output(self, job):
        return (self.folder / f"{job}.out").read_text()

    def events(self, job, log="events.log"):
        return events_in(self.folder / log, job)

    def wait_logged(self, jobs, event, count=1):
        wait_for(lambda: all(self.events(job).count(event) >= count for job in jobs), f"event {event}", PATIENCE)


def events_in(log, job):
    headings = re.findall(rb"^(\d{3}) \((\d+)\.(\d+)\.", log.read_bytes(), re.MULTILINE)
    return [int(event) for event, cluster, proc in headings if f"{int(cluster)}.{int(proc)}" == job]


def id_of(ad):
    return f"{ad['ClusterId']}.{ad['ProcId']}"


def wait_ad(pool, job, **wanted):
    """The job's ad, once it has these values. None stands for undefined."""

    def look():
        ad = pool.job(job)
        return ad if ad and all(ad.get(name) == value for name, value in wanted.items()) else None

    return wait_for(look, f"job {job} at {pool.name} to have {wanted}", PATIENCE)


def copy_id(pool, job):
    def look():
        return pool.run("condor_q", job, "-af", "GridJobId").split()[3:]

    return wait_for(look, f"job {job} to be submitted", PATIENCE)[0]


def wait_empty(*pools):
    for pool in pools:
        wait_for(lambda pool=pool: not pool.jobs(attributes=["ClusterId"]), f"{pool.name} to empty", PATIENCE)


def manager(box, pool, **settings):
    """A service in manage mode that has taken over, and is not started yet."""
    service = box.service(pool, {"mode": "manage", "submit": {"retry_delay": 1}})
    service.configure({"poll": {"timeout": "30s"}})
    service.configure(settings)
    service.take_over()
    return service
