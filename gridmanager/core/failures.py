"""The third kind of answer: we could not ask."""

from enum import StrEnum

import msgspec

from gridmanager.core.text import printable

LONGEST_REASON = 600


class Cause(StrEnum):
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    NOT_LISTED = "not_in_collector"
    NO_COLLECTOR = "collector_down"
    DENIED = "denied"
    CUT_SHORT = "cut_short"
    TOO_LARGE = "too_large"
    FULL = "full"
    CRASHED = "crashed"
    REJECTED = "rejected"


class Failure(msgspec.Struct, frozen=True):
    """`local` is set when it was our own schedd or host that failed, and not the site."""

    cause: Cause
    reason: str
    local: bool = False


class CallError(Exception):
    """Carries a failure out of the middle of a call."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


# The bindings raise one type for everything, so its text is all there is. The first match wins.
_SIGNS = (
    ("Failed communication with collector", Cause.NO_COLLECTOR, "its collector does not answer"),
    ("CEDAR:6001", Cause.REFUSED, "connection refused"),
    ("SECMAN:2010", Cause.DENIED, "not authorized"),
    ("AUTHENTICATE:1003", Cause.DENIED, "authentication failed"),
    ("SECMAN:2007", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("SECMAN:2011", Cause.TIMED_OUT, "timed out, or dropped the connection"),
    ("MAX_JOBS_", Cause.FULL, "its queue is full"),
)


def clipped(text: str) -> str:
    line = printable(" ".join(text.split("\n")).strip())
    return line if len(line) <= LONGEST_REASON else line[: LONGEST_REASON - 3] + "..."


def classify(error: str, local: bool = False) -> Failure:
    detail = error.partition("errmsg=")[2] or error
    for sign, cause, summary in _SIGNS:
        if sign in error:
            return Failure(cause, clipped(f"{summary} ({detail})"), local)
    if error.rstrip().endswith("errmsg="):
        return Failure(Cause.CUT_SHORT, "the reply was cut short", local)
    return Failure(Cause.REJECTED, clipped(detail), local)
