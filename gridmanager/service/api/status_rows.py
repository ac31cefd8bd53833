"""The rows of `status`: one for each resource, and one for each site over all of its resources."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

from gridmanager.core import conditions, verdicts
from gridmanager.core.conditions import PHASES
from gridmanager.core.downtimes import Drain
from gridmanager.core.health import Health
from gridmanager.core.jobs import ENDED, Status
from gridmanager.core.text import iso
from gridmanager.core.tracking import State
from gridmanager.core.verdicts import BAD, DEGRADED, MOST_SAMPLES, TROUBLED, Counts, Sample, Standing, Verdict
from gridmanager.service.quality.reviews import idle_since
from gridmanager.service.state.drains import id_of
from gridmanager.service.state.fleet import FeedState, Resource, SiteState, TrackedJob

Json: TypeAlias = dict[str, Any]

WORTH_A_WORD = 120.0  # Seconds for which many jobs have waited at a site that runs none.
_AT_SITE = {Status.IDLE: "idle", Status.RUNNING: "running", Status.SUSPENDED: "running", Status.HELD: "unsubmitted"}


def when(moment: float | None) -> str | None:
    return None if moment is None else iso(moment)


def drain_row(drain: Drain | None) -> Json | None:
    if drain is None:
        return None
    times = {"start": when(drain.start), "until": when(drain.until)}
    return {"id": id_of(drain), "by": drain.by, "reason": drain.reason, **times}


def feed_row(feed: FeedState) -> Json:
    return {"format": feed.format, "source": feed.source, "last_read": when(feed.last_read), "problem": feed.problem}


def resource_rows(site: SiteState, resources: Sequence[Resource], managing: bool) -> list[Json]:
    orphans = Counter(orphan.resource for orphan in site.orphans.values())
    return [_resource_row(each, orphans[each], managing) for each in resources]


def _resource_row(resource: Resource, orphans: int, managing: bool) -> Json:
    site = resource.site
    groups = {*resource.standings, *(each.group for each in site.drains if resource.drain(each.group))}
    return {
        "resource": str(site.name),
        "schedd": site.name.schedd,
        "pool": site.name.pool or None,
        "owner": resource.identity.owner,
        "credential": resource.identity.credential,
        "credential_expires": when(resource.expiry),
        "state": resource.health,
        "reason": resource.reason,
        "since": iso(resource.since),
        "last_poll": when(site.health.last_poll),
        "grid_type": site.name.grid_type,
        "drained": resource.drain() is not None,
        **_count(resource),
        "orphans": orphans,
        **_judgement(resource, None, managing),
        "groups": [{"group": each, **_judgement(resource, each, managing)} for each in sorted(filter(None, groups))],
    }


def _count(resource: Resource) -> Json:
    """Each job is in one phase."""
    counts, answering, oldest = dict.fromkeys((*PHASES, "missing"), 0), resource.site.answering, None
    held, found, missing, unsubmitted = Status.HELD, State.FOUND, State.MISSING, State.UNSUBMITTED
    for job in resource.jobs.values():
        state, ad, status = job.state(answering), job.ad, job.local.status
        if state is missing:
            counts["missing"] += 1
        if status in ENDED:
            phase = "finishing"
        elif status is held or (ad and ad.hold and not ad.never_started):
            phase = "held"
        elif state is found and ad and ad.status:
            phase = _AT_SITE.get(ad.status, "finishing")  # A copy that waits for its input is held in name only.
            if phase == "idle" and (oldest is None or job.local.entered < oldest):
                oldest = idle_since(job) if oldest is None else min(oldest, idle_since(job))
        else:
            phase = "unsubmitted" if state is unsubmitted else "unknown"
        counts[phase] += 1
    waited = None if oldest is None else max(round(resource.site.clock.wall() - oldest), 0)
    return {"jobs": len(resource.jobs), **counts, "oldest_idle_seconds": waited}


def _verdict(standing: Standing | None, site: SiteState) -> Json:
    if standing is None or standing.verdict is None:
        return dict.fromkeys(("verdict", "verdict_reason", "verdict_since"))
    reason = verdicts.explain(standing, site.clock.wall(), site.settings.quality)
    return {"verdict": standing.verdict, "verdict_reason": reason, "verdict_since": iso(standing.since)}


def _samples(standing: Standing | None, jobs: Iterator[TrackedJob]) -> list[Json]:
    samples = standing.samples if standing and standing.verdict in TROUBLED else []
    if standing and standing.verdict is Verdict.STALLED:
        idle = (job for job in jobs if job.remote_status is Status.IDLE)
        samples = [Sample(job.local.id, job.remote_id, "idle") for job in islice(idle, MOST_SAMPLES)]
    return [each._asdict() for each in samples]


def _judgement(resource: Resource, group: str | None, managing: bool) -> Json:
    standing, in_force = resource.standings.get(group), resource.standing_for(group)
    counts, may_throttle = standing.counts if standing else Counts(), resource.site.settings.quality.throttle
    return {
        "succeeded": counts.succeeded,
        "failed": counts.failed,
        **_verdict(standing, resource.site),
        "samples": _samples(standing, (job for job in resource.jobs.values() if group in (None, job.group))),
        "throttled": managing and may_throttle and in_force is not None and in_force.verdict in DEGRADED,
        "drain": drain_row(resource.drain(group)),
    }


def site_row(site: SiteState, rows: Sequence[Json]) -> Json:
    """Counts what is in these rows of its resources. The verdict is the whole site's."""
    in_use = [row for row in rows if row["jobs"]] or rows
    states = Counter(row["state"] for row in in_use)
    state = Health.UP if states[Health.UP] else max(states, key=lambda each: (each != Health.UNKNOWN, states[each]))
    alike = [row for row in in_use if row["state"] == state]
    reason = Counter(row["reason"] for row in alike).most_common(1)[0][0]
    since = when(site.down_since) if state is Health.DOWN else None
    counted = ("jobs", *PHASES, "missing", "orphans", "succeeded", "failed")
    waits = [row["oldest_idle_seconds"] for row in rows if row["oldest_idle_seconds"] is not None]
    drain = rows[0]["drain"] if all(row["drain"] for row in rows) else None
    found = {
        "site": site.name.schedd,
        **{name: rows[0][name] for name in ("resource", "pool", "grid_type", "last_poll")},
        "owners": sorted({row["owner"] for row in rows}),
        "state": state,
        "reason": reason,
        "since": since or min(row["since"] for row in alike),
        **_verdict(site.standing, site),
        "suspicion": site.standing.suspicion and verdicts.with_reason(site.standing.suspicion, site.standing),
        "samples": _samples(site.standing, site.jobs()),
        "throttled": any(each["throttled"] for row in rows for each in (row, *row["groups"])),
        "drained": drain is not None,
        "drain": drain,
        "notices": [{**(drain_row(each) or {}), "severity": each.severity} for each in site.notices],
        **{name: sum(row[name] for row in rows) for name in counted},
        "oldest_idle_seconds": max(waits, default=None),
    }
    waiting_since = site.standing.waiting_since
    is_waiting = found["idle"] >= site.settings.quality.min_jobs and not found["running"]
    is_long = waiting_since is not None and site.clock.wall() - waiting_since >= WORTH_A_WORD
    found["no_start_since"] = when(waiting_since) if is_waiting and is_long else None
    found["troubles"] = list(_troubles(site, found, rows))
    found["condition"] = conditions.of_site(found)
    return found


