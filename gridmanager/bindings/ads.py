"""Reads plain values out of ClassAds, whatever the ads hold."""

import os
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import classad2
import msgspec

from gridmanager.bindings import attributes
from gridmanager.core import attributes as ours
from gridmanager.core.failures import clipped
from gridmanager.core.ids import job_of
from gridmanager.core.jobs import AWAITS_INPUT, EXTERNAL, LATEST_TIME, Ending, Intent, LocalJob, RemoteAd, Status
from gridmanager.drivers import grid_type_of

Ad: TypeAlias = Any  # classad2.ClassAd, which has no type information.
Scalar: TypeAlias = str | int | float | bool | None

UNDEFINED = classad2.Value.Undefined
LONGEST_GLOBAL_ID = 400  # A host name, a job id and a time. The service keeps this text for orphans.
_SCALARS = (str, int, float, bool)
_STATUS_BY_NUMBER = {status.value: status for status in Status}
_decode_json = msgspec.json.Decoder().decode


def value(ad: Ad, name: str) -> Scalar:
    """The attribute, evaluated. Bytes that aren't UTF-8 come as the file system's surrogate escapes."""
    try:
        found = ad[name]
        if type(found) is classad2.ExprTree:
            found = ad.eval(name)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)
    except (KeyError, classad2.ClassAdException, ValueError, OverflowError, OSError):  # The last three: wild dates.
        return None
    # By exact type: `Undefined` is an int that equals 2, which is also "running".
    return found if type(found) in _SCALARS else None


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
    return _whole(value(ad, name))


def job_id(ad: Ad) -> str:
    return f"{number(ad, 'ClusterId')}.{number(ad, 'ProcId')}"


def parsed(expression: str) -> object:
    """A value to put in an ad. Text that is no expression gives UNDEFINED."""
    try:
        return classad2.ExprTree(expression)
    except classad2.ClassAdException:
        return UNDEFINED


def parse_ad(printed: str) -> Ad:
    """From what `repr` made of an ad."""
    return classad2.ClassAd(printed)


def source(ad: Ad) -> dict[str, str]:
    """Every attribute's unevaluated text, in the syntax that the schedd stores."""
    try:
        printed = ad.printOld()
    except UnicodeDecodeError as error:
        printed = os.fsdecode(error.object)
    return dict(line.split(" = ", 1) for line in printed.split("\n") if " = " in line)


def _whole(found: object) -> int | None:
    if (type(found) is int or type(found) is float) and abs(found) < LATEST_TIME:
        return int(found)
    return None


def _words(found: object) -> str | None:
    return found if type(found) is str and found else None


def _slim(ad: Ad, names: tuple[str, ...]) -> dict[str, Any]:
    """The named attributes of an ad. One call that prints them all is far cheaper than a look-up for each."""
    if len(ad) <= 2 * len(names):
        try:
            found: dict[str, Any] = _decode_json(printed := ad.printJson())
        except (UnicodeDecodeError, msgspec.DecodeError):
            pass
        else:
            # A projected reply spells the names as they were asked for.
            if attributes.LOWER_CASE.isdisjoint(map(str.lower, found.keys() - attributes.SPELLINGS)):
                if "\\/Expr(" in printed:
                    texts = [name for name, each in found.items() if type(each) is str and each[:6] == "/Expr("]
                    found |= _evaluated(ad, [name for name in texts if name in names])
                return found
    return _evaluated(ad, names)


def _evaluated(ad: Ad, names: Sequence[str]) -> dict[str, Any]:
    values = {name: value(ad, name) for name in names}
    return {
        name: os.fsencode(each).decode(errors="backslashreplace") if isinstance(each, str) else each
        for name, each in values.items()
    }


def _path(fields: dict[str, Any], name: str) -> str | None:
    path = _words(fields.get(name))
    return path and os.path.join(_words(fields.get("Iwd")) or "/", path)


def _status(found: object) -> Status | None:
    return _STATUS_BY_NUMBER.get(found) if type(found) is int else None


def _intent(found: object) -> Intent | None:
    try:
        intent = msgspec.json.decode(found, type=Intent) if isinstance(found, str) else None
    except msgspec.DecodeError:
        return None
    return intent if intent and (intent.kind == "move") == bool(intent.to) else None


def attempt_of(stored: object, completions: object) -> int:
    """The attempt that is being judged, or 0. It is the next to be counted, or has just been: owners can edit it."""
    attempt, counted = _whole(stored) or 0, _whole(completions) or 0
    return attempt if attempt in (counted, counted + 1) else 0


