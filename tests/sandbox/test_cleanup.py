"""However a sandbox's owner ends, nothing of the sandbox is left, and nothing else is harmed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gridmanager_sandbox import wait_for

# Ends up with a frozen collector, and a detached job whose starter and startd are dead.
OWNER = """
import json, signal, sys, psutil
from gridmanager_sandbox import Sandbox, wait_for
signal.signal(signal.SIGINT, signal.default_int_handler)
with Sandbox() as box:
    pool, owner = box.pool("site", slots=1), box.owners[0]
    pool.submit("executable = /usr/bin/setsid\\narguments = --fork --wait sleep 300", owner, box.workdir(owner))
    startd = psutil.Process(pool.pid("startd"))
    sleepers = lambda: [process for process in psutil.process_iter(["name"]) if process.info["name"] == "sleep"]
    [job] = wait_for(lambda: set(sleepers()) & set(startd.children(recursive=True)), "the job")
    for process in [startd, *startd.children()]:
        process.kill()
    pool.freeze("collector")
    print(json.dumps([str(box.folder), job.pid]), flush=True)
    sys.stdin.read()
"""


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left(box, ending):
    neighbour = box.pool("neighbour")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], start_new_session=True, **pipes) as owner:
        folder, job = json.loads(owner.stdout.readline())
        processes = psutil.Process(owner.pid).children(recursive=True)
        assert job in [process.pid for process in processes]
        if ending:
            os.killpg(owner.pid, ending)
    wait_for(lambda: not Path(folder).exists() and not any(map(running, processes)), "the clean-up", 20)
    assert neighbour.jobs() == []
