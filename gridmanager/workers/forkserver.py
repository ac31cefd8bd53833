"""A single-threaded process with the bindings loaded, which forks a child for each socket that it is sent."""

import contextlib
import gc
import os
import signal
import socket
import sys

import htcondor2

from gridmanager.drivers import load_drivers
from gridmanager.workers import child
from gridmanager.workers.protocol import RELOAD


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(control: socket.socket, service: int, grid_types: list[str]) -> None:
    child.die_with(service)
    drivers = load_drivers(grid_types)
    for driver in drivers.values():
        os.environ.update(driver.environment)
    htcondor2.reload_config()
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # To nowhere: the bindings print what sites say, unescaped.
    # systemd signals the whole unit. The service decides when its children end.
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, _reap)
    server = os.getpid()
    gc.freeze()
    gc.disable()  # A collection would touch, and so copy, the pages that children share.
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not message:
            return
        if message == RELOAD:
            htcondor2.reload_config()
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # Out of processes: the caller sees the socket close.
                if os.fork() == 0:
                    try:
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        control.close()
                        child.serve(socket.socket(fileno=descriptor), server, drivers)
                    finally:
                        os._exit(0)
            os.close(descriptor)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
