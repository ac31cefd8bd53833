"""The service's side of the child processes: deadlines, limits on their number, and reuse.

The bindings hold the interpreter lock, have no time-outs, keep credentials per process and sometimes crash. One
short-lived child for each call answers all four.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import msgspec

from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.workers.messages import (
    GREETING,
    HEADER,
    RELOAD,
    REUSE_FOR,
    AnyRequest,
    Call,
    Frame,
    Request,
    Scan,
    framed,
)

Reply = TypeVar("Reply")

LARGEST_REPLY = 2**29  # Bytes: room for a million local jobs.
START_TIMEOUT = 20.0  # Seconds for the fork server to produce a child, its own start included.
DYING_TAKES = 0.25  # Seconds after which a fork server that was killed is seen to be dead, and is replaced.
KEEP_IDLE_FOR = 60.0  # Seconds.
REUSE_BELOW = 2**17  # Bytes of reply. A child that built a larger one has grown.
MOST_KEPT = 32
_decode_scan = msgspec.msgpack.Decoder(Scan).decode


class Lane:
    """Caps the calls of one kind.

    `working` of them run at once. One that takes longer than `patience` seconds is waiting for a site, not using the
    processor, so it gives up its place. `most` caps them all, and so their memory. A call first lets those start that
    are already waiting in the lane that it is `behind`.
    """

    def __init__(self, working: int, most: int, patience: float, behind: "Lane | None" = None) -> None:
        self._working, self._most, self._patience = asyncio.Semaphore(working), asyncio.Semaphore(most), patience
        self._behind = behind

    @property
    def has_room(self) -> bool:
        """Whether a call would start at once."""
        return not (self._working.locked() or self._most.locked() or (self._behind and self._behind._working.locked()))

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[Callable[[], None]]:
        """Yields a way to give up the place before the patience is over."""
        if self._behind:
            async with self._behind._working:
                pass
        async with self._most:
            await self._working.acquire()
            holding = True

            def give_up() -> None:
                nonlocal holding
                if holding:
                    holding = False
                    self._working.release()

            timer = asyncio.get_running_loop().call_later(self._patience, give_up)
            try:
                yield give_up
            finally:
                timer.cancel()
                give_up()


@dataclass(eq=False)
class _Child:
    connection: socket.socket
    owner: str | None
    pid: int = 0
    born_at: float = field(default_factory=time.monotonic)
    used_at: float = 0.0
    kept_for: str | None = None

    async def receive(self, size: int) -> bytearray:
        data, filled = bytearray(size), 0
        while filled < size:
            count = await asyncio.get_running_loop().sock_recv_into(self.connection, memoryview(data)[filled:])
            if not count:
                raise EOFError
            filled += count
        return data

    async def exchange(self, frame: bytes) -> tuple[int, bytearray]:
        await asyncio.get_running_loop().sock_sendall(self.connection, frame)
        kind, size = HEADER.unpack(await self.receive(HEADER.size))
        if size > LARGEST_REPLY:
            raise CallError(Failure(Cause.TOO_LARGE, f"the reply is larger than {LARGEST_REPLY >> 20} MiB"))
        return kind, await self.receive(size)

    def alive(self) -> bool:
        """Only the child holds the other end, so while that is open its process id is still its own."""
        try:
            while self.connection.recv(2**16):
                pass
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

    async def end(self) -> None:
        """Returns once it is dead, so that nothing it was doing can overlap what comes next."""
        try:
            if self.pid and self.alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)
                with contextlib.suppress(OSError, EOFError, TimeoutError):
                    async with asyncio.timeout(5):  # One stuck in the kernel will never run our code again.
                        await self.receive(2**16)
        finally:
            self.connection.close()


class Children:
    def __init__(self, locks: Sequence[int] = ()) -> None:
        """Children inherit `locks`, so that the next service can't start while one of them lives."""
        self.local_address: str | None = None
        self._locks = locks
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._kept: list[_Child] = []

    async def call(
        self,
        request: Request[Reply],
        owner: str | None,
        lane: Lane | None,
        timeout: float,
        reuse: str | None = None,
        answer_scan: Callable[[Scan], Awaitable[object]] | None = None,
    ) -> Reply | Failure:
        """Calls with the same `reuse` share a child, and so its security sessions, if they don't overlap.

        That is for frequent small calls from whose failure alone nothing is concluded.
        """
        call = framed(Frame.CALL, Call(owner, self.local_address, timeout, bool(reuse), cast(AnyRequest, request)))
        async with lane.place() if lane else contextlib.nullcontext():
            try:
                child = (reuse and self._take(owner, reuse)) or await self._start(owner)
            except (OSError, EOFError) as error:
                reason = f"could not start a child process: {str(error) or 'no answer'}"
                return Failure(Cause.CRASHED, reason, local=True)
            keep, child.kept_for = False, reuse
            try:
                async with asyncio.timeout(timeout):
                    kind, data = await child.exchange(call)
                    while kind == Frame.SCAN:
                        answer = await answer_scan(_decode_scan(data)) if answer_scan else None
                        kind, data = await child.exchange(framed(Frame.REPLY, answer))
                worked = kind == Frame.REPLY
                keep = bool(reuse) and worked and len(data) < REUSE_BELOW
                return cast(Reply | Failure, msgspec.msgpack.decode(data, type=request.reply if worked else Failure))
            except CallError as error:
                return error.failure
            except TimeoutError:
                return Failure(Cause.TIMED_OUT, f"timed out after {timeout:g} s")
            except (OSError, EOFError, msgspec.DecodeError):
                return Failure(Cause.CRASHED, "the child process was killed, crashed, or ran out of memory")
            finally:
                if keep:
                    self._keep(child)
                else:
                    await child.end()

    def _take(self, owner: str | None, reuse: str) -> _Child | None:
        idle = [child for child in self._kept if (child.owner, child.kept_for) == (owner, reuse)]
        for child in sorted(idle, key=lambda each: each.born_at):  # The oldest has the most sessions.
            self._kept.remove(child)
            if child.alive():
                return child
            child.connection.close()
        return None

    def _keep(self, child: _Child) -> None:
        now = child.used_at = time.monotonic()
        self._kept.append(child)
        spent = [each for each in self._kept if now - each.born_at > REUSE_FOR or now - each.used_at > KEEP_IDLE_FOR]
        for each in {*spent, *self._kept[:-MOST_KEPT]}:
            self._kept.remove(each)
            each.connection.close()  # It is idle, and exits when it sees this.

    async def _start(self, owner: str | None) -> _Child:
        try:
            return await self._fork(owner)
        except (ConnectionError, EOFError):
            await asyncio.sleep(DYING_TAKES)
            return await self._fork(owner)

    async def _fork(self, owner: str | None) -> _Child:
        control = self._running_server()
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        child = _Child(ours, owner)
        try:
            with theirs:
                socket.send_fds(control, [b"."], [theirs.fileno()])
            async with asyncio.timeout(START_TIMEOUT):
                (child.pid,) = GREETING.unpack(await child.receive(GREETING.size))
        except BaseException as error:
            ours.close()
            if isinstance(error, TimeoutError) and control is self._control:
                self.close()
            raise
        return child

    def _running_server(self) -> socket.socket:
        if self._control is None or self._server is None or self._server.poll() is not None:
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.setblocking(False)
            with theirs:
                self._server = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.forkserver", str(theirs.fileno()), str(os.getpid())],
                    pass_fds=[theirs.fileno(), *self._locks],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # The bindings print what sites say, unescaped.
                    start_new_session=True,
                )
            self._control = ours
        return self._control

    def renew(self) -> None:
        """Makes children from now on see HTCondor's configuration as it is on disk. Calls under way carry on."""
        self._release_kept()
        if self._control:
            with contextlib.suppress(OSError):
                self._control.send(RELOAD)

    def _release_kept(self) -> None:
        for child in self._kept:
            child.connection.close()
        self._kept.clear()

    def close(self) -> None:
        """Ends the fork server, and with it every child. The next call starts a new one."""
        self._release_kept()
        if self._control and self._server:
            self._control.close()
            self._server.kill()
            self._server.wait()
        self._control = self._server = None
