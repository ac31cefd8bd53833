"""What the tests of the operator's tools share."""

import fcntl
import json
import os
import pty
import re
import select
import socket
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager

from gridmanager.sandbox import wait_for
from gridmanager.service.api.protocol import socket_path

PATIENT = {"poll": {"timeout": "60s"}}  # No deadline may decide a test on a busy machine.
COMMAND = [sys.executable, "-m", "gridmanager"]
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
IDLE_JOB = "executable = /bin/true\ntransfer_executable = false\n"


def grid_jobs(box, access_point, resource, count=1, extra=""):
    owner = box.owners[0]
    description = f"universe = grid\ngrid_resource = {resource}\n{IDLE_JOB}{extra}\nqueue {count}"
    return access_point.submit(description, owner, box.workdir(owner))


def placed_jobs(box, access_point, site, count=1, extra=""):
    """Jobs with copies at a site, as a gridmanager leaves them. Returns the local ids and the remote ones."""
    owner = box.owners[0]
    copies = site.submit(f'{IDLE_JOB}+SubmitterId = "{access_point.name}"\nqueue {count}', owner, box.workdir(owner))
    link = f'+GridJobId = "{site.resource} {cluster(copies)}.$(Process)"\n{extra}'
    return grid_jobs(box, access_point, site.resource, count, link), copies


def cluster(ids):
    return ids[0].partition(".")[0]


def answer(service, *arguments, status=0):
    done = service.cli(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def prose(service, *arguments, status=0):
    done = service.cli(*arguments)
    assert done.returncode == status, done.stderr
    print(done.stdout)
    return done.stdout


def connect(service):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    with socket_path(service.state_dir) as path:
        connection.connect(path)
    return connection


class Terminal:
    """The far end of a command's terminal."""

    def __init__(self, descriptor, process):
        self.process, self._descriptor, self._bytes = process, descriptor, b""

    def read(self):
        """All that was written so far."""
        try:
            while select.select([self._descriptor], [], [], 0)[0] and (chunk := os.read(self._descriptor, 65536)):
                self._bytes += chunk
        except OSError:
            pass  # The command has ended.
        return self._bytes.decode(errors="replace").replace("\r\n", "\n")

    def wait_for(self, text):
        wait_for(lambda: text in ESCAPE.sub("", self.read()), f"{text!r} on the terminal")

    def finish(self):
        wait_for(lambda: self.read() is not None and self.process.poll() is not None, "the command to end")
        return self.read()


@contextmanager
def terminal(service, *arguments, **variables):
    """Runs a command on a terminal of 80 columns and 24 lines."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = {name: value for name, value in service.env.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
    env |= {"TERM": "xterm", **variables}
    process = subprocess.Popen([*COMMAND, *arguments], env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def on_terminal(service, *arguments, **variables):
    with terminal(service, *arguments, **variables) as screen:
        print(text := screen.finish())
        return text


def widest(text):
    return max(map(len, ESCAPE.sub("", text).splitlines()))
