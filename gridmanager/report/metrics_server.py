"""Serves /metrics, /healthz and /readyz from the loop, at a cost that clients can't raise."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gridmanager.report.metrics import Metrics, Snapshot

MAX_CLIENTS = 64  # Far below the usual limit of 1,024 descriptors.
MAX_REQUEST = 8192  # Bytes.
CLIENT_DEADLINE = 10.0  # Seconds: Prometheus's own default time-out.
PAGE_LIFE = 1.0  # Seconds for which scrapes share one snapshot.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class MetricsServer:
    """Construct it on the running loop. Raises OSError if it can't listen."""

    def __init__(
        self,
        metrics: "Metrics",
        address: tuple[str, int],
        snapshot: Callable[[], "Snapshot"],
        ready: Callable[[], bool],
    ) -> None:
        self._metrics = metrics
        self._snapshot = snapshot
        self._ready = ready
        self._loop = asyncio.get_running_loop()
        self._clients: list[asyncio.Task[None]] = []
        self._page: asyncio.Task[bytes | None] | None = None
        self._socket = socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._listen()

    def close(self) -> None:
        """The address is free again when this returns."""
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        for client in self._clients:
            client.cancel()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Out of descriptors: the socket stays readable, and would spin the loop.
            self._loop.remove_reader(self._socket)
            self._loop.call_later(1, self._listen)
            return
        connection.setblocking(False)
        self._clients = [client for client in self._clients if not client.done()]
        if len(self._clients) >= MAX_CLIENTS:
            self._clients.pop(0).cancel()  # The oldest goes, so that idle clients can't lock a probe out.
        client = self._loop.create_task(self._serve(connection))
        client.add_done_callback(lambda _: connection.close())
        self._clients.append(client)

    async def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError):
            async with asyncio.timeout(CLIENT_DEADLINE):
                words = await self._read_request(connection)
                status, body = await self._answer(words)
                body = body or f"{status.phrase}\n".encode()
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {CONTENT_TYPE}\r\n"
                    f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
                )
                await self._loop.sock_sendall(connection, head.encode())
                if words[:1] != [b"HEAD"]:
                    await self._loop.sock_sendall(connection, body)

    async def _read_request(self, connection: socket.socket) -> list[bytes]:
        """The words of the request line, or none if the request is cut short or too long."""
        request = b""
        while b"\r\n\r\n" not in request and b"\n\n" not in request:
            chunk = await self._loop.sock_recv(connection, MAX_REQUEST)
            request += chunk
            if not chunk or len(request) > MAX_REQUEST:
                return []
        return request.partition(b"\n")[0].split()

    async def _answer(self, words: list[bytes]) -> tuple[HTTPStatus, bytes | None]:
        if len(words) != 3 or not words[2].startswith(b"HTTP/"):
            return HTTPStatus.BAD_REQUEST, None
        if words[0] not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, None
        match words[1].partition(b"?")[0]:
            case b"/healthz":
                return HTTPStatus.OK, None
            case b"/readyz":
                return HTTPStatus.OK if self._ready() else HTTPStatus.SERVICE_UNAVAILABLE, None
            case b"/metrics":
                self._page = self._page or self._loop.create_task(self._render())
                page = await asyncio.shield(self._page)
                return HTTPStatus.OK if page else HTTPStatus.INTERNAL_SERVER_ERROR, page
        return HTTPStatus.NOT_FOUND, None

    async def _render(self) -> bytes | None:
        try:
            return await asyncio.to_thread(self._metrics.render, self._snapshot())
        except Exception as error:
            self._loop.call_exception_handler({"message": "The metrics could not be collected", "exception": error})
            return None
        finally:
            self._loop.call_later(PAGE_LIFE, self._forget_page)

    def _forget_page(self) -> None:
        self._page = None
