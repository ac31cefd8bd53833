"""The stages of reaching an ARC CE, for `diagnose`."""

import socket
import statistics
import time
from urllib.parse import urlsplit

from cryptography import x509

from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import CallError, Cause, clipped
from gridmanager.drivers import network_checks
from gridmanager.drivers.arc import connection
from gridmanager.drivers.arc.site import ArcSite
from gridmanager.drivers.trust import trusting


def diagnose(site: ArcSite, stage: str) -> Stage:
    """Raises CallError where that says it all."""
    place = urlsplit(site.target.site.key)
    endpoint = place.hostname or "", place.port or 0
    match stage:
        case "name":
            ok, detail = network_checks.name([endpoint])
        case "connection":
            ok, detail = network_checks.connection([endpoint])
        case "certificate":
            ok, detail = True, _certificate(*endpoint)
        case "round_trip":
            ok, detail = True, _round_trip(site)
        case _:
            ok, detail = _access(site, write=stage == "write")
    return Stage(stage, ok, clipped(detail))


def _certificate(host: str, port: int) -> str:
    try:
        with (
            socket.create_connection((host, port), network_checks.CONNECT_TIMEOUT) as link,
            trusting().wrap_socket(link, server_hostname=host) as secured,
        ):
            return network_checks.certificate(
                x509.load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
            )
    except OSError as error:
        raise CallError(connection.explain(error)) from None


def _access(site: ArcSite, write: bool) -> tuple[bool, str]:
    try:
        site.ping(write)
    except CallError as error:
        if error.failure.cause is not Cause.DENIED or error.failure.local:
            raise
        doubt = "trust its issuer or its audience" if site.credential.token else "trust its authority"
        return False, f"{error}. The site does not map {site.credential.user} to an account, or does not {doubt}"
    return True, f"we may {'submit' if write else 'ask about jobs'}, as {site.credential.user}"


def _round_trip(site: ArcSite) -> str:
    times = []
    for _ in range(4):
        began = time.monotonic()
        site.ping(write=False)
        times.append(1000 * (time.monotonic() - began))
    return f"a request takes {statistics.median(times[1:]):.0f} ms, or {times[0]:.0f} with its handshake"
