"""Keeps the verdicts on sites, owners at a site, resources and groups, announces their changes, and times the sites."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from gridmanager.core import outcomes, verdicts
from gridmanager.core.jobs import STARTED
from gridmanager.core.outcomes import Outcome
from gridmanager.core.text import span
from gridmanager.core.totals import Scope
from gridmanager.core.verdicts import BAD, DEGRADED, Counts, Sample, Standing, Verdict
from gridmanager.report.history import History
from gridmanager.service.quality.reviews import Censuses, Reviewed, Round, is_unseen, take_census
from gridmanager.service.quality.tallies import key_of, tally_of
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Fleet, Resource, SiteState, TrackedJob
from gridmanager.service.tasks import Rounds

LONGEST_GAP = 5.0  # Seconds between reviews.
CENSUS_INTERVAL = (10.0, 60.0)  # Seconds between counts of a quiet site's jobs, for a small fleet and a large one.
CENSUS_RATE = 1000  # Jobs a second, between those two.
FIRST_POLLS = 120.0  # Seconds after a start for which a verdict by comparison waits for the other sites' first polls.
UPTIME_INTERVAL = 60.0  # Seconds between additions to the sites' availability.


def last_known_as_degraded(store: Facts) -> set[str]:
    """The keys of the sites with any such verdict from before this start."""
    sites = set()
    for kind in ("standing", "site_standing"):
        for key, stored in store.facts(kind).items():
            if msgspec.json.decode(stored, type=Standing).verdict in DEGRADED:
                holder = msgspec.json.decode(key)[0]
                sites.add(msgspec.json.decode(holder)[0] if kind == "standing" else holder)
    return sites


class Judge:
    """Writes the standings of resources and sites. `on_review` is told of each resource that was or is degraded."""

    def __init__(self, runtime: Runtime, fleet: Fleet, history: History, on_review: Callable[[Resource], None]) -> None:
        self._clock, self._settings, self._announcer = runtime.clock, runtime.settings, runtime.announcer
        self._fleet, self._history, self._on_review = fleet, history, on_review
        self._unsaved: set[tuple[Resource | SiteState, str | None]] = set()  # With a group, or else an owner.
        self._with_news: set[Resource] = set()
        self._censuses: dict[Resource, Censuses] = {}
        self._counted_at: dict[SiteState, float] = {}
        self._known: set[Resource] = set()
        self._caught_up = False
        self._uptime: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._started_at = self._timed_at = self._added_at = self._clock.now()
        self.rounds = Rounds(runtime.tasks, self._round)

    def recall(self) -> None:
        self._known = set(self._fleet.resources())
        resources = {resource.key: resource for resource in self._known}
        for kind, holders in (("standing", resources), ("site_standing", self._fleet.sites)):
            for key, stored in list(self._history.facts(kind).items()):
                name, part = msgspec.json.decode(key)
                holder, standing = holders.get(name), msgspec.json.decode(stored, type=Standing)
                if holder is None:
                    self._history.drop_fact(kind, key)
                elif isinstance(holder, SiteState) and part is None:
                    holder.standing = standing
                else:
                    holder.standings[part] = standing
        for site in self._fleet.real_sites():
            if not site.standings:
                _add_up(site)

    def note(self, resource: Resource, group: str | None, outcome: Outcome, sample: Sample) -> None:
        """Call `save` before the next `await`, so that this is committed with the job's tally."""
        site, owner = resource.site, resource.identity.owner
        standings = [site.standing, site.standings.get(owner) or site.standings.setdefault(owner, Standing())]
        for each in {None, group}:
            standings.append(resource.standings.get(each) or resource.standings.setdefault(each, Standing()))
        for standing in standings:
            standing.note(outcome, sample, site.settings.quality)
        self._unsaved.update(((resource, None), (resource, group), (site, None), (site, owner)))
        self._with_news.add(resource)
        self._known.add(resource)

    def note_submission(self, resource: Resource, group: str | None) -> None:
        """It may be a trial job, which a restart must not forget."""
        if resource.degraded:
            self._unsaved.update(((resource, None), (resource, group), (resource.site, resource.identity.owner)))

    def save(self) -> None:
        for holder, part in self._unsaved:
            if isinstance(holder, Resource):
                kind, standing = "standing", holder.standings.get(part)
            elif part is None:
                kind, standing = "site_standing", holder.standing if holder.standings else None
            else:
                kind, standing = "site_standing", holder.standings.get(part)
            key = msgspec.json.encode([holder.key, part]).decode()
            if standing:
                self._history.set_fact(kind, key, msgspec.json.encode(standing).decode())
            else:
                self._history.drop_fact(kind, key)
        self._unsaved.clear()

    def caught_up(self) -> None:
        """What ended while the service was down has been counted, so the verdicts may change."""
        self._caught_up = True
        self.rounds.hurry()

    def settings_changed(self) -> None:
        self._counted_at.clear()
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
        with_news, self._with_news, known = self._with_news, set(), self._known
        self._known = set(self._fleet.resources())
        self._forget(known - self._known)
        unseen = {resource.site for resource in self._known if is_unseen(resource)}
        is_early = bool(unseen) and self._clock.now() - self._started_at < FIRST_POLLS
        chosen = {}
        for site in self._fleet.real_sites():
            by_comparison = (each.verdict in (Verdict.FLAKY, Verdict.BLACK_HOLE) for each in _standings(site))
            resources = [] if site in unseen else await self._count(site, with_news)
            if resources and not (is_early and any(by_comparison)):
                chosen[site] = resources
        reviews = Round(self._fleet, self._censuses)
        degraded = {resource for resource in self._known if resource.degraded}
        for site, resources in chosen.items():
            if self._fleet.sites.get(site.key) is site:
                self._review(reviews, site, [each for each in resources if each.identity in site.resources])
                await asyncio.sleep(0)
        for resource in [each for each in self._known if each in degraded or each.degraded]:
            self._on_review(resource)

    async def _count(self, site: SiteState, with_news: set[Resource]) -> list[Resource]:
        """Takes the censuses that are due, and returns the resources to review."""
        rules, now, size = site.settings.quality, self._clock.now(), len(self._fleet.jobs) + 10 * len(self._known)
        shortest, longest = CENSUS_INTERVAL
        interval = min(max(shortest, size / CENSUS_RATE), longest, rules.window / 10, rules.stalled_after / 10)
        if is_due := site not in self._counted_at or now - self._counted_at[site] > interval:
            self._counted_at[site] = now
        chosen = []
        for resource in list(site.resources.values()):
            if is_due or resource in with_news or resource not in self._censuses:
                chosen.append(resource)
                self._known.add(resource)
                self._censuses[resource] = take_census(resource)
                if is_due and resource.degraded:
                    self._prove(resource)
                await asyncio.sleep(0)
        return chosen

    def _prove(self, resource: Resource) -> None:
        site, now = resource.site, self._clock.wall()
        long_enough = max(site.settings.quality.window, site.settings.quality.short_run or 0)
        for job in resource.jobs.values():
            if 0 < job.running_since <= now - long_enough and job.remote_status in STARTED and _is_trial(job):
                key = key_of(job.local)
                tally, found = outcomes.prove(tally_of(self._history.tallies, key), now, long_enough)
                for outcome in found:
                    self._history.set_tally(key, tally.packed())
                    self.note(resource, job.group, outcome, Sample(job.local.id, job.remote_id, None))
        self.save()

    def _review(self, reviews: Round, site: SiteState, resources: list[Resource]) -> None:
        for reviewed in list(reviews.review(site, resources)):  # An announcement depends on the wider verdicts.
            standing, resource, group = reviewed.standing, reviewed.resource, reviewed.group
            if standing.verdict is not reviewed.old:
                self._announce(site, reviewed)
            if resource and group and not (standing.verdict or standing.slices or standing.waiting_since):
                del resource.standings[group]
            self._unsaved.add((resource, group) if resource else (site, reviewed.owner))
        self.save()

    def _forget(self, resources: set[Resource]) -> None:
        for resource in resources:
            self._censuses.pop(resource, None)
            for group, standing in resource.standings.items():
                self._drop(resource.site, standing, resource.identity.owner, resource, group)
            resource.standings.clear()
        for site in {resource.site for resource in resources}:
            for owner in site.standings.keys() - {identity.owner for identity in site.resources}:
                self._drop(site, site.standings.pop(owner), owner)
            if not site.resources:
                self._drop(site, site.standing)
                self._counted_at.pop(site, None)
        self.save()

    def _drop(
        self,
        site: SiteState,
        standing: Standing,
        owner: str | None = None,
        resource: Resource | None = None,
        group: str | None = None,
    ) -> None:
        old, standing.verdict = standing.verdict, None
        self._announce(site, Reviewed(standing, old, standing.since, owner, resource, group), is_forgotten=True)
        self._unsaved.add((resource, group) if resource else (site, owner))

    def _announce(self, site: SiteState, reviewed: Reviewed, is_forgotten: bool = False) -> None:
        standing, old, since, owner, resource, group = reviewed
        new, now, name = standing.verdict, self._clock.wall(), site.name.schedd
        say: Callable[..., None]
        if resource:
            subject, name = "resource", f"{name} (group {group})" if group else f"{name} (for {owner})"
            say = partial(self._announcer.say_of_resource, resource, group=group)
        elif owner:
            if new in BAD and old not in BAD:
                theirs = (each for each in site.resources.values() if each.identity.owner == owner)
                standing.spread = not any(map(_is_bad, theirs))
            if not standing.spread:
                return
            subject, name = "owner", f"For {owner}, {name}"
            say = partial(self._announcer.say_of_site, site.name, owner=owner)
        else:
            subject, previous = "site", str(old) if old in BAD else None
            say = partial(self._announcer.say_of_site, site.name, previous=previous, jobs=standing.affected)
        say = partial(say, verdict=new and str(new), reason=verdicts.explain(standing, now, site.settings.quality))
        if new in BAD and (old not in DEGRADED or new not in DEGRADED or subject == "site"):
            wider = {"part_of": part} if (part := _part_of(site, reviewed)) else {}
            say(f"{subject}_degraded", f"{name} is {verdicts.in_words(new)}.", **wider)
        elif old in BAD and new not in BAD:
            over = f"is no longer {verdicts.in_words(old)}, after {span(now - since)}"
            over = "has no jobs left, and is no longer judged" if is_forgotten else over
            say(f"{subject}_recovered", f"{name} {over}.", seconds=round(now - since, 1))
        if new is Verdict.BAD_JOBS and resource:
            say(
                "jobs_failing",
                f"The jobs of {owner} go wrong at {name if group else site.name.schedd}, and elsewhere too.",
            )


