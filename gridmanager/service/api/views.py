"""The fleet as the JSON that users program against, and as metrics."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, TypeAlias

from gridmanager.core import verdicts
from gridmanager.core.credentials import another_user
from gridmanager.core.downtimes import Drain
from gridmanager.core.health import Health
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import Status, name_of
from gridmanager.core.text import iso, plural, printable, span
from gridmanager.core.tracking import Presence, State
from gridmanager.core.verdicts import DEGRADED, MOST_SAMPLES, TROUBLED, Counts, Sample, Verdict
from gridmanager.report.samples import ResourceSample, SiteSample, Snapshot
from gridmanager.service.api.site_filter import is_meant
from gridmanager.service.quality import limits
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.current import LocalState, Mode
from gridmanager.service.state.fleet import NOWHERE, Fleet, Resource, SetAside, SiteState, TrackedJob
from gridmanager.service.state.registry import alternatives_problem

Json: TypeAlias = dict[str, Any]


class Views:
    def __init__(self, runtime: Runtime, fleet: Fleet, local_state: LocalState, mode: Mode) -> None:
        self._settings, self._store = runtime.settings, runtime.store
        self._fleet, self._local_state, self._mode = fleet, local_state, mode

    def status(self) -> Json:
        local = self._local_state
        name = local.schedd.name if local.schedd else self._settings().local.schedd
        resources = sorted(self._fleet.resources(), key=lambda each: each.key)
        return {
            "mode": self._settings().mode,
            "local": {"schedd": name, "state": local.health, "reason": local.reason},
            "paused": self._mode.conflict if local.health is Health.UP else None,
            "drained": sorted({each.match for each in self._fleet.drains if not each.owner and not each.group}),
            "unserved": self._unserved(),
            "set_aside": sum(job in self._fleet.jobs for job in self._fleet.set_aside),
            "resources": [resource_row(each, self._mode.managing) for each in resources],
        }

    def _unserved(self) -> int:
        nowhere = self._fleet.sites.get(NOWHERE.key)
        return sum(len(resource.jobs) for resource in nowhere.resources.values()) if nowhere else 0

    def job_rows(self, jobs: Sequence[TrackedJob]) -> list[Json]:
        answering = {site: site.answering for site in {job.resource.site for job in jobs}}
        names = {site: str(site.name) for site in answering}
        times: dict[float | None, str | None] = {}
        rows = []
        for job in sorted(jobs, key=lambda each: split_id(each.local.id)):
            local, site = job.local, job.resource.site
            state = job.state(answering[site])
            if job.last_seen not in times:
                times[job.last_seen] = _when(job.last_seen)
            rows.append(
                {
                    "id": local.id,
                    "owner": local.owner,
                    "resource": local.grid_resource if site.name is NOWHERE else names[site],
                    "grid_type": site.name.grid_type or None,
                    "group": job.group,
                    "site_status": job.site_status,
                    "remote_id": job.remote_id,
                    "local_status": name_of(local.status),
                    "remote_status": name_of(job.remote_status),
                    "state": state,
                    "reason": self.reason(job, state),
                    "last_seen": times[job.last_seen],
                }
            )
        return rows

    def missing_reason(self, job: TrackedJob) -> str | None:
        """What the site's history says of a missing job, once it has been asked."""
        return job.missing_reason or self._store.facts("missing").get(job.local.global_id) or None

    def set_aside(self, job: TrackedJob) -> SetAside | None:
        return self._fleet.set_aside.get(job.local.id)

    def reason(self, job: TrackedJob, state: State) -> str | None:
        local, resource = job.local, job.resource
        if set_aside := self.set_aside(job):
            return str(set_aside)
        if state is State.INVALID:
            return printable(job.invalid or "")
        if resource.site.name is NOWHERE:
            return "its site is one too many (limits.sites)"
        if state is State.MISSING:
            if job.remote_id and not resource.site.kind.proves_absence:
                return "the site denies having it, which is no proof"
            if known := self.missing_reason(job):
                return f"the site no longer has it; {known}"
            return local.hold_reason if job.remote_id is None else "the site no longer has it"
        if state is State.FINISHED:
            return None
        if state is State.UNKNOWN:
            if job.presence is Presence.SUSPECT and resource.site.answering:
                return "the last poll lacked it, which is not confirmed yet"
            mismatch = resource.user and another_user(job.site_user, resource.user)
            return mismatch or resource.reason or resource.poll_failure or "not polled yet"
        if local.intent and local.intent.to:
            return f"moving to {local.intent.to}"
        if (tried := job.attempts).trouble:
            return f"could not {tried.failed_step}, {plural(tried.failures, 'time')}: {tried.trouble}"
        if state is State.FOUND:
            if job.ad and job.ad.hold_reason and not job.ad.never_started:
                return job.ad.hold_reason
            return local.hold_reason if local.status is Status.HELD else resource.reason
        if local.status is Status.HELD:
            return local.hold_reason
        if self._mode.managing and (obstacle := limits.obstacle(resource, job.group)):
            return f"its site is {obstacle}"
        return alternatives_problem(local)

    def sites_named(self, text: str) -> list[SiteState]:
        """By a site's name, a whole GridResource or a glob."""
        return [site for site in self._fleet.real_sites() if is_meant(text, site.name)]

    def summary(self) -> tuple[str, dict[str, int]]:
        resources = self._fleet.resources()
        health = Counter(each.health for each in resources if each.jobs)
        fields = {
            "jobs": len(self._fleet.jobs),
            "resources": len(resources),
            "down": health[Health.DOWN],
            "denied": health[Health.DENIED],
            "degraded": sum(any(s.verdict in DEGRADED for s in each.standings.values()) for each in resources),
            "missing": len(self._store.facts("missing")),
            "orphans": sum(len(site.orphans) for site in self._fleet.real_sites()),
        }
        trouble = [f"{count:,} {name}" for name, count in list(fields.items())[2:] if count]
        if self._local_state.health in (Health.DOWN, Health.DENIED):
            trouble.insert(0, f"the local schedd is {self._local_state.health}")
        line = f"{plural(fields['jobs'], 'job')} at {plural(len(resources), 'resource')}"
        return f"{line}: {', '.join(trouble)}." if trouble else f"{line}.", fields

    def snapshot(self, reload_ok: bool) -> Snapshot:
        resources = [
            ResourceSample(
                each.site.name.schedd,
                each.site.name.pool,
                each.identity.owner,
                str(each.health),
                each.drain() is not None,
                dict(_counts(each)),
                _orphans(each),
                each.expiry,
                _held(each),
                str(whole.verdict) if (whole := each.standings.get(None)) and whole.verdict else None,
                self._mode.managing and limits.is_throttled(each),
                sum(
                    bool(name) and s.verdict in DEGRADED and not each.drain(name) for name, s in each.standings.items()
                ),
                whole.counts._asdict() if whole else {},
            )
            for each in self._fleet.resources()
        ]
        sites = [
            SiteSample(site.name.schedd, site.name.pool, site.health.last_poll, site.settings.poll.interval)
            for site in self._fleet.real_sites()
        ]
        local_up = self._local_state.health is Health.UP
        return Snapshot(self._settings().mode, local_up, reload_ok, self._unserved(), resources, sites)


