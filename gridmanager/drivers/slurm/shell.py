"""A bash at the cluster, on this host or over ssh, that runs our scripts as the job's owner.

A script replies in parts, each of which ends with a random mark. So a banner or a profile can't pass for a reply, and
a reply that is cut off is never taken for a whole one.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from shlex import quote
from typing import NamedTuple, Self

from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.slurm import ssh
from gridmanager.drivers.slurm.names import Login
from gridmanager.drivers.slurm.process import Process

LARGEST_PART = 2**28  # Bytes.
# sbatch hands its environment to the job, which must get nothing of the service's.
_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|TZ|LANG|SLURM_CONF(_SERVER)?|(BLAHPD_CONFIG|GLITE)_LOCATION")
# It runs each script that it is sent, after its length. When its input ends, so does its process group, and with that
# any command that still runs. It is one line with no single quote or `!`, for any login shell to pass on.
_SERVER = (
    'set +Ceuf; gm=$(mktemp -d) || exit; gm_mark={mark}; gm_end() {{ rm -rf "$gm"; kill -KILL 0; }}; '
    'printf %s "$gm_mark"; {{ cat; gm_end; }} | '
    '{{ trap gm_end EXIT; while read -r n && head -c "$n" >"$gm/script"; do . "$gm/script"; done; }}'
)
_FUNCTIONS = """
gm_part() { printf %s "$gm_mark"; }
gm_keep() { local to=$gm/$1; shift; "$@" </dev/null >"$to.out" 2>"$to.err"; echo $? >"$to.status" || exit; }
gm_show() { local each; for each in status out err; do printf %s "$(<"$gm/$1.$each")$gm_mark"; done; }
gm_run() { gm_keep last "$@"; gm_show last; }
gm_within() { timeout --foreground --preserve-status -s KILL "$@"; }
"""


class Ran(NamedTuple):
    """What `gm_run` or `gm_show` tells of a command."""

    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        lines = dict.fromkeys(filter(None, map(str.strip, (self.err or self.out)[-2000:].splitlines())))
        said = "; ".join(list(lines)[-3:])
        return clipped(said or ("it did not end in time" if self.status == 137 else f"it exited with {self.status}"))


class Shell:
    """`setup` goes before the first script. All scripts run in one process."""

    def __init__(self, login: Login | None, setup: str = "") -> None:
        mark = os.urandom(12).hex()
        server = _SERVER.format(mark=f"{mark[:4]}\\{mark[4:]}")  # The program's own text may be echoed.
        environment = {"PATH": os.defpath} | {name: to for name, to in os.environ.items() if _INHERITED.fullmatch(name)}
        words = ["/bin/bash", "--norc", "-c", server]
        if login:
            words, environment = ssh.command(login, server, environment)
        self._process = Process(words, environment, guarded=bool(login))
        self._login, self._mark, self._setup = login, mark.encode(), _FUNCTIONS + setup
        self._received, self._began = b"", False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.__exit__()

    def send(self, script: str, data: Iterable[bytes] = ()) -> None:
        """The script must read all of the `data`. The braces keep any of it from running if it is cut off."""
        if not self._began:
            self.part()  # Whatever the login prints.
        text, self._setup, self._began = os.fsencode(f"{{ {self._setup}\n{script}\n}}\n"), "", True
        self._process.send(itertools.chain([b"%d\n%s" % (len(text), text)], data))

    def stream(self) -> Iterator[bytes]:
        """The next part, as it comes."""
        while True:
            data, found, rest = self._received.partition(self._mark)
            if not found:
                data, rest = data[: -len(self._mark)], data[-len(self._mark) :]
            self._received = rest
            if data:
                yield data
            if found:
                return
            if not (more := self._process.receive()):
                raise CallError(self._why_it_ended())
            self._received += more

    def data(self) -> bytes:
        found = bytearray()
        for chunk in self.stream():
            found += chunk
            if len(found) > LARGEST_PART:
                raise CallError(Failure(Cause.TOO_LARGE, f"a reply is larger than {LARGEST_PART >> 20} MiB"))
        return bytes(found)

    def part(self) -> str:
        return os.fsdecode(self.data())

    def ran(self) -> Ran:
        status, out, err = self.part(), self.part(), self.part()
        return Ran(int(status) if re.fullmatch("[0-9]{1,3}", status) else 255, out, err)

    def run(self, command: str) -> Ran:
        self.send(f"gm_run {command}")
        return self.ran()

    def _why_it_ended(self) -> Failure:
        said = self._process.errors
        if self._login and not self._began and (failure := ssh.explain(said)):
            return failure
        what = "the connection" if self._login else "the shell"
        return Failure(
            Cause.CUT_SHORT, clipped(f"{what} ended: {Ran(1, '', said).complaint}" if said else f"{what} ended")
        )


def quoted(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))
