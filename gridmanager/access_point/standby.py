"""Waits in condor_gridmanager's place until it has a job.

The schedd keeps a gridmanager running for each owner who has grid jobs, ours included, and one with no job exits.
So there is one of these for each owner. It asks the bindings directly: `Queue`'s imports would double its size.
"""

import contextlib
import os
import select
import signal
import socket
import time

import classad2
import htcondor2

from gridmanager.bindings.configuration import configured

LIFETIME = 600.0  # Seconds. The schedd starts another if the owner still has grid jobs.
SHORTEST_GAP = 2.0  # Seconds between two questions, each of which makes the schedd walk its queue.

_NEWS = {signal.SIGUSR1, signal.SIGUSR2}  # Jobs were removed, or added.
_STOP = {signal.SIGTERM, signal.SIGQUIT, signal.SIGINT}
_SIGNALS = {*_NEWS, *_STOP, signal.SIGHUP}
# What condor_gridmanager asks for as it starts. While none runs, no job of its own can become External.
_AT_FIRST = 'Managed =!= "ScheddDone" && (JobStatus != 5 || Managed =?= "External")'
_LATER = 'Managed =!= "External" && Managed =!= "ScheddDone" && JobStatus != 5'


def wait_for_job(constraint: str) -> bool:
    """True when condor_gridmanager is to run, which is also the answer if the schedd can't be asked."""
    inherited = os.environ.get("CONDOR_INHERIT", "").split()  # The schedd's process id and address come first.
    if len(inherited) < 2 or configured("NEVER_USE_KILL_FOR_DC_SIGNALS"):
        return True
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # So they stay pending until condor_gridmanager can take them.
    try:
        if not _wait(inherited[1], constraint):
            return False
    except (htcondor2.HTCondorException, ValueError):
        pass  # condor_gridmanager has a session with the schedd that we don't, and logs its own troubles.
    signal.raise_signal(signal.SIGUSR2)  # It does nothing before it is told of new jobs.
    return True


def _wait(address: str, constraint: str) -> bool:
    queue = htcondor2.Schedd(classad2.ClassAd({"MyAddress": address, "MyType": "Scheduler", "CondorVersion": ""}))
    schedd, ends = os.getppid(), time.monotonic() + LIFETIME
    listeners = _inherited_listeners()
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for each in _SIGNALS:
        signal.signal(each, lambda *_: None)

    due: float | None = 0.0
    wanted, asked, leaving = _AT_FIRST, 0.0, False
    while os.getppid() == schedd:
        now = time.monotonic()
        leaving = leaving or now >= ends
        if leaving or (due is not None and now >= due):
            if queue.query(f"{wanted} && {constraint}", ["ClusterId"], limit=1):
                return True
            wanted, asked, due = _LATER, time.monotonic(), None
        if leaving:
            break
        pause = SHORTEST_GAP if due is None else due - now
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        select.select([signals, *listeners], [], [], pause)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        for ready in select.select([signals, *listeners], [], [], 0)[0]:
            if ready != signals:
                _turn_away(ready)
                continue
            received = set(os.read(signals, 256))
            if received & _STOP:
                return False
            leaving = signal.SIGHUP in received  # The next one gets the new configuration.
            due = asked + SHORTEST_GAP
    return False


def _inherited_listeners() -> list[int]:
    """The command sockets that the schedd made for condor_gridmanager."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.append(descriptor)
    return found


def _turn_away(listener: int) -> None:
    """The schedd calls when one of our jobs has been edited, and must not be kept waiting."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(listener)) as each:
        each.accept()[0].close()
