"""HTTPS to one ARC CE under one credential, and what its errors mean."""

import contextlib
import encodings.idna  # noqa: F401  (like httpcore, it would be loaded late, when the child can't read it)
import math
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.thread import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import httpcore  # noqa: F401
import httpx

from gridmanager.bindings.credentials import Credential
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.arc.tls_socket import WholeRecordSocket
from gridmanager.drivers.trust import authorities, trusting

Item = TypeVar("Item")
Value = TypeVar("Value")

CONNECTIONS = 6  # Of one child to one site.
KEEP_ALIVE = 50.0  # Seconds. A-REX hangs up after 60.
CONNECT_TIMEOUT = 20.0
LARGEST_REPLY = 2**26  # Bytes, of anything but a job's file.
LARGEST_COMPLAINT = 2**12
_NOT_MAPPED = "can't be assigned configuration"
_NO_ROOM = "No more jobs allowed"
_REFUSING_ALERT = re.compile(r"ALERT_.*(CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED|DECRYPT_ERROR)")


class HttpError(CallError):
    """The site has answered, and said no."""

    def __init__(self, status: int, failure: Failure) -> None:
        super().__init__(failure)
        self.status = status

    @property
    def phrase(self) -> str:
        """As the stock gridmanager quotes it, which is without the status."""
        return self.failure.reason.removeprefix(f"HTTP {self.status} ")


@lru_cache(maxsize=32)
def _client(url: str, token: str | None, proxy: bytes | None) -> tuple[httpx.Client, httpx.HTTPTransport]:
    """Kept between calls, with its connections. It follows no redirect, and uses no proxy server.

    Each token has its own: to A-REX, a connection is for good whoever made its first request.
    """
    context = trusting()
    context.sslsocket_class = WholeRecordSocket
    if proxy:
        with open(os.memfd_create("proxy"), "wb", buffering=0) as file:  # OpenSSL takes only a path.
            file.write(proxy)
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=b"")
            except ssl.SSLError as error:
                raise CallError(Failure(Cause.DENIED, f"the proxy is of no use for TLS: {error.reason}")) from None
    bearer = {"Authorization": f"Bearer {token}"} if token else {}
    limits = httpx.Limits(max_connections=CONNECTIONS, keepalive_expiry=KEEP_ALIVE)
    transport = httpx.HTTPTransport(verify=context, trust_env=False, limits=limits)
    client = httpx.Client(
        base_url=url,
        transport=transport,
        trust_env=False,
        timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT),  # The service watches each call's progress.
        headers={"Accept": "application/json", "Accept-Encoding": "identity", **bearer},
    )
    return client, transport


class Connection:
    """With both credentials, the token says who we are."""

    def __init__(self, url: str, credential: Credential) -> None:
        self._client, self._transport = _client(url, credential.token, None if credential.token else credential.proxy)
        self._deadline = math.inf

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """What is asked in this block times out at that monotonic time."""
        self._deadline = deadline
        try:
            yield
        finally:
            self._deadline = math.inf

    def hang_up(self) -> None:
        """The next request makes a new connection."""
        self._transport.close()

    @contextlib.contextmanager
    def stream(self, method: str, path: str, kind: str | None = None, **options: Any) -> Iterator[httpx.Response]:
        """Yields a good reply, whose body is still to be read. `kind` is the media type of what is sent."""
        headers = options.pop("headers", {}) | ({"Content-Type": kind} if kind else {})
        try:
            with self._client.stream(method, path, headers=headers, **options) as reply:
                if not reply.is_success:
                    raise _refusal(reply)
                yield reply
        except httpx.HTTPError as error:
            raise CallError(explain(error)) from None

    def ask(self, method: str, path: str, kind: str | None = None, **options: Any) -> bytes:
        if self._deadline < math.inf:
            options["timeout"] = max(self._deadline - time.monotonic(), 0.001)
        with self.stream(method, path, kind, **options) as reply:
            return body(reply, deadline=self._deadline)


def body(reply: httpx.Response, most: int = LARGEST_REPLY, deadline: float = math.inf) -> bytes:
    data = bytearray()
    for chunk in reply.iter_raw():
        data += chunk
        if time.monotonic() > deadline:
            raise CallError(Failure(Cause.TIMED_OUT, "timed out"))
        if len(data) > most:
            raise CallError(Failure(Cause.TOO_LARGE, f"the reply is larger than {most:,} bytes"))
    return bytes(data)


def _refusal(reply: httpx.Response) -> HttpError:
    status, said = reply.status_code, reply.reason_phrase
    with contextlib.suppress(CallError):
        detail = body(reply, LARGEST_COMPLAINT).decode(errors="replace")
        said += f": {detail}" if detail and reply.headers.get("Content-Type") == "text/plain" else ""
    if token := reply.request.headers.get("Authorization", "").removeprefix("Bearer "):
        said = said.replace(token, "(the token)")
    if status in (401, 403) or _NOT_MAPPED in said:
        cause = Cause.DENIED
    elif _NO_ROOM in said:
        cause = Cause.FULL
    else:
        cause = Cause.REFUSED if status in (429, 502, 503, 504) or reply.is_redirect else Cause.REJECTED
    if reply.is_redirect:
        said += ". Redirects are not followed"
    elif status == 404 and reply.request.method == "POST":
        said += f" for {reply.request.url.path}. Check the path in the GridResource"
    return HttpError(status, Failure(cause, clipped(f"HTTP {status} {said}")))


def explain(error: BaseException) -> Failure:
    """In the same few words for the same trouble, none of them from a request."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ssl.SSLCertVerificationError):
            reason = f"its certificate can't be verified with the authorities in {authorities()} or the system's"
            return Failure(Cause.UNTRUSTED, clipped(f"{reason}: {inner.verify_message}"))
        if isinstance(inner, ssl.SSLError) and _REFUSING_ALERT.search(alert := inner.reason or ""):
            return Failure(Cause.DENIED, f"TLS alert: {alert.partition('ALERT_')[2].lower().replace('_', ' ')}")
        if isinstance(inner, socket.gaierror):
            return Failure(Cause.REFUSED, "its host name is unknown")
        if isinstance(inner, ConnectionRefusedError):
            return Failure(Cause.REFUSED, "connection refused")
        inner = inner.__cause__ or inner.__context__
    if isinstance(error, httpx.TimeoutException):
        return Failure(Cause.TIMED_OUT, "timed out")
    if isinstance(error, httpx.ConnectError):
        return Failure(Cause.REFUSED, clipped(f"no connection: {error}"))
    return Failure(Cause.CUT_SHORT, "the reply was cut short")


def in_parallel(work: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[tuple[Item, Value]]:
    """After a failure nothing more is begun. What was done is yielded, and then the failure is raised."""
    failures: list[CallError] = []

    def attempt(item: Item) -> list[tuple[Item, Value]]:
        try:
            return [] if failures else [(item, work(item))]
        except CallError as error:
            failures.append(error)
            return []

    with ThreadPoolExecutor(CONNECTIONS) as threads:
        for done in threads.map(attempt, items):
            yield from done
    if failures:
        raise failures[0]
