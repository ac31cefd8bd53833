"""The small process that waits for the schedd's next signal, and then becomes the wrapper again."""

import os
import signal
import subprocess
import sys
import time

import pytest

from gridmanager.access_point import standby, standby_signals
from gridmanager.access_point.standby_signals import SIGNALS

WRAPPER = [sys.executable, "-c", "import signal; print('woken', *(each.name for each in signal.sigpending()))"]


@pytest.mark.parametrize(
    ("sent", "lifetime", "is_parent", "printed"),
    [
        pytest.param(signal.SIGUSR2, 600, True, "woken\n", id="new jobs"),
        pytest.param(signal.SIGUSR1, 600, True, "woken\n", id="removed jobs"),
        pytest.param(signal.SIGHUP, 600, True, "woken SIGHUP\n", id="a reconfiguration is passed on"),
        pytest.param(None, 0, True, "woken SIGHUP\n", id="its time is up"),
        pytest.param(signal.SIGTERM, 600, True, "", id="a stop"),
        pytest.param(None, 600, False, "", id="the schedd has gone"),
    ],
)
def test_what_ends_the_wait(sent, lifetime, is_parent, printed):
    schedd, ends = os.getpid() if is_parent else 1, time.monotonic() + lifetime
    command = [sys.executable, "-I", "-S", standby_signals.__file__, str(schedd), str(ends), *WRAPPER]
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
    try:
        if sent:
            process.send_signal(sent)
        assert (process.communicate(timeout=60)[0], process.returncode) == (printed, 0)
    finally:
        process.kill()


@pytest.mark.parametrize(("jobs", "seconds"), [(0, 2), (8000, 2), (100_000, 25), (1_000_000, 30)])
def test_the_longer_the_queue_the_less_often_the_wrapper_has_it_walked(jobs, seconds):
    assert standby.gap_for(jobs) == seconds
