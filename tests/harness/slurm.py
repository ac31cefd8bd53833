"""An access point that serves Slurm jobs too, and a look at its copies."""

import re

from gridmanager_sandbox import wait_for
from tests.harness.desk import ID, AccessPoint
from tests.harness.queues import PATIENCE

ALL_TYPES = ["condor", "slurm"]
QUICK = {"MessageTimeout": 3}  # For so long a tool tries a controller that is down.
RUN_IN_PLACE = "blah_run_in_workdir=yes"


class SlurmPoint(AccessPoint):
    """With a `login` node, its service has that node's ssh. Its payload tells runs apart by Slurm's id."""

    def __init__(self, box, pool, login=None, **settings):
        super().__init__(box, pool, **{"grid_types": ALL_TYPES, **settings})
        payload = (self.folder / "payload").read_text()
        self.write("payload", payload.replace("|| pwd", '|| echo "$SLURM_JOB_ID"'), 0o755)
        if login:
            login.serve(self.service)

    def description(self, site, lines="", name=ID, codes="0"):
        return super().description(site, f"transfer_output_files = {name}.result\n{lines}", name, codes)

    def copy(self, job):
        """Slurm's id."""

        def look():
            return re.findall(r"slurm/\d{8}/(\d+)", self.pool.run("condor_q", job, "-af", "GridJobId"))

        return wait_for(look, f"job {job} to be submitted", PATIENCE)[0]

    def wait_started(self, *jobs):
        wait_for(lambda: set(jobs) <= set(self.starts()), f"{jobs} to start", PATIENCE)

    def ended(self, job):
        """Its ad in the history."""
        cluster, proc = job.split(".")
        where = f"ClusterId == {cluster} && ProcId == {proc}"
        return wait_for(lambda: self.pool.history(where), f"job {job} to leave", PATIENCE)[0]


def wait_state(slurm, copy, *states):
    wait_for(lambda: slurm.jobs().get(copy) in states, f"Slurm's job {copy} to be {states}", PATIENCE)
