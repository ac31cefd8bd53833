"""Keeps each job in line for its next step, and keeps a step that fails or changes nothing from spinning."""

import asyncio
import math
import os
import pwd
import time
from collections.abc import Callable, Iterable
from itertools import islice

from gridmanager.core.health import Health
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import DISAPPEARED, STARTED, Status
from gridmanager.core.lifecycle import (
    SPOOL_SETTLES,
    TRANSFER_STEPS,
    Circumstances,
    Step,
    next_step,
    wanted_marks,
)
from gridmanager.core.pacing import backoff
from gridmanager.core.text import span
from gridmanager.core.tracking import Presence
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.fleet import NOWHERE, Resource, TrackedJob
from gridmanager.workers.messages import Order

HOLD_AFTER_FAILURES = 8  # Of one job's transfer, while its site is up. About a quarter of an hour by default.
TICK = 0.25  # Seconds. Wake-ups are rounded up to this, so that jobs share timers and batches.
SITE_RELEASES_IN = 1.1  # Seconds that a schedd rests between receiving a job's input and releasing it.
SCHEDD_DROPS_IN = 20.0  # Seconds given to the local schedd to drop a job that we have handed to it.
INPUT_SETTLES = 5.0  # Seconds for a site to act on input that may have arrived just before we were cut off.
RELEASE_GRACE = 180.0  # Seconds for a renewed credential to be noticed, before a released job is held for the old one.
LONGEST_RUN = 16  # Steps without a rest. No way through the lifecycle needs as many, so two are undoing each other.
_DROPS = (Step.REMOVE, Step.DROP)


