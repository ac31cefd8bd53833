"""A TCP relay on loopback that stands in front of a schedd and can spoil its replies."""

import asyncio
import contextlib
import re
import threading

from gridmanager.sandbox.host import LOOPBACK
from gridmanager.sandbox.pool import Pool
from gridmanager.sandbox.schedd import Schedd


class Relay:
    """Listed in the pool's collector as a schedd of its own, so only jobs sent to its `resource` go through it.

    A change of behaviour applies to open connections too. It runs in a thread, and calls into HTCondor's bindings
    hold the GIL: make those from another process.
    """

    def __init__(self, pool: Pool, schedd: Schedd, name: str) -> None:
        self.name = f"{name}@localhost"
        self.address = pool.address
        self.resource = f"condor {self.name} {pool.address}"
        self.connections = 0
        self.cuts = 0
        self.reply_bytes = 0
        self._schedd = schedd
        self._limit: int | None = None
        self._rate: float | None = None
        self._slow_after = 0
        self._open: set[asyncio.Task[object]] = set()  # The loop holds its tasks only weakly.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, LOOPBACK, 0))
        port = self._server.sockets[0].getsockname()[1]
        self.sinful = f"<{LOOPBACK}:{port}?addrs={LOOPBACK}-{port}&alias=localhost&noUDP>"
        self._thread = threading.Thread(target=self._serve, name=f"relay {name}", daemon=True)
        self._thread.start()

    def cut(self, after: int) -> None:
        """Closes each connection whose reply goes past `after` bytes, the security handshake included."""
        self._limit, self._rate = after, None

    def trickle(self, bytes_per_second: float = 10, after: int = 0) -> None:
        """Slows each reply down once `after` bytes of it have passed."""
        self._limit, self._rate, self._slow_after = None, bytes_per_second, after

    def pass_through(self) -> None:
        self._limit, self._rate = None, None

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _serve(self) -> None:
        with self._runner, contextlib.closing(self._server):
            self._loop.run_forever()

    async def _connect(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self.connections += 1
        if task := asyncio.current_task():
            self._open.add(task)
            task.add_done_callback(self._open.discard)
        with contextlib.closing(client), contextlib.suppress(OSError, asyncio.CancelledError):
            port = int(re.split(r"[:?>]", self._schedd.sinful())[1])
            replies, schedd = await asyncio.open_connection(LOOPBACK, port)
            forwarding = asyncio.create_task(self._forward_requests(requests, schedd))
            try:
                await self._forward_replies(replies, client)
            finally:
                forwarding.cancel()
                schedd.close()

    async def _forward_requests(self, requests: asyncio.StreamReader, schedd: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            try:
                while data := await requests.read(65536):
                    schedd.write(data)
                    await schedd.drain()
            finally:
                schedd.write_eof()

    async def _forward_replies(self, replies: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        sent = 0
        pending = b""
        while pending := pending or await replies.read(65536):
            size = await self._allowance(sent, len(pending))
            if size <= 0:
                self.cuts += 1
                return
            client.write(pending[:size])
            await client.drain()
            pending = pending[size:]
            sent += size
            self.reply_bytes += size

    async def _allowance(self, sent: int, waiting: int) -> int:
        """How many of the waiting bytes may pass now."""
        limit, rate = self._limit, self._rate
        if limit is not None:
            return min(waiting, limit - sent)
        if rate is None:
            return waiting
        if sent < self._slow_after:
            return min(waiting, self._slow_after - sent)
        size = min(waiting, max(1, int(rate / 10)))
        await asyncio.sleep(size / rate)
        return size
