"""Keeps the drains that commands, the settings and the feeds give, and begins and ends each on time."""

from collections import defaultdict
from collections.abc import Callable

import msgspec
import tzlocal
from msgspec.structs import replace

from gridmanager.core import downtimes
from gridmanager.core.downtimes import Drain
from gridmanager.core.events import Field
from gridmanager.core.ids import Site
from gridmanager.core.text import iso
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies, hosts_of, id_of, key_of, site_named, sites_under
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.tasks import Rounds

LONGEST_REST = 10.0  # Seconds, so that a step of the clock is soon noticed.
BY_SETTINGS = "the settings"


class Downtimes:
    """Writes `Fleet.drains`, `SiteState.drains` and `SiteState.notices`. `orders` keeps the drains."""

    def __init__(self, runtime: Runtime, fleet: Fleet, orders: Facts, on_change: Callable[[], None]) -> None:
        self._clock, self._settings, self._store = runtime.clock, runtime.settings, runtime.store
        self._announcer, self._fleet, self._orders = runtime.announcer, fleet, orders
        self._on_change = on_change
        self.rounds = Rounds(runtime.tasks, self._round)
        self._adopt()
        fleet.drains = [drain for drain in self.listed() if drain.in_force(self._clock.wall())]

    async def save(self) -> bool:
        return await self._orders.flush()

    def listed(self) -> list[Drain]:
        """Those under way and to come. Of a recurring one, only the present or next time."""
        now = self._clock.wall()
        found = [drain for drain in _stored(self._orders, "ordered").values() if not drain.is_over(now)]
        for each in self._settings().downtimes:
            if times := downtimes.occurrence(each.cron, each.duration, now, tzlocal.get_localzone()):
                found.append(Drain(each.match, each.owner, each.group, *times, BY_SETTINGS, each.reason, each.cron))
        announced = {key_of(each): each for feed in self._fleet.feeds.values() for each in feed.downtimes}
        for key, order in _stored(self._orders, "overridden").items():
            if key in announced:
                announced[key] = replace(announced[key], overridden=order.overridden)
        found += [each for each in announced.values() if not each.is_over(now)]
        return sorted(found, key=lambda drain: (drain.start or 0, drain.match))

    def _adopt(self) -> list[tuple[str, str]]:
        """Takes over the drains that earlier releases kept in the history, and returns their kinds and keys there.

        Each is taken once, so that one that was resumed stays so even if the history still has it, or has it again.
        """
        found = {("drained", key): Drain(resource) for key, resource in self._store.facts("drained").items()}
        found |= {("drain_ordered", key): drain for key, drain in _stored(self._store, "drain_ordered").items()}
        for (kind, _), drain in found.items():
            if key_of(drain) not in self._orders.facts("adopted"):
                self._orders.set_fact("adopted", key_of(drain), _encode(drain))
                self._orders.set_fact("ordered", key_of(drain), _encode(drain))
                if kind == "drained":  # Format 1, which has announced all of its drains.
                    self._store.set_fact("drain_begun", key_of(drain), _encode(drain))
        return list(found)

    def same_as(self, drain: Drain) -> Drain | None:
        """The one that this would replace: for the same jobs, and in force as well or with the same start."""
        now = self._clock.wall()
        for each in self.listed():
            alike = not each.cron and key_of(replace(each, start=drain.start)) == key_of(drain)
            if alike and (each.start == drain.start or (each.in_force(now) and drain.in_force(now))):
                return each
        return None

    def add(self, drain: Drain) -> None:
        if old := self.same_as(drain):
            self._orders.drop_fact("ordered", key_of(old))
            self._store.drop_fact("drain_begun", key_of(old))
        self._orders.set_fact("ordered", key_of(drain), _encode(drain))
        if not drain.in_force(self._clock.wall()):
            self._say(drain, "drain_planned", "will be drained")
        self.refresh()

    def remove(self, drain: Drain, by: str, reason: str | None) -> None:
        if drain.feed:
            who = f"by {by}: {reason}" if reason else f"by {by}"
            self._orders.set_fact("overridden", key_of(drain), _encode(replace(drain, overridden=who)))
        self._orders.drop_fact("ordered", key_of(drain))
        self._store.drop_fact("drain_begun", key_of(drain))
        if drain.in_force(self._clock.wall()):
            self._say(drain, "resource_resumed", "is no longer drained", by=by, reason=reason)
        else:
            self._say(drain, "drain_cancelled", "will not be drained after all", by=by, reason=reason)
        self.refresh()

    def refresh(self) -> None:
        self._apply()
        self.rounds.hurry()

    async def _round(self) -> float:
        adopted = self._adopt()  # A history that could not be read at first may have been opened since.
        hosts = {host for site in self._fleet.real_sites() for host in hosts_of(site.name)}
        ours = (each for each in self._apply() if not each.feed or each.match in hosts)
        change = downtimes.next_change(ours, self._clock.wall() - 0.001)
        if await self._orders.flush():
            for kind, key in adopted:
                self._store.drop_fact(kind, key)
        rest = LONGEST_REST if self._fleet.known else LONGEST_REST / 20
        return rest if change is None else min(change - self._clock.wall(), rest)

    def _apply(self) -> list[Drain]:
        listed, now = self.listed(), self._clock.wall()
        in_force = {key_of(each): each for each in listed if each.in_force(now)}
        sites = [site.name for site in self._fleet.real_sites()]
        if list(in_force.values()) != self._fleet.drains:
            self._fleet.drains, changed = list(in_force.values()), False
            drains = _by_site(sites_under(self._fleet.drains, sites))
            for site in self._fleet.real_sites():
                changed = changed or set(map(key_of, site.drains)) != set(map(key_of, drains[site.name]))
                site.drains = drains[site.name]
            if changed:
                self._on_change()
        announced = sites_under((each for each in listed if each.feed and each.is_under_way(now)), sites)
        notices = _by_site({each: found for each, found in announced.items() if not each.stops_jobs})
        for site in self._fleet.real_sites():
            site.notices = notices[site.name]
        if self._fleet.known:  # Or a glob would match no site to name.
            begun = _stored(self._store, "drain_begun")
            for key in begun.keys() - in_force.keys():
                self._store.drop_fact("drain_begun", key)
                self._say(begun[key], "resource_resumed", "has come to the end of its downtime")
            for key, drain in in_force.items():
                if key not in begun and (not drain.feed or announced[drain]):  # Most of a feed is others' business.
                    self._store.set_fact("drain_begun", key, _encode(drain))
                    self._say(drain, "resource_drained", "is drained")
        keys = set(map(key_of, listed))
        for kind in ("ordered", "overridden"):
            for key, drain in _stored(self._orders, kind).items():
                if drain.is_over(now) and key not in keys:
                    self._orders.drop_fact(kind, key)
        return listed

    def _say(self, drain: Drain, event: str, what: str, **changes: Field) -> None:
        scope = {name: value for name, value in (("owner", drain.owner), ("group", drain.group)) if value}
        times = {name: iso(value) for name, value in (("start", drain.start), ("until", drain.until)) if value}
        fields: dict[str, Field] = {
            "id": id_of(drain),
            "by": drain.by,
            "reason": drain.reason,
            **scope,
            **times,
            **changes,
        }
        whose = "".join(f", for {kind} {name}" for kind, name in scope.items())
        named = site_named(drain.match)
        sites = [named] if named else [each.name for each in self._fleet.real_sites() if applies(drain, each.name)]
        for site in sites:
            self._announcer.say_of_site(site, event, f"{site.schedd} {what}{whose}.", **fields)
        if not sites:
            message = f"{drain.match} {what}{whose}."
            self._announcer.say(event, message, resource=drain.match, schedd=None, pool=None, **fields)


def _by_site(sites: dict[Drain, list[Site]]) -> defaultdict[Site, list[Drain]]:
    found = defaultdict(list)
    for drain, its_sites in sites.items():
        for site in its_sites:
            found[site].append(drain)
    return found


def _stored(store: Facts, kind: str) -> dict[str, Drain]:
    return {key: msgspec.json.decode(text, type=Drain) for key, text in store.facts(kind).items()}


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
