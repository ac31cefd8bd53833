"""Bugs that the checker must catch. With this folder on PYTHONPATH, Python loads the file as it starts.

They go into the service's fork server, and so into every child. The imports wait until then: no other process of the
service may load the bindings.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any


def _empty_on_failure() -> None:
    """A failed probe or poll reads as an empty queue, and so does the query that should confirm the absence."""
    from gridmanager.core.failures import CallError
    from gridmanager.drivers.condor.site import CondorDriver
    from gridmanager.drivers.interface import Answer

    def trusting(ask: Callable[..., Any], nothing: Callable[[], Any]) -> Callable[..., Any]:
        def answer(*arguments: Any, **options: Any) -> Any:
            try:
                return ask(*arguments, **options)
            except CallError:
                return nothing()

        return answer

    def no_ads() -> Answer:
        return Answer(time.monotonic(), [])

    for name, nothing in (("probe", list), ("poll", no_ads), ("look", no_ads), ("glance", no_ads)):
        setattr(CondorDriver, name, trusting(getattr(CondorDriver, name), nothing))


def _resubmit_lost() -> None:
    """A job that its site has lost is submitted again without asking its user."""
    from gridmanager.core.lifecycle import Step
    from gridmanager.drivers.condor import actions

    actions._STEPS[Step.LOSE] = actions.parting.leave_behind


def _unguarded_status() -> None:
    """A job's status is mirrored from the service's last view of it, whatever its user has done since."""
    from gridmanager.bindings.queue import Queue
    from gridmanager.core.lifecycle import Step
    from gridmanager.drivers.condor import actions

    def mirror(batch: actions.batch.Batch, _: object) -> None:
        actions.following.mirror(batch, [order.local for order in batch.orders.values()])

    def blindly(queue: Queue, jobs: Any, name: str, value: Any, where: str | None = None) -> int:
        return guarded(queue, jobs, name, value, None if name == "JobStatus" else where)

    guarded = Queue.set
    Queue.set = blindly  # type: ignore[assignment]
    actions._STEPS[Step.MIRROR] = mirror


PLANTS = {"empty-on-failure": _empty_on_failure, "resubmit-lost": _resubmit_lost, "unguarded-status": _unguarded_status}

if __name__ == "sitecustomize" and "gridmanager.workers.forkserver" in sys.orig_argv:
    PLANTS[os.environ["CHAOS_PLANT"]]()
