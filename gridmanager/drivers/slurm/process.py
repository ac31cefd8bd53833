"""A program that a child talks to through pipes, in a session of its own, and so with no terminal to prompt on."""

import contextlib
import os
import select
import signal
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from gridmanager.core.failures import CallError, Cause, Failure

CHUNK = 2**16  # Bytes.
KEPT_OF_ERRORS = 8192
ENDS_WITHIN = 1.0  # Seconds after its input has.
# A child is killed at its deadline. That closes the pipe with this number, and the whole process group then goes too.
_GUARD = '{{ read -r _ <&{0} || kill -KILL 0; }} >/dev/null 2>&1 </dev/null & exec "$@" {0}<&-'


class Process:
    """One that isn't `guarded` must end all that it has started when its input ends."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], guarded: bool) -> None:
        theirs, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                ["/bin/bash", "-c", _GUARD.format(theirs), "bash", *words] if guarded else words,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                cwd="/",
                pass_fds=[theirs] * guarded,
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._lifeline)
            raise CallError(Failure(Cause.CRASHED, f"can't start bash: {error.strerror}", local=True)) from None
        finally:
            os.close(theirs)
        pipes = self._process.stdin, self._process.stdout, self._process.stderr
        self._input, self._output, self._errors = (each.fileno() for each in pipes if each)
        os.set_blocking(self._input, False)
        self._reading = {self._output, self._errors}
        self._sources: deque[Iterator[bytes]] = deque()
        self._unsent = self._said = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """After a proper end the guard stands down, as a kept connection may need the proxy that ssh has started."""
        process = self._process
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()
        try:
            process.wait(ENDS_WITHIN)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.write(self._lifeline, b"\n")
        os.close(self._lifeline)

    @property
    def errors(self) -> str:
        """The end of its stderr."""
        return self._said.decode(errors="replace").replace("\r", "")

    def send(self, chunks: Iterable[bytes]) -> None:
        """They go out during `receive`, so that neither side can block the other."""
        self._sources.append(iter(chunks))

    def receive(self) -> bytes:
        """The next of its output, which is empty at the end. It wakes only for data, which shows as progress."""
        while True:
            while not self._unsent and self._sources:
                if (chunk := next(self._sources[0], None)) is None:
                    self._sources.popleft()
                self._unsent = chunk or b""
            poll, ended = select.poll(), self._output not in self._reading
            for each in self._reading:
                poll.register(each, select.POLLIN)
            if self._unsent and not ended:
                poll.register(self._input, select.POLLOUT)
            if not (ready := dict(poll.poll(1000 * ENDS_WITHIN if ended else None) if self._reading else ())):
                return b""
            if self._input in ready:
                self._write()
            if self._errors in ready:
                self._said = (self._said + self._read(self._errors))[-KEPT_OF_ERRORS:]
            if self._output in ready and (data := self._read(self._output)):
                return data

    def _read(self, pipe: int) -> bytes:
        if not (data := os.read(pipe, CHUNK)):
            self._reading.remove(pipe)
        return data

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._input, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent = b""
            self._sources.clear()
