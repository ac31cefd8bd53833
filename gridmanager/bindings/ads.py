"""Reads plain values out of ClassAds, whatever the ads hold."""

import os
import re
import signal
from collections.abc import Sequence
from typing import Any, TypeAlias

import classad2
import msgspec

from gridmanager.bindings import attributes
from gridmanager.core.failures import clipped
from gridmanager.core.jobs import AWAITS_INPUT, CLAIM, LATEST_TIME, Ending, RemoteAd, Status

Ad: TypeAlias = Any  # classad2.ClassAd, which has no type information.
Scalar: TypeAlias = str | int | float | bool | None

UNDEFINED = classad2.Value.Undefined
LONGEST_EVALUATION = 1.0  # Seconds of CPU. Nothing can interrupt one, so then the child ends.
EXPRESSION_MARK = "\\/Expr("  # Begins each in an ad's JSON.
LONGEST_GLOBAL_ID = 400  # A host name, a job id and a time. The service keeps this text for orphans.
_SCALARS = (str, int, float, bool)
_STATUS_BY_NUMBER = {status.value: status for status in Status}
_decode_json = msgspec.json.Decoder().decode
_CLAIM = classad2.ExprTree(CLAIM)
CLAIMED = _decode_json(classad2.ClassAd({"Managed": _CLAIM}).printJson())["Managed"]  # What `values_of` gives for it.


def value(ad: Ad, name: str) -> Scalar:
    """The attribute, evaluated. Bytes that aren't UTF-8 come as the file system's surrogate escapes."""
    try:
        found = ad[name]
        if type(found) is classad2.ExprTree:
            found = _evaluate(ad, name)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)
    except (KeyError, classad2.ClassAdException, ValueError, OverflowError, OSError):  # The last three: wild dates.
        return None
    # By exact type: `Undefined` is an int that equals 2, which is also "running".
    return found if type(found) in _SCALARS else None


def _evaluate(ad: Ad, name: str) -> Any:
    signal.setitimer(signal.ITIMER_VIRTUAL, LONGEST_EVALUATION)
    try:
        return ad.eval(name)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def has(ad: Ad, name: str) -> bool:
    """True also for an attribute that is set to undefined."""
    try:
        return name in ad
    except (ValueError, OverflowError, OSError):  # It is there, and has no value in Python.
        return True


def is_blank(ad: Ad, name: str) -> bool:
    """Whether it is absent, undefined or empty, and is no expression that might come to give something else."""
    return not has(ad, name) or is_written_as(ad, name, "undefined") or is_written_as(ad, name, '""')


def is_written_as(ad: Ad, name: str, expression: str) -> bool:
    return has(ad, name) and bool(ad.lookup(name) == classad2.ExprTree(expression))


def text(ad: Ad, name: str) -> str | None:
    found = value(ad, name)
    return found if isinstance(found, str) else None


def number(ad: Ad, name: str) -> int | None:
    return as_number(value(ad, name))


def job_id(ad: Ad) -> str:
    return f"{number(ad, 'ClusterId')}.{number(ad, 'ProcId')}"


def parsed(expression: str) -> object:
    """A value to put in an ad. Text that is no expression gives UNDEFINED."""
    try:
        return classad2.ExprTree(re.sub("[\udc80-\udcff]", lambda found: f"\\{ord(found[0]) & 0xFF:o}", expression))
    except classad2.ClassAdException:
        return UNDEFINED


def parsed_as_configured(expression: str) -> object:
    """Like `parsed`, for the old syntax, in which a backslash escapes only a quote. All of the text must parse."""
    return parsed("({}\n)".format(re.sub(r'\\(?!"(?!\Z))', r"\\\\", expression)))


def print_ad(ad: Ad) -> str:
    try:
        return repr(ad)
    except UnicodeDecodeError as error:  # Only an attribute's own name is printed unescaped.
        return re.sub(rb"[\x80-\xff]", lambda found: b"_%x" % ord(found[0]), error.object).decode()


def parse_ad(printed: str) -> Ad:
    return classad2.ClassAd(printed)


