"""The end of an attempt, and of the job. The site's copy goes only after that is stored and logged."""

from gridmanager.core import attributes
from gridmanager.core.events import Field
from gridmanager.core.failures import clipped
from gridmanager.core.jobs import DONE, DONE_UNLESS_REMOVED, STARTED, Ending, Intent, Status
from gridmanager.core.pacing import backoff
from gridmanager.core.plans import holding, intents
from gridmanager.core.plans.changes import Change, Dequeue, Enter, Guard, Kind, Plan, Set, announce
from gridmanager.core.plans.facts import Case, Result
from gridmanager.core.text import plural

MOST_NAMED = 5  # Of the files that were refused.


def fetched(case: Case, result: Result, now: float) -> Plan:
    """The output is safe on disk. What was refused is told with the attempt's end, and so only once."""
    plan, count = _judged(case, result, now), len(result.refused)
    if count:
        message = f"The site sent {plural(count, 'file')} that it should not have. The job's proper output is in place."
        reason = clipped("; ".join(result.refused[:MOST_NAMED]))
        plan.announcements = [*announce("output_refused", message, files=count, reason=reason), *plan.announcements]
    return plan


def _judged(case: Case, result: Result, now: float) -> Plan:
    """The job completes, or its exit policy holds it or runs it again."""
    local, judged = case.local, result.judgement
    if judged is None:
        return Plan()
    ending = _ending(local.id, result.values)
    changes: list[Change] = [Set(result.values), Set({"GridJobStatus": result.site_status or Status.COMPLETED.name})]
    start_is_logged = local.status in STARTED or local.grid_status in (*STARTED, Status.COMPLETED)
    events = [] if start_is_logged or result.never_ran else [Kind.EXECUTE]
    if judged.hold or judged.again or judged.counts:
        # Stored before it is counted, so that an interruption can't count one attempt twice.
        changes.append(Set({attributes.ATTEMPT: judged.attempt}))
    if judged.hold and local.nonessential:
        return Plan(holding.commit(local, judged.hold, changes).changes, events)
    if judged.hold:
        return Plan(
            [*changes, *holding.reasons(local, judged.hold), intents.intend(Intent("rerun", hold=True))], events
        )
    if judged.again:
        delay = backoff(case.retry_delay, judged.attempt)
        message = f"Attempt {judged.attempt} {ending}. The job will run again."
        return Plan(
            [*changes, Set({attributes.NOT_BEFORE: int(now + delay)}), intents.intend(Intent("rerun"))],
            events,
            announce("job_retry", message, attempt=judged.attempt, delay=delay, exit_code=ending.exit_code),
        )
    if judged.counts:
        changes.append(Set({"NumJobCompletions": judged.attempt}))
    if "CompletionDate" not in result.values:  # The schedd would give it the time of its next pass.
        changes.append(Set({"CompletionDate": int(now)}))
    message = f"Fetched the output. The job {'was ' * (ending.exit_code is None)}{ending}."
    fields = {"exit_code": ending.exit_code, "exit_signal": ending.exit_signal, "seconds": round(result.seconds, 3)}
    # Where a hold ends the copy, one that is released at once must still throw this run away.
    changes.append(Enter(Status.COMPLETED, Guard.ACTIVE if local.hold_count is None else Guard.NOT_HELD_SINCE))
    return Plan(changes, [*events, Kind.TERMINATED], announce("job_completed", message, **fields))


def _ending(job: str, values: dict[str, Field]) -> Ending:
    signalled = values.get("ExitBySignal") is True
    found = values.get("ExitSignal" if signalled else "ExitCode")
    number = int(found) if isinstance(found, int | float) else None
    return Ending(job, None, Status.COMPLETED, *((None, number) if signalled else (number, None)))


def removed_at_site(case: Case, result: Result, now: float) -> Plan:
    if result.copy and result.copy.status is not Status.REMOVED:
        return Plan(trouble="the site did not remove it")
    return intents.with_last_usage(holding.log_status(case, result, now), result)


def let_go(case: Case, result: Result, now: float) -> Plan:
    """Lets a job that is over, and whose last event is logged, leave the local queue."""
    if case.local.status is Status.COMPLETED and not case.local.removed_late:
        # The schedd drops it in a pass that first applies periodic policy, and would make a removal of a success.
        # It skips all policy for a job whose TimerRemove is there but is no number.
        no_policy, done = (
            Set({"TimerRemove": None}, if_leaving=True),
            Set({"Managed": DONE_UNLESS_REMOVED}, if_leaving=True),
        )
        return Plan([no_policy, done, Set({"Managed": DONE}, if_kept=True)])
    # The schedd logs the removal as it drops the job. Only the latest can be told that we have, and others log a job
    # that stays at each of their restarts.
    # A job that leaves needs its event in the global log from the schedd.
    no_logs = Set({"UserLog": None, "DAGManNodesLog": None})
    logged = Set({attributes.ABORT_LOGGED: 1}, if_kept=True), Set({attributes.ABORT_LOGGED: None}, if_leaving=True)
    if case.local.removed_late:
        return Plan([no_logs, *logged, Set({"Managed": DONE}, if_kept=True), Dequeue()])
    gone = [Set({"GridJobStatus": Status.REMOVED.name})] if case.remote_id and not case.local.grid_site_status else []
    return Plan(
        [*intents.end_of_run(case.local, now), no_logs, *logged, *gone, Set({"Managed": DONE}), Dequeue()],
        announcements=announce("job_removed", "The job is removed."),
    )
