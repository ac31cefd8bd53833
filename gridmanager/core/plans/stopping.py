"""A hold that the copy can't share. The copy is stopped, and a release submits the job as it is by then."""

import msgspec

from gridmanager.core.jobs import Intent, Status
from gridmanager.core.plans import intents
from gridmanager.core.plans.changes import Plan, announce
from gridmanager.core.plans.facts import Case, Result


def decide(case: Case, result: Result, now: float) -> Plan:
    """From here on the copy goes, however long its site is down and whenever the job is released."""
    return Plan([*intents.end_of_run(case.local, now), intents.intend(Intent("stop"))])


def killed(case: Case, result: Result, now: float) -> Plan:
    """A site that may deny a live copy has agreed to kill it. Only now can its "no such job" be believed."""
    intent = case.local.intent
    return Plan([intents.intend(msgspec.structs.replace(intent, killed=True))]) if intent else Plan()


def stopped(case: Case, result: Result, now: float) -> Plan:
    if result.copy and result.copy.status is not Status.REMOVED:
        return Plan(trouble="the site did not remove it")
    plan = intents.with_last_usage(intents.leave_behind(case, result, now), result)
    message = "The hold has stopped the job's copy. Once released, the job starts afresh."
    plan.announcements += announce("copy_removed", message, remote_id=case.remote_id)
    return plan