def local_job(ad: Ad) -> LocalJob:
    fields = _slim(ad, attributes.LOCAL)
    get = fields.get
    reason = get("HoldReason")
    signalled = get("ExitBySignal") is True
    kind, word = grid_type_of(_words(get("GridJobId")) or _words(get("GridResource")) or ""), get("GridJobStatus")
    own_words = kind and kind.statuses
    job, global_id = f"{get('ClusterId')}.{get('ProcId')}", _words(get("GlobalJobId")) or ""
    # Its owner can edit this, and it is what ties a copy to its job, and all that we keep of the job.
    forged = job_of(global_id) != job or len(global_id) > LONGEST_GLOBAL_ID
    return LocalJob(
        id=job,
        global_id=f"#{job}" if forged else global_id,
        forged=forged,
        denied=get(ours.DENIED) is True,
        owner=_words(get("Owner")) or "",
        status=_status(get("JobStatus")),
        grid_resource=_words(get("GridResource")) or "",
        grid_job_id=None if get("GridJobId") is None else str(get("GridJobId")) or None,
        grid_status=(own_words or Status.__members__).get(_words(word) or ""),
        managed=_words(get("Managed")),
        entered=_whole(get("EnteredCurrentStatus")) or 0,
        token=_path(fields, "ScitokensFile"),
        proxy=_path(fields, "x509userproxy"),
        hold_reason=clipped(reason) if isinstance(reason, str) else None,
        hold_code=_whole(get("HoldReasonCode")),
        exit_code=None if signalled else _whole(get("ExitCode")),
        exit_signal=_whole(get("ExitSignal")) if signalled else None,
        marked_down=get("GridResourceUnavailableTime") is not None,
        marked_unknown=get("CurrentStatusUnknown") is True,
        lease=max(_whole(get("JobLeaseDuration")) or 0, 0) or None if kind and kind.leases else None,
        lease_expiry=_whole(get("JobLeaseExpiration")),
        delegated_expiry=_whole(get("DelegatedProxyExpiration")),
        delegated_source_expiry=_whole(get(ours.PROXY_SOURCE)),
        delegation_due=_whole(get(ours.PROXY_DUE)),
        alternatives=None if get("GridAlternatives") is None else str(get("GridAlternatives")),
        origin=_words(get(ours.ORIGIN)),
        moves=_whole(get(ours.MOVES)) or 0,
        not_before=_whole(get(ours.NOT_BEFORE)) or 0,
        intent=_intent(get(ours.INTENT)),
        attempt=attempt_of(get(ours.ATTEMPT), get("NumJobCompletions")),
        user=_words(get("User")) or "",
        other_manager=get("Managed") == EXTERNAL and _words(get("ManagedManager")) is not None,
        release_reason=sys.intern(clipped(released)) if isinstance(released := get("ReleaseReason"), str) else None,
        system_holds=_whole(get("NumSystemHolds")) or 0,
        nonessential=get("Nonessential") is True,
        stderr=_path(fields, "Err") if get("JobStatus") == Status.COMPLETED else None,
        grid_word=word if own_words and _words(word) in own_words else None,
        site_user=_words(get(ours.SITE_USER)) if kind and kind.by_user else None,
    )


def remote_ad(ad: Ad, names: tuple[str, ...] = attributes.DETAILED) -> RemoteAd:
    get = _slim(ad, names).get
    status = _status(get("JobStatus"))
    found = RemoteAd(
        f"{_whole(get('ClusterId')) or 0}.{_whole(get('ProcId')) or 0}",
        status,
        (_words(get("SubmitterGlobalJobId")) or "")[:LONGEST_GLOBAL_ID] or None,
        _whole(get("EnteredCurrentStatus")) or 0,
        status is Status.REMOVED and (_whole(get("StageInFinish")) or 0) <= 0,
        get("JobFinishedHookDone") is not None,
    )
    if status is Status.HELD:
        found.hold = (_whole(get("HoldReasonCode")) or 0, _whole(get("HoldReasonSubCode")) or 0)
        found.never_started = found.hold[0] == AWAITS_INPUT
    if names is not attributes.POLLED:
        if found.hold:
            found.hold_reason = clipped(_words(get("HoldReason")) or "held at the site with no reason given")
        found.kept = get("LeaveJobInQueue") is True
        found.age = (_whole(get("ServerTime")) or 0) - found.entered
        found.routed_from = _words(get("RoutedFromJobId"))
    return found


def ending(ad: Ad, global_id: str) -> Ending:
    """`global_id` names the attribute that tells whose job it was."""
    signalled = value(ad, "ExitBySignal") is True
    owner, reason = text(ad, global_id), text(ad, "RemoveReason")
    where = {name: clipped(text(ad, name) or "") for name in ("GridResource", "Iwd", "Err")}
    return Ending(
        job_id(ad),
        owner and clipped(owner),
        _status(value(ad, "JobStatus")),
        None if signalled else number(ad, "ExitCode"),
        number(ad, "ExitSignal") if signalled else None,
        reason and clipped(reason),
        _words(where["GridResource"]),
        _path(where, "Err"),
        _removed_unstarted(ad),
    )


def _removed_unstarted(ad: Ad) -> bool:
    from_hold = (number(ad, "JobStatus"), number(ad, "LastJobStatus")) == (Status.REMOVED, Status.HELD)
    code = number(ad, "HoldReasonCode") or number(ad, "LastHoldReasonCode")
    return from_hold and code == AWAITS_INPUT and not number(ad, "JobStartDate")
