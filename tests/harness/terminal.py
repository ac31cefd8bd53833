"""Commands on a terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager

from gridmanager_sandbox import wait_for

COMMAND = [sys.executable, "-m", "gridmanager"]
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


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
