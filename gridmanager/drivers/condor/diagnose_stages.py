"""The stages of reaching a remote schedd, for `diagnose`. Each runs in a child of its own, with no earlier session."""

import contextlib
import re
import socket
import statistics
import time
from collections.abc import Callable

import classad2
import htcondor2

from gridmanager.bindings import certificate, claims, handshake
from gridmanager.bindings.ads import Ad, text
from gridmanager.bindings.queue import Queue
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import CallError, Cause, clipped
from gridmanager.drivers import network_checks
from gridmanager.drivers.condor import shared_port
from gridmanager.drivers.interface import Target

DEFAULT_PORT = 9618
ROUND_TRIPS = 3  # In one query on an open session.
_ENDPOINT = re.compile(r"<?(?:\[([^\]]+)\]|([^:?>]+))(?::([0-9]{1,5}))?")


def diagnose(target: Target, queue: Queue, stage: str) -> Stage:
    """Raises CallError where that says it all."""
    checks: dict[str, Callable[[Target, Queue], tuple[bool | None, str]]] = {
        "name": _name,
        "connection": _connection,
        "schedd": _schedd,
        "certificate": _certificate,
        "read": _read,
        "write": _write,
        "round_trip": _round_trip,
    }
    ok, detail = checks[stage](target, queue)
    return Stage(stage, ok, clipped(detail))


def _endpoints(pool: str) -> list[tuple[str, int]]:
    """A pool may list several collectors, of which one is enough."""
    found = filter(None, map(_ENDPOINT.match, pool.split(",")))
    return [(each[1] or each[2], int(each[3] or DEFAULT_PORT)) for each in found]


def _name(target: Target, _: Queue) -> tuple[bool, str]:
    return network_checks.name(_endpoints(target.site.pool))


def _connection(target: Target, _: Queue) -> tuple[bool, str]:
    return network_checks.connection(_endpoints(target.site.pool))


def _schedd(target: Target, _: Queue) -> tuple[bool | None, str]:
    if "CCBID=" in target.address:
        return None, "it is reached through a connection broker"
    if shared_port.has_no_schedd(target.address):
        return False, shared_port.NOT_RUNNING.reason
    return network_checks.connection(_endpoints(target.address.partition("?")[0]), "the schedd at ")


def _handshake(target: Target, queue: Queue, level: str = "WRITE") -> Ad:
    htcondor2.param["SEC_CLIENT_AUTHENTICATION"] = "REQUIRED"
    presented = queue.presents()
    return handshake.ping(target.address, level, over_tls=bool(presented and presented.credential))


def _certificate(target: Target, queue: Queue) -> tuple[bool | None, str]:
    try:
        method = text(_handshake(target, queue), "AuthMethods")
    except CallError as error:
        if error.failure.cause is Cause.UNTRUSTED:
            raise
        method = "SSL" if target.identity.credential and error.failure.cause is Cause.DENIED else None
    if method not in ("SSL", "SCITOKENS"):
        return None, f"none is used: the site takes {method}" if method else "none was asked for"
    try:
        shown = certificate.fetch(target.address)
    except (OSError, ValueError):
        return None, "the site showed none"
    return True, network_checks.certificate(shown)


def _read(target: Target, queue: Queue) -> tuple[bool, str]:
    queue.answers()
    return True, "its queue can be read"


def _write(target: Target, queue: Queue) -> tuple[bool, str]:
    try:
        session = _handshake(target, queue)
    except CallError as error:
        if error.failure.cause in (Cause.REFUSED, Cause.TIMED_OUT) or error.failure.local:
            raise
        return False, _refusal(target, queue) or error.failure.reason
    return True, f"we may submit, as {text(session, 'MyRemoteUserName')}, by {text(session, 'AuthMethods')}"


def _refusal(target: Target, queue: Queue) -> str | None:
    """A site refuses a token that it can't verify and one that it can't map in the same words."""
    with contextlib.suppress(CallError):
        user = text(_handshake(target, queue, "DC_NOP"), "MyRemoteUserName") or ""
        if user and "unmapped" not in user and "unauthenticated" not in user:
            return f"the site knows us as {user}, and does not let that account submit (its ALLOW_WRITE)"
    if target.identity.token is None:
        subject = target.identity.proxy and claims.of_proxy(target.identity.proxy).subject
        return subject and f"the site refuses the proxy: {subject} is not mapped there, or its authority isn't trusted"
    token, wanted = claims.of_token(target.identity.token), _audiences(target)
    mapping = f"the subject {token.subject} of {token.issuer} is not mapped to an account"
    ours = ", ".join(token.audiences) or "none"
    if wanted is None:
        return (
            f"the site refuses the token, and does not say why: either {mapping}, or it wants another audience than"
            f" {ours}. An HTCondor-CE's is its own host:port"
        )
    if token.audiences and not {*token.audiences} & {*wanted, "ANY"}:
        return f"wrong audience: the token is for {ours}, and the site takes {', '.join(wanted) or 'none'}"
    return f"the site takes the token's audience, so {mapping}, or the site can't fetch that issuer's keys"


def _audiences(target: Target) -> list[str] | None:
    """From the site's configuration, if anyone may read that. A CE's collector has the same as its schedd."""
    htcondor2.param["SEC_CLIENT_AUTHENTICATION"] = "OPTIONAL"
    daemons = [("Scheduler", target.address)]
    for host, port in _endpoints(target.site.pool)[:1]:
        with contextlib.suppress(OSError):
            address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
            daemons.append(("Collector", f"<[{address}]:{port}>" if ":" in address else f"<{address}:{port}>"))
    for kind, address in daemons:
        with contextlib.suppress(htcondor2.HTCondorException, KeyError):
            settings = htcondor2.RemoteParam(classad2.ClassAd({"MyType": kind, "MyAddress": address}))
            return str(settings["SCITOKENS_SERVER_AUDIENCE"]).replace(",", " ").split()
    return None


def _round_trip(target: Target, queue: Queue) -> tuple[bool, str]:
    times = []
    for _ in range(4):
        began = time.monotonic()
        queue.answers()
        times.append(1000 * (time.monotonic() - began))
    query = statistics.median(times[1:])
    return (
        True,
        f"about {query / ROUND_TRIPS:.0f} ms; a query takes {query:.0f} ms, or {times[0]:.0f} with its handshake",
    )
