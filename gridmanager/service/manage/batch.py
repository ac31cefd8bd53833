"""Takes one batch of jobs through the stages of one step: site, rule, writer, event log, and on to the next."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from gridmanager.access_point.requests import JobPlan, LocalRead
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import ACTIVE, SCHEDD, Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.changes import Plan
from gridmanager.core.plans.facts import Action, Case, Result
from gridmanager.core.plans.steps import NEED_ADS, STAGES, Stage
from gridmanager.core.policy import SystemPolicy
from gridmanager.drivers.interface import Answer, Task
from gridmanager.drivers.requests import Act
from gridmanager.service.manage.job_logs import JobLogs
from gridmanager.service.manage.leases import Leases
from gridmanager.service.manage.outbox import Outbox
from gridmanager.service.manage.permissions import Permissions
from gridmanager.service.manage.site_calls import SiteCalls
from gridmanager.service.manage.write_rounds import Writer
from gridmanager.service.observe.site_loops import SiteLoops
from gridmanager.service.runtime import Runtime
from gridmanager.service.staging_records import StagingRecords
from gridmanager.service.state import unlogged
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.fleet import Resource, TrackedJob
from gridmanager.service.state.registry import Registry
from gridmanager.workers.children import Session


@dataclass
class Outcome:
    """`failure` stopped the batch, perhaps part of the way through. The jobs in `cut_off` were in that call."""

    jobs: list[TrackedJob]
    troubles: dict[TrackedJob, str] = field(default_factory=dict)
    blameless: set[TrackedJob] = field(default_factory=set)  # Their troubles never lead to a hold.
    announced: dict[TrackedJob, set[str]] = field(default_factory=lambda: defaultdict(set))
    starting: set[TrackedJob] = field(default_factory=set)  # Their sites have yet to count their starts.
    failure: Failure | None = None
    cut_off: list[TrackedJob] = field(default_factory=list)
    unsure: bool = False  # A round of the writer failed, so what the local queue now holds is unknown.


@dataclass
class Performer:
    """`policy` gives the system's policy as it was last read."""

    runtime: Runtime
    registry: Registry
    local_state: LocalState
    loops: SiteLoops
    writer: Writer
    logs: JobLogs
    outbox: Outbox
    sites: SiteCalls
    staging: StagingRecords
    leases: Leases
    permissions: Permissions
    policy: Callable[[], SystemPolicy]

    async def perform(
        self, resource: Resource, step: Step, cases: dict[TrackedJob, Case], after_call: Callable[[Action], None]
    ) -> Outcome:
        async with self.sites.session(resource, step) as session:
            batch = _Batch(self, resource, session, cases, after_call)
            await batch.run(STAGES[step], list(cases))
        return batch.outcome


