"""Hears the schedd on behalf of a condor_gridmanager that isn't running.

Run as a program, it waits for the next signal in a third of the memory that the bindings take, and then becomes
`gridmanager-stock` again. For that it must import nothing but the standard library.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time

NEWS = {signal.SIGUSR1, signal.SIGUSR2}  # Jobs were removed, or added.
STOP = {signal.SIGTERM, signal.SIGQUIT, signal.SIGINT}
SIGNALS = {*NEWS, *STOP, signal.SIGHUP}
LOOK_EVERY = 2.0  # Seconds between looks at whether the schedd is still there.


class Signals:
    """They must be blocked, and stay so outside `wait`: an `exec` then loses none."""

    def __init__(self) -> None:
        self._listeners = _inherited_listeners()
        self._pipe, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for each in SIGNALS:
            signal.signal(each, lambda *_: None)

    def wait(self, seconds: float) -> set[int]:
        """Returns those that came. It may return early with none."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        select.select([self._pipe, *self._listeners], [], [], max(min(seconds, LOOK_EVERY), 0))
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        received: set[int] = set()
        for ready in select.select([self._pipe, *self._listeners], [], [], 0)[0]:
            if ready == self._pipe:
                received.update(os.read(ready, 256))
            else:
                _turn_away(ready)
        return received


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


def main(schedd: int, ends: float, wrapper: list[str]) -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:  # What `ps` and `pkill` go by.
        name.write(os.path.basename(wrapper[0]))
    signals = Signals()
    while os.getppid() == schedd:
        received = signals.wait(ends - time.monotonic())
        if received & STOP:
            return
        if signal.SIGHUP in received or time.monotonic() >= ends:
            signal.raise_signal(signal.SIGHUP)  # The wrapper asks once more, and leaves.
        elif not received:
            continue
        os.execv(wrapper[0], wrapper)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