def _when(moment: float | None) -> str | None:
    return None if moment is None else iso(moment)


def _counts(resource: Resource) -> Counter[tuple[str, str | None]]:
    answering = resource.site.answering
    counts = Counter((job.state(answering), job.remote_status) for job in resource.jobs.values())
    return Counter({(str(state), name_of(remote)): count for (state, remote), count in counts.items()})


def _orphans(resource: Resource) -> int:
    return sum(orphan.resource is resource for orphan in resource.site.orphans.values())


def resource_row(resource: Resource, managing: bool) -> Json:
    site, counts = resource.site, _counts(resource)
    groups = {*resource.standings, *(each.group for each in site.drains if resource.drain(each.group))}
    return {
        "resource": str(site.name),
        "schedd": site.name.schedd,
        "pool": site.name.pool or None,
        "owner": resource.identity.owner,
        "credential": resource.identity.credential,
        "credential_expires": _when(resource.expiry),
        "state": resource.health,
        "reason": resource.reason,
        "since": iso(resource.since),
        "last_poll": _when(site.health.last_poll),
        "grid_type": site.name.grid_type,
        "drained": resource.drain() is not None,
        "jobs": len(resource.jobs),
        "idle": counts[State.FOUND, Status.IDLE.name],
        "running": counts[State.FOUND, Status.RUNNING.name],
        "missing": counts[State.MISSING, None],
        "orphans": _orphans(resource),
        "held": _held(resource),
        **_judgement(resource, None, managing),
        "groups": [{"group": each, **_judgement(resource, each, managing)} for each in sorted(filter(None, groups))],
    }


def _held(resource: Resource) -> int:
    held = Status.HELD
    return sum(
        job.local.status is held or bool(job.ad and job.ad.hold and not job.ad.never_started)
        for job in resource.jobs.values()
    )


def _judgement(resource: Resource, group: str | None, managing: bool) -> Json:
    standing, rules = resource.standings.get(group), resource.site.settings.quality
    counts, verdict = (standing.counts, standing.verdict) if standing else (Counts(), None)
    samples = standing.samples if standing and verdict in TROUBLED else []
    if verdict is Verdict.STALLED:
        idle = (
            job for job in resource.jobs.values() if job.remote_status is Status.IDLE and group in (None, job.group)
        )
        samples = [Sample(job.local.id, job.remote_id, "idle") for job in islice(idle, MOST_SAMPLES)]
    return {
        "succeeded": counts.succeeded,
        "failed": counts.failed,
        "verdict": verdict,
        "verdict_reason": verdicts.explain(standing, resource.site.clock.wall(), rules) if standing else None,
        "samples": [each._asdict() for each in samples],
        "throttled": managing and rules.throttle and verdict in DEGRADED,
        "drain": drain_row(resource.drain(group)),
    }


def drain_row(drain: Drain | None) -> Json | None:
    if drain is None:
        return None
    return {"by": drain.by, "reason": drain.reason, "start": _when(drain.start), "until": _when(drain.until)}


def ago(moment: float, now: float) -> str:
    return f"{span(now - moment)} ago"
