"""Serves /metrics, /healthz and /readyz with `prometheus_client`'s server, at a cost that clients can't raise."""

import asyncio
import io
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client.exposition import ThreadingWSGIServer

from gridmanager.report.metrics import Metrics
from gridmanager.report.samples import Snapshot

MAX_CLIENTS = 64  # Far below the usual limit of 1,024 descriptors.
MAX_REQUEST = 8192  # Bytes.
CLIENT_DEADLINE = 10.0  # Seconds: Prometheus's own default time-out.
PAGE_LIFE = 1.0  # Seconds for which scrapes share one snapshot.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class MetricsServer:
    """Construct it on the running loop, which gives every answer. Raises OSError if it can't listen."""

    def __init__(
        self, metrics: Metrics, address: tuple[str, int], snapshot: Callable[[], Snapshot], ready: Callable[[], bool]
    ) -> None:
        self._metrics, self._snapshot, self._ready = metrics, snapshot, ready
        self._loop = asyncio.get_running_loop()
        self._page: asyncio.Task[bytes | None] | None = None
        self._server = _LimitedServer(address)
        self._server.set_app(self._application)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, name="metrics", daemon=True).start()

    def close(self) -> None:
        """The address is free again when this returns."""
        self._server.shutdown()
        self._server.server_close()

    def _application(self, request: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        method = request["REQUEST_METHOD"]
        answer = asyncio.run_coroutine_threadsafe(self._answer(method, request["PATH_INFO"]), self._loop)
        try:
            status, body = answer.result(CLIENT_DEADLINE)
        except TimeoutError:
            answer.cancel()
            status, body = HTTPStatus.SERVICE_UNAVAILABLE, None
        body = body or f"{status.phrase}\n".encode()
        headers = [("Content-Type", CONTENT_TYPE), ("Content-Length", str(len(body))), ("Allow", "GET, HEAD")]
        start_response(f"{status.value} {status.phrase}", headers)
        return [] if method == "HEAD" else [body]

    async def _answer(self, method: str, path: str) -> tuple[HTTPStatus, bytes | None]:
        if method not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, None
        match path:
            case "/healthz":
                return HTTPStatus.OK, None
            case "/readyz":
                return HTTPStatus.OK if self._ready() else HTTPStatus.SERVICE_UNAVAILABLE, None
            case "/metrics":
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


class _LimitedServer(ThreadingWSGIServer):
    request_queue_size = 2 * MAX_CLIENTS

    def __init__(self, address: tuple[str, int]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._deadlines: dict[socket.socket, float] = {}  # The oldest first.
        super().__init__(address, _LimitedHandler)

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            connection, peer = super().get_request()
        except OSError:
            time.sleep(0.1)  # Out of descriptors, the socket stays readable.
            raise
        self._deadlines[connection] = time.monotonic() + CLIENT_DEADLINE
        return connection, peer

    def service_actions(self) -> None:
        """The oldest clients go, so that idle ones can't lock a probe out."""
        clients = [(each, deadline) for each, deadline in self._deadlines.items() if each.fileno() >= 0]
        self._deadlines = {each: deadline for each, deadline in clients[-MAX_CLIENTS:] if deadline > time.monotonic()}
        for connection in dict(clients).keys() - self._deadlines.keys():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that has gone is no news."""


class _LimitedHandler(WSGIRequestHandler):
    default_request_version = "HTTP/1.0"  # Or a malformed request would be refused with no status line.

    def handle(self) -> None:
        head = b""
        while (line := self.rfile.readline(MAX_REQUEST - len(head))).strip():
            head += line
        self.rfile.close()
        self.rfile = io.BytesIO(head if line else b"incomplete")
        super().handle()

    def get_stderr(self) -> io.StringIO:
        return io.StringIO()

    def log_message(self, format: str, *args: Any) -> None:
        """Standard error is the service's log."""