def put(ad: Ad, name: str, to: Scalar) -> None:
    """The bindings take no text that isn't UTF-8, except as escapes in an expression."""
    if isinstance(to, str):
        ad[name] = parsed('"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", to)))
    else:
        ad[name] = parsed("undefined") if to is None else to


def source(ad: Ad) -> dict[str, str]:
    """Every attribute's unevaluated text, in the syntax that the schedd stores."""
    try:
        printed = ad.printOld()
    except UnicodeDecodeError as error:
        printed = os.fsdecode(error.object)
    return dict(line.split(" = ", 1) for line in printed.split("\n") if " = " in line)


def as_number(found: object) -> int | None:
    if (type(found) is int or type(found) is float) and abs(found) < LATEST_TIME:
        return int(found)
    return None


def as_text(found: object) -> str | None:
    return found if type(found) is str and found else None


def print_json(ad: Ad) -> str:
    try:
        return str(ad.printJson())
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


def values_of(ad: Ad, names: tuple[str, ...], printed: str | None = None) -> dict[str, Any]:
    """The named attributes of an ad. One call that prints them all is far cheaper than a look-up for each."""
    if len(ad) <= 2 * len(names):
        try:
            found: dict[str, Any] = _decode_json(printed := printed or print_json(ad))
        except (UnicodeError, msgspec.DecodeError):
            pass
        else:
            # A projected reply spells the names as they were asked for.
            if attributes.LOWER_CASE.isdisjoint(map(str.lower, found.keys() - attributes.SPELLINGS)):
                if EXPRESSION_MARK in printed:
                    texts = [name for name, each in found.items() if type(each) is str and each[:6] == "/Expr("]
                    found |= _evaluated(ad, [name for name in texts if name in names and found[name] != CLAIMED])
                return found
    return _evaluated(ad, names)


def _evaluated(ad: Ad, names: Sequence[str]) -> dict[str, Any]:
    found = {name: value(ad, name) for name in names}
    if "Managed" in found and has(ad, "Managed") and ad.lookup("Managed") == _CLAIM:
        found["Managed"] = CLAIMED
    return found


def path_in(fields: dict[str, Any], name: str) -> str | None:
    path = as_text(fields.get(name))
    return path and os.path.join(as_text(fields.get("Iwd")) or "/", path)


def as_status(found: object) -> Status | None:
    return _STATUS_BY_NUMBER.get(found) if type(found) is int else None


def remote_ad(ad: Ad, names: tuple[str, ...] = attributes.DETAILED) -> RemoteAd:
    get = values_of(ad, names).get
    status = as_status(get("JobStatus"))
    found = RemoteAd(
        f"{as_number(get('ClusterId')) or 0}.{as_number(get('ProcId')) or 0}",
        status,
        (as_text(get("SubmitterGlobalJobId")) or "")[:LONGEST_GLOBAL_ID] or None,
        as_number(get("EnteredCurrentStatus")) or 0,
        status is Status.REMOVED and (as_number(get("StageInFinish")) or 0) <= 0,
        get("JobFinishedHookDone") is not None,
    )
    if status is Status.HELD:
        found.hold = (as_number(get("HoldReasonCode")) or 0, as_number(get("HoldReasonSubCode")) or 0)
        found.never_started = found.hold[0] == AWAITS_INPUT
    if names is not attributes.POLLED:
        if found.hold:
            found.hold_reason = clipped(as_text(get("HoldReason")) or "held remotely with no hold reason")
        found.kept = get("LeaveJobInQueue") is True
        found.age = (as_number(get("ServerTime")) or 0) - found.entered
        found.routed_from = as_text(get("RoutedFromJobId"))
    return found


def ending(ad: Ad, global_id: str) -> Ending:
    """`global_id` names the attribute that tells whose job it was."""
    signalled = value(ad, "ExitBySignal") is True
    owner, reason = text(ad, global_id), text(ad, "RemoveReason")
    where = {name: clipped(text(ad, name) or "") for name in ("GridResource", "Iwd", "Err", "Owner")}
    return Ending(
        job_id(ad),
        owner and clipped(owner),
        as_status(value(ad, "JobStatus")),
        None if signalled else number(ad, "ExitCode"),
        number(ad, "ExitSignal") if signalled else None,
        reason and clipped(reason),
        as_text(where["GridResource"]),
        path_in(where, "Err"),
        _removed_unstarted(ad),
        as_text(where["Owner"]),
    )


def _removed_unstarted(ad: Ad) -> bool:
    from_hold = (number(ad, "JobStatus"), number(ad, "LastJobStatus")) == (Status.REMOVED, Status.HELD)
    code = number(ad, "HoldReasonCode") or number(ad, "LastHoldReasonCode")
    return from_hold and code == AWAITS_INPUT and not number(ad, "JobStartDate")