def _part_of(site: SiteState, reviewed: Reviewed) -> str | None:
    """What has a verdict at least as grave that takes this one in, and has been or is being announced."""
    resource, grave = reviewed.resource, DEGRADED if reviewed.standing.verdict in DEGRADED else BAD
    wider = {
        "site": site.standing if reviewed.owner else None,
        "owner": resource.owners_standing if resource else None,
        "resource": resource.standings.get(None) if resource and reviewed.group else None,
    }
    return next((name for name, each in wider.items() if each and each.verdict in grave), None)


def _is_bad(resource: Resource) -> bool:
    return any(each.verdict in BAD for each in resource.standings.values())


def _is_trial(job: TrackedJob) -> bool:
    """It has started since a bad verdict on it."""
    resource = job.resource
    standings = (*map(resource.standings.get, (None, job.group)), resource.site.standings.get(resource.identity.owner))
    return any(each and each.verdict in DEGRADED and each.since <= job.running_since for each in standings)


def _standings(site: SiteState) -> Iterator[Standing]:
    yield site.standing
    yield from site.standings.values()
    for resource in site.resources.values():
        yield from resource.standings.values()


def _add_up(site: SiteState) -> None:
    """A history of format 2 has the standings of resources only."""
    for resource in site.resources.values():
        if own := resource.standings.get(None):
            for total in (site.standing, site.standings.setdefault(resource.identity.owner, Standing())):
                for theirs, ours in ((own.slices, total.slices), (own.excused, total.excused)):
                    for start, counts in theirs.items():
                        ours[start] = list(Counts.sum([counts, ours.get(start, Counts())]))
                total.last_start = max(total.last_start, own.last_start)
    judged = [own for each in site.resources.values() if (own := each.standings.get(None)) and own.slices]
    if judged and all(each.verdict in DEGRADED for each in judged):
        first, whole = min(judged, key=lambda each: each.since), site.standing
        whole.verdict, whole.since = first.verdict, first.since
