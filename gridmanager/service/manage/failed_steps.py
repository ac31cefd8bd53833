"""Decides whose fault a failed step was, reports it once, and sets when it is tried again."""

from collections import defaultdict
from collections.abc import Callable

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.lifecycle import Step
from gridmanager.core.pacing import backoff
from gridmanager.core.plans.log_state import AWAITS_THE_SCHEDD
from gridmanager.core.text import plural
from gridmanager.service.manage.batch import Outcome
from gridmanager.service.manage.site_calls import UNWANTED, Stall
from gridmanager.service.manage.write_rounds import PAUSED
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.fleet import Resource, TrackedJob

REPORT_AFTER = 3  # Failures in a row that no outage explains.


def _may_be_a_jobs_fault(failure: Failure) -> bool:
    return isinstance(failure, Stall) or (
        not failure.local and failure.cause in (Cause.REJECTED, Cause.TOO_LARGE, Cause.CRASHED)
    )


class FailedSteps:
    def __init__(
        self, runtime: Runtime, local_state: LocalState, on_failure: Callable[[Resource, Failure], None]
    ) -> None:
        self._clock, self._announcer, self._local_state = runtime.clock, runtime.announcer, local_state
        self._on_failure = on_failure

    def account(self, resource: Resource, step: Step, outcome: Outcome) -> float | None:
        """Returns for how long the step is to rest at this resource, if it is."""
        now, delay, failure = self._clock.now(), resource.site.settings.submit.retry_delay, outcome.failure
        suspects = set(outcome.cut_off if failure and _may_be_a_jobs_fault(failure) else ())
        new: dict[str, list[TrackedJob]] = defaultdict(list)
        for job in outcome.jobs:
            attempts = job.tried = job.attempts
            trouble = outcome.troubles.get(job)
            if trouble:
                attempts.failed(step, trouble, now, delay, ours=job in outcome.blameless)
            elif failure and job in suspects:
                trouble = failure.reason
                attempts.failed(step, trouble, now, delay, len(suspects), ours=failure.cause is Cause.CRASHED)
            elif failure:
                attempts.was_cut_off(now)
            elif step is Step.RESTAGE and job.remote_id is None and job.started_at:
                trouble, job.started_at = "the site did not keep the job's input", None
                attempts.failed(Step.SUBMIT, trouble, now, delay)
            else:
                attempts.took(step, now)
            if trouble and (attempts.failures == 1 or (isinstance(failure, Stall) and attempts.own_failures == 1)):
                new[trouble].append(job)
        new.pop(AWAITS_THE_SCHEDD, None)
        for reason, failed in new.items():
            self._report(resource, step, reason, failed, isinstance(failure, Stall) and reason == failure.reason)
        if failure is None:
            resource.work.failures.pop(step, None)
        if failure is None or suspects or failure is UNWANTED:
            return None
        return self._pause(resource, step, failure, now)

    def _report(self, resource: Resource, step: Step, reason: str, jobs: list[TrackedJob], stalled: bool) -> None:
        count, alone = plural(len(jobs), "job"), {"job": jobs[0].local.id} if len(jobs) == 1 else {}
        event, message = "action_failed", f"A step failed for {count}, and will be tried again."
        if stalled:
            then = "It will be tried again" if alone else "They will be tried apart"
            event, message = "transfer_stalled", f"A transfer for {count} has stopped moving. {then}."
        self._announcer.say_of_resource(resource, event, message, **alone, step=str(step), reason=reason)

    def _pause(self, resource: Resource, step: Step, failure: Failure, now: float) -> float:
        """An outage, a refusal or a full site is no fault of the jobs. They wait, and are never held for it here."""
        settings, work = resource.site.settings, resource.work
        count = work.failures[step] = work.failures.get(step, 0) + 1
        if failure.cause is Cause.FULL:
            delay = backoff(settings.submit.retry_delay, count, settings.poll.interval)
            if now - work.full_until > 10 * settings.poll.interval or not work.full_until:
                message = "The site takes no more jobs."
                self._announcer.say_of_resource(resource, "resource_full", message, reason=failure.reason)
            work.full_until = now + delay
            return delay
        delay = backoff(min(settings.submit.retry_delay, 1.0), count, settings.ping.max_interval)
        work.paused_until[step] = now + delay
        self._on_failure(resource, failure)
        both_answer = resource.health is Health.UP and self._local_state.health is Health.UP
        if count == REPORT_AFTER and both_answer and failure.cause is not Cause.REFUSED and failure is not PAUSED:
            message = "A step keeps failing although the local schedd and the site answer. It will be tried again."
            self._announcer.say_of_resource(resource, "action_failed", message, step=str(step), reason=failure.reason)
        return delay
