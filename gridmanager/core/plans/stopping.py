"""A hold that the copy can't share. The copy is stopped, and a release submits the job as it is by then."""

from gridmanager.core.jobs import Intent, LocalJob, Status
from gridmanager.core.plans import intents
from gridmanager.core.plans.changes import Change, Plan, Set, announce
from gridmanager.core.plans.facts import Case, Result


def end_of_run(local: LocalJob, now: float) -> list[Change]:
    """Adds the time of a run that is cut short to the job's. In this order, no interruption can add it twice."""
    if not local.running_since:
        return []
    run = float(max(int(now) - local.running_since, 0))
    return [
        Set({"ShadowBday": None}),
        Set({"RemoteWallClockTime": local.seconds_run + run, "LastRemoteWallClockTime": run}),
    ]


def decide(case: Case, result: Result, now: float) -> Plan:
    """From here on the copy goes, however long its site is down and whenever the job is released."""
    return Plan([*end_of_run(case.local, now), intents.intend(Intent("stop"))])


def stopped(case: Case, result: Result, now: float) -> Plan:
    if result.copy and result.copy.status is not Status.REMOVED:
        return Plan(trouble="the site did not remove it")
    plan = intents.with_last_usage(intents.leave_behind(case, result, now), result)
    message = "The hold has stopped the job's copy. Once released, the job starts afresh."
    plan.announcements += announce("copy_removed", message, remote_id=case.remote_id)
    return plan
