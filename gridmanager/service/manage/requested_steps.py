"""Fits a step that a person asked for in between the steps that manage mode takes by itself."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.facts import Case
from gridmanager.service.clock import Clock
from gridmanager.service.manage.manager import BATCH, Manager
from gridmanager.service.state.fleet import Resource, TrackedJob

BUSY_FOR = 30.0  # Seconds without progress after which jobs that are in the middle of another step are given up.
LOOK_EVERY = 0.2  # Seconds between looks at such jobs.
BUSY = "it is in the middle of a transfer or another step; try again"

Verdicts: TypeAlias = dict[TrackedJob, str | None]
"""For each job, why the step was not taken, or None if it was."""


@dataclass(frozen=True)
class RequestedStep:
    """`obstacle` is asked again just before a job's step. `took` is given the events that the step reported."""

    step: Step
    case: Callable[[TrackedJob], Case]
    obstacle: Callable[[TrackedJob], str | None]
    took: Callable[[TrackedJob, set[str]], bool]


async def carry_out(clock: Clock, manager: Manager, requested: RequestedStep, jobs: Collection[TrackedJob]) -> Verdicts:
    verdicts: Verdicts = {}
    deadline = clock.now() + BUSY_FOR
    while True:
        for resource, batch in _batches(job for job in jobs if job not in verdicts):
            if settled := await _attempt(manager, requested, resource, batch):
                verdicts |= settled
                deadline = clock.now() + BUSY_FOR
        if len(verdicts) == len(jobs) or clock.now() > deadline:
            return {job: verdicts.get(job, BUSY) for job in jobs}
        await asyncio.sleep(LOOK_EVERY)


def _batches(jobs: Iterable[TrackedJob]) -> list[tuple[Resource, list[TrackedJob]]]:
    groups: dict[Resource, list[TrackedJob]] = defaultdict(list)
    for job in jobs:
        groups[job.resource].append(job)
    return [
        (resource, group[start : start + BATCH])
        for resource, group in groups.items()
        for start in range(0, len(group), BATCH)
    ]


async def _attempt(manager: Manager, requested: RequestedStep, resource: Resource, jobs: list[TrackedJob]) -> Verdicts:
    """Leaves out the jobs that deserve another try: the busy ones, and those that changed before the step got there."""
    verdicts: Verdicts = {job: obstacle for job in jobs if (obstacle := requested.obstacle(job))}
    free = [job for job in jobs if job not in verdicts and not job.busy and job.resource is resource]
    if not free:
        return verdicts
    outcome = await manager.perform(resource, requested.step, {job: requested.case(job) for job in free})
    for job in free:
        if requested.took(job, outcome.announced[job]):
            verdicts[job] = None
        elif problem := outcome.troubles.get(job) or (outcome.failure and outcome.failure.reason):
            verdicts[job] = problem
    return verdicts
