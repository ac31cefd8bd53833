"""An access point under manage mode, with jobs that count their own runs."""

import json
from pathlib import Path

import htcondor2

from gridmanager.sandbox import wait_for

# Arguments: the work folder, the job's name, and an exit code for each run. The last code repeats.
PAYLOAD = """#!/bin/sh
folder=$1 name=$2
shift 2
echo $$ >> "$folder/$name.runs"
run=$(wc -l < "$folder/$name.runs")
while [ -e "$folder/$name.gate$run" ]; do sleep 0.2; done
echo "run $run"
[ "$run" -le $# ] && shift $((run - 1)) || shift $(($# - 1))
exit "$1"
"""
IDLE, RUNNING, REMOVED, COMPLETED, HELD = range(1, 6)


class Grid:
    def __init__(self, box):
        self.box = box
        self.truly_lost = set()
        self.owner = box.owners[0]
        self.local = box.pool("local", stock=False)
        self.service = box.service(
            self.local, {"mode": "manage", "submit": {"retry_delay": "200ms"}, "poll": {"timeout": "20s"}}
        )
        self.folder = box.workdir(self.owner)
        self.folder.chmod(0o777)  # A site may run the job under another account.
        (self.folder / "payload").write_text(PAYLOAD)
        (self.folder / "payload").chmod(0o755)

    def start(self, **settings):
        self.service.configure(settings)
        self.service.take_over()
        return self.service.start()

    def description(self, site, name, codes="0", extra=""):
        return (
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = {self.folder}/payload\n"
            f"arguments = {self.folder} {name} {codes}\noutput = {name}.out\nlog = {name}.log\n{extra}\n"
        )

    def submit(self, site, name="job", codes="0", extra="", count=1, owner=None):
        folder = self.box.workdir(owner) if owner else self.folder
        text = f"{self.description(site, name, codes, extra)}queue {count}\n"
        return self.local.submit(text, owner or self.owner, folder)

    def gate(self, name, run=1) -> Path:
        """That run of the job waits until this file is gone."""
        (path := self.folder / f"{name}.gate{run}").touch()
        return path

    def runs(self, name):
        path = self.folder / f"{name}.runs"
        return len(path.read_text().splitlines()) if path.exists() else 0

    def output(self, name):
        path = self.folder / f"{name}.out"
        return path.read_text().strip() if path.exists() else ""

    def logged(self, name):
        """The kinds of event in the job's own log."""
        return [event.type.name for event in htcondor2.JobEventLog(str(self.folder / f"{name}.log")).events(0)]

    def seen(self, jobs, site, status="IDLE"):
        """Waits until the service has seen the jobs with that status at that site."""
        for job in jobs:
            self.service.wait_event("job_status", job=job, resource=site.resource, remote_status=status)

    def ask(self, *arguments, status=0, user=None):
        done = self.service.cli(*arguments, "--json", user=user)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    def refused(self, *arguments, status=1, user=None):
        done = self.service.cli(*arguments, user=user)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return " ".join(done.stderr.split())

    def history(self, job, event):
        (life,) = self.ask("history", job)
        return [each for each in life["events"] if each["event"] == event]

    def polled(self, site, times=2):
        """Waits for further polls, after which the service has had its chance to act."""
        self.service.wait_event("poll", after=len(self.service.events()), count=times, schedd=site.name)

    def down(self, site):
        seen = len(self.service.events())
        site.kill()
        self.service.wait_event("resource_down", after=seen, schedd=site.name)


def copies(site):
    """The local ids of the jobs that the site has a copy of."""
    return sorted(ad["SubmitterGlobalJobId"].split("#")[1] for ad in site.jobs(attributes=["SubmitterGlobalJobId"]))


def settle(site, jobs):
    wait_for(lambda: copies(site) == sorted(jobs), f"{site.name} to have exactly {jobs}")


def alternatives(*sites):
    return f'+GridAlternatives = "{", ".join(site.resource for site in sites)}"'
