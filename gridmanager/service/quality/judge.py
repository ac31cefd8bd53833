"""Keeps the verdict on each resource and on each group there, announces their changes, and times the sites."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

import msgspec

from gridmanager.core import outcomes, verdicts
from gridmanager.core.health import Health
from gridmanager.core.jobs import STARTED, Status
from gridmanager.core.outcomes import Outcome
from gridmanager.core.text import span
from gridmanager.core.totals import Scope
from gridmanager.core.tracking import Presence
from gridmanager.core.verdicts import DEGRADED, TROUBLED, Census, Counts, Elsewhere, Sample, Standing, Verdict
from gridmanager.report.history import History
from gridmanager.service.quality.tallies import key_of, tally_of
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob
from gridmanager.service.tasks import Rounds

LONGEST_GAP = 5.0  # Seconds between reviews.
CENSUS_INTERVAL = 60.0  # Seconds between counts of a resource's waiting jobs, at most.
UPTIME_INTERVAL = 60.0  # Seconds between additions to the sites' availability.


class Judge:
    """Writes `Resource.standings`. `on_review` is told of each resource that was or is degraded."""

    def __init__(self, runtime: Runtime, fleet: Fleet, history: History, on_review: Callable[[Resource], None]) -> None:
        self._clock, self._settings, self._announcer = runtime.clock, runtime.settings, runtime.announcer
        self._fleet, self._history, self._on_review = fleet, history, on_review
        self._unsaved: set[tuple[Resource, str | None]] = set()
        self._with_news: set[Resource] = set()
        self._censuses: dict[Resource, tuple[float, dict[str | None, Census]]] = {}
        self._caught_up = False
        self._uptime: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._timed_at = self._added_at = self._clock.now()
        self.rounds = Rounds(runtime.tasks, self._round)

    def recall(self) -> None:
        resources = {resource.key: resource for resource in self._fleet.resources()}
        for key, stored in list(self._history.facts("standing").items()):
            name, group = msgspec.json.decode(key)
            if resource := resources.get(name):
                resource.standings[group] = msgspec.json.decode(stored, type=Standing)
            else:
                self._history.drop_fact("standing", key)

    def note(self, resource: Resource, group: str | None, outcome: Outcome, sample: Sample) -> None:
        """Call `save` before the next `await`, so that this is committed with the job's tally."""
        for each in {None, group}:
            standing = resource.standings.get(each) or resource.standings.setdefault(each, Standing())
            if outcome.started:
                standing.note_start(outcome.time)
            if outcome.evidence:
                standing.note(outcome.evidence, outcome.time, sample, resource.site.settings.quality)
            if outcome.evidence or outcome.count:
                standing.trials.pop(sample.job, None)
            self._unsaved.add((resource, each))
        self._with_news.add(resource)

    def save(self) -> None:
        for resource, group in self._unsaved:
            key = msgspec.json.encode([resource.key, group]).decode()
            if standing := resource.standings.get(group):
                self._history.set_fact("standing", key, msgspec.json.encode(standing).decode())
            else:
                self._history.drop_fact("standing", key)
        self._unsaved.clear()

    def caught_up(self) -> None:
        """What ended while the service was down has been counted, so the verdicts may change."""
        self._caught_up = True
        self.rounds.hurry()

    def settings_changed(self) -> None:
        self._censuses = {resource: (-CENSUS_INTERVAL, found) for resource, (_, found) in self._censuses.items()}
        self.rounds.hurry()

    async def _round(self) -> float:
        self.time_sites(add=self._clock.now() - self._added_at > UPTIME_INTERVAL)
        if self._caught_up:
            await self._review_all()
        return min(LONGEST_GAP, self._settings().local.interval)

    def time_sites(self, add: bool) -> None:
        now = self._clock.now()
        seconds, self._timed_at = now - self._timed_at, now
        for site in self._fleet.real_sites():
            if site.health.outage or site.health.reached or site.health.last_poll:
                uptime = self._uptime[str(site.name)]
                uptime[0] += 0 if site.health.outage else seconds
                uptime[1] += seconds
        if add:
            for name, (up, watched) in self._uptime.items():
                totals = self._history.totals(Scope(name), self._clock.wall())
                totals.up_seconds += up
                totals.watched_seconds += watched
            self._uptime.clear()
            self._added_at = now

    async def _review_all(self) -> None:
        resources, with_news, self._with_news = self._fleet.resources(), self._with_news, set()
        for forgotten in self._censuses.keys() - set(resources):
            self._forget(forgotten)
        by_owner = defaultdict(list)
        for resource in resources:
            by_owner[resource.identity.owner].append(resource)
        by_site = cache(lambda owner: self._by_site(by_owner[owner]))
        for resource in resources:
            settings = resource.site.settings
            interval = min(CENSUS_INTERVAL, settings.quality.window / 10, settings.quality.stalled_after / 10)
            due = resource not in self._censuses or self._clock.now() - self._censuses[resource][0] > interval
            if due:
                self._censuses[resource] = self._clock.now(), self._take_census(resource)
            troubled = any(each.verdict in TROUBLED for each in resource.standings.values())
            if due or troubled or resource in with_news:
                self._review(resource, by_site)
                self.save()
                if troubled or any(each.verdict in DEGRADED for each in resource.standings.values()):
                    self._on_review(resource)
            if due:
                await asyncio.sleep(0)

    def _forget(self, resource: Resource) -> None:
        del self._censuses[resource]
        for group, standing in resource.standings.items():
            if standing.verdict in DEGRADED:
                message = f"{_name(resource, group)} has had no jobs for a while, and is no longer judged."
                self._announcer.say_of_resource(resource, "resource_recovered", message, group=group, verdict=None)
            self._unsaved.add((resource, group))
        resource.standings.clear()
        self.save()

    def _take_census(self, resource: Resource) -> dict[str | None, Census]:
        idle: defaultdict[str | None, list[int]] = defaultdict(list)
        held: defaultdict[str | None, int] = defaultdict(int)
        on_trial = any(each.verdict in DEGRADED for each in resource.standings.values())
        found, waiting = Presence.FOUND, Status.IDLE
        for job in resource.jobs.values():
            if (ad := job.ad) is None or job.presence is not found:
                continue
            if ad.status is job.local.status is waiting:
                idle[job.group].append(ad.entered)
            elif ad.status is Status.HELD and not ad.never_started:
                # After a restart the reason takes a moment to come.
                held[job.group] += ad.hold_reason is None or outcomes.site_hold(job.local, ad) is not None
            elif on_trial and ad.status in STARTED:
                self._prove(job)
        idle[None] = [entered for some in idle.values() for entered in some]
        held[None] = sum(held.values())
        return {
            group: Census(len(idle[group]), held[group], min(idle[group], default=None)) for group in {*idle, *held}
        }

    def _prove(self, job: TrackedJob) -> None:
        resource, key = job.resource, key_of(job.local)
        rules, tally = resource.site.settings.quality, tally_of(self._history.tallies, key)
        standings = [resource.standings.get(each) for each in (None, job.group)]
        if any(each and each.verdict in DEGRADED and each.since <= tally.since for each in standings):
            tally, found = outcomes.prove(tally, self._clock.wall(), max(rules.window, rules.short_run or 0))
            for outcome in found:
                self._history.set_tally(key, tally.packed())
                self.note(resource, job.group, outcome, Sample(job.local.id, job.remote_id, None))

    def _by_site(self, resources: list[Resource]) -> dict[SiteState, Elsewhere]:
        found, now = defaultdict(list), self._clock.wall()
        for resource in resources:
            if standing := resource.standings.get(None):
                found[resource.site].append(standing.as_elsewhere(now, resource.site.settings.quality))
        return {
            site: Elsewhere(Counts.sum(each.counts for each in some), any(each.lately_bad for each in some))
            for site, some in found.items()
        }

    def _review(self, resource: Resource, by_site: Callable[[str], dict[SiteState, Elsewhere]]) -> None:
        site, now, censuses = resource.site, self._clock.wall(), self._censuses[resource][1]
        rules = site.settings.quality
        answering = site.answering and resource.health is Health.UP
        if site.health.polled_at is None and resource.health in (Health.UNKNOWN, Health.UP) and resource.submitted:
            del self._censuses[resource]  # Its jobs have not been seen yet, and would count as gone.
            return

        def elsewhere() -> list[Elsewhere]:
            return [each for other, each in by_site(resource.identity.owner).items() if other is not site]

        for group in {*resource.standings, *censuses}:
            standing = resource.standings.get(group) or resource.standings.setdefault(group, Standing())
            old, since = standing.verdict, standing.since
            verdicts.review(
                standing, censuses.get(group, Census())._replace(answering=answering), elsewhere, now, rules
            )
            if standing.verdict is not old:
                self._announce(resource, group, old, now - since)
            if not (standing.verdict or standing.slices or standing.waiting_since or group is None):
                del resource.standings[group]
            self._unsaved.add((resource, group))

    def _announce(self, resource: Resource, group: str | None, old: Verdict | None, lasted: float) -> None:
        standing, name = resource.standings[group], _name(resource, group)
        new, reason = standing.verdict, verdicts.explain(standing, self._clock.wall(), resource.site.settings.quality)
        say = partial(self._announcer.say_of_resource, resource, group=group, verdict=new and str(new), reason=reason)
        if new in DEGRADED and old not in DEGRADED:
            say("resource_degraded", f"{name} is {new}.")
        elif old in DEGRADED and new not in DEGRADED:
            say("resource_recovered", f"{name} is no longer {old}, after {span(lasted)}.", seconds=round(lasted, 1))
        if new is Verdict.BAD_JOBS:
            say("jobs_failing", f"The jobs of {resource.identity.owner} go wrong at {name}, and elsewhere too.")


def _name(resource: Resource, group: str | None) -> str:
    return f"{resource.site.name.schedd}{f' (group {group})' if group else ''}"
