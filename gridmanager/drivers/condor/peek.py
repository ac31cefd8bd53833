"""Reads the end of a running copy's stdout or stderr from its worker node. The bindings can't, so condor_tail does."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
from typing import IO

from gridmanager.bindings.configuration import assumed, configured
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.interface import Stream

PATIENCE = 20.0  # Seconds. A worker node behind a firewall never answers.
_PRESENTED = ("SCITOKENS_FILE", "SEC_CLIENT_AUTHENTICATION_METHODS", "AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR")
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def peek(queue: Queue, remote_id: str, stream: Stream, most: int) -> bytes:
    program = shutil.which("condor_tail", path=configured("BIN")) or shutil.which("condor_tail")
    if program is None:
        raise _refusal("condor_tail is not installed on this host")
    queue.presents()
    shown = {f"_CONDOR_{scope}{name}": configured(name) for name in (*_PRESENTED, *assumed) for scope in ("", "TOOL.")}
    command = [program, "-name", queue.address, "-maxbytes", str(most), *["-stderr"] * (stream == "Err"), remote_id]

    def confine() -> None:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * most, 2 * most))  # Whatever the site sends.

    with open(os.memfd_create("out"), "w+b") as out, open(os.memfd_create("err"), "w+b") as err:
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **{name: str(each) for name, each in shown.items() if each is not None}},
                preexec_fn=confine,
                timeout=PATIENCE,
            )
        except subprocess.TimeoutExpired:
            raise _refusal(f"its worker node gave no answer in {PATIENCE:g} s") from None
        except OSError as error:
            raise _refusal(f"{program} can't be run: {error.strerror}") from None
        if done.returncode:
            raise _refusal(f"condor_tail says: {_contents(err).decode(errors='replace').strip() or 'nothing'}")
        return _contents(out)


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _refusal(reason: str) -> CallError:
    return CallError(Failure(Cause.REJECTED, clipped(reason)))