def _troubles(site: SiteState, whole: Json, rows: Sequence[Json]) -> Iterator[Json]:
    """What ails only some of a site's owners, credentials or groups, each at the widest level that has it."""

    def trouble(what: str, reason: str | None, since: str | None, owner: str, **scope: str | None) -> Json:
        return {
            "owner": owner,
            "credential": None,
            "group": None,
            **scope,
            "what": what,
            "reason": reason,
            "since": since,
        }

    def judged(each: Json, owner: str, **scope: str | None) -> Json:
        return trouble(each["verdict"], each["verdict_reason"], each["verdict_since"], owner, **scope)

    owners = {owner: _verdict(site.standings.get(owner), site) for owner in whole["owners"]}
    is_bad = whole["verdict"] in BAD
    yield from (judged(each, owner) for owner, each in owners.items() if each["verdict"] in BAD and not is_bad)
    for row in rows:
        owner, credential = row["owner"], row["credential"]
        if row["jobs"] and row["reason"] and (row["state"] != whole["state"] or row["reason"] != whole["reason"]):
            yield trouble(row["state"], row["reason"], row["since"], owner, credential=credential)
        groups = [each for each in row["groups"] if each["verdict"] in BAD]
        if len(groups) < len(row["groups"]) or not (is_bad or owners[owner]["verdict"] in BAD):
            yield from (judged(each, owner, credential=credential, group=each["group"]) for each in groups)
        if row["verdict"] in BAD and not (groups or is_bad or owners[owner]["verdict"] in BAD):
            yield judged(row, owner, credential=credential)
        for each in (row, *row["groups"]):
            if (drain := each["drain"]) and drain != (whole if each is row else row)["drain"]:
                yield trouble("drained", drain["reason"], drain["start"], owner, group=each.get("group"))
