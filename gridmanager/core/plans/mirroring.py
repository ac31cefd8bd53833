"""Keeps a local job in step with its copy while it waits and runs."""

from gridmanager.core import attributes
from gridmanager.core.events import Field
from gridmanager.core.jobs import OUR_HOLD, STARTED, RemoteAd, Status, mirrored_status, name_of
from gridmanager.core.plans import holding
from gridmanager.core.plans.changes import Enter, Guard, Kind, Plan, Set, SetIf, announce
from gridmanager.core.plans.facts import Case, Hold, Result

SHORTEST_PROXY_GAP = 60  # Seconds between two sendings of one proxy, however short a life the job asks for.


def flag(case: Case, result: Result, now: float) -> Plan:
    """Flags outages on the job, and logs each start and end."""
    local, (down, unknown) = case.local, case.flags
    values: dict[str, Field] = {}
    events: list[Kind] = []
    if down != local.flagged_down:
        values["GridResourceUnavailableTime"] = int(now) if down else None
        events.append(Kind.RESOURCE_DOWN if down else Kind.RESOURCE_UP)
    if unknown != local.flagged_unknown:
        values["CurrentStatusUnknown"] = unknown
        events.append(Kind.STATUS_UNKNOWN if unknown else Kind.STATUS_KNOWN)
    return Plan([Set(values, durable=True)], events, checked=False)  # Were it lost, its event would be logged again.


def arrived(case: Case, result: Result, now: float) -> Plan:
    """A job that has only just arrived has no usage to ask for, and these come by the thousand.

    Nor has one for which its site only has a new status of its own.
    """
    local, copy = case.local, case.copy
    values: dict[str, Field] = _as_seen(copy) if copy else {"GridJobStatus": Status.IDLE.name}
    if local.holds_before is None:  # The stock gridmanager made the copy.
        values |= holding.holds_so_far(local, local.grid_job_id)
    stale = [SetIf("HoldReason", None, Guard.ACTIVE)] if local.has_stale_hold_reason else []
    return Plan([Set(values), *stale], checked=False)


def _as_seen(copy: RemoteAd) -> dict[str, Field]:
    return {
        "GridJobStatus": copy.site_status or name_of(copy.status),
        **({attributes.SITE_USER: copy.user} if copy.user else {}),
    }


def read_counts(case: Case, result: Result, now: float) -> Plan:
    """A site with statuses of its own doesn't count starts as HTCondor does, so its driver needs the job's ad."""
    return Plan(read=bool(case.copy and case.copy.site_status))


def mirror(case: Case, result: Result, now: float) -> Plan:
    local, copy = case.local, result.copy
    if copy is None or copy.status in (None, Status.COMPLETED) or copy.never_started:
        return Plan()
    assert copy.status is not None
    # The usage goes first: periodic policy must never see the new status with an earlier run's dates.
    usage, grid_status = Set(result.values), Set(_as_seen(copy))
    if local.status is Status.HELD:
        return Plan([usage] if copy.status in STARTED else [usage, grid_status])  # A start is written with its event.
    if copy.hold and copy.hold != OUR_HOLD and not local.released_from_sites_hold:
        if result.held_in_a_run and local.status is Status.IDLE and local.grid_status in (None, Status.IDLE):
            # It began and ended between two polls. The next step takes the hold.
            return Plan([usage, Enter(Status.RUNNING), Set({"GridJobStatus": Status.RUNNING.name})], [Kind.EXECUTE])
        hold = Hold(copy.hold_reason or "", *copy.hold)
        return holding.commit(local, hold, [usage, *holding.reasons(local, hold), grid_status])
    wanted = mirrored_status(local.status, copy.status)
    if wanted is None or wanted is local.status:
        return Plan([usage, grid_status])
    # GridJobStatus says that the job runs only while JobStatus does, so that it never tells of a start with no event.
    if wanted is Status.IDLE:
        return Plan([usage, grid_status, Enter(wanted)], [Kind.EVICTED])
    # A run that a hold never reached is logged again after the release, or readers would take the job to be idle.
    return Plan([usage, Enter(wanted), grid_status], [Kind.EXECUTE], unless_logged=local.grid_status in STARTED)


def delegated(case: Case, result: Result, now: float) -> dict[str, Field]:
    """What to record on a job whose site has just been sent its proxy."""
    if result.delegation is None:
        return {}
    source, lifetime = int(case.proxy_expiry or 0), result.delegation.lifetime
    sent = min(int(now) + lifetime, source) if lifetime else source
    due = int(max(sent - result.delegation.spare * (sent - now), now + SHORTEST_PROXY_GAP))
    return {attributes.PROXY_DUE: due, "DelegatedProxyExpiration": sent, attributes.PROXY_SOURCE: source}


def refreshed(case: Case, result: Result, now: float) -> Plan:
    if result.delegation is None:
        return Plan()
    return Plan(
        [Set(delegated(case, result, now))],
        announcements=announce("proxy_refreshed", "Sent the renewed proxy to the site.", credential=case.local.proxy),
        checked=False,
    )
