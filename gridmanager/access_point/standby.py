"""Waits in condor_gridmanager's place until it has a job.

The schedd keeps a gridmanager running for each owner who has grid jobs, ours included, and one with no job exits.
So there is one of these for each owner. It asks the bindings directly: `Queue`'s imports would double its size.
"""

import contextlib
import os
import signal
import sys
import time

import classad2
import htcondor2

from gridmanager.access_point import standby_signals
from gridmanager.access_point.standby_signals import SIGNALS, STOP, Signals
from gridmanager.bindings.configuration import is_on

LIFETIME = 600.0  # Seconds from its start or last waking. The schedd starts another if the owner still has grid jobs.
SHORTEST_GAP, LONGEST_GAP = 2.0, 30.0  # Seconds between two questions, each of which makes the schedd walk its queue.
WALK_RATE = 4000  # Jobs a second, that one owner's questions may make it walk. Between those two, this sets the gap.
QUIET_AFTER = 15.0  # Seconds with no question, after which the bindings are given up until the next.

# What condor_gridmanager asks for as it starts. While none runs, no job of its own can become External.
_AT_FIRST = 'Managed =!= "ScheddDone" && (JobStatus != 5 || Managed =?= "External")'
_LATER = 'Managed =!= "External" && Managed =!= "ScheddDone" && JobStatus != 5'


def wait_for_job(constraint: str) -> bool:
    """True when condor_gridmanager is to run, which is also the answer if the schedd can't be asked."""
    inherited = os.environ.get("CONDOR_INHERIT", "").split()  # The schedd's process id and address come first.
    if len(inherited) < 2 or is_on("NEVER_USE_KILL_FOR_DC_SIGNALS"):
        return True
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # So they stay pending until condor_gridmanager can take them.
    try:
        if not _wait(inherited[1], constraint):
            return False
    except (htcondor2.HTCondorException, ValueError):
        pass  # condor_gridmanager has a session with the schedd that we don't, and logs its own troubles.
    signal.raise_signal(signal.SIGUSR2)  # It does nothing before it is told of new jobs.
    return True


def gap_for(jobs: int) -> float:
    """In a queue of that many jobs. The schedd wakes an owner's standby at each submission and removal."""
    return min(max(jobs / WALK_RATE, SHORTEST_GAP), LONGEST_GAP)


def _wait(address: str, constraint: str) -> bool:
    queue = htcondor2.Schedd(classad2.ClassAd({"MyAddress": address, "MyType": "Scheduler", "CondorVersion": ""}))
    schedd, ends = os.getppid(), time.monotonic() + LIFETIME
    signals = Signals()
    due: float | None = 0.0
    wanted, asked, gap, leaving = _AT_FIRST, 0.0, 0.0, signal.SIGHUP in signal.sigpending()
    while os.getppid() == schedd:
        now = time.monotonic()
        leaving = leaving or now >= ends
        if leaving or (due is not None and now >= due):
            (counts,) = queue.query(f"{wanted} && {constraint}", opts=htcondor2.QueryOpt.SummaryOnly)
            if counts.get("Jobs") != 0:
                return True
            gap = gap_for(counts.get("AllusersJobs") or 0)
            wanted, asked, due = _LATER, time.monotonic(), None
        if leaving:
            break
        if due is None and now >= asked + QUIET_AFTER:
            waiter = [sys.executable, "-I", "-S", standby_signals.__file__, str(schedd), str(ends)]
            with contextlib.suppress(OSError):  # An upgrade is under way.
                os.execv(sys.executable, [*waiter, *sys.argv])
        if received := signals.wait((ends if due is None else due) - now):
            if received & STOP:
                return False
            leaving = signal.SIGHUP in received  # The next one gets the new configuration.
            due = asked + gap
    return False
