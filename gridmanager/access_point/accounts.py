"""What the local schedd knows of jobs that have ended: in its history, or while they are still in its queue."""

from collections.abc import Iterable
from functools import partial

import classad2
from msgspec.structs import replace

from gridmanager.access_point import users
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.reader import group_of
from gridmanager.access_point.requests import Accounts, ReadAccounts
from gridmanager.access_point.screening import LARGEST_JOB, Screen, are_plain, are_short
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, number, text, value
from gridmanager.bindings.expressions import operand
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, Cause, clipped
from gridmanager.core.jobs import LocalJob, Status
from gridmanager.core.outcomes import Account, Usage
from gridmanager.drivers import grid_type_of

MOST_RECORDS = 20_000  # In one read. A schedd's own limit, HISTORY_HELPER_MAX_HISTORY, is 10,000 by default.
MOST_CORES = 100_000
LONGEST_USAGE = 1e10  # Seconds. A site may report anything.
_CORES = ("RequestCpus", "CpusProvisioned", "xcount")  # The last is how pilots ask an HTCondor-CE for cores.
_USAGE = (*_CORES, "RemoteWallClockTime", "RemoteUserCpu", "RemoteSysCpu", "QDate", "JobCurrentStartDate")
_OF_THE_LAST_RUN = ("LastRemoteWallClockTime", "ExitReason")


def read(queue: Queue, request: ReadAccounts) -> Accounts:
    """A job that is too large or too slow to read goes uncounted."""
    names = [*attributes.LOCAL, *_USAGE, *_OF_THE_LAST_RUN, *filter(None, [request.group_by])]
    safe = are_plain(names) if request.only_plain else are_short(names)
    queued = _accounts(queue, Screen(queue).select(request.jobs, names, safe), request.group_by)
    read_before = (
        f"GlobalJobId =?= {operand(request.after)}" if request.after else f"EnteredCurrentStatus < {request.began}"
    )
    try:
        newest = queue.history("true", ["GlobalJobId"], 1) if request.skip_others else []
        with queue.calling() as schedd:
            ads = schedd.history(
                f"{safe} && ({request.constraint})", names, MOST_RECORDS, classad2.ExprTree(read_before)
            )
    except CallError as error:
        if error.failure.cause is not Cause.REJECTED:  # As by a schedd that keeps no history.
            raise
        queue.answers()
        return Accounts(queued, [], request.after)
    last = next((text(ad, "GlobalJobId") for ad in (*ads, *newest)), request.after)
    return Accounts(queued, _accounts(queue, reversed(ads), request.group_by), last)


def _accounts(queue: Queue, ads: Iterable[Ad], group_by: str | None) -> list[Account]:
    screen = Screen(queue)
    made = (screen.evaluate(ad, partial(_account, ad, group_by)) for ad in ads)
    found = [each for each in made if each and each.local.length <= LARGEST_JOB]
    users.set_accounts(queue, [each.local for each in found], {})
    return found


def _account(ad: Ad, group_by: str | None, printed: str) -> Account:
    usage = Usage(
        cores=min(max(1, *(number(ad, name) or 1 for name in _CORES)), MOST_CORES),
        wall=_seconds(ad, "RemoteWallClockTime"),
        cpu=_seconds(ad, "RemoteUserCpu") + _seconds(ad, "RemoteSysCpu"),
        queued=number(ad, "QDate") or 0,
        started=number(ad, "JobCurrentStartDate") or 0,
    )
    local = local_job(ad, printed)
    if (kind := grid_type_of(local.grid_resource)) and kind.wall_has_cores:
        usage = _of_the_last_run(ad, local, usage)
    return Account(local, usage, group_of(ad, group_by) if group_by else None)


def _of_the_last_run(ad: Ad, local: LocalJob, usage: Usage) -> Usage:
    """At a site that reports a run only once it has ended. Only our own jobs have a `site_user` then."""
    cores = min(max(number(ad, "CpusProvisioned") or usage.cores, 1), MOST_CORES)
    wall = _seconds(ad, "LastRemoteWallClockTime") or usage.wall
    if local.status is Status.COMPLETED and not local.site_user and usage.started:
        wall = max(usage.wall - (local.entered - usage.started), 0) / cores
    return replace(usage, cores=cores, wall=wall, reason=clipped(text(ad, "ExitReason") or ""))


def _seconds(ad: Ad, name: str) -> float:
    found = value(ad, name)
    return float(found) if isinstance(found, int | float) and 0 < found < LONGEST_USAGE else 0
