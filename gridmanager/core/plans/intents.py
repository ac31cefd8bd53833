"""The ways in which a job and its copy part while the job goes on: lost, moved, stopped, run again, or never started.

Each takes several writes, so the decision is first stored on the job in one, and is cleared last.
"""

import msgspec

from gridmanager.core import attributes
from gridmanager.core.events import Field
from gridmanager.core.jobs import ACTIVE, STARTED, Intent, LocalJob, Status, name_of
from gridmanager.core.plans import holding
from gridmanager.core.plans.changes import Change, Enter, Guard, Kind, Plan, Set, SetIf, announce
from gridmanager.core.plans.facts import Case, Hold, Result

_OF_THE_COPY = (
    "GridJobStatus",
    "JobLeaseExpiration",
    "DelegatedProxyExpiration",
    attributes.PROXY_SOURCE,
    attributes.ATTEMPT,
)


def intend(intent: Intent) -> Set:
    return Set({attributes.INTENT: msgspec.json.encode(intent).decode()}, durable=True)


def end_of_run(local: LocalJob, now: float) -> list[Change]:
    """Adds the time of a run that is cut short to the job's. In this order, no interruption can add it twice."""
    if not local.running_since:
        return []
    run = float(max(int(now) - local.running_since, 0))
    return [
        Set({"ShadowBday": None}),
        Set({"RemoteWallClockTime": local.seconds_run + run, "LastRemoteWallClockTime": run}),
    ]


def lose(case: Case, result: Result, now: float) -> Plan:
    """A job that is held already keeps its reason, and one release submits it afresh."""
    local = case.local
    if local.status is Status.HELD:
        return _finish(local, Intent("lost"), Plan([intend(Intent("lost"))]))
    hold, intent = Hold(case.reason), Intent("lost", hold=True)
    if local.nonessential:
        plan = holding.held(local, hold)
        plan.changes.append(Set({"GridJobId": None, "GridJobStatus": None}))
        return plan
    return _finish(local, intent, holding.commit(local, hold, [*holding.reasons(local, hold), intend(intent)]))


def request_move(case: Case, result: Result, now: float) -> Plan:
    if (intent := case.intent) is None:
        return Plan()
    local, earlier, changes = case.local, case.local.intent, list[Change]()
    # The request may come between a hold and our decision to stop the copy, and must not take that decision's place.
    if (earlier.kind == "stop") if earlier else (local.hold_ends_its_copy and not local.hold_spares_an_ended_copy):
        intent, changes = msgspec.structs.replace(intent, kind="stop"), end_of_run(local, now)
    if earlier:
        intent = msgspec.structs.replace(intent, killing=earlier.killing, killed=earlier.killed)
    fields = {"to": intent.to, "force": intent.force, "by": case.by, "reason": case.reason or None}
    said = announce("move_requested", f"The job is to move to {intent.to}.", **fields)
    return Plan([*changes, intend(intent)], [], said)


def follow_edit(case: Case, result: Result, now: float) -> Plan:
    """The hold was meant to stop any run, and the release to start the job where it now says."""
    to, reason = case.local.grid_resource, "its GridResource was edited while it was held"
    said = announce(
        "move_requested", f"The job is to move to {to}.", to=to, force=True, by="condor_qedit", reason=reason
    )
    return Plan([intend(Intent("move", to=to, force=True))], [], said)


def refuse(case: Case, result: Result, now: float) -> Plan:
    """The job and its copy stay as they are."""
    dropped = announce("job_move_dropped", "The job stays with its site and its copy.", reason=case.reason)
    return Plan([Set({attributes.INTENT: None}, durable=True)], [], dropped)


def with_last_usage(plan: Plan, result: Result) -> Plan:
    """What a copy still had to tell as it was removed is written first."""
    return msgspec.structs.replace(plan, changes=[Set(result.values), *plan.changes]) if result.values else plan


def withdrawn(case: Case, result: Result, now: float) -> Plan:
    return with_last_usage(_withdrawn(case, result, now), result)


def _withdrawn(case: Case, result: Result, now: float) -> Plan:
    """A job that is to move lets go of its copy only once that is known to be over."""
    copy, intent = result.copy, case.local.intent
    if result.to_purge and intent:
        return Plan([intend(msgspec.structs.replace(intent, killed=True))])
    if copy is None or (copy.status is Status.REMOVED and copy.output_ready):
        return leave_behind(case, result, now)
    if copy.status is Status.COMPLETED or (copy.status in STARTED and not (intent and intent.stops_a_run)):
        message = f"The job stays: it is {name_of(copy.status)} at its site."
        return Plan([Set({attributes.INTENT: None}, durable=True)], [], announce("job_move_dropped", message))
    if copy.status is not Status.REMOVED:
        return Plan(trouble="the site did not remove it")
    return Plan([intend(msgspec.structs.replace(intent, killing=True))] if intent and not intent.killing else [])


def leave_behind(case: Case, result: Result, now: float) -> Plan:
    """The local half of every intent. Each write can be repeated."""
    local, intent = case.local, case.local.intent
    if intent is None:
        return Plan()
    if intent.hold and local.status in ACTIVE and local.hold_reason and local.release_reason is None:
        return _finish(local, intent, holding.commit(local, Hold(local.hold_reason, local.hold_code or 0), []))
    if local.status is Status.RUNNING:
        return _finish(local, intent, Plan([Enter(Status.IDLE)], [Kind.EVICTED]))
    ran_unseen = (intent.kind, local.status, local.grid_status) == ("rerun", Status.IDLE, Status.COMPLETED)
    return _finish(local, intent, Plan(events=[Kind.EVICTED] if ran_unseen and not intent.hold else []))


def _finish(local: LocalJob, intent: Intent, plan: Plan) -> Plan:
    if intent.kind == "rerun" and local.attempt:
        no_exit: dict[str, Field] = {"ExitBySignal": False, "ExitCode": None, "ExitSignal": None}
        plan.changes.append(Set(no_exit if intent.hold else {**no_exit, "NumJobCompletions": local.attempt}))
    plan.changes += _forget(local)
    if intent.to:
        message = f"The job moves to {intent.to}."
        if intent.to != local.grid_resource:
            whence: dict[str, Field] = {
                attributes.ORIGIN: local.origin or local.grid_resource,
                attributes.MOVES: local.moves + 1,
            }
            plan.changes += [Set(whence), Set({"GridResource": intent.to})]
            message = f"The job moves from {local.grid_resource} to {intent.to}."
        plan.announcements += announce("job_moved", message, to=intent.to)
    plan.changes.append(Set({attributes.INTENT: None}, durable=True))
    return plan


def _forget(local: LocalJob) -> list[Change]:
    """A held job that is removed meanwhile keeps its GridJobId, or the schedd would drop it with no event."""
    if not local.grid_job_id:
        return []
    of_the_copy: dict[str, Field] = {**dict.fromkeys(_OF_THE_COPY), "LastRemoteStatusUpdate": 0}
    of_the_copy |= {attributes.DENIED: None} if local.denied else {}
    of_the_user = [Set({attributes.SITE_USER: None})] if local.site_user else []
    return [Set(of_the_copy), SetIf("GridJobId", None, Guard.NOT_OVER), *of_the_user]


def restage(case: Case, result: Result, now: float) -> Plan:
    """A copy that never started stays at its site, as proof of that, until the job has let go of it."""
    copy = result.copy
    dead = copy and copy.status is Status.REMOVED and copy.never_started
    return Plan(_forget(case.local)) if dead else Plan(last=True)
