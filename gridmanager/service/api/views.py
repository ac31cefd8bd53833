"""The fleet as the JSON that users program against, and as metrics."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from gridmanager.core import conditions
from gridmanager.core.credentials import another_user
from gridmanager.core.health import Health
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import OUR_HOLD, Status, name_of
from gridmanager.core.text import plural, printable, span
from gridmanager.core.tracking import Presence, State
from gridmanager.core.verdicts import BAD, Verdict
from gridmanager.report.samples import FeedSample, ResourceSample, SiteSample, Snapshot
from gridmanager.service.api import status_rows
from gridmanager.service.api.site_filter import is_meant
from gridmanager.service.api.status_rows import when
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

    def status(self, sites: Sequence[SiteState] | None = None, owner: str | None = None, trouble: bool = False) -> Json:
        """Of these sites or else all, of one owner's jobs or else everyone's, and perhaps only of those in trouble."""
        local = self._local_state
        name = local.schedd.name if local.schedd else self._settings().local.schedd
        site_rows, resources, failing = [], [], Counter[str]()
        for site in sorted(self._fleet.real_sites() if sites is None else sites, key=lambda each: each.key):
            chosen = [each for each in site.resources.values() if owner in (None, each.identity.owner)]
            if not chosen:
                continue
            rows = status_rows.resource_rows(site, sorted(chosen, key=lambda each: each.key), self._mode.managing)
            whole = status_rows.site_row(site, rows)
            standings = {each: site.standings[each] for each in whole["owners"] if each in site.standings}
            failing.update(each for each, standing in standings.items() if standing.verdict is Verdict.BAD_JOBS)
            if not trouble or conditions.is_trouble(whole["condition"], whole):
                site_rows.append(whole)
                resources += rows
        return {
            "mode": self._settings().mode,
            "local": {"schedd": name, "state": local.health, "reason": local.reason},
            "queue_read": self._fleet.known,
            "reading": local.progress._asdict() if local.progress else None,
            "paused": self._mode.conflict if local.health is Health.UP else None,
            "drained": self._drained(),
            "feeds": [status_rows.feed_row(each) for each in self._fleet.feeds.values()],
            "unserved": self._unserved(),
            "set_aside": sum(job in self._fleet.jobs for job in self._fleet.set_aside),
            "failing_owners": dict(sorted(failing.items())),
            "sites": sorted(site_rows, key=lambda row: conditions.order(row["condition"], row)),
            "resources": resources,
        }

    def _drained(self) -> list[str]:
        """Of the hosts in feeds, only those with jobs."""
        ordered = {each.match for each in self._fleet.drains if not (each.owner or each.group or each.feed)}
        announced = {str(site.name) for site in self._fleet.real_sites() if any(each.feed for each in site.drains)}
        return sorted(ordered | announced)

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
                times[job.last_seen] = when(job.last_seen)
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
            if job.ad and job.ad.hold_reason and not job.ad.never_started and not _was_held_from_here(job):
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
            "degraded": sum(each.degraded for each in resources),
            "missing": len(self._store.facts("missing")),
            "orphans": sum(len(site.orphans) for site in self._fleet.real_sites()),
        }
        trouble = [f"{count:,} {name}" for name, count in list(fields.items())[2:] if count]
        if self._local_state.health in (Health.DOWN, Health.DENIED):
            trouble.insert(0, f"the local schedd is {self._local_state.health}")
        elif self._local_state.progress and not self._fleet.known:
            return f"Reading the local queue: {self._local_state.progress}.", fields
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
                sum(bool(name) and s.verdict in BAD and not each.drain(name) for name, s in each.standings.items()),
                whole.counts._asdict() if whole else {},
            )
            for each in self._fleet.resources()
        ]
        sites = [
            SiteSample(
                site.name.schedd,
                site.name.pool,
                site.health.last_poll,
                site.settings.poll.interval,
                site.standing.verdict and str(site.standing.verdict),
            )
            for site in self._fleet.real_sites()
        ]
        feeds = [FeedSample(each.format, each.source, not each.problem) for each in self._fleet.feeds.values()]
        local_up = self._local_state.health is Health.UP
        return Snapshot(self._settings().mode, local_up, reload_ok, self._unserved(), resources, sites, feeds)


def _counts(resource: Resource) -> Counter[tuple[str, str | None]]:
    answering = resource.site.answering
    counts = Counter((job.state(answering), job.remote_status) for job in resource.jobs.values())
    return Counter({(str(state), name_of(remote)): count for (state, remote), count in counts.items()})


def _orphans(resource: Resource) -> int:
    return sum(orphan.resource is resource for orphan in resource.site.orphans.values())


def _held(resource: Resource) -> int:
    held = Status.HELD
    return sum(
        job.local.status is held or bool(job.ad and job.ad.hold and not job.ad.never_started)
        for job in resource.jobs.values()
    )


def ago(moment: float, now: float) -> str:
    return f"{span(now - moment)} ago"


def _was_held_from_here(job: TrackedJob) -> bool:
    """The site's reason then says only that the access point held it."""
    return job.ad is not None and job.ad.hold == OUR_HOLD
