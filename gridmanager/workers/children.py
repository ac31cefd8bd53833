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
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias, TypeVar, cast

import msgspec
import psutil

from gridmanager.access_point.requests import Describe, Write
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.requests import Request
from gridmanager.drivers import GRID_TYPES
from gridmanager.drivers.requests import SiteRequest
from gridmanager.workers.limiter import Limiter
from gridmanager.workers.protocol import GREETING, HEADER, RELOAD, REUSE_FOR, AnyRequest, Call, Frame, framed

Reply = TypeVar("Reply")

LARGEST_REPLY = 2**29  # Bytes: room for a million local jobs.
START_TIMEOUT = 20.0  # Seconds for the fork server to produce a child, its own start included.
DYING_TAKES = 0.25  # Seconds after which a fork server that was killed is seen to be dead, and is replaced.
REUSE_BELOW = 2**17  # Bytes of reply. A child that built a larger one has grown.
WRITER_REUSE_BELOW = 2**21  # The same for the writer, whose recent ads spare the schedd its walks.
WATCH_EVERY = 1.0  # Seconds.
# How many idle children are kept, and for how many seconds. Those for questions, those for owners' files and those for
# batches are apart, so that no burst of the others can push out the children that probe.
KEPT_FOR_CALLS = (48, 75.0)
KEPT_FOR_SESSIONS = (24, 20.0)
BRIEFLY = 7.0  # Seconds, for a child that is one too many, or has no session with a site to lose.

Watch: TypeAlias = Callable[[float], Failure | None]
"""Is told for how long a call has made no progress, and returns the reason for cutting it off, if there is one."""


@dataclass(eq=False)
class _Child:
    connection: socket.socket
    owner: str | None
    pid: int = 0
    born_at: float = field(default_factory=time.monotonic)
    kept_for: str | None = None
    renewals: int = 0  # How often the configuration had been read again when it was born.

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

    async def watched(self, frame: bytes, watch: Watch) -> tuple[int, bytearray]:
        """The bindings report no progress. But a process that waits for a site or a disk is woken by nothing else."""
        exchange = asyncio.ensure_future(self.exchange(frame))
        wakings, moved_at = None, time.monotonic()
        try:
            while not (await asyncio.wait([exchange], timeout=WATCH_EVERY))[0]:
                before, now = wakings, time.monotonic()
                with contextlib.suppress(psutil.Error):  # It has died, and the exchange is about to say so.
                    threads = psutil.Process(self.pid).threads()
                    wakings = sum(sum(psutil.Process(each.id).num_ctx_switches()) for each in threads)
                if before is not None and wakings != before:
                    moved_at = now
                if failure := watch(now - moved_at):
                    raise CallError(failure)
            return exchange.result()
        finally:
            exchange.cancel()
            await asyncio.wait([exchange])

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


class _Kept:
    """Up to `most` idle children, each for `idle_for` seconds."""

    def __init__(self, most: int, idle_for: float) -> None:
        self._most, self._idle_for = most, idle_for
        self._expiries: dict[_Child, asyncio.TimerHandle] = {}  # The least recently used comes first.

    def take(self, owner: str | None, reuse: str) -> _Child | None:
        idle = [child for child in self._expiries if (child.owner, child.kept_for) == (owner, reuse)]
        for child in sorted(idle, key=lambda each: each.born_at):  # The oldest has the most sessions.
            self._expiries.pop(child).cancel()
            if child.alive():
                return child
            child.connection.close()
        return None

    def add(self, child: _Child, reuse: str) -> None:
        child.kept_for, left = reuse, child.born_at + REUSE_FOR - time.monotonic()
        alike = [each for each in self._expiries if (each.owner, each.kept_for) == (child.owner, reuse)]
        if child.owner is None or any(each.born_at < child.born_at for each in alike):
            left = min(left, BRIEFLY)
        self._expiries[child] = asyncio.get_running_loop().call_later(min(self._idle_for, left), self._drop, child)
        if len(self._expiries) > self._most:
            self._drop(self._one_too_many(child))

    def _one_too_many(self, newest: _Child) -> _Child:
        """The least recently used of the owner who has the most.

        Among owners with one each, the newest goes. They call in turn, so otherwise each would go just before its use.
        """
        counts = Counter(child.owner for child in self._expiries)
        owner = max(counts, key=lambda each: (counts[each], each == newest.owner))
        return next(child for child in self._expiries if child.owner == owner)

    def clear(self) -> None:
        for child in list(self._expiries):
            self._drop(child)

    def _drop(self, child: _Child) -> None:
        self._expiries.pop(child).cancel()
        child.connection.close()  # It is idle, and exits when it sees this.


