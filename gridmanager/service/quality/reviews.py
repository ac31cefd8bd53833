"""Counts the jobs that are at each site now, and puts each standing there before the rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeAlias

from gridmanager.core import comparison, judging, outcomes
from gridmanager.core.comparison import Census, Comparison, Elsewhere
from gridmanager.core.health import Health
from gridmanager.core.jobs import OUR_HOLD, STARTED, Status
from gridmanager.core.tracking import Presence
from gridmanager.core.verdicts import Run, Standing, Verdict
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob

Censuses: TypeAlias = dict[str | None, Census]  # A resource's own, and each group's.


class Reviewed(NamedTuple):
    """A standing, with its verdict and `since` from before. It is of a group, a resource, an owner or the site."""

    standing: Standing
    old: Verdict | None
    since: float
    owner: str | None = None
    resource: Resource | None = None
    group: str | None = None


@dataclass(slots=True)
class _Count:
    idle: list[int] = field(default_factory=list)
    holds: list[str | None] = field(default_factory=list)
    running: list[Run] = field(default_factory=list)


def idle_since(job: TrackedJob) -> int:
    """Of a job that is idle at its site, whose clock may be slow."""
    return max(job.ad.entered if job.ad else 0, job.local.entered)


def take_census(resource: Resource) -> Censuses:
    counts: defaultdict[str | None, _Count] = defaultdict(_Count)
    found, waiting, now = Presence.FOUND, Status.IDLE, int(resource.site.clock.wall())
    for job in resource.jobs.values():
        if (ad := job.ad) is None or job.presence is not found:
            continue
        if ad.status is job.local.status is waiting:
            counts[job.group].idle.append(idle_since(job))
        elif ad.status in STARTED:
            start = job.running_since or min(max(ad.entered, job.local.entered), now)
            counts[job.group].running.append(Run(start, max(int(job.last_seen or 0) - start, 0)))
        elif ad.status is Status.HELD and not ad.never_started and ad.hold != OUR_HOLD:
            reason = outcomes.site_hold(job.local, ad)
            # After a restart the reason takes a moment to come.
            is_unexplained = ad.hold_reason is None and not outcomes.may_be_held_here(job.local)
            if not outcomes.is_time_limit(reason) if reason else is_unexplained:
                counts[job.group].holds.append(reason)
    groups = {
        group: Census(len(each.idle), len(each.holds), min(each.idle, default=None), True, each.running, _one(each))
        for group, each in counts.items()
    }
    return {**groups, None: Census.sum(list(groups.values())) if groups else Census()}


def _one(count: _Count) -> str | None:
    return next((outcomes.generic(reason) for reason in count.holds if reason), None)


def is_unseen(resource: Resource) -> bool:
    """Its jobs have not been polled yet, and would count as gone."""
    is_asked = resource.health in (Health.UNKNOWN, Health.UP)
    return resource.site.health.polled_at is None and is_asked and resource.submitted > 0


class Round:
    """One round of reviews. What an owner's jobs do elsewhere is worked out once, and only if a rule asks."""

    def __init__(self, fleet: Fleet, censuses: dict[Resource, Censuses]) -> None:
        self._censuses = censuses
        self._resources: defaultdict[str, dict[SiteState, list[Resource]]] = defaultdict(dict)
        for resource in fleet.resources():
            self._resources[resource.identity.owner].setdefault(resource.site, []).append(resource)
        self._other_sites = cache(self._gather)

    def _census(self, resource: Resource, group: str | None = None) -> Census:
        census = self._censuses.get(resource, {}).get(group, Census())
        return census._replace(answering=resource.site.answering and resource.health is Health.UP)

    def _owners_census(self, owner: str, site: SiteState) -> Census:
        return Census.sum([self._census(each) for each in self._resources[owner].get(site, ())])

    def _gather(self, owner: str) -> Callable[[str], list[Elsewhere]]:
        sites = self._resources[owner]
        found = {
            site.key: Elsewhere.of(
                site.standings.get(owner) or Standing(),
                self._owners_census(owner, site),
                site.clock.wall(),
                site.settings.quality,
            )
            for site in sites
        }
        return comparison.other_sites(found, min((site.settings.quality.min_jobs for site in sites), default=1))

    def review(self, site: SiteState, resources: Collection[Resource]) -> Iterator[Reviewed]:
        """These resources with their groups, then the site's owners, and then the site."""
        now, rules, owners = site.clock.wall(), site.settings.quality, []

        def compare(standing: Standing, census: Census, owner: str) -> Comparison:
            return Comparison(standing, census, lambda: self._other_sites(owner)(site.key), now, rules)

        for resource in resources:
            owner = resource.identity.owner
            for group in {*resource.standings, *self._censuses.get(resource, ())}:
                standing = resource.standings.get(group) or resource.standings.setdefault(group, Standing())
                before = Reviewed(standing, standing.verdict, standing.since, owner, resource, group)
                judging.review(compare(standing, self._census(resource, group), owner), now, rules)
                yield before
        changed = {each.identity.owner for each in resources}
        for owner in sorted({identity.owner for identity in site.resources}):
            standing = site.standings.get(owner) or site.standings.setdefault(owner, Standing())
            before = Reviewed(standing, standing.verdict, standing.since, owner)
            owners.append(compare(standing, self._owners_census(owner, site), owner))
            if owner in changed:
                judging.review(owners[-1], now, rules)
                yield before
        before = Reviewed(site.standing, site.standing.verdict, site.standing.since)
        judging.review_site(site.standing, owners, now, rules)
        yield before


def judge_once(fleet: Fleet) -> None:
    """By one look at the queues, which can show that a site holds our jobs or starts none."""
    reviews = Round(fleet, {resource: take_census(resource) for resource in fleet.resources()})
    for site in fleet.real_sites():
        list(reviews.review(site, site.resources.values()))
