"""A copy can't start until it is told to, and it is told only after its id is stored."""

from gridmanager.core.plans import holding, mirroring
from gridmanager.core.plans.changes import Change, Kind, Plan, Set, announce
from gridmanager.core.plans.facts import Case, Result


def record(case: Case, result: Result, now: float) -> Plan:
    """Whatever its user has done since, the job must know of its copy."""
    values = result.values | holding.holds_so_far(case.local, result.grid_job_id)
    changes: list[Change] = [Set(values), Set({"GridJobId": result.grid_job_id}, durable=True)]
    return Plan(changes, checked=False, later_events=[Kind.GRID_SUBMIT])


def started(case: Case, result: Result, now: float) -> Plan:
    began = now - result.seconds
    fields = {"remote_id": result.remote_id, "seconds": round(result.seconds, 3)}
    site_status = {"GridJobStatus": result.site_status} if result.site_status else {}
    return Plan(
        [Set({"LastRemoteStatusUpdate": int(began), **site_status, **mirroring.delegated(case, result, began)})],
        [Kind.GRID_SUBMIT],
        announce("job_submitted", "Submitted the job to its site.", **fields),
        checked=False,
    )
