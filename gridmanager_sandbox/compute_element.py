"""The configuration of a site that is built like an HTCondor-CE."""

from gridmanager_sandbox.blahp import Blahp
from gridmanager_sandbox.condor_config import SUPER_USERS
from gridmanager_sandbox.host import current_user
from gridmanager_sandbox.pool import Pool

DAY = 86400
IN_STATUS = "(time() - EnteredCurrentStatus)"
WALL_TIME = f"(maxWallTime isnt undefined ? 60 * maxWallTime : (BatchRuntime ?: {3 * DAY}))"

# What a CE does to jobs unless its administrator says otherwise: a name, when, and the reason that it gives.
REMOVALS = {
    "Held": (f"JobStatus == 5 && {IN_STATUS} > {DAY}", "it was held for a day"),
    "Restarted": (
        "RoutedToJobId isnt undefined && NumJobStarts >= (JobStatus == 1 ? 1 : 2)",
        "it may not start a second time",
    ),
    "Uncollected": (f"JobStatus == 4 && {IN_STATUS} > {30 * DAY}", "nobody fetched its output for 30 days"),
    "Overrun": (f"JobStatus == 2 && time() - JobCurrentStartDate > {WALL_TIME}", "it ran past its wall time"),
}

# What a CE's transforms make of a pilot's wishes, for a batch system other than HTCondor.
TO_SLURM = f"""GridResource = "batch slurm"
EVALSET remote_SMPGranularity xcount ?: 1
EVALSET remote_NodeNumber xcount ?: 1
EVALSET RequestMemory maxMemory ?: 2000
EVALSET BatchQueue queue ?: ""
EVALSET BatchRuntime {WALL_TIME}
SET CondorCE 1
SET CERequirements "CondorCE"
"""
BATCH_SYSTEM = {"QUEUE_SUPER_USER_MAY_IMPERSONATE": ".*"}


def front_settings(name: str, batch: Pool | Blahp, quick: bool) -> dict[str, object]:
    """For the collector, the schedd and the job router that feeds `batch`."""
    return {**_security(name), **_router(batch, quick), **_policy()}


def _security(name: str) -> dict[str, object]:
    """FS can't succeed from another host but would here, so it is left out, and the daemons use their pool's key."""
    return {
        "TRUST_DOMAIN": f"{name}.localhost",
        "SEC_DEFAULT_AUTHENTICATION_METHODS": "IDTOKENS,SCITOKENS,SSL",
        "SEC_CLIENT_AUTHENTICATION_METHODS": "FS,IDTOKENS,SCITOKENS,SSL",
        "COLLECTOR.SEC_ADVERTISE_SCHEDD_AUTHENTICATION_METHODS": "FS",
        "ALLOW_ADVERTISE_SCHEDD": f"$(ALLOW_DAEMON) {current_user()}@*",
        "DENY_WRITE": "anonymous@* *@unmapped",
        "QUEUE_SUPER_USERS": f"{SUPER_USERS} condor_pool",
        "QUEUE_SUPER_USER_MAY_IMPERSONATE": ".*",
    }


def _route(batch: Pool | Blahp) -> dict[str, object]:
    if isinstance(batch, Blahp):
        return {**batch.settings, "JOB_ROUTER_ROUTE_Batch @": f"end\n{TO_SLURM}@end"}
    return {
        "JOB_ROUTER_SCHEDD2_NAME": batch.name,
        "JOB_ROUTER_SCHEDD2_POOL": batch.address,
        "JOB_ROUTER_SCHEDD2_SPOOL": batch.folder / "spool",
        "JOB_ROUTER_ROUTE_Batch": "UNIVERSE VANILLA",
    }


def _router(batch: Pool | Blahp, quick: bool) -> dict[str, object]:
    return {
        **_route(batch),
        "JOB_ROUTER_SOURCE_JOB_CONSTRAINT": "target.JobUniverse =?= 5",
        "JOB_ROUTER_DEFAULT_MAX_JOBS_PER_ROUTE": 10_000,
        "JOB_ROUTER_DEFAULT_MAX_IDLE_JOBS_PER_ROUTE": 2000,
        "JOB_ROUTER_ROUTE_NAMES": "Batch",
        "JOB_ROUTER_PRE_ROUTE_TRANSFORM_NAMES": "Policy",
        "JOB_ROUTER_TRANSFORM_Policy": "DELETE PeriodicRemove",
        **({"JOB_ROUTER_POLLING_PERIOD": 1} if quick else {}),
    }


def _policy() -> dict[str, object]:
    settings: dict[str, object] = {
        "SYSTEM_PERIODIC_HOLD": f"JobStatus == 1 && RoutedToJobId is undefined && {IN_STATUS} > 1800",
        "SYSTEM_PERIODIC_HOLD_REASON": '"The CE found no route for the job"',
        "SYSTEM_PERIODIC_REMOVE_NAMES": " ".join(REMOVALS),
    }
    for name, (when, reason) in REMOVALS.items():
        settings[f"SYSTEM_PERIODIC_REMOVE_{name}"] = when
        settings[f"SYSTEM_PERIODIC_REMOVE_{name}_REASON"] = f'"The CE removed the job: {reason}"'
    return settings


class ComputeElement(Pool):
    """`batch` is the pool in which its jobs run."""

    batch: Pool
