"""Holds, periodic policy, and who has the job meanwhile."""

from gridmanager.core import attributes
from gridmanager.core.events import Field
from gridmanager.core.failures import shortened
from gridmanager.core.jobs import ABORT_IS_OURS, BY_A_USER, CLAIM, EXTERNAL, SCHEDD, LocalJob, Status
from gridmanager.core.plans.changes import OWED, Change, Enter, Guard, Kind, Plan, Set, SetIf, announce
from gridmanager.core.plans.facts import Case, Hold, Result


def adopt(case: Case, result: Result, now: float) -> Plan:
    """The schedd leaves an `External` job as it is when it restarts, and keeps it until its manager is done.

    A hold that came while the schedd had the job, and that has not stopped its copy by now, never will.
    """
    local = case.local
    if local.managed == EXTERNAL:
        return Plan([SetIf("Managed", CLAIM, Guard.ACTIVE)], checked=False)
    passed: list[Change] = [Set(holds_so_far(local, local.grid_job_id))] if local.hold_ends_its_copy else []
    return Plan([*passed, SetIf("Managed", CLAIM, Guard.UNCLAIMED)], checked=False)


def holds_so_far(local: LocalJob, grid_job_id: str | None) -> dict[str, Field]:
    """By this, a hold still shows once it has been released. It names the copy, as stock may replace that."""
    return _about_copy(local, grid_job_id, local.hold_count)


def _about_copy(local: LocalJob, grid_job_id: str | None, note: object) -> dict[str, Field]:
    if local.hold_count is None or grid_job_id is None:
        return {}
    return {attributes.HOLDS_BEFORE: f"{note} {grid_job_id.rpartition(' ')[2]}"}


def log_status(case: Case, result: Result, now: float) -> Plan:
    local = case.local
    if case.logged:
        return Plan()
    is_the_schedds = local.status is Status.HELD and (local.managed != EXTERNAL or local.schedd_is_logging_hold(now))
    owed = OWED.get(local.status) if local.status and not (is_the_schedds or local.removed_late) else None
    # First, or the schedd would log the removal too at a `condor_rm -forcex`. An older one does so anyway.
    ours: list[Change] = [Set({attributes.ABORT_LOGGED: ABORT_IS_OURS})] if owed is Kind.ABORTED else []
    return Plan(ours, [owed] if owed else [], catches_up=True, unless_logged=local.schedd_logs_hold)


def hand_back(case: Case, result: Result, now: float) -> Plan:
    """So that the schedd applies `periodic_release` and `periodic_remove` to a held job."""
    return Plan([SetIf("Managed", SCHEDD, Guard.HELD)])


def reasons(local: LocalJob, hold: Hold) -> list[Change]:
    """They go first, and never over those of a user's own hold. A release from then on shows in `ReleaseReason`."""
    released = local.release_reason
    if local.nonessential:
        return []
    return [
        # A site's hold may have the code of a user's, but the schedd won't log it.
        *([SetIf("Managed", EXTERNAL, Guard.ACTIVE)] if hold.code == BY_A_USER else []),
        *([Set({"LastReleaseReason": released, "ReleaseReason": None})] if released is not None else []),
        SetIf("HoldReasonSubCode", hold.subcode, Guard.ACTIVE),
        SetIf("HoldReasonCode", hold.code, Guard.ACTIVE),
        SetIf("HoldReason", shortened(hold.reason), Guard.ACTIVE),
    ]


def commit(local: LocalJob, hold: Hold, before: list[Change]) -> Plan:
    """Holds a job whose reasons are written, by `before` or earlier. One that is `Nonessential` is removed instead."""
    reason = shortened(hold.reason)
    if local.nonessential:
        return Plan([*before, *_removal(reason)], last=True)
    return Plan(
        [*before, Enter(Status.HELD, Guard.TO_HOLD), Set({"NumSystemHolds": local.system_holds + 1})],
        [Kind.HELD],
        announce("job_held", "The job is held.", reason=reason, code=hold.code),
        last=True,
    )


def held(local: LocalJob, hold: Hold) -> Plan:
    return commit(local, hold, reasons(local, hold))


def held_for_trouble(case: Case, reason: str) -> Plan:
    """Output that waits at the site is noted first, since a user's hold may follow ours at any moment."""
    local, hold = case.local, Hold(reason)
    has_ended = case.copy is not None and case.copy.status is Status.COMPLETED
    note = _about_copy(local, local.grid_job_id, attributes.OUTPUT_WAITS) if has_ended else {}
    return commit(local, hold, [*([Set(note)] if note else []), *reasons(local, hold)])


def hold(case: Case, result: Result, now: float) -> Plan:
    return held_for_trouble(case, case.reason)


def enforce(case: Case, result: Result, now: float) -> Plan:
    assert case.ruling is not None
    if case.ruling.action == "hold":
        return held(case.local, case.ruling.why)
    return Plan(_removal(shortened(case.ruling.why.reason)))


def _removal(reason: str) -> list[Change]:
    return [SetIf("RemoveReason", reason, Guard.ACTIVE), Enter(Status.REMOVED)]


def released(case: Case, result: Result, now: float) -> Plan:
    """From here on, a hold at the site is a new one."""
    if result.copy is None:
        return Plan()
    return Plan(
        [Set({"GridJobStatus": Status.IDLE.name}, durable=True)],
        announcements=announce("job_released", "Released the job at its site."),
        checked=False,
    )
