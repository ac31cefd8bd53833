"""The third kind of answer: we could not ask."""

import traceback
from enum import StrEnum

import msgspec

from gridmanager.core.text import printable, without_controls

LONGEST_REASON = 600
CUT = " [cut]"  # Not three dots, at which some readers of event logs end an event.


class Cause(StrEnum):
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    NOT_LISTED = "not_in_collector"
    NO_DIRECTORY = "collector_down"  # What gives out the site's address does not answer.
    DENIED = "denied"
    UNTRUSTED = "untrusted"  # The site's certificate can't be verified.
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


BUG = Failure(Cause.CRASHED, "the service met a bug of its own", local=True)


class CallError(Exception):
    """Carries a failure out of the middle of a call."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


def is_outage(failure: Failure) -> bool:
    """The schedd has gone, or is going. Whoever watches it reports that."""
    return failure.cause in (Cause.REFUSED, Cause.NOT_LISTED, Cause.CUT_SHORT)


def clipped(text: str) -> str:
    """For people, and for all that a site says: HTCondor's Python reader stops at a byte that isn't UTF-8."""
    return shortened(printable(shortened(text)))


def shortened(text: str) -> str:
    """For a job's own text on its way back to the job."""
    line = without_controls(text.strip()[: LONGEST_REASON + 1].replace("\n", " "))
    return line if len(line) <= LONGEST_REASON else line[: LONGEST_REASON - len(CUT)] + CUT


def where_raised(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return " > ".join([f"{frame.f_code.co_filename.rpartition('/')[2]}:{line}" for frame, line in frames][-4:])