class Planner:
    def __init__(self, settings: CurrentSettings, relocation: Relocation, on_work: Callable[[Resource], None]) -> None:
        self._settings, self.relocation, self._on_work = settings, relocation, on_work
        self._alarms: dict[int, set[TrackedJob]] = {}
        self._dirty: dict[TrackedJob, None] = {}
        self._scheduled = False
        self._runs: dict[TrackedJob, int] = {}  # How often each job has changed steps since it last needed none.
        self._began_at = time.monotonic()
        self.only_owner = None if os.geteuid() == 0 else pwd.getpwuid(os.geteuid()).pw_name

    def reconsider(self, jobs: Iterable[TrackedJob]) -> None:
        self._dirty.update(dict.fromkeys(jobs))
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._think)

    def _think(self) -> None:
        jobs, self._dirty, self._scheduled = self._dirty, {}, False
        situations: dict[Resource, Circumstances] = {}
        newcomers = []
        for job in jobs:
            resource = job.resource
            around = situations.get(resource) or situations.setdefault(resource, self._circumstances(resource))
            step = self._choose(job, around)
            if step is Step.SUBMIT and job.queued is not step:
                newcomers.append(job)
            else:
                self._queue(job, step)
        # A schedd lists its jobs in no order, and the oldest should get the room at a site.
        for job in sorted(newcomers, key=lambda job: split_id(job.local.id)):
            self._queue(job, Step.SUBMIT)
        for resource in situations:
            self._on_work(resource)

    def _queue(self, job: TrackedJob, step: Step | None) -> None:
        if step is not job.queued:
            if job.queued:
                job.resource.work.waiting[job.queued].pop(job, None)
            if step:
                job.resource.work.waiting.setdefault(step, {})[job] = None
            job.queued = step

    def _circumstances(self, resource: Resource) -> Circumstances:
        site, now = resource.site, time.time()
        denied = resource.health is Health.DENIED
        silence = time.monotonic() - (site.health.polled_at or site.made_at)
        return Circumstances(
            now,
            usable=resource.health is Health.UP,
            unusable=denied or resource.health is Health.DOWN,
            down=resource.health is Health.DOWN,
            silent=not site.answering and silence > site.settings.poll.stale_after,
            answering=site.answering and site.health.polled_at is not None,
            refused_for_long=denied and now - resource.since > self._settings().credentials.hold_after,
            proxy_expiry=resource.proxy_expiry,
        )

    def _choose(self, job: TrackedJob, around: Circumstances) -> Step | None:
        if job.departed:
            self._runs.pop(job, None)
        if job.busy or job.departed or job.foreign or self.only_owner not in (None, job.local.owner):
            return None
        if job.resource.site.name is NOWHERE and not job.invalid:
            return None  # Its site is over the limit.
        local, now = job.local, time.monotonic()
        step = next_step(job, around, SPOOL_SETTLES if job.spooled_at is None else now - job.spooled_at)
        if local.alternatives and self.relocation.motive(job, step):
            found = self.relocation.destination(job)
            if isinstance(found, float):
                self._wake(job, now + found)
            elif found:
                step = Step.REQUEST_MOVE
        if (step := step or self._while_idle(job, around, now)) is None:
            job.last_step = None
            self._runs.pop(job, None)
            return None
        if step is job.failed_step and step in TRANSFER_STEPS and job.failures >= HOLD_AFTER_FAILURES:
            step = Step.HOLD
        if (ready_at := max(self._ready_at(job, step), self._rested_at(job))) > now:
            self._wake(job, ready_at)
            return None
        return step

    def _while_idle(self, job: TrackedJob, around: Circumstances, now: float) -> Step | None:
        local = job.local
        if local.not_before > around.now:
            self._wake(job, now + local.not_before - around.now)
        if job.presence is not Presence.FOUND or job.ad is None or not around.usable or local.intent:
            return None
        if local.lease and job.ad.lease_expiry:
            renew_in = job.ad.lease_expiry - local.lease * 2 / 3 - around.now
            if 0 < renew_in < 2 * job.resource.site.settings.poll.interval:
                self._wake(job, now + renew_in)
        if local.status is Status.RUNNING and job.ad.status in STARTED:
            job.usage_at = job.usage_at or now
            if now - job.usage_at > job.resource.site.settings.poll.usage_interval:
                return Step.MIRROR
        return None

    def _ready_at(self, job: TrackedJob, step: Step) -> float:
        if step is job.failed_step and job.retry_at > job.last_at:
            return job.retry_at
        if step is Step.HOLD and job.resource.health is Health.DENIED and not job.invalid:
            grace = min(RELEASE_GRACE, self._settings().credentials.hold_after)
            if (left := job.local.entered + grace - time.time()) > 0:
                return time.monotonic() + left
        if step is Step.RESTAGE and job.last_step is not step and job.ad and job.ad.status is Status.HELD:
            # Removed at that moment, the copy would look like one that had its input and was then lost.
            return max(job.last_at, self._began_at) + INPUT_SETTLES
        if step is Step.LOOK and job.last_step is Step.SUBMIT:
            return job.last_at + SITE_RELEASES_IN
        if step in _DROPS and job.last_step in _DROPS:
            return job.last_at + SCHEDD_DROPS_IN
        if step is job.last_step:
            return job.last_at + backoff(TICK, job.repeats + 1, job.resource.site.settings.poll.interval)
        return 0.0

    def _rested_at(self, job: TrackedJob) -> float:
        excess = self._runs.get(job, 0) - LONGEST_RUN
        return job.last_at + backoff(TICK, excess, job.resource.site.settings.poll.interval) if excess > 0 else 0.0

    def _wake(self, job: TrackedJob, at: float) -> None:
        tick = math.ceil(at / TICK)
        if tick not in self._alarms:
            self._alarms[tick] = set()
            delay = tick * TICK - time.monotonic() + 0.002
            asyncio.get_running_loop().call_later(delay, lambda: self.reconsider(self._alarms.pop(tick)))
        self._alarms[tick].add(job)

    def take(self, resource: Resource, step: Step, most: int) -> dict[TrackedJob, Order]:
        """The next batch, judged afresh. Jobs that have failed go in ever smaller ones, until the bad one is alone."""
        around, orders = self._circumstances(resource), dict[TrackedJob, Order]()
        for job in list(islice(resource.work.waiting.get(step, ()), most)):
            fresh = self._choose(job, around)
            if fresh is not step:
                self._queue(job, fresh)
                continue
            size = max(most >> 2 * job.failures, 1) if step is job.failed_step else most
            if len(orders) >= size:
                break
            most = min(most, size)
            self._queue(job, None)
            if job.last_step not in (None, step):  # Failures and repeats have their own back-off.
                self._runs[job] = self._runs.get(job, 0) + 1
            orders[job] = self._order(job, step, around)
            if len(orders) >= most:
                break
        return orders

    def _order(self, job: TrackedJob, step: Step, around: Circumstances) -> Order:
        order = Order(job.local, job.ad)
        if step is Step.MARK:
            order.marks = wanted_marks(job, around)
        elif step is Step.LOSE:
            order.reason = f"{DISAPPEARED}: {job.fate}. Releasing the job submits it afresh."
        elif step is Step.HOLD:
            order.reason = _hold_reason(job, around)
        elif step is Step.REQUEST_MOVE:
            order.reason = self.relocation.motive(job, next_step(job, around)) or ""
            if isinstance(found := self.relocation.destination(job), tuple):
                order.intent = found[0]
                found[1].work.incoming += 1
                if job.ad and job.ad.status is Status.IDLE:
                    job.resource.site.record.add(time.monotonic(), wait=max(around.now - job.ad.entered, 0))
        return order


def _hold_reason(job: TrackedJob, around: Circumstances) -> str:
    if job.invalid:
        return f"{job.invalid}. Correct it with condor_qedit, then release the job."
    if around.refused_for_long:
        return (
            f"Error connecting to schedd {job.resource.site.name.schedd}: for {span(around.now - job.resource.since)},"
            f" {job.resource.reason}. Renew the credential, then release the job."
        )
    doing = "receiving files from" if job.failed_step is Step.FINISH else "sending files to"
    return f"Error {doing} schedd, {job.failures} times: {job.trouble}. Mend that, then release the job."
