"""Bugs that the checker must catch. With this folder on PYTHONPATH, Python loads the file as it starts.

A bug in a rule goes into the service's main process. One in a call goes into its fork server, and so into every child.
The imports wait until then: the main process may not load the bindings.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

MAIN, FORK_SERVER = "run", "gridmanager.workers.forkserver"  # A word of each one's command line.


def _empty_on_failure() -> None:
    """A failed probe or poll reads as an empty queue, and so does the query that should confirm the absence."""
    from gridmanager.core.failures import CallError
    from gridmanager.drivers.condor.site import RemoteSchedd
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

    for name, nothing in (("probe", list), ("poll", no_ads), ("look", no_ads), ("look_unproven", no_ads)):
        setattr(RemoteSchedd, name, trusting(getattr(RemoteSchedd, name), nothing))


def _resubmit_lost() -> None:
    """A job that its site has lost is submitted again without asking its user."""
    from gridmanager.core.jobs import Intent
    from gridmanager.core.lifecycle import Step
    from gridmanager.core.plans import intents, steps
    from gridmanager.core.plans.changes import Plan

    steps.STAGES[Step.LOSE] = (steps.Stage(None, lambda *_: Plan([intents.intend(Intent("lost"))])),)


def _unguarded_status() -> None:
    """A job's status is mirrored from the service's last view of it, whatever its user has done since."""
    from gridmanager.bindings.queue import Queue
    from gridmanager.core.jobs import LocalJob

    def blindly(queue: Queue, jobs: Any, name: str, value: Any, where: Any = None, durable: bool = True) -> int:
        return guarded(queue, jobs, name, value, None if name == "JobStatus" else where, durable)

    guarded = Queue.set
    Queue.set = blindly
    LocalJob.agrees_with = lambda *_: True


def _careless_move() -> None:
    """A move takes the copy away although it has started in the meantime."""
    from gridmanager.drivers.condor import driver

    driver._WAITING = driver._NOT_OVER


def _no_renewal() -> None:
    """A renewed proxy is never sent."""
    from gridmanager.core import lifecycle

    lifecycle.proxy_is_due = lambda *_: False


def _no_reaping() -> None:
    """Each child that ends stays a zombie."""
    os.waitpid = lambda *_: (0, 0)


PLANTS = {
    "empty-on-failure": (FORK_SERVER, _empty_on_failure),
    "resubmit-lost": (MAIN, _resubmit_lost),
    "unguarded-status": (FORK_SERVER, _unguarded_status),
    "careless-move": (FORK_SERVER, _careless_move),
    "no-renewal": (MAIN, _no_renewal),
    "no-reaping": (FORK_SERVER, _no_reaping),
}

if __name__ == "sitecustomize":
    process, plant = PLANTS[os.environ["CHAOS_PLANT"]]
    if process in sys.orig_argv:
        plant()
