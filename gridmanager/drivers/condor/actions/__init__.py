"""Carries out one step of manage mode for a batch of jobs, in a child that has become their owner.

Each step first looks at both queues again, and orders its writes so that it can be cut off between any two.
"""

import contextlib
from collections.abc import Callable

from gridmanager.access_point import reader
from gridmanager.access_point.eventlog import EventLog
from gridmanager.bindings.queue import Queue
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.jobs import LocalJob
from gridmanager.core.lifecycle import Step
from gridmanager.drivers.condor.actions import finishing, following, holds, parting, submitting
from gridmanager.drivers.condor.actions.batch import Batch
from gridmanager.workers.messages import Outcome, Perform

_STEPS: dict[Step, Callable[[Batch, list[LocalJob]], None]] = {
    Step.ADOPT: following.adopt,
    Step.MARK: following.mark,
    Step.MIRROR: following.mirror,
    Step.RENEW_LEASE: following.renew_lease,
    Step.REFRESH_PROXY: following.refresh_proxy,
    Step.HOLD: holds.hold_as_ordered,
    Step.HOLD_REMOTE: holds.hold_remote,
    Step.RELEASE_REMOTE: holds.release_remote,
    Step.REMOVE: parting.remove,
    Step.DROP: parting.drop,
    Step.LOSE: parting.lose,
    Step.REQUEST_MOVE: parting.request_move,
    Step.DETACH: parting.detach,
    Step.LEAVE_BEHIND: parting.leave_behind,
    Step.RESTAGE: parting.restage,
    Step.SUBMIT: submitting.submit,
    Step.FINISH: finishing.finish,
    Step.CONCLUDE: finishing.conclude,
}


def perform(request: Perform, queue: Queue, log: EventLog) -> Outcome:
    batch = Batch(request, queue, log)
    outcome = Outcome(batch.notes, batch.troubles, None, None, None)
    try:
        _STEPS[request.step](batch, batch.unchanged_jobs())
    except CallError as error:
        outcome.failure = error.failure
        if error.failure.cause is Cause.REJECTED:
            try:
                (queue if error.failure.local else batch.remote.queue).answers()
            except CallError as truer:
                outcome.failure = truer.failure
    with contextlib.suppress(CallError):
        if not (outcome.failure and outcome.failure.local):
            outcome.local = reader.read_some(queue, batch.orders)
        if batch.looked_at and not outcome.failure:
            outcome.remote = batch.remote.glance(batch.looked_at)
    return outcome
