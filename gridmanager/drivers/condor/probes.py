"""The questions that a remote schedd gets every few seconds, put so that they cost it little."""

import contextlib
import time
from collections.abc import Collection
from typing import NamedTuple

import htcondor2

from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, number, remote_ad
from gridmanager.bindings.expressions import submitted_by
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.drivers.interface import Answer

OVERLAP = 5  # Seconds between a change's time stamp and its commit, at most, unless it is to wait for the next poll.
RECOUNT_AFTER = 300.0  # Seconds. Changes to our jobs and to others' can cancel out in the totals.
MOST_USERS = 50  # A schedd answers nobody else while it lists its users.
_COUNTED = ("Idle", "Running", "Removed", "Completed", "Held", "Suspended")
_USER_COUNTS = [f"Num{kind}{name}" for kind in ("", "Scheduler") for name in _COUNTED]


class _Count(NamedTuple):
    """A schedd is `steady` if its totals had not moved since the count before."""

    ours: list[int]
    totals: list[int]
    steady: bool
    at: float


# These last as long as the child.
_last_counts: dict[tuple[str, str], _Count] = {}
_without_user_counts: set[str] = set()  # Addresses.


def counts(queue: Queue, submitters: Collection[str]) -> list[int]:
    """Counting our jobs makes a schedd walk its queue. It keeps the totals of all jobs, and gives them for nothing."""
    ours = submitted_by(submitters)
    last, now = _last_counts.get((queue.address, ours)), time.monotonic()
    if last and last.steady and now - last.at < RECOUNT_AFTER and _totals(queue) == last.totals:
        return last.ours
    summary = queue.summary(ours)
    totals = _numbers(summary, "Allusers")
    steady = any(totals) and last is not None and totals == last.totals
    count = _last_counts[queue.address, ours] = _Count(_numbers(summary), totals, steady, now)
    return count.ours


def _totals(queue: Queue) -> list[int]:
    """A schedd forks to answer any query for jobs, but not one for its users. Old ones know no such query."""
    if queue.address not in _without_user_counts:
        with contextlib.suppress(CallError), queue.calling() as schedd:
            users = schedd.queryUserAds(projection=_USER_COUNTS, limit=MOST_USERS + 1)
            if 0 < len(users) <= MOST_USERS and all(number(user, "NumIdle") is not None for user in users):
                return [sum(each) for each in zip(*(_numbers(user, "Num") for user in users), strict=True)]
        _without_user_counts.add(queue.address)
    with queue.calling(reading=True) as schedd:
        return _numbers(schedd.query("false", limit=0, opts=htcondor2.QueryOpt.SummaryOnly)[0], "Allusers")


def _numbers(summary: Ad, prefix: str = "") -> list[int]:
    """A schedd counts the scheduler universe apart from the others."""
    return [sum(number(summary, prefix + kind + name) or 0 for kind in ("", "Scheduler")) for name in _COUNTED]


def changed_since(cursor: int) -> str:
    """A job router stamps no time on the end of a job, but the schedd does when its output is ready."""
    return f"(EnteredCurrentStatus >= {cursor} || JobFinishedHookDone >= {cursor})"


def listing(queue: Queue, constraint: str, limit: int) -> Answer:
    """Its cursor is a time on the schedd's own clock, so ours may differ."""
    asked_at = time.monotonic()
    ads = queue.query(constraint, attributes.POLLED, limit + 1)
    if len(ads) > limit:
        raise CallError(Failure(Cause.TOO_LARGE, f"it returns more than {limit:,} jobs (limits.reply)"))
    began = number(ads[0], "ServerTime") if ads else None
    return Answer(asked_at, [remote_ad(ad, attributes.POLLED) for ad in ads], began and began - OVERLAP)
