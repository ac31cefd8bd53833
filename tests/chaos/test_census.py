"""The measuring of a service's processes, on a stand-in that has one of each kind."""

import subprocess
import sys

from benchmarks.chaos.census import Census
from benchmarks.chaos.evidence import MAIN
from gridmanager_sandbox import wait_for

# Those that live end when their input does.
STAND_IN = """
import os

def fork(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid

def live():
    os.read(0, 1)

def hoard():
    held = [open(os.devnull) for _ in range(50)], b"x" * 20 * 2**20
    fork(live)
    live()

def serve():
    os.setsid()
    fork(lambda: None)
    os.waitpid(fork(lambda: fork(live)), 0)
    fork(hoard)
    live()

os.waitpid(fork(serve), 0)
"""


def test_it_sees_a_zombie_an_orphan_and_what_a_child_holds():
    with subprocess.Popen([sys.executable, "-c", STAND_IN], stdin=subprocess.PIPE) as main:

        def complete():
            sample = Census().take(main.pid, settled=True)
            return sample if sample and (sample.descendants, sample.strays, len(sample.usage)) == (5, 2, 4) else None

        usage = wait_for(complete, "a fork server, a child with one of its own, a zombie and an orphan", 10).usage
    assert [name.split()[0] for name, each in usage.items() if each.megabytes > 20 and each.descriptors > 50] == [
        "child",
        "child",
    ]
    assert usage[MAIN].descriptors == 3 - 1  # Only the fork server's living child is taken off.
