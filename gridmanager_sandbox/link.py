"""A link on loopback that stands in front of a server: it can be long, and it can spoil the replies."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator

from gridmanager_sandbox.host import LOOPBACK

CHUNK = 65536
CHUNKS_IN_FLIGHT = 128  # Beyond these the sender has to wait, as it does for a full TCP window.


class Link:
    """Passes the connections to its `port` on to the server's, and counts them.

    `round_trip` is in seconds, and can be set at any time. A change of behaviour applies to open connections too. It
    runs in a thread, and calls into HTCondor's bindings hold the GIL: make those from another process.
    """

    def __init__(self, host: str, port: int, server_port: int, round_trip: float) -> None:
        self.round_trip = round_trip
        self.connections = 0
        self.cuts = 0
        self.reply_bytes = 0
        self._limit: int | None = None
        self._rate: float | None = None
        self._slow_after = 0
        self._open: set[asyncio.Task[object]] = set()  # The loop holds its tasks only weakly.
        self._server_port = server_port
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, host, port))
        self.port: int = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._serve, name=f"link to {server_port}", daemon=True)
        self._thread.start()

    def cut(self, after: int) -> None:
        """Closes each connection whose reply goes past `after` bytes, the security handshake included."""
        self._limit, self._rate = after, None

    def trickle(self, bytes_per_second: float = 10, after: int = 0) -> None:
        """Slows each reply down once `after` bytes of it have passed."""
        self._limit, self._rate, self._slow_after = None, bytes_per_second, after

    def pass_through(self) -> None:
        """Ends a `cut` or a `trickle`. The round trip stays."""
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
            # TCP's handshake. The server learns of a connection only with its third packet, which the request follows.
            await asyncio.sleep(self.round_trip)
            async with self._line(requests) as asked:
                await asyncio.sleep(self.round_trip / 2)
                replies, server = await asyncio.open_connection(LOOPBACK, self._server_port)
                forwarding = asyncio.create_task(self._forward_requests(asked, server))
                try:
                    async with self._line(replies) as answered:
                        await self._forward_replies(answered, client)
                finally:
                    forwarding.cancel()
                    server.close()

    @contextlib.asynccontextmanager
    async def _line(self, source: asyncio.StreamReader) -> AsyncIterator["_DelayLine"]:
        line = _DelayLine()
        filling = asyncio.create_task(self._fill(line, source))
        try:
            yield line
        finally:
            filling.cancel()

    async def _fill(self, line: "_DelayLine", source: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(CHUNK):
                await line.put(data, self.round_trip / 2)
        await line.put(b"", self.round_trip / 2)

    async def _forward_requests(self, requests: "_DelayLine", server: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await requests.get():
                server.write(data)
                await server.drain()
            server.write_eof()

    async def _forward_replies(self, replies: "_DelayLine", client: asyncio.StreamWriter) -> None:
        sent = 0
        pending = b""
        while pending := pending or await replies.get():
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


class _DelayLine:
    """One direction of a connection. Chunks travel at the same time, and arrive in order."""

    def __init__(self) -> None:
        self._in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(CHUNKS_IN_FLIGHT)

    async def put(self, data: bytes, delay: float) -> None:
        await self._in_flight.put((time.monotonic() + delay, data))

    async def get(self) -> bytes:
        due, data = await self._in_flight.get()
        await asyncio.sleep(due - time.monotonic())
        return data
