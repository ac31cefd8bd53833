"""`drain`, `resume` and `downtimes`."""

from gridmanager.core.downtimes import Drain, describe
from gridmanager.core.ids import Site
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.queries import Queries
from gridmanager.service.api.status_rows import drain_row
from gridmanager.service.api.views import Json
from gridmanager.service.quality.downtimes import Downtimes
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies, is_glob, site_named
from gridmanager.service.state.fleet import Fleet


class Drains:
    def __init__(self, runtime: Runtime, downtimes: Downtimes, fleet: Fleet, queries: Queries) -> None:
        self._clock, self._settings, self._downtimes = runtime.clock, runtime.settings, downtimes
        self._fleet, self._queries = fleet, queries

    async def save(self) -> bool:
        return await self._downtimes.save()

    def listed(self) -> list[Json]:
        now = self._clock.wall()
        return [
            {
                "resource": drain.match,
                **_scope(drain),
                "active": drain.in_force(now),
                "cron": drain.cron,
                "sites": [str(site) for site in self._sites(drain)],
            }
            for drain in self._downtimes.listed()
        ]

    def drain(self, request: protocol.Drain, by: str) -> list[Json]:
        now, rows = self._clock.wall(), []
        start = max(request.start or now, now)
        if request.until is not None and request.until <= start:
            raise RefusalError(Exit.USAGE, "--until must be later than --start, and than now; both count from now")
        if request.group and not self._settings().group_by:
            raise RefusalError(Exit.USAGE, "--group: jobs have no groups, since group_by is not set")
        for match in self._named(request.resource):
            drain = Drain(match, request.owner, request.group, start, request.until, by, request.reason)
            old = self._downtimes.same_as(drain)
            changed = old is None or old.until != drain.until
            if changed and not request.dry_run:
                self._downtimes.add(drain)
            rows += self._rows(drain if changed or old is None else old, True, changed)
        return rows

    def resume(self, request: protocol.Drain, by: str) -> list[Json]:
        now, listed = self._clock.wall(), self._downtimes.listed()
        going: dict[Drain, None] = {}
        rows = []
        for match in self._named(request.resource):
            wanted = Drain(match, request.owner, request.group)
            found = [drain for drain in listed if not drain.cron and _is_within(drain, wanted)]
            # Next week's downtime outlives the end of today's.
            found = [drain for drain in found if drain.in_force(now)] or found
            others = [drain for drain in listed if drain.in_force(now) and _covers(drain, wanted)]
            if staying := [drain for drain in others if drain not in found]:
                if not any(drain.in_force(now) for drain in found):
                    raise RefusalError(Exit.BAD_NEWS, _cannot_resume(match, staying[0], now))
                rows += self._rows(staying[0], True, True)
            else:
                rows += [row for drain in found for row in self._rows(drain, False, True)]
                rows += [] if found else self._rows(wanted, False, False)
            going |= dict.fromkeys(found)
        for drain in () if request.dry_run else going:
            self._downtimes.remove(drain, by, request.reason)
        return rows

    def _named(self, text: str) -> list[str]:
        """A whole GridResource may name a site that has no jobs yet, and a drained site may have none any more."""
        text = " ".join(text.split())
        if site := site_named(text):
            return [str(site)]
        if is_glob(text):
            return [text]
        drained = filter(None, (site_named(drain.match) for drain in self._downtimes.listed()))
        named = [site for site in drained if site.is_called(text)]
        known = self._sites(Drain(text)) if named else [site.name for site in self._queries.sites(text)]
        return [str(site) for site in dict.fromkeys([*named, *known])]

    def _sites(self, drain: Drain) -> list[Site]:
        return [site.name for site in self._fleet.real_sites() if applies(drain, site.name)]

    def _rows(self, drain: Drain, drained: bool, changed: bool) -> list[Json]:
        """One for each site that a glob matches now, so that a slip shows."""
        names = [] if site_named(drain.match) else [str(site) for site in self._sites(drain)]
        about = {"drained": drained, "changed": changed, "match": drain.match, **_scope(drain)}
        return [{"resource": name, **about} for name in names or [drain.match]]


def _scope(drain: Drain) -> Json:
    return {"owner": drain.owner, "group": drain.group, **(drain_row(drain) or {})}


def _is_within(drain: Drain, wanted: Drain) -> bool:
    """Whether `resume` with these arguments names the drain."""
    if wanted.owner not in (None, drain.owner) or wanted.group not in (None, drain.group):
        return False
    site = site_named(drain.match)
    return applies(wanted, site) if site else wanted.match.lower() in ("*", drain.match.lower())


def _covers(drain: Drain, wanted: Drain) -> bool:
    """Whether the drain would keep the jobs that `resume` is asked for from their site."""
    site = site_named(wanted.match)
    same_sites = applies(drain, site) if site else drain.match.lower() == wanted.match.lower()
    return same_sites and drain.owner in (None, wanted.owner) and drain.group in (None, wanted.group)


def _cannot_resume(match: str, drain: Drain, now: float) -> str:
    cure = "Change `downtimes` there, and reload" if drain.cron else f"End that with `resume '{drain.match}'`"
    return f"{match} is under a wider drain: {drain.match} {describe(drain, now)}. {cure}."
