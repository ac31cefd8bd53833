"""The attributes that come back from a site's copy, and what they were before any did."""

import json
import math
from collections.abc import Iterable, Mapping

import msgspec

from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, Scalar, has, number, source, text, value
from gridmanager.bindings.configuration import configured_list
from gridmanager.core.attributes import SUBMITTED
from gridmanager.core.jobs import ACTIVE, STARTED, Status
from gridmanager.core.text import printable

LONGEST_COPIED_TEXT = 65_536
SPOOLED = "SpooledOutputFiles"  # It names files of this host, so only a fetch sets it.
COUNTED_WITHIN = 10  # Seconds.
MOST_CHIRPS = 100  # HTCondor's own limit, CHIRP_DELAYED_UPDATE_MAX_ATTRS.

# These go on over a job's attempts, but each copy starts from nothing, or its site would take it for a restart. So the
# copy carries what they were before it, under this prefix.
EARLIER = "GridManagerEarlier"
_COUNTERS = (
    *("NumJobStarts", "JobRunCount", "NumShadowStarts", "NumJobMatches", "NumJobReconnects", "NumShadowExceptions"),
    *("BytesSent", "BytesRecvd"),
)
_STARTS = ("JobStartDate", "JobCurrentStartDate")

_USUAL = frozenset(name.lower() for name in attributes.COPIED_BACK)


def usage(copy: Ad) -> dict[str, Scalar]:
    """Only listed attributes, and only as plain values: a site can't plant an expression, a path or a policy."""
    found: dict[str, Scalar] = {}
    for name in (*_listed(), *attributes.chirped(copy)[:MOST_CHIRPS]):
        each = None if name.lower() == SPOOLED.lower() else value(copy, name)
        if isinstance(each, str):
            found[name] = printable(each[:LONGEST_COPIED_TEXT])
        elif each is not None and math.isfinite(each):
            found[name] = each
    status = number(copy, "JobStatus")
    if (
        status in ACTIVE
    ):  # A site writes it just before the end, and periodic policy must not see it without the output.
        found.pop("ExitCode", None)
    if status != Status.COMPLETED and found.get("ExitBySignal"):
        found["ExitBySignal"] = False
    if found.get("ExitBySignal") is False:  # The signal with which the site stopped a run is not how the job ended.
        found.pop("ExitSignal", None)
        if str(found.get("ExitReason")).startswith("died on signal"):
            del found["ExitReason"]
    return found | _over_all_attempts(copy, found)


def earlier(ad: Ad) -> dict[str, str]:
    """What a new copy must carry of the job's earlier attempts."""
    names = (*_COUNTERS, *_STARTS) if has(ad, "GridJobStatus") else ()
    return {EARLIER + name: str(each) for name in names if (each := _amount(value(ad, name)))}


def _amount(found: Scalar) -> float:
    return found if isinstance(found, int | float) and 0 < found < 2**53 else 0


def _over_all_attempts(copy: Ad, own: Mapping[str, Scalar]) -> dict[str, Scalar]:
    before = {
        name: each for name in (*_COUNTERS, *_STARTS) if name in own and (each := _amount(value(copy, EARLIER + name)))
    }
    found: dict[str, Scalar] = {name: before[name] + _amount(own[name]) for name in _COUNTERS if name in before}
    if "JobStartDate" in before:
        found["JobStartDate"] = before["JobStartDate"]
    if "JobCurrentStartDate" in before and "JobLastStartDate" not in own and is_copied("JobLastStartDate"):
        found["JobLastStartDate"] = before["JobCurrentStartDate"]
    return found


def _listed() -> Iterable[str]:
    return configured_list("CONDORC_ATTRS_TO_COPY") or attributes.COPIED_BACK


def is_copied(name: str) -> bool:
    return name.lower() in map(str.lower, _listed())


def was_held_in_a_run(copy: Ad) -> bool:
    """A hold for input that could not be sent also follows the status RUNNING, but nothing has run."""
    if number(copy, "JobStatus") != Status.HELD or number(copy, "LastJobStatus") not in STARTED:
        return False
    return (number(copy, "JobCurrentStartExecutingDate") or 0) >= (number(copy, "JobCurrentStartDate") or 1)


def is_starting(copy: Ad) -> bool:
    """A site calls a job running before it has a shadow. It dates the execution once the input has reached the node,
    and counts the start a moment after that.
    """
    began, executed = number(copy, "ShadowBday"), number(copy, "JobCurrentStartExecutingDate") or 0
    is_counted = began is not None and began <= executed < (number(copy, "ServerTime") or math.inf) - COUNTED_WITHIN
    return number(copy, "JobStatus") == Status.RUNNING and not is_counted


def overwritten(names: Iterable[str]) -> frozenset[str]:
    """Those of a job's attributes that an attempt may have written, in lower case."""
    lower = [name.lower() for name in names]
    extra = (name.lower() for name in configured_list("CONDORC_ATTRS_TO_COPY"))
    return _USUAL.union(extra).intersection(lower).union(attributes.chirped(lower))


def _sizes(ad: Ad) -> dict[str, str]:
    """As condor_submit estimates them, to the megabyte."""
    program = max(number(ad, "ExecutableSize") or 0, 1)
    return {"ImageSize": str(program), "DiskUsage": str(program + 1024 * (number(ad, "TransferInputSizeMB") or 0))}


def as_submitted(ad: Ad, expressions: Mapping[str, str]) -> dict[str, str]:
    """The job's attributes, less what its earlier attempts have left in them."""
    if not has(ad, "GridJobStatus"):
        return dict(expressions)
    stale = overwritten(expressions)
    try:
        kept = msgspec.convert(json.loads(text(ad, SUBMITTED) or "{}"), dict[str, str])
    except (ValueError, RecursionError):  # Its owner has edited it.
        kept = {}
    ours = overwritten(kept)  # Its owner could add any other.
    kept = {name: each for name, each in kept.items() if name.lower() in ours}
    return {**{name: each for name, each in expressions.items() if name.lower() not in stale}, **_sizes(ad), **kept}


def to_keep(ad: Ad) -> dict[str, Scalar]:
    """What to store on a job before its first copy, if an attempt would overwrite values of the user's own."""
    if has(ad, "GridJobStatus") or has(ad, SUBMITTED):
        return {}
    theirs = overwritten(ad) - _USUAL
    if number(ad, "ImageSize") != number(ad, "ExecutableSize"):
        theirs |= {"imagesize"}
    kept = {name: each for name, each in source(ad).items() if name.lower() in theirs} if theirs else {}
    return {SUBMITTED: json.dumps(kept)} if kept else {}
