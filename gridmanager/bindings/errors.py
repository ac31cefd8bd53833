"""Tells from the text of the bindings' errors why a call failed, in the same few words for the same trouble."""

import re

from gridmanager.core.failures import Cause, Failure, clipped
from gridmanager.core.releases import WITHOUT_BINDING

# The bindings raise one type for everything, so its text is all there is. The first match wins.
_SIGNS = (
    ("Failed communication with collector", Cause.NO_DIRECTORY, "its collector does not answer"),
    ("Unable to determine collector host", Cause.NO_DIRECTORY, "its collector's host name is unknown"),
    ("CEDAR:6001", Cause.REFUSED, "connection refused"),
    ("Unable to connect to the remote daemon", Cause.REFUSED, "connection refused"),
    ("SECMAN:2007", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("SECMAN:2011", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("AUTHENTICATE:1006", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("Failed to start command", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("MAX_JOBS_", Cause.FULL, "its queue is full"),
)
_NOT_AUTHORIZED = re.compile(r'SECMAN:2010|Received "DENIED"')
_MAPPED_TO = re.compile(r"from server for user (\S+)")
_NOT_AUTHENTICATED = re.compile(r"AUTHENTICATE:1003|SECMAN: required authentication|No auth methods|no auth method!")
_TRIED = re.compile(r"Failed to authenticate using (\w+)|method \d+ \((\w+)\) failed")
_UNBOUND = "Directory name doesn't match server's network address"
_CONNECTION = re.compile(r" (?:to|from|at) <[^<>\s]*>")  # Its port is a new one each time.


def refusal(said: str, local: bool = False) -> Failure | None:
    """`said` is an error's text, or the debug log."""
    if _NOT_AUTHORIZED.search(said):
        user = _MAPPED_TO.search(said)
        return Failure(Cause.DENIED, clipped(f"not authorized as {user[1]}" if user else "not authorized"), local)
    if _NOT_AUTHENTICATED.search(said):
        methods = ", ".join(sorted({"".join(found) for found in _TRIED.findall(said)}))
        how = f"tried {methods}" if methods else "it takes no method for which there is a credential"
        if methods == "FS" and _UNBOUND in said:
            how = f"tried FS, which an older HTCondor on this host can pass only with {WITHOUT_BINDING}"
        return Failure(Cause.DENIED, clipped(f"authentication failed ({how})"), local)
    return None


def classify(error: str, local: bool = False) -> Failure:
    if refused := refusal(error, local):
        return refused
    for sign, cause, summary in _SIGNS:
        if sign in error:
            return Failure(cause, summary, local)
    if error.rstrip().endswith("errmsg="):
        return Failure(Cause.CUT_SHORT, "the reply was cut short", local)
    return Failure(Cause.REJECTED, clipped(_CONNECTION.sub("", error.partition("errmsg=")[2] or error)), local)
