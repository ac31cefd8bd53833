"""`drain`, `resume` and `downtimes`."""

from msgspec.structs import replace

from gridmanager.core.downtimes import Drain, describe, longest
from gridmanager.core.ids import MalformedError, Site, glob_matches
from gridmanager.drivers import parse_resource
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import NO_DOWNTIME, Exit, RefusalError
from gridmanager.service.api.site_filter import no_such_site
from gridmanager.service.api.status_rows import Json, drain_row, feed_row
from gridmanager.service.quality.downtimes import Downtimes
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies, id_of, is_glob, site_named, sites_under
from gridmanager.service.state.fleet import Fleet


class Drains:
    def __init__(self, runtime: Runtime, downtimes: Downtimes, fleet: Fleet) -> None:
        self._clock, self._settings, self._downtimes, self._fleet = runtime.clock, runtime.settings, downtimes, fleet

    async def save(self) -> bool:
        return await self._downtimes.save()

    def listed(self) -> list[Json]:
        now, known = self._clock.wall(), [site.name for site in self._fleet.real_sites()]
        return [
            {
                "resource": drain.match,
                **_scope(drain),
                "active": drain.in_force(now),
                "cron": drain.cron,
                "feed": drain.feed,
                "feed_id": drain.entry,
                "severity": drain.severity,
                "overridden": drain.overridden,
                "drains": drain.stops_jobs,
                "sites": [str(site) for site in sites],
            }
            for drain, sites in sites_under(self._downtimes.listed(), known).items()
        ]

    def feeds(self) -> list[Json]:
        return [feed_row(each) for each in self._fleet.feeds.values()]

    def drain(self, request: protocol.Drain, by: str) -> list[Json]:
        now, rows = self._clock.wall(), []
        start = request.start or now
        if request.until is not None and request.until <= max(start, now):
            raise RefusalError(Exit.USAGE, "--until must be later than --start, and than now; both count from now")
        if request.group and not self._settings().group_by:
            raise RefusalError(Exit.USAGE, "--group: jobs have no groups, since group_by is not set")
        for match in self._named(request.resource, may_be_new=True):
            drain = Drain(match, request.owner, request.group, start, request.until, by, request.reason)
            if old := self._downtimes.same_as(drain):
                drain = replace(drain, start=old.start and min(old.start, start))
                drain = old if (old.start, old.until) == (drain.start, drain.until) else drain
            if drain is not old and not request.dry_run:
                self._downtimes.add(drain)
            rows += [self._row(drain, site, True, drain is not old) for site in self._places(drain)]
        return rows

    def resume(self, request: protocol.Drain, by: str) -> list[Json]:
        now, listed = self._clock.wall(), self._downtimes.listed()
        asked = _with_id(request.id, listed, now) if request.id is not None else self._called(request, listed, now)
        going = dict.fromkeys(drain for drain in asked if drain in listed and drain.stops_jobs)
        staying = [drain for drain in listed if drain.in_force(now) and drain not in going]
        rows = []
        for drain in asked:
            for site in self._places(drain):
                holding = longest(each for each in staying if drain.is_under_way(now) and _covers(each, drain, site))
                row = self._row(holding or drain, site, holding is not None, drain in going)
                rows.append(row if holding or drain in listed else row | {"id": None})
        for drain in () if request.dry_run else going:
            self._downtimes.remove(drain, by, request.reason)
        return rows

    def _called(self, request: protocol.Drain, listed: list[Drain], now: float) -> list[Drain]:
        """The drains that `resume` names. Where there is none, what was asked for stands in."""
        asked = []
        for match in self._named(request.resource, may_be_new=False):
            wanted = Drain(match, request.owner, request.group)
            found = [drain for drain in listed if _is_within(drain, wanted, now)]
            if not (in_force := [drain for drain in found if drain.in_force(now)]):
                for drain in listed:
                    if drain.in_force(now) and _covers(drain, wanted, site_named(match)):
                        raise RefusalError(Exit.BAD_NEWS, f"{match} is under a wider drain: {_how_to_end(drain, now)}")
            asked += in_force or found or [wanted]  # Next week's downtime outlives the end of today's.
        return list(dict.fromkeys(asked))

    def _named(self, text: str, may_be_new: bool) -> list[str]:
        """A name stands for the sites that have it. With none, it is kept for those that come, if it can be one."""
        text = " ".join(text.split())
        if is_glob(text) and not site_named(text):
            return [text]
        if " " in text:
            try:
                return [str(parse_resource(text))]
            except MalformedError as error:
                raise RefusalError(Exit.USAGE, str(error)) from None
        listed = self._downtimes.listed()
        drained = [site for drain in listed if (site := site_named(drain.match)) and site.is_called(text)]
        if sites := dict.fromkeys([*drained, *self._sites(Drain(text))]):
            return [str(site) for site in sites]
        has_host = text.isprintable() and ("." in text or "@" in text)
        if (may_be_new and has_host) or any(drain.match.lower() == text.lower() for drain in listed):
            return [text]
        raise no_such_site(text)

    def _sites(self, drain: Drain) -> list[Site]:
        return [site.name for site in self._fleet.real_sites() if applies(drain, site.name)]

    def _places(self, drain: Drain) -> list[Site | None]:
        """A reply has a row for each site that a glob matches now, so that a slip shows."""
        return [*self._sites(drain)] or [site_named(drain.match)]

    def _row(self, drain: Drain, site: Site | None, drained: bool, changed: bool) -> Json:
        return {
            "resource": str(site or drain.match),
            "drained": drained,
            "changed": changed,
            "match": drain.match,
            "matched": site is not None and site.key in self._fleet.sites,
            "enforced": self._settings().mode == "manage",
            "feed": drain.feed,
            **_scope(drain),
        }


def _scope(drain: Drain) -> Json:
    return {"owner": drain.owner, "group": drain.group, **(drain_row(drain) or {})}


def _with_id(wanted: str, listed: list[Drain], now: float) -> list[Drain]:
    found = [drain for drain in listed if id_of(drain) == wanted.strip().lower()]
    if not found:
        raise RefusalError(Exit.USAGE, f"{NO_DOWNTIME} {wanted!r}; `gridmanager downtimes` lists them")
    if found[0].cron:
        raise RefusalError(Exit.BAD_NEWS, f"that downtime recurs: {_how_to_end(found[0], now)}")
    return found


def _is_within(drain: Drain, wanted: Drain, now: float) -> bool:
    """Whether `resume` with these arguments names the drain. Only a name overrides a feed, and only for the present."""
    if drain.cron or wanted.owner not in (None, drain.owner) or wanted.group not in (None, drain.group):
        return False
    site, same_text = site_named(wanted.match), wanted.match.lower() == drain.match.lower()
    if drain.feed:
        return drain.in_force(now) and (applies(drain, site) if site else same_text)
    if its_site := site_named(drain.match):
        return applies(wanted, its_site)
    if is_glob(drain.match):
        return same_text or wanted.match == "*"
    return applies(drain, site) if site else glob_matches(wanted.match.lower(), [drain.match.lower()])


def _covers(drain: Drain, wanted: Drain, site: Site | None) -> bool:
    """Whether the drain would keep the jobs that `resume` is asked for from that site."""
    same_sites = applies(drain, site) if site else drain.match.lower() == wanted.match.lower()
    return same_sites and drain.owner in (None, wanted.owner) and drain.group in (None, wanted.group)


def _how_to_end(drain: Drain, now: float) -> str:
    cure = "Change `downtimes` there, and reload" if drain.cron else f"End that with `resume --id {id_of(drain)}`"
    return f"{drain.match} {describe(drain, now)}. {cure}."
