"""The measuring of a service's processes, on a stand-in that has one of each kind."""

import subprocess
import sys

import pytest

from benchmarks.chaos.census import Census
from benchmarks.chaos.evidence import MAIN
from gridmanager_sandbox import wait_for

# Those that live end when their input does.
STAND_IN = """
import os, socket, sys

sockets = [socket.socket(socket.AF_UNIX) for _ in range(int(sys.argv[1]))]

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


@pytest.mark.parametrize(("sockets", "counted"), [(0, 0), (1, 0), (9, 8)], ids=["closed", "open", "leaked"])
def test_it_sees_a_zombie_an_orphan_and_what_a_child_holds(sockets, counted):
    with subprocess.Popen([sys.executable, "-c", STAND_IN, str(sockets)], stdin=subprocess.PIPE) as main:

        def complete():
            sample = Census().take(main.pid, settled=True)
            return sample if sample and (sample.descendants, sample.strays, len(sample.usage)) == (5, 2, 4) else None

        usage = wait_for(complete, "a fork server, a child with one of its own, a zombie and an orphan", 10).usage
    assert [name.split()[0] for name, each in usage.items() if each.megabytes > 20 and each.descriptors > 50] == [
        "child",
        "child",
    ]
    assert usage[MAIN].descriptors == 3 + counted  # Only the socket of the fork server's living child is taken off.
