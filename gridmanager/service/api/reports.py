"""`report`, `incidents`, and the filters of `events`."""

from collections.abc import Callable

from gridmanager.core.events import Event
from gridmanager.core.ids import Site
from gridmanager.core.incidents import Incident
from gridmanager.core.text import iso
from gridmanager.core.totals import Scope
from gridmanager.core.verdicts import BAD
from gridmanager.report import stored_events, stored_totals
from gridmanager.report.history import History
from gridmanager.report.periods import HOUR, Period, Summary
from gridmanager.service.api import protocol
from gridmanager.service.api.site_filter import readable, require_known, site_test
from gridmanager.service.api.views import Json
from gridmanager.service.quality.assembly import Quality
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import site_named
from gridmanager.service.state.fleet import Fleet

FRESH_WITHIN = 1.0  # Seconds that a report waits for the latest endings.


class Reports:
    def __init__(self, runtime: Runtime, fleet: Fleet, quality: Quality, history: History) -> None:
        self._clock, self._settings = runtime.clock, runtime.settings
        self._fleet, self._history = fleet, history
        self._ledger, self._judge, self._incidents = quality.ledger, quality.judge, quality.incidents

    async def report(self, request: protocol.Report) -> list[Json]:
        """One object, whose `periods` are the one asked for and, to compare, the one before."""
        await self._ledger.catch_up_within(FRESH_WITHIN)
        self._judge.time_sites(add=True)
        await self.require_known(request.resource)
        now = self._clock.wall()
        period = Period.touching(min(request.since, now), now if request.until is None else min(request.until, now))
        with readable():
            wanted = [period, period.before()] if request.compare else [period]
            return [{"periods": [await self._summary(request, each, now) for each in wanted]}]

    async def _summary(self, request: protocol.Report, period: Period, now: float) -> Summary:
        is_there, facts = site_test(request.resource), self._history.facts("accounts")

        def wanted(scope: Scope) -> bool:
            return request.owner in (None, scope.owner) and is_there(scope.resource)

        since, until = max(period.first * HOUR, 0), max(min(period.end * HOUR, now), 0)
        kept = max((now - self._settings().history.keep_totals) // HOUR * HOUR, since)
        incomplete, began = "backfill" in facts, float(facts["began"])
        rows = await self._history.report(kept, until, request.by, wanted) if kept < until else []
        if request.by == "site":
            verdicts = await self._verdicts_at(until if until < now else None)
            for row in rows:
                if site := site_named(row.name):
                    row.key, row.site, row.verdict = site.key, site.schedd, verdicts.get(site)
        first_hour = await self._history.read(stored_totals.first_hour)
        stored_since = max(now - self._settings().history.keep_totals, (first_hour or 0) * HOUR) // HOUR * HOUR
        recorded_since = max(stored_since, 0.0 if incomplete else float(facts.get("reaches", began)))
        return Summary(since, until, rows, recorded_since, began, incomplete)

    async def _verdicts_at(self, moment: float | None) -> dict[Site | None, str]:
        """The bad ones on whole sites, at that time or else now."""
        if moment is None:
            return {
                site.name: str(site.standing.verdict)
                for site in self._fleet.real_sites()
                if site.standing.verdict in BAD
            }
        found = await self._incidents.between(moment, moment)
        return {site_named(each.resource): each.kind for each in found if each.family == "verdict" and not each.partial}

    async def incidents(self, request: protocol.Incidents) -> list[Json]:
        await self.require_known(request.resource)
        is_there = site_test(request.resource)
        with readable():
            until = self._clock.wall() + 1 if request.until is None else request.until
            found = await self._incidents.between(request.since, until)
        return [
            _incident_row(each)
            for each in found
            if is_there(each.resource)
            and request.owner in (None, *each.owners)
            and request.group in (None, *each.groups)
        ]

    async def require_known(self, resource: str | None) -> None:
        await require_known(resource, self._fleet, self._history)

    async def last_event_before(self, moment: float) -> int:
        with readable():
            return await self._history.read(lambda file: stored_events.last_before(file, moment))


def _incident_row(incident: Incident) -> Json:
    return {
        "site": incident.site,
        "resource": incident.resource,
        "kind": incident.kind,
        "start": iso(incident.start),
        "end": None if incident.end is None else iso(incident.end),
        "jobs": incident.jobs,
        "reason": incident.reason,
        "owners": sorted(incident.owners),
        "groups": sorted(incident.groups),
    }


def event_filter(request: protocol.Events) -> Callable[[Event], bool] | None:
    is_there = site_test(request.resource)

    def wanted(event: Event) -> bool:
        return (not request.names or event.name in request.names) and is_there(str(event.fields.get("resource")))

    return wanted if request.names or request.resource is not None else None
