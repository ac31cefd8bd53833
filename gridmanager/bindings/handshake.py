"""Finds out why a daemon turned us away. The bindings' errors seldom say, but their debug log does."""

import contextlib
import os
import re
from collections.abc import Iterator

import htcondor2

from gridmanager.bindings import certificate
from gridmanager.bindings.ads import Ad, value
from gridmanager.bindings.errors import classify, refusal
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.text import iso

_STDERR = 2
_BAD_CERTIFICATE = re.compile(r" issuer += (.*)\n.* subject += .*\n.* err \d+:(.*)\n(?!(?:.*\n)?.*Skipping validation)")
_OTHER_HOST = "Error on check of peer certificate"
_PEER = re.compile(r"SECMAN: command \d+ .*?(<[^<>\s]+>)")


@contextlib.contextmanager
def explained(over_tls: bool, local: bool = False) -> Iterator[None]:
    """Turns an error of the bindings into CallError.

    Unless a credential has to go `over_tls`, a certificate that nobody vouches for is usual, and no cause of anything.
    """
    with open(os.memfd_create("log"), "w+", errors="replace") as log:
        try:
            with _debugging_to(log.fileno()):
                yield
        except htcondor2.HTCondorException as error:
            log.seek(0)
            said = log.read()
            failure = (over_tls and _distrust(said)) or refusal(said, local) or classify(str(error), local)
            raise CallError(failure) from None


@contextlib.contextmanager
def _debugging_to(descriptor: int) -> Iterator[None]:
    usual = os.dup(_STDERR)
    os.dup2(descriptor, _STDERR)
    htcondor2.enable_debug("D_SECURITY")
    try:
        yield
    finally:
        htcondor2.enable_debug("-D_SECURITY")
        os.dup2(usual, _STDERR)
        os.close(usual)


def _distrust(log: str) -> Failure | None:
    if found := _BAD_CERTIFICATE.search(log):
        problem, about = found[2], f" (issuer {found[1]})"
    elif _OTHER_HOST in log:
        problem, about = "it is made out to another host", ""
    else:
        return None
    with contextlib.suppress(OSError, ValueError, IndexError):  # What the log says will have to do.
        shown = certificate.fetch(_PEER.findall(log)[-1])
        start, end = (iso(each.timestamp()) for each in (shown.not_valid_before_utc, shown.not_valid_after_utc))
        about = f" ({shown.subject.rfc4514_string()}, issuer {shown.issuer.rfc4514_string()}, valid {start} to {end})"
    return Failure(Cause.UNTRUSTED, clipped(f"its certificate can't be verified: {problem}{about}"))


def ping(daemon: str | Ad, level: str, over_tls: bool = False, local: bool = False) -> Ad:
    """Raises CallError unless the daemon authorizes us at that level. The reply says who it takes us for."""
    with explained(over_tls, local):
        reply = htcondor2.ping(daemon, level)
    if value(reply, "AuthorizationSucceeded") is False:
        raise CallError(Failure(Cause.DENIED, clipped(f"not authorized as {value(reply, 'MyRemoteUserName')}"), local))
    return reply


def distrust(address: str) -> Failure | None:
    """After a refusal: whether it was we who broke off, over the daemon's certificate."""
    try:
        ping(address, "WRITE", over_tls=True)
    except CallError as error:
        return error.failure if error.failure.cause is Cause.UNTRUSTED else None
    return None
