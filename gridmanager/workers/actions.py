"""In a child: makes the call to a site that one stage of a step asks for."""

import time

from gridmanager.access_point import policy
from gridmanager.bindings.ads import parse_ad
from gridmanager.bindings.attributes import chirped
from gridmanager.core.causes import Remains
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.jobs import Status
from gridmanager.core.plans.facts import Action, Result
from gridmanager.drivers import streams
from gridmanager.drivers.interface import Driver, Effort, Results
from gridmanager.drivers.requests import Act, Report


def act(driver: Driver, request: Act) -> Report:
    """What was done before a failure is reported with it, so that a long call keeps its progress."""
    asked_at, effort = time.monotonic(), Effort()
    results: dict[str, Result] = {}
    failure, driver.driver_state = None, request.driver_state
    locked = request.policy.edits.protected | request.policy.edits.immutable
    try:
        for job, result in _results(driver, request, effort):
            results[job] = result
            for name in chirped(result.values) if locked else ():
                if name.lower() in locked:  # A job can chirp any value, and the writer is a queue super user.
                    del result.values[name]
    except CallError as error:
        failure = _true_cause(driver, error.failure)
    if request.action is not Action.CREATE:
        effort = Effort(len(request.tasks), time.monotonic() - asked_at)
    return Report(
        asked_at, results, effort, failure, None if driver.driver_state == request.driver_state else driver.driver_state
    )


def _results(driver: Driver, request: Act, effort: Effort) -> Results:
    tasks = request.tasks
    match request.action:
        case Action.PREPARE:
            yield from driver.prepare(tasks, request.spool)
        case Action.CREATE:
            yield from driver.create(request.budget, effort)
        case Action.START:
            yield from driver.start(tasks)
            driver.drop_made(besides=[*(task.local.id for task in tasks), *request.held])
        case Action.FETCH_OUTPUT:
            ads = {task.local.id: task.ad for task in tasks}
            for job, result in driver.fetch_output(tasks, request.staging_name):
                if result.failed:
                    result.judgement = policy.after_failure(parse_ad(ads[job]), result.failed)
                elif not (result.copy or result.trouble or result.unfit):
                    ad = parse_ad(ads[job])
                    ad["GridJobStatus"] = result.site_status or Status.COMPLETED.name
                    result.judgement = policy.at_exit(ad, result.values, request.policy)
                if result.judgement and (result.values.get("ExitCode") != 0 or result.judgement.again):
                    result.remains = streams.with_stderr(result.remains or Remains(), parse_ad(ads[job]))
                yield job, result
        case action:
            yield from getattr(driver, action)(tasks)


def _true_cause(driver: Driver, failure: Failure) -> Failure:
    """A write that fails seldom says why. If the site won't answer or take the credential either, that is the cause."""
    try:
        if failure.cause is Cause.REJECTED:
            driver.ping(write=True)
    except CallError as truer:
        return truer.failure
    return failure
