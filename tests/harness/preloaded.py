"""Starts the service and its commands by forking a process that has imported them.

Python's imports were over a third of all the processor time that the tests on daemons took. So each test process has
one server, which forks the sandbox's reapers, and those fork what would have been `python -m gridmanager`. A command
whose environment would change how Python starts gets a new interpreter, and so does the service's own fork server.
"""

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from functools import cache
from pathlib import Path

from gridmanager_sandbox import reaper

CHECKOUT = str(Path(__file__).parents[2])
PROGRAMS = [[sys.executable, "-m", module] for module in ("gridmanager", "gridmanager_sandbox.as_user")]
IMPORTED = ("gridmanager.cli.main", "gridmanager.service.daemon", "gridmanager.service.checkup")
READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "MALLOC_")


def start_reaper(sandbox):
    """Stands in for `Keeper.start_reaper`."""
    (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
    socket.send_fds(_server(os.getpid()), [b"." + os.fsencode(sandbox or "")], [its_input, its_output])
    os.close(its_input)
    os.close(its_output)
    return open(our_output, "wb"), open(our_input, "rb"), lambda: None


@cache
def _server(owner):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(owner)]
        environment = {**os.environ, "PYTHONPATH": CHECKOUT}
        server = subprocess.Popen(command, stdin=theirs, env=environment, start_new_session=True)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _serve(owner):
    """When it ends, so does each reaper, which takes it for its owner."""
    sys.dont_write_bytecode = False
    for module in IMPORTED:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control, server = socket.socket(fileno=os.dup(0)), os.getpid()
    while os.getppid() == owner:
        if not select.select([control], [], [], 0.25)[0]:
            continue
        message, pipes, _, _ = socket.recv_fds(control, 4096, 2)
        if not message:
            return
        if os.fork() == 0:
            with _then_exit():
                control.close()
                _take_over(pipes)
                reaper.main(server, os.fsdecode(message[1:]), _ForkingReaper())
        for each in pipes:
            os.close(each)


def _take_over(streams):
    os.setsid()
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, 1024)


@contextlib.contextmanager
def _then_exit():
    """As the interpreter would, less its taking apart of all objects."""
    status = 1
    try:
        try:
            yield
            status = 0
        except SystemExit as end:
            if isinstance(end.code, int | None):
                status = end.code or 0
            else:
                print(end.code, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _how_python_starts(environment):
    found = {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}
    found.pop("PYTHONDONTWRITEBYTECODE", None)
    if found.get("LC_CTYPE") == "C.UTF-8":  # Python sets that for itself.
        del found["LC_CTYPE"]
    return {**found, "PYTHONPATH": set(found.get("PYTHONPATH", "").split(os.pathsep))}


class _ForkingReaper(reaper.Reaper):
    def spawn(self, command, env, cwd, stdout, stderr):
        if command[:3] not in PROGRAMS or _how_python_starts(env) != _how_python_starts(os.environ):
            return super().spawn(command, env, cwd, stdout, stderr)
        with open(os.devnull) as nothing, open(stdout, "ab") as output, open(stderr, "ab") as errors:
            usual = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Or our handlers would get one.
            if (pid := os.fork()) == 0:
                with _then_exit():
                    _take_over([each.fileno() for each in (nothing, output, errors)])
                    signal.pthread_sigmask(signal.SIG_SETMASK, usual)
                    _run(command[2], command[3:], env, cwd)
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        self.children[pid] = _Forked(pid)
        return pid


def _run(module, arguments, environment, folder):
    os.umask(0o022)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class _Forked:
    """What a reaper needs of `Popen`."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        return self.wait(os.WNOHANG)

    def wait(self, options=0):
        if self.returncode is None and (found := os.waitpid(self.pid, options))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