class _Batch:
    def __init__(
        self,
        parts: Performer,
        resource: Resource,
        session: Session,
        cases: dict[TrackedJob, Case],
        after_call: Callable[[Action], None],
    ) -> None:
        self._parts, self._resource, self._session = parts, resource, session
        self._cases, self._after_call = cases, after_call
        self._ads: dict[str, str] = {}
        self._folders: dict[TrackedJob, bytes] = {}
        self.outcome = Outcome(list(cases))
        self._behind = {job for job in cases if unlogged.is_behind(parts.runtime.store, job)}
        for job in self._behind:
            cases[job].logged = False

    async def run(self, stages: Sequence[Stage], jobs: list[TrackedJob]) -> None:
        stage, later = stages[0], stages[1:]
        jobs = [job for job in jobs if stage.is_for(self._cases[job])]
        while jobs and not self.outcome.failure:
            going_on, jobs = await self._take(stage, jobs, whole_ads=bool(later) and later[0].action in NEED_ADS)
            if later and going_on:
                await self.run(later, going_on)

    async def _take(
        self, stage: Stage, jobs: list[TrackedJob], whole_ads: bool
    ) -> tuple[list[TrackedJob], list[TrackedJob]]:
        """Returns the jobs that go on, and those that are still to take this stage."""
        results = await self._call(stage.action, jobs) if stage.action else dict.fromkeys(jobs, Result())
        # A submission makes its copies a transaction at a time, and starts each lot before it makes the next.
        rest = [job for job in jobs if job not in results] if stage.action is Action.CREATE else []
        now = self._parts.runtime.clock.wall()
        self.outcome.blameless.update(job for job, result in results.items() if result.blameless)
        self.outcome.starting.update(job for job, result in results.items() if result.copy and result.copy.starting)
        plans = {job: stage.plan(self._cases[job], results.pop(job), now) for job in list(results)}
        return await self._carry_out(plans, whole_ads), rest

    async def _call(self, action: Action, jobs: list[TrackedJob]) -> dict[TrackedJob, Result]:
        parts, resource = self._parts, self._resource
        cases = [self._cases[job] for job in jobs]
        tasks = [Task(case.local, case.remote_id or "", self._ads.pop(case.local.id, ""), case.copy) for case in cases]
        schedd = parts.local_state.schedd
        request = Act(resource.target, action, tasks, parts.policy(), schedd.spool if schedd else None)
        if action is Action.START:
            request.held = tuple(case.local.id for case in self._cases.values() if case.local.hold_ends_its_copy)
        act = partial(parts.sites.act, self._session, resource, request, lambda: any(map(_needs_transfer, jobs)))
        if action is Action.FETCH_OUTPUT:
            folders = [self._folders[job] for job in jobs]
            async with parts.staging.recorded(resource.identity.owner, folders) as (request.staging_name, left_nothing):
                report = await act()
                if not (report.failure or report.is_second_try):
                    left_nothing()
            await self._session.release()
        else:
            report = await act()
        self._after_call(action)
        if action in (Action.CANCEL, Action.PURGE, Action.WITHDRAW):
            resource.site.removed(task.remote_id for task in tasks)
        results = {job: result for job in jobs if (result := report.results.get(job.local.id))}
        for job, result in results.items():
            if result.remains:
                job.remains = self._cases[job].remote_id, result.remains
        if action is Action.CREATE:
            parts.leases.granted((job for job, each in results.items() if each.remote_id), report.asked_at)
        left_behind = [(job, self._cases[job].remote_id) for job, each in results.items() if each.left_behind]
        await parts.loops.stale_copies.remember_copies(left_behind)
        shown = {job: each.copy for job, each in results.items() if each.copy and not each.unasked}
        if seen := {job: copy for job, copy in shown.items() if copy.id == job.remote_id}:
            parts.loops.take(resource.site, seen, Answer(report.asked_at, list(seen.values())))
        if report.failure:
            self.outcome.failure, self.outcome.cut_off = report.failure, [job for job in jobs if job not in results]
        elif action not in (Action.CREATE, Action.START):  # For these two, silence means not yet.
            return {job: results.get(job) or Result() for job in jobs}
        return results

    async def _carry_out(self, plans: dict[TrackedJob, Plan], whole_ads: bool) -> list[TrackedJob]:
        """Returns the jobs that go on to the next stage."""
        troubles = self.outcome.troubles
        troubles.update((job, plan.trouble) for job, plan in plans.items() if plan.trouble)
        writing = {job: plan for job, plan in plans.items() if plan.needs_writer}
        # A stop lets a change have its events, so that their readers need not wait for the next start.
        with self._parts.runtime.tasks.shielded():
            made = await self._write(writing, whole_ads) if writing else set()
        return [
            job
            for job, plan in plans.items()
            if not plan.last and job not in troubles and (job in made or job not in writing)
        ]

    async def _write(self, plans: dict[TrackedJob, Plan], whole_ads: bool) -> set[TrackedJob]:
        parts = self._parts
        await parts.permissions.before_writing(plans)
        await parts.logs.before_writing(plans)
        written = await parts.writer.write(
            [
                JobPlan(self._cases[job].local, plan.changes, plan.checked, plan.logs, whole_ads)
                for job, plan in plans.items()
            ]
        )
        if isinstance(written, Failure):
            self.outcome.failure, self.outcome.cut_off, self.outcome.unsure = written, list(plans), True
            return set()
        views = {job: view for job in plans if (view := written.jobs.get(job.local.id))}
        made = {job: plan for job, plan in plans.items() if job.local.id in written.made}
        parts.permissions.after_writing(made)
        self.outcome.troubles.update((job, why) for job in plans if (why := written.troubles.get(job.local.id)))
        logging = {job: plan for job, plan in made.items() if plan.logs and job in views}
        await parts.outbox.post({job: letter for job in logging if (letter := written.letters.get(job.local.id))})
        self.outcome.troubles |= await parts.logs.log(self._resource, logging, self._behind, written)
        for job, plan in made.items():
            for each in plan.announcements:
                parts.runtime.announcer.say_of(job, each.event, each.message, **each.fields)
                self.outcome.announced[job].add(each.event)
            if view := views.get(job):
                self._cases[job].local = view
                if view.managed == SCHEDD and view.status is Status.HELD:
                    unlogged.set_logged(parts.runtime.store, job, None)
            if whole_ads and job.local.id in written.ads:
                self._ads[job.local.id], self._folders[job] = written.ads[job.local.id], written.folders[job.local.id]
        if written.pieced:
            self.outcome.unsure = True
            self.outcome.blameless.update(job for job in plans if job not in made)
        else:
            present = [view for view in views.values() if view.id not in written.forced_out]
            parts.registry.refresh(LocalRead(written.asked_at, present, [job.local.id for job in plans]))
        return set(made)


def _needs_transfer(job: TrackedJob) -> bool:
    return job.local.status in ACTIVE and not job.departed
