"""A user's folder, whose jobs count their runs, and an access point in manage mode that has one."""

import os
import pwd
from collections import Counter

from gridmanager_sandbox import wait_for
from tests.harness.queues import ABORT, HELD, PATIENCE, TERMINATE, events_in, settle, wait_ad, wait_gone
from tests.harness.services import manager

ID = "$(Cluster).$(Process)"
NEVER = "requirements = false\n"

# Arguments: the desk's folder, the job's name, and an exit code for each run. The last code repeats.
PAYLOAD = """#!/bin/sh
folder=$1 name=$2
shift 2
attempt=$(grep -f "$folder/run_attributes" "${_CONDOR_JOB_AD:-/dev/null}" || pwd)
echo "$name" $attempt >> "$folder/starts"
run=$(sort -u "$folder/starts" | cut -d ' ' -f 1 | grep -cxF "$name")
while [ -e "$folder/gate" ] || [ -e "$folder/$name.gate$run" ]; do sleep 0.3; done
echo "done $name"
echo "run $run of $(cat input)" > "$name.result"
[ "$run" -le $# ] && shift $((run - 1)) || shift $(($# - 1))
exit "$1"
"""


class Desk:
    """A folder from which one owner submits. While it is `gated`, its jobs start but don't end.

    Files and counts go by a job's name, which is its id unless it was given another.
    """

    def __init__(self, box, pool, owner=None, gated=True):
        self.box, self.pool, self.owner = box, pool, owner or box.owners[0]
        self.folder = box.workdir(self.owner)
        self.folder.chmod(0o777)  # A site may run the payload under another account.
        self.write("payload", PAYLOAD, 0o755)
        self.write("input", "the input")
        self.write("starts", "", 0o666)
        self.tell_runs_apart_by("GlobalJobId", "NumJobCompletions")
        if gated:
            self.close_gate()

    def write(self, name, content, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(content))
        path.chmod(mode)
        for each in (path, path.parent):
            os.chown(each, pwd.getpwnam(self.owner).pw_uid, -1)
        return path

    def tell_runs_apart_by(self, *attributes):
        """Of the copy's ad."""
        self.write("run_attributes", "".join(f"^{name}\n" for name in attributes))

    def description(self, site, lines="", name=ID, codes="0"):
        return (
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = payload\ntransfer_input_files = input\n"
            f"arguments = {self.folder} {name} {codes}\noutput = {name}.out\n"
            f"log = events.log\nshould_transfer_files = yes\n{lines}\n"
        )

    def submit(self, site, lines="", count=1, name=ID, codes="0"):
        return self.pool.submit(f"{self.description(site, lines, name, codes)}queue {count}", self.owner, self.folder)

    def run(self, tool, *arguments, check=True):
        """One of HTCondor's tools, as the owner."""
        return self.pool.run(tool, *arguments, user=self.owner, cwd=self.folder, check=check)

    def close_gate(self):
        self.write("gate", "")

    def open_gate(self):
        (self.folder / "gate").unlink(missing_ok=True)

    def gate(self, name, run=1):
        """That run of that job waits until this file is gone."""
        return self.write(f"{name}.gate{run}", "")

    def starts(self):
        """A name for each start, in their order."""
        return [line.split()[0] for line in self._starts()]

    def runs(self, name):
        """How many copies of the job have run. One that its own site restarts is still one."""
        return len({line for line in self._starts() if line.split()[0] == name})

    def _starts(self):
        return (self.folder / "starts").read_text().splitlines()

    def output(self, name):
        return (self.folder / f"{name}.out").read_text()

    def fetched_run(self, name):
        """The number of the run whose files came back, or None."""
        path = self.folder / f"{name}.result"
        return int(path.read_text().split()[1]) if path.exists() else None

    def events(self, job, log="events.log"):
        return events_in(self.folder / log, job)

    def final_events(self, job):
        return [each for each in self.events(job) if each in (TERMINATE, ABORT)]

    def wait_logged(self, jobs, event, count=1):
        wait_for(lambda: all(self.events(job).count(event) >= count for job in jobs), f"event {event}", PATIENCE)

    def wait_held(self, job):
        """Returns the reason."""
        return wait_ad(self.pool, job, JobStatus=HELD)["HoldReason"]

    def assert_done(self, jobs, runs=1):
        """Waits for the jobs to leave. Each ran that often, was logged as ended once, and has its output."""
        wait_gone(self.pool, *jobs)
        for job in jobs:
            assert (job, self.runs(job), self.final_events(job)) == (job, runs, [TERMINATE])
            assert self.output(job) == f"done {job}\n"
            assert (self.folder / f"{job}.result").read_text().endswith(" of the input\n")


class AccessPoint(Desk):
    """An open desk at a pool that a `service` has taken over. That is not started yet, and has these `settings`."""

    def __init__(self, box, pool=None, **settings):
        super().__init__(box, pool or box.pool("ap"), gated=False)
        self.service = manager(box, self.pool, **settings)

    def start(self, **settings):
        self.service.configure(settings)
        return self.service.start()

    def seen(self, jobs, site, status="IDLE"):
        """Waits until the service has seen the jobs with that status at that site."""
        for job in jobs:
            self.service.wait_event("job_status", job=job, resource=site.resource, remote_status=status)

    def holds(self):
        return Counter(event["job"] for event in self.service.events("job_held"))

    def assert_clean(self, *sites):
        for site in sites:
            settle(site, [])
        assert not self.service.events(("internal_error", "orphan"))


def alternatives(*sites):
    return f'+GridAlternatives = "{", ".join(site.resource for site in sites)}"'
