"""Bugs that the simulation must catch. Each run has a process of its own, so none is ever taken out again."""

from collections.abc import Callable
from typing import Any

from benchmarks.chaos.planted.sitecustomize import PLANTS as IN_REAL_RUN
from benchmarks.simulation import drivers
from benchmarks.simulation.children import Child
from benchmarks.simulation.plan import OWNERS
from benchmarks.simulation.world import World
from gridmanager.core import leases
from gridmanager.core.failures import CallError
from gridmanager.core.fairness import FairQueue, Quota
from gridmanager.core.jobs import ENDED, Status
from gridmanager.core.plans.log_state import LogState
from gridmanager.core.site.credentials import Credentials
from gridmanager.drivers.interface import Answer
from gridmanager.service.state import unlogged
from gridmanager.workers.children import Children


def _empty_on_failure() -> None:
    """In the in-memory driver: a poll or a direct query that fails reads as an empty queue."""

    def trusting(ask: Callable[..., Answer]) -> Callable[..., Answer]:
        def answer(*arguments: Any) -> Answer:
            try:
                return ask(*arguments)
            except CallError:
                return Answer(World.current.child.began_at, [])

        return answer

    drivers.ScheddLike.poll = trusting(drivers.ScheddLike.poll)
    drivers.ScheddLike.look = trusting(drivers.ScheddLike.look)


def _careless_move() -> None:
    """In the in-memory driver: a move takes the copy away although it has started in the meantime."""
    drivers.WAITING = tuple(status for status in Status if status not in ENDED)


def _no_reaping() -> None:
    """In the in-memory children: one that the service ends stays."""

    async def end(child: Child) -> None:
        pass

    Child.end = end


def _no_catching_up() -> None:
    """An event that was cut off from its change is never made up for."""
    unlogged.is_behind = lambda store, job: False


def _no_search() -> None:
    """A log is taken to have nothing of the job yet."""
    LogState.add = lambda state, event: None


def _no_leases() -> None:
    """A lease is never renewed."""
    leases.is_kept = lambda *_: False


def _one_account() -> None:
    """All batches run as one owner."""
    session = Children.session
    Children.session = lambda children, owner, reuse: session(children, OWNERS[0], reuse)


def _outage_on_one_hang() -> None:
    """A call that hangs with one owner's credential is the site's fault, so no other owner's is tried."""
    Credentials.suspect = lambda credentials, credential, now: None


def _no_narrowing() -> None:
    """A shared poll that one owner's copies make too large is never split by owner."""
    Credentials.owners = lambda credentials, view: ()


def _first_come_sites() -> None:
    """One owner can use up `limits.sites`."""
    Quota.admits = lambda quota, owner, limit: quota.total < limit


def _first_come_places() -> None:
    """One owner's calls can take all the places."""
    FairQueue.has_capacity = lambda queue, owner: len(queue._taken) < queue._for_all


PLANTS: dict[str, Callable[[], None]] = {
    **{name: IN_REAL_RUN[name][1] for name in ("resubmit-lost", "unguarded-status", "no-renewal")},
    "empty-on-failure": _empty_on_failure,
    "careless-move": _careless_move,
    "no-reaping": _no_reaping,
    "no-catching-up": _no_catching_up,
    "no-search": _no_search,
    "no-leases": _no_leases,
    "one-account": _one_account,
    "outage-on-one-hang": _outage_on_one_hang,
    "no-narrowing": _no_narrowing,
    "first-come-sites": _first_come_sites,
    "first-come-places": _first_come_places,
}
