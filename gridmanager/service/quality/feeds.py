"""Reads each feed of announced downtimes on time, and keeps its last good copy."""

import asyncio
import hashlib
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

import msgspec

from gridmanager.core.downtimes import Drain
from gridmanager.core.failures import Failure
from gridmanager.core.text import plural
from gridmanager.feeds.requests import ReadFeed, Reading
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import Facts, is_news
from gridmanager.service.state.fleet import FeedState, Fleet
from gridmanager.service.tasks import Rounds
from gridmanager.settings.schema import DowntimeFeed

TITLES = {"topology": "OSG Topology", "gocdb": "GOCDB"}
SHORTEST_DEADLINE = 30.0  # Seconds for all pages of a feed.
RETRY_WITHIN = 120.0  # Seconds.


class Feeds:
    """Writes `Fleet.feeds`. `orders` keeps the copies, which like other drains must outlive the history."""

    def __init__(self, runtime: Runtime, fleet: Fleet, orders: Facts, on_change: Callable[[], None]) -> None:
        self._clock, self._settings, self._store = runtime.clock, runtime.settings, runtime.store
        self._announcer, self._calls, self._tasks = runtime.announcer, runtime.calls, runtime.tasks
        self._fleet, self._orders, self._on_change = fleet, orders, on_change
        self._reading: list[asyncio.Task[None]] = []
        self._recall()

    def start(self) -> None:
        """Also after a reload, which has every feed read at once."""
        for task in self._reading:
            task.cancel()
        self._recall()
        self._reading = [Rounds(self._tasks, partial(self.read, feed)).start() for feed in self._listed().values()]

    def _listed(self) -> dict[str, DowntimeFeed]:
        return {_key(feed): feed for feed in self._settings().downtime_feeds}

    def _recall(self) -> None:
        """What is stored of a feed that the settings no longer list is dropped."""
        problems, times = self._store.facts("feed_failing"), self._store.facts("feed_read")
        feeds = self._fleet.feeds = {
            key: FeedState(feed.format, _shown(feed), float(times[key]) if key in times else None, problems.get(key))
            for key, feed in self._listed().items()
        }
        for name, text in list(self._orders.facts("announced").items()):
            if state := feeds.get(name.partition(" ")[0]):
                state.downtimes.append(msgspec.json.decode(text, type=Drain))
            else:
                self._orders.drop_fact("announced", name)
        for kind in ("feed_failing", "feed_read"):
            for key in self._store.facts(kind).keys() - feeds.keys():
                self._store.drop_fact(kind, key)

    async def read(self, feed: DowntimeFeed) -> float:
        """Returns how long to wait for the next reading."""
        request = ReadFeed(feed.format, str(feed.source), self._clock.wall())
        deadline = max(self._settings().poll.timeout, SHORTEST_DEADLINE)
        reading = await self._calls.children.call(request, None, None, deadline)
        if isinstance(reading, Failure):
            self._report(_key(feed), reading.reason)
            return min(feed.interval, RETRY_WITHIN)
        self._keep(_key(feed), reading)
        self._on_change()
        self._report(_key(feed), _complaint(reading.unreadable))
        return feed.interval

    def _keep(self, key: str, reading: Reading) -> None:
        state, fresh = self._fleet.feeds[key], dict[tuple[str | None, str], Drain]()
        for each in dict.fromkeys(reading.entries):
            # Topology's ids are typed by hand, so one may be used twice.
            entry = f"{each.id}@{each.start:.0f}" if (each.id, each.host) in fresh else each.id
            about = {"by": TITLES[state.format], "reason": each.description or None, "severity": each.severity}
            fresh[entry, each.host] = Drain(
                each.host, start=each.start, until=each.until, feed=state.format, entry=entry, **about
            )
        state.last_read = self._clock.wall()
        for old in state.downtimes:
            self._orders.drop_fact("announced", f"{key} {old.match} {old.entry}")
            # A record that can't be read has not been withdrawn. One with no id could be any.
            if {"", (old.entry or "").partition("@")[0]} & reading.unreadable.keys() and not old.is_over(
                state.last_read
            ):
                fresh.setdefault((old.entry, old.match), old)
        state.downtimes = list(fresh.values())
        for new in state.downtimes:
            self._orders.set_fact("announced", f"{key} {new.match} {new.entry}", msgspec.json.encode(new).decode())
        self._store.set_fact("feed_read", key, str(state.last_read))

    def _report(self, key: str, problem: str | None) -> None:
        state = self._fleet.feeds[key]
        state.problem, title = problem, TITLES[state.format]
        say = partial(self._announcer.say, format=state.format, source=state.source)
        if problem and is_news(self._store, "feed_failing", key, problem):
            say("feed_failed", f"The downtimes of {title} can't be read. None is lifted for that.", reason=problem)
        elif not problem and key in self._store.facts("feed_failing"):
            self._store.drop_fact("feed_failing", key)
            say("feed_recovered", f"The downtimes of {title} can be read again.")


def _complaint(unreadable: dict[str, str]) -> str | None:
    for entry, reason in unreadable.items():
        others = f", and {plural(len(unreadable) - 1, 'other')}" if len(unreadable) > 1 else ""
        return f"{f'record {entry}' if entry else 'a record'} is left out{others}: {reason}"
    return None


def _key(feed: DowntimeFeed) -> str:
    return hashlib.sha256(f"{feed.format} {feed.source}".encode()).hexdigest()[:16]


def _shown(feed: DowntimeFeed) -> str:
    """Anyone may see this, so a URL loses its password and its query."""
    if not isinstance(feed.source, str):
        return str(feed.source)
    url = urlsplit(feed.source)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
