"""Turns the ad of a local job into the values that the service keeps."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable

import msgspec

from gridmanager.bindings import attributes
from gridmanager.bindings.ads import CLAIMED, LONGEST_GLOBAL_ID, Ad, as_number, as_status, as_text, path_in, values_of
from gridmanager.core import attributes as ours
from gridmanager.core.failures import shortened
from gridmanager.core.ids import job_of
from gridmanager.core.jobs import DONE, EXTERNAL, Intent, LocalJob, Status
from gridmanager.drivers import grid_type_of


def _intent(found: object) -> Intent | None:
    try:
        intent = msgspec.convert(json.loads(found), Intent) if isinstance(found, str) else None
    except (ValueError, msgspec.ValidationError, RecursionError):
        return None
    is_sound = intent and (intent.kind == "stop" or (intent.kind == "move") == bool(intent.to))
    return intent if intent and is_sound and (intent.to or "").isprintable() else None


def _read_holds(local: LocalJob, get: Callable[[str], object]) -> None:
    count, _, copy = (as_text(get(ours.HOLDS_BEFORE)) or "").partition(" ")
    if (local.grid_job_id or "").endswith(f" {copy}"):
        local.holds_before = int(count) if re.fullmatch("[0-9]{1,10}", count) else None
        local.output_waits = count == ours.OUTPUT_WAITS
    local.hold_count = max(as_number(get("NumHolds")) or 0, 0)
    local.last_hold_code = as_number(get("LastHoldReasonCode"))


def _read_copy(local: LocalJob, stored: str) -> None:
    """It names the copy that it is about, since the stock gridmanager may have replaced that."""
    with contextlib.suppress(ValueError, msgspec.ValidationError, RecursionError):
        copy, site, exit_file = msgspec.convert(json.loads(stored), tuple[str, str, str])
        if (local.grid_job_id or "").endswith(f" {copy}"):
            local.sent_to, local.exit_file = os.fsdecode(os.fsencode(site)), os.fsdecode(os.fsencode(exit_file))


def attempt_of(stored: object, completions: object) -> int:
    """The attempt that is being judged, or 0. It is the next to be counted, or has just been: owners can edit it."""
    attempt, counted = as_number(stored) or 0, as_number(completions) or 0
    return attempt if attempt in (counted, counted + 1) else 0


def local_job(ad: Ad, printed: str | None = None) -> LocalJob:
    """`printed` is its JSON, if that is at hand."""
    fields = values_of(ad, attributes.LOCAL, printed)
    get = fields.get
    reason = get("HoldReason")
    signalled = get("ExitBySignal") is True
    kind, site_status = (
        grid_type_of(as_text(get("GridJobId")) or as_text(get("GridResource")) or ""),
        get("GridJobStatus"),
    )
    own_statuses = kind and kind.statuses
    job, global_id = f"{get('ClusterId')}.{get('ProcId')}", as_text(get("GlobalJobId")) or ""
    # Its owner can edit this, and it is what ties a copy to its job, and all that we keep of the job.
    forged = job_of(global_id) != job or len(global_id) > LONGEST_GLOBAL_ID
    statuses = get("JobStatus"), get("LastJobStatus")
    removed_late = statuses == (Status.REMOVED, Status.COMPLETED) and get("Managed") != DONE
    local = LocalJob(
        id=job,
        global_id=f"#{job}" if forged else global_id,
        forged=forged,
        failed_at_site=bool(kind and kind.failure_prefix and str(reason).startswith(kind.failure_prefix)),
        denied=get(ours.DENIED) is True,
        owner=as_text(get("Owner")) or "",
        status=Status.COMPLETED if removed_late else as_status(get("JobStatus")),
        removed_late=removed_late,
        grid_resource=as_text(get("GridResource")) or "",
        grid_job_id=None if get("GridJobId") is None else str(get("GridJobId")) or None,
        grid_status=(own_statuses or Status.__members__).get(as_text(site_status) or ""),
        managed=EXTERNAL if get("Managed") == CLAIMED else as_text(get("Managed")),
        plainly_external=get("Managed") == EXTERNAL,
        entered=as_number(get("EnteredCurrentStatus")) or 0,
        token=path_in(fields, "ScitokensFile"),
        proxy=path_in(fields, "x509userproxy"),
        hold_reason=shortened(reason) if isinstance(reason, str) else None,
        hold_code=as_number(get("HoldReasonCode")),
        exit_code=None if signalled else as_number(get("ExitCode")),
        exit_signal=as_number(get("ExitSignal")) if signalled else None,
        flagged_down=get("GridResourceUnavailableTime") is not None,
        flagged_unknown=get("CurrentStatusUnknown") is True,
        lease=max(as_number(get("JobLeaseDuration")) or 0, 0) or None if kind and kind.leases else None,
        lease_expiry=as_number(get("JobLeaseExpiration")),
        delegated_expiry=as_number(get("DelegatedProxyExpiration")),
        delegated_source_expiry=as_number(get(ours.PROXY_SOURCE)),
        delegation_due=as_number(get(ours.PROXY_DUE)),
        alternatives=None if get("GridAlternatives") is None else str(get("GridAlternatives")),
        origin=as_text(get(ours.ORIGIN)),
        moves=as_number(get(ours.MOVES)) or 0,
        not_before=as_number(get(ours.NOT_BEFORE)) or 0,
        intent=_intent(get(ours.INTENT)),
        attempt=attempt_of(get(ours.ATTEMPT), get("NumJobCompletions")),
        user=as_text(get("User")) or "",
        other_manager=get("Managed") == EXTERNAL and as_text(get("ManagedManager")) is not None,
        release_reason=sys.intern(shortened(released)) if isinstance(released := get("ReleaseReason"), str) else None,
        system_holds=as_number(get("NumSystemHolds")) or 0,
        nonessential=get("Nonessential") is True,
        stderr=path_in(fields, "Err") if get("JobStatus") == Status.COMPLETED else None,
        grid_site_status=site_status if own_statuses and as_text(site_status) in own_statuses else None,
        site_user=as_text(get(ours.SITE_USER)) if kind and kind.view_of else None,
    )
    if stored := as_text(get(ours.COPY)):
        _read_copy(local, stored)
    if kind and (not kind.holds or local.nonessential):
        _read_holds(local, get)
    if kind and not kind.holds:
        local.running_since = as_number(get("ShadowBday"))
        local.seconds_run = as_number(get("RemoteWallClockTime")) or 0
    return local
