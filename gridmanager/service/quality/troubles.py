"""What is wrong at a site now, and which of its jobs that affects."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gridmanager.core import downtimes, verdicts
from gridmanager.core.downtimes import Drain
from gridmanager.core.health import Health
from gridmanager.core.incidents import Family, Trouble
from gridmanager.core.jobs import Status
from gridmanager.core.text import plural
from gridmanager.core.verdicts import BAD, Standing, Verdict
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import SiteState, TrackedJob


class Finding(NamedTuple):
    """`scope` changes whenever `affects` may have become true of jobs that have not changed themselves."""

    family: Family
    trouble: Trouble
    affects: Callable[[TrackedJob], bool] | None = None
    scope: Hashable = None
    owners: Sequence[str] = ()
    groups: Sequence[str | None] = ()


def at_site(site: SiteState, store: Facts, now: float) -> Iterator[Finding]:
    """An outage or a refusal is stored until its end is seen, so it lasts through a restart."""
    if since := store.facts("outage").get(site.key):
        reason = site.health.outage.reason if site.health.outage else None
        yield Finding("down", Trouble("down", float(since), reason), lambda job: True)
    yield from filter(None, (_refused(site, store.facts("denied"), now), _judged(site, now)))


def _refused(site: SiteState, refusals: Mapping[str, str], now: float) -> Finding | None:
    """A bad credential is trouble only while jobs name it."""
    denied = {
        each: max(float(refusals[each.key]), min(now, *(job.local.entered for job in each.jobs.values())))
        for each in (site.resources.values() if refusals else ())
        if each.jobs and each.key in refusals
    }
    if not denied:
        return None
    first = min(denied, key=denied.__getitem__)
    more = f" (and {plural(len(denied) - 1, 'more credential')})" if len(denied) > 1 else ""
    reason = f"{first.identity.owner}: {first.reason}{more}" if first.health is Health.DENIED else None
    trouble = Trouble("denied", denied[first], reason)
    return Finding("denied", trouble, lambda job: job.resource in denied, frozenset(denied))


def _judged(site: SiteState, now: float) -> Finding | None:
    """The verdict on the whole site, or else on those owners, resources and groups there that have a bad one."""
    rules, resources = site.settings.quality, site.resources.values()
    if (whole := site.standing).verdict in BAD:
        trouble = Trouble(str(whole.verdict), whole.since, verdicts.explain(whole, now, rules), jobs=whole.affected)
        owners = [owner for owner, standing in site.standings.items() if _has_part(standing, whole)]
        groups = [
            group for each in resources for group, standing in each.standings.items() if _has_part(standing, whole)
        ]
        return Finding("verdict", trouble, owners=owners, groups=groups)
    levels: list[list[tuple[str, str | None, Standing]]] = [
        [(owner, None, standing) for owner, standing in site.standings.items()],
        [(each.identity.owner, None, each.standings[None]) for each in resources if None in each.standings],
        [(each.identity.owner, group, own) for each in resources for group, own in each.standings.items() if group],
    ]
    bad = [[part for part in level if part[2].verdict in BAD] for level in levels]
    if not (parts := [part for level in bad for part in level]):
        return None
    owner, group, standing = min(bad[2] or parts, key=lambda part: part[2].since)
    reason = f"only for {f'group {group}' if group else owner}: {verdicts.explain(standing, now, rules)}"
    since = min(part[2].since for part in parts)
    jobs = max(sum(part[2].affected for part in level) for level in bad)
    trouble = Trouble(str(standing.verdict), since, reason, jobs=jobs, partial=True)
    return Finding("verdict", trouble, owners=[part[0] for part in parts], groups=[part[1] for part in parts])


def _has_part(standing: Standing, whole: Standing) -> bool:
    if whole.verdict is Verdict.STALLED:
        return standing.waiting_since is not None
    return standing.verdict in BAD or bool(standing.counts.total if whole.too_short else standing.counts.bad)


def of_drains(drains: list[Drain], managing: bool, now: float) -> Finding | None:
    """The drains in force at one site. In manage mode they affect only the jobs that they keep waiting."""
    if (longest := downtimes.longest(drains)) is None:
        return None

    def affects(job: TrackedJob) -> bool:
        waits = job.remote_id is None and job.local.status is Status.IDLE
        return (waits or not managing) and any(each.covers(job.resource.identity.owner, job.group) for each in drains)

    words = [f"for {kind} {name}" for kind, name in (("owner", longest.owner), ("group", longest.group)) if name]
    reason = ": ".join(filter(None, (" ".join([*words, f"by {longest.by}"] if longest.by else words), longest.reason)))
    trouble = Trouble("drained", min(each.start or now for each in drains), reason or None, longest.until)
    owners = tuple(each.owner for each in drains if each.owner)
    return Finding("drained", trouble, affects, tuple(drains), owners, tuple(each.group for each in drains))
