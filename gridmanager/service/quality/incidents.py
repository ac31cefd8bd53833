"""Keeps a record of each spell of trouble at a site. It goes by the sites' state, so it needs no old event."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from gridmanager.core.downtimes import Drain
from gridmanager.core.events import Event
from gridmanager.core.ids import Site, split_id
from gridmanager.core.incidents import Family, Incident
from gridmanager.report import stored_incidents
from gridmanager.report.history import History
from gridmanager.service.listeners import Listener
from gridmanager.service.quality import troubles
from gridmanager.service.quality.troubles import Finding
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies, is_glob, site_named
from gridmanager.service.state.fleet import Fleet, SiteState, TrackedJob
from gridmanager.service.tasks import Rounds

LONGEST_GAP = 15.0  # Seconds between looks. An event about a site brings one at once.
REST = 50  # Times as long as a look took, so that events by the thousand don't bring one each.
_FACT = "incident"  # Those that last, or may yet come back. The rest have a table.


@dataclass
class _Watch:
    """`counted` are the affected jobs that are still in the queue."""

    incident: Incident
    finding: Finding
    counted: set[str] = field(default_factory=set)

    def count(self, jobs: Iterable[TrackedJob], known_up_to: tuple[int, int] = (0, 0)) -> None:
        incident, affects = self.incident, self.finding.affects
        for job in jobs if affects else ():
            if job.departed:
                self.counted.discard(job.local.id)
            elif job.local.id not in self.counted and affects and affects(job):
                self.counted.add(job.local.id)
                incident.jobs += (number := split_id(job.local.id)) > known_up_to
                incident.newest = max(incident.newest, number)
                if job.local.owner not in incident.owners or (job.group and job.group not in incident.groups):
                    incident.hits([job.local.owner], [job.group])


class Incidents(Listener):
    def __init__(self, runtime: Runtime, fleet: Fleet, history: History) -> None:
        self._clock, self._settings, self._fleet, self._history = runtime.clock, runtime.settings, fleet, history
        self._latest: dict[tuple[Site, Family], Incident] = {}
        for stored in history.facts(_FACT).values():
            incident = msgspec.json.decode(stored, type=Incident)
            if site := site_named(incident.resource):
                self._latest[site, incident.family] = incident
        self._watches: dict[Site, dict[Family, _Watch]] = {}
        self.rounds = Rounds(runtime.tasks, self._round)

    def hear(self, event: Event) -> None:
        if event.name.startswith(("resource_", "site_", "owner_")):
            self.rounds.hurry()

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        for job in jobs if self._watches else ():
            for watch in self._watches.get(job.resource.site.name, {}).values():
                watch.count([job])

    async def between(self, since: float, until: float) -> list[Incident]:
        """Oldest first. Raises OSError or sqlite3.Error if the file can't give them."""
        self.look()
        latest = [each for each in self._latest.values() if each.overlaps(since, until)]
        stored = await self._history.read(lambda file: stored_incidents.read(file, since, until))
        found = {(each.start, each.resource, each.family): each for each in (*stored, *latest)}
        return [found[key] for key in sorted(found)]

    def prune(self, before: float) -> None:
        stored_incidents.prune(self._history, before)

    async def _round(self) -> float:
        began = self._clock.now()
        self.look()
        await asyncio.sleep(min(REST * (self._clock.now() - began), LONGEST_GAP))
        return LONGEST_GAP if self._fleet.known else 1.0

    def look(self) -> None:
        if not self._fleet.known:
            return
        now, old, self._watches = self._clock.wall(), self._watches, {}
        for name, site, finding in list(self._findings(now)):
            self._follow(name, site, finding, old.get(name, {}).get(finding.family))
        for (name, family), incident in list(self._latest.items()):
            if incident.end is None and family not in self._watches.get(name, {}):
                incident.close(now)
            if incident.end is not None and now > incident.end + self._gap(name):
                self._file(name, incident)
            else:
                text = msgspec.json.encode(incident, order="deterministic").decode()
                self._history.set_fact(_FACT, f"{family} {name.key}", text)

    def _gap(self, name: Site) -> float:
        """A trouble that is back this soon never went away."""
        site = self._fleet.sites.get(name.key)
        return (site.settings if site else self._settings().for_site(name)).poll.interval

    def _findings(self, now: float) -> Iterator[tuple[Site, SiteState | None, Finding]]:
        managing, drains = self._settings().mode == "manage", self._fleet.drains
        lasting = {name for (name, family), each in self._latest.items() if family == "drained" and each.end is None}
        for site in self._fleet.real_sites():
            for finding in troubles.at_site(site, self._history, now):
                yield site.name, site, finding
            relevant = [each for each in site.drains if site.name in lasting or _concerns(each, site)]
            if drained := troubles.of_drains(relevant, managing, now):
                yield site.name, site, drained
        # A drained site may have no jobs yet, or none any more.
        for name in filter(None, {*lasting, *(site_named(each.match) for each in drains)}):
            relevant = [] if name.key in self._fleet.sites else [each for each in drains if applies(each, name)]
            if drained := troubles.of_drains(relevant, managing, now):
                yield name, None, drained

    def _follow(self, name: Site, site: SiteState | None, finding: Finding, watch: _Watch | None) -> None:
        family, trouble = finding.family, finding.trouble
        incident = self._latest.get((name, family))
        if incident and not incident.takes_in(trouble.since, self._gap(name)):
            self._file(name, incident)
            incident = watch = None
        if incident is None:
            incident = self._latest[name, family] = Incident(
                str(name), name.schedd, family, trouble.kind, trouble.since
            )
        incident.goes_on(trouble)
        incident.hits(finding.owners, finding.groups)
        if watch is None:
            watch = _Watch(incident, finding)
            watch.count(site.jobs() if site else (), incident.newest)
        else:
            widened, watch.finding = watch.finding.scope != finding.scope, finding
            watch.count(site.jobs() if site and widened else ())
        self._watches.setdefault(name, {})[family] = watch

    def _file(self, name: Site, incident: Incident) -> None:
        if incident.end is None:
            incident.close(self._clock.wall())
        del self._latest[name, incident.family]
        self._history.drop_fact(_FACT, f"{incident.family} {name.key}")
        stored_incidents.add(self._history, incident)


def _concerns(drain: Drain, site: SiteState) -> bool:
    """A drain of one owner or group at all sites is no incident where they have no jobs."""
    if not (is_glob(drain.match) and (drain.owner or drain.group)):
        return True
    resources = [each for each in site.resources.values() if drain.owner in (None, each.identity.owner)]
    return any(drain.group in (None, job.group) for each in resources for job in each.jobs.values())
