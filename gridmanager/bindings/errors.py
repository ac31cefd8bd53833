"""Tells from the text of the bindings' errors why a call failed."""

from gridmanager.core.failures import Cause, Failure, clipped

# The bindings raise one type for everything, so its text is all there is. The first match wins.
_SIGNS = (
    ("Failed communication with collector", Cause.NO_DIRECTORY, "its collector does not answer"),
    ("CEDAR:6001", Cause.REFUSED, "connection refused"),
    ("SECMAN:2010", Cause.DENIED, "not authorized"),
    ("AUTHENTICATE:1003", Cause.DENIED, "authentication failed"),
    ("SECMAN:2007", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("SECMAN:2011", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("MAX_JOBS_", Cause.FULL, "its queue is full"),
)


def classify(error: str, local: bool = False) -> Failure:
    detail = error.partition("errmsg=")[2] or error
    for sign, cause, summary in _SIGNS:
        if sign in error:
            return Failure(cause, clipped(f"{summary} ({detail})"), local)
    if error.rstrip().endswith("errmsg="):
        return Failure(Cause.CUT_SHORT, "the reply was cut short", local)
    return Failure(Cause.REJECTED, clipped(detail), local)
