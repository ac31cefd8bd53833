"""The stages of `diagnose` that are the same for any kind of site."""

import socket
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cryptography import x509

from gridmanager.core.text import iso

CONNECT_TIMEOUT = 10.0  # Seconds.
Endpoints: TypeAlias = Sequence[tuple[str, int]]
"""Hosts and ports, of which one is enough."""


def name(endpoints: Endpoints) -> tuple[bool, str]:
    return _any(endpoints, _resolve, "{host} can't be resolved")


def connection(endpoints: Endpoints, to: str = "") -> tuple[bool, str]:
    return _any(endpoints, _connect, f"no connection to {to}{{host}} on port {{port}}")


def certificate(shown: x509.Certificate) -> str:
    names = f"{shown.subject.rfc4514_string()}, issued by {shown.issuer.rfc4514_string()}"
    return f"{names}, good until {iso(shown.not_valid_after_utc.timestamp())}"


def _any(endpoints: Endpoints, attempt: Callable[[str, int], str], failure: str) -> tuple[bool, str]:
    problems = []
    for host, port in endpoints:
        try:
            return True, attempt(host, port)
        except (OSError, UnicodeError, OverflowError) as error:
            problems.append(f"{failure.format(host=host, port=port)}: {getattr(error, 'strerror', None) or error}")
    return False, "; ".join(problems) or "it names no host and port"


def _resolve(host: str, port: int) -> str:
    addresses = dict.fromkeys(str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return f"{host} is {', '.join(addresses)}"


def _connect(host: str, port: int) -> str:
    began = time.monotonic()
    with socket.create_connection((host, port), CONNECT_TIMEOUT):
        return f"{host} accepts a connection on port {port}, in {1000 * (time.monotonic() - began):.0f} ms"
