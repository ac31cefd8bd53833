"""A count and a guard that only a schedd evaluates, at each version of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import astuple

from gridmanager.access_point import reader
from gridmanager.access_point.queue_writer import Round
from gridmanager.access_point.requests import JobPlan, Write
from gridmanager.bindings.expressions import Expression
from gridmanager.bindings.queue import Queue
from gridmanager.core.jobs import Status
from gridmanager.core.plans.changes import Enter, Guard
from gridmanager_sandbox import CURRENT, OLD_PEERS, STABLE

SITE = "arc https://ce.invalid/arex"


def count_and_complete(address):
    """Runs with the pool's configuration. Jobs 1.0 and 1.1 have never been held, and 1.2 and 1.3 once."""
    queue = Queue(address)

    def hold_and_release(*jobs):
        for action in ("Hold", "Release"):
            queue.act(action, jobs, "for the test")

    hold_and_release("1.2", "1.3")
    queue.set(["1.0", "1.1", "1.2"], "GridJobId", f"{SITE} 7")
    queue.set(["1.2"], "JobStatus", 2)
    queue.set(["1.1"], "GridResource", Expression(f'ProcId > 0 ? "{SITE}" : Cmd'))
    queue.set(["1.3"], "JobCount", 1)
    counts = [astuple(each) for each in reader.count_copies(queue, "JobUniverse == 9")]
    jobs = reader.read_jobs(queue, None, "true").jobs
    hold_and_release("1.1", "1.3")
    plans = [JobPlan(job, [Enter(Status.COMPLETED, Guard.NOT_HELD_SINCE)], checked=False) for job in jobs]
    print(json.dumps([sorted(counts), sorted(Round(queue, Write(plans)).write().made)]))


@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_copies_are_counted_by_kind_and_a_job_that_was_held_since_it_was_read_is_not_completed(box, suite):
    pool, owner = box.pool("ap", stock=False, suite=suite, extra=OLD_PEERS), box.owners[0]
    job = f"universe = grid\ngrid_resource = {SITE}\nexecutable = /bin/true\nleave_in_queue = true"
    pool.submit(f"{job}\nscitokens_file = {box.token(box.workdir(owner) / 'token', owner)}\nqueue 4", owner, Path("/"))
    script = f"from {__name__} import count_and_complete; count_and_complete({pool.sinful()!r})"
    env = pool.env | {"PYTHONPATH": ":".join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == [[["", owner, 1, 1], [SITE, owner, 1, 1], [SITE, owner, 2, 1]], ["1.0", "1.2"]]
