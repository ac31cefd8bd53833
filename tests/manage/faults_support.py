"""An access point in manage mode with jobs that keep count of their runs, and a way to stop it at any write."""

import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import psutil

from gridmanager.sandbox import wait_for

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
TERMINATED, ABORTED = 5, 9
PATIENCE = 240

# A copy that its own site restarts is still one copy, so the ledger has the copy's id.
PAYLOAD = """#!/bin/sh
grep ^GlobalJobId "$_CONDOR_JOB_AD" >> "$1/$2.runs"
while [ -e "$1/$2.gate" ]; do sleep 0.2; done
echo "output of $2"
cat input > "$2.result"
[ "$(sort -u "$1/$2.runs" | wc -l)" -ge "$3" ]
"""
SETTINGS = {
    "mode": "manage",
    "poll": {"interval": "500ms", "timeout": "30s"},
    "submit": {"retry_delay": "200ms"},
    "log": {"level": "info"},
}


class AccessPoint:
    def __init__(self, box, name="ap", settings=None):
        self.box, self.owner = box, box.owners[0]
        self.pool = box.pool(name)
        self.service = box.service(self.pool, SETTINGS)
        self.service.configure(settings or {})
        self.service.take_over()
        self.work = box.workdir(self.owner)
        self.ledger = box.workdir(self.owner)
        self.ledger.chmod(0o777)
        for file, contents in (("payload", PAYLOAD), ("input", "the input\n")):
            (self.work / file).write_text(contents)
            (self.work / file).chmod(0o755)

    def description(self, site, lines="", runs=1):
        """A job that succeeds on run number `runs`."""
        return (
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = payload\ntransfer_input_files = input\n"
            f"arguments = {self.ledger} $(Cluster).$(Process) {runs}\noutput = $(Cluster).$(Process).out\n"
            f"should_transfer_files = yes\nlog = events\n{lines}\n"
        )

    def submit(self, site, lines=""):
        return self.pool.submit(self.description(site, lines), self.owner, self.work)

    def user(self, tool, *arguments, check=True):
        return self.pool.run(tool, *arguments, user=self.owner, check=check)

    def queue(self):
        names = ["ClusterId", "ProcId", "JobStatus", "HoldReason", "GridJobId", "GridJobStatus", "GridManagerIntent"]
        return {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in self.pool.jobs(attributes=names)}

    def copies(self, site):
        """Our jobs at a site: pairs of local id and remote ad."""
        names = ["ClusterId", "ProcId", "JobStatus", "Requirements", "SubmitterGlobalJobId"]
        ads = site.jobs(f'SubmitterId == "{self.pool.name}"', names)
        return [(ad["SubmitterGlobalJobId"].split("#")[1], ad) for ad in ads]

    def runs(self, job):
        ledger = self.ledger / f"{job}.runs"
        return len(set(ledger.read_text().splitlines())) if ledger.exists() else 0

    def events(self, job):
        cluster, proc = map(int, job.split("."))
        pattern = rf"^(\d{{3}}) \({cluster:03}\.{proc:03}\."
        return [int(each) for each in re.findall(pattern, (self.work / "events").read_text(), re.MULTILINE)]

    def final_events(self, job):
        return [each for each in self.events(job) if each in (TERMINATED, ABORTED)]

    def wait_held(self, job):
        """Returns the reason."""
        return wait_for(lambda: (ad := self.queue()[job])["JobStatus"] == HELD and ad["HoldReason"], f"{job} held")

    def wait_idle_at_site(self, count):
        """Returns the jobs, once there are at least that many."""

        def look():
            there = [job for job, ad in self.queue().items() if ad.get("GridJobStatus") == "IDLE"]
            return len(there) >= count and there

        return wait_for(look, f"{count} jobs to be idle at their site", PATIENCE)

    def assert_done(self, jobs, runs=1):
        wait_for(lambda: not self.queue().keys() & set(jobs), "the jobs to leave the queue", PATIENCE)
        for job in jobs:
            assert (job, self.runs(job), self.final_events(job)) == (job, runs, [TERMINATED])
            assert (self.work / f"{job}.out").read_text() == f"output of {job}\n"
            assert (self.work / f"{job}.result").read_text() == "the input\n"

    def assert_clean(self, *sites):
        for site in sites:
            wait_for(lambda site=site: not self.copies(site), f"{site.name} to have no copy left")
        assert not self.service.events(("internal_error", "orphan"))

    def holds(self):
        return Counter(event["job"] for event in self.service.events("job_held"))


class Tripwire:
    """See faults_tripwire.py. A job is paused `most_per_job` times, and then only in a step that has had no pause."""

    def __init__(self, point, when, most_per_job):
        self.folder = point.box.workdir(point.owner)
        shutil.copy(Path(__file__).with_name("faults_tripwire.py"), self.folder / "sitecustomize.py")
        env = point.service.env
        env["PYTHONPATH"] += f"{os.pathsep}{self.folder}"
        env.update(TRIPWIRE_FOLDER=str(self.folder), TRIPWIRE_WHEN=when, TRIPWIRE_MOST_PER_JOB=str(most_per_job))

    def paused(self):
        return [Pause(path) for path in self.folder.glob("*.paused")]

    def points(self):
        return sorted(json.loads(path.read_text())["point"] for path in self.folder.glob("*.point"))


class Pause:
    def __init__(self, path):
        self._path = path
        found = json.loads(path.read_text())
        self.point, self.jobs = found["point"], found["jobs"]
        try:
            self._child = psutil.Process(found["pid"])
        except psutil.NoSuchProcess:
            self._child = None

    def kill(self):
        if self._child and self._child.is_running():
            self._child.kill()

    def resume(self):
        self._path.unlink()

    def over(self):
        return not (self._child and self._child.is_running())