class Session:
    """A run of calls in one child, which is started or taken from the kept ones when it is first needed."""

    def __init__(self, children: "Children", kept: _Kept, owner: str | None, reuse: str | None) -> None:
        self._children, self._kept, self._owner, self._reuse = children, kept, owner, reuse
        self._child: _Child | None = None
        self._calls = 0
        self._secondhand = self._fit = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    async def call(self, request: Request[Reply], timeout: float, watch: Watch | None = None) -> Reply | Failure:
        children, owner, reuse = self._children, self._owner, self._reuse
        if self._child is None:
            kept = self._kept.take(owner, reuse) if reuse else None
            self._calls, self._secondhand = 0, kept is not None
            try:
                self._child = kept or await children.start(owner)
            except (OSError, EOFError) as error:
                reason = f"could not start a child process: {children.startup_error() or str(error) or 'no answer'}"
                return Failure(Cause.CRASHED, reason, local=True)
        child, self._fit, self._calls = self._child, False, self._calls + 1
        local = children.local_address, children.maps_users
        settings = children.settings_for(request)
        call = framed(Frame.CALL, Call(owner, *local, timeout, bool(reuse), cast(AnyRequest, request), settings))
        try:
            async with asyncio.timeout(timeout):
                kind, data = await (child.watched(call, watch) if watch else child.exchange(call))
            if kind == Frame.BUG:
                children.on_bug(*msgspec.msgpack.decode(data, type=tuple[str, str]))
                return Failure(Cause.CRASHED, "the service met a bug of its own")
            small = WRITER_REUSE_BELOW if isinstance(request, Write) else REUSE_BELOW
            self._fit = kind == Frame.REPLY and len(data) < small
            return cast(
                Reply | Failure, msgspec.msgpack.decode(data, type=Failure if kind == Frame.FAILURE else request.reply)
            )
        except CallError as error:
            return error.failure
        except TimeoutError:
            return Failure(Cause.TIMED_OUT, f"timed out after {timeout:g} s")
        except (OSError, EOFError, msgspec.DecodeError):
            return Failure(Cause.CRASHED, "the child process was killed, crashed, or ran out of memory")

    async def release(self) -> None:
        """Keeps the child for others if its last call went well, and otherwise ends it."""
        child, self._child = self._child, None
        if child and self._fit and self._reuse:
            self._children.keep(child, self._reuse, self._kept)
        elif child:
            await child.end()

    async def discard(self) -> bool:
        """After a failure. Says whether that was the first call to a kept child, whose sessions may be to blame."""
        suspect = self._secondhand and self._calls == 1
        self._fit = self._secondhand = False
        await self.release()
        while suspect and self._reuse and (sibling := self._kept.take(self._owner, self._reuse)):
            sibling.connection.close()
        return suspect


class Children:
    def __init__(self, grid_types: Iterable[str] = GRID_TYPES, locks: Sequence[int] = ()) -> None:
        """Children inherit `locks`, so that the next service can't start while one of them lives."""
        self.local_address: str | None = None
        self.maps_users = True
        self.for_local_calls: dict[str, str] = {}  # HTCondor's settings. Call `renew` after a change.
        self.for_site_calls: dict[str, str] = {}
        self.on_bug: Callable[[str, str], None] = lambda reason, where: None
        self._grid_types, self._locks = list(grid_types), locks
        self._renewals, self._startup_error = 0, ""
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._for_calls, self._for_files = _Kept(*KEPT_FOR_CALLS), _Kept(*KEPT_FOR_CALLS)
        self._for_sessions = _Kept(*KEPT_FOR_SESSIONS)

    async def call(
        self,
        request: Request[Reply],
        owner: str | None,
        limiter: Limiter | None,
        timeout: float,
        reuse: str | None = None,
    ) -> Reply | Failure:
        """Calls with the same `reuse` share a child, and so its security sessions, if they don't overlap.

        That is for frequent small calls from whose failure alone nothing is concluded.
        """
        kept = self._for_calls if owner is None or isinstance(request, SiteRequest) else self._for_files
        async with (
            limiter.acquire(owner or "") if limiter else contextlib.nullcontext(),
            Session(self, kept, owner, reuse) as session,
        ):
            return await session.call(request, timeout)

    def settings_for(self, request: Request[Reply]) -> dict[str, str]:
        if isinstance(request, Describe):  # It reads them, so one that is wrong must not keep it from its successor.
            return {}
        return self.for_site_calls if isinstance(request, SiteRequest) else self.for_local_calls

    def session(self, owner: str | None, reuse: str | None) -> Session:
        return Session(self, self._for_sessions, owner, reuse)

    def keep(self, child: _Child, reuse: str, kept: _Kept) -> None:
        if child.renewals < self._renewals or time.monotonic() - child.born_at >= REUSE_FOR:
            child.connection.close()
        else:
            kept.add(child, reuse)

    async def start(self, owner: str | None) -> _Child:
        try:
            return await self._fork(owner)
        except (ConnectionError, EOFError):
            await asyncio.sleep(DYING_TAKES)
            return await self._fork(owner)

    async def _fork(self, owner: str | None) -> _Child:
        control = self._running_server()
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        child = _Child(ours, owner, renewals=self._renewals)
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
        self._startup_error = ""
        return child

    def _running_server(self) -> socket.socket:
        if self._control is None or self._server is None or self._server.poll() is not None:
            self.close()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.setblocking(False)
            arguments = [str(theirs.fileno()), str(os.getpid()), *self._grid_types]
            with theirs:
                self._server = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.forkserver", *arguments],
                    pass_fds=[theirs.fileno(), *self._locks],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,  # It closes this once it has started.
                    start_new_session=True,
                )
            self._control = ours
        return self._control

    def startup_error(self) -> str:
        """The last line of a fork server that has died as it started, such as the import that failed."""
        if not (self._server and self._server.stderr):
            return ""
        os.set_blocking(self._server.stderr.fileno(), False)
        said = (self._server.stderr.read() or b"").decode(errors="replace").strip()
        self._startup_error = clipped(said.rpartition("\n")[2]) or self._startup_error
        return self._startup_error

    def renew(self) -> None:
        """Makes children from now on see HTCondor's configuration as it is on disk. Calls under way carry on."""
        self._renewals += 1
        self._release_kept()
        if self._control:
            with contextlib.suppress(OSError):
                self._control.send(RELOAD)

    def _release_kept(self) -> None:
        for kept in (self._for_calls, self._for_files, self._for_sessions):
            kept.clear()

    def close(self) -> None:
        """Ends the fork server, and with it every child. The next call starts a new one."""
        self._release_kept()
        if self._control and self._server:
            self._control.close()
            with self._server:
                self._server.kill()
        self._control = self._server = None
