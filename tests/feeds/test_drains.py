"""Drains by command and from feeds, through restarts. The feeds are read by real children, and no pool is needed."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace

import pytest

from gridmanager.core.downtimes import Drain
from gridmanager.drivers import parse_resource
from gridmanager.report.drain_file import DrainFile
from gridmanager.report.history import History
from gridmanager.service.announcer import Announcer
from gridmanager.service.api import protocol
from gridmanager.service.api.drains import Drains
from gridmanager.service.api.protocol import RefusalError
from gridmanager.service.calls import Calls
from gridmanager.service.clock import Clock
from gridmanager.service.quality.downtimes import Downtimes
from gridmanager.service.quality.feeds import Feeds
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies
from gridmanager.service.state.fleet import Fleet, SiteState
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import DowntimeFeed, Poll, Settings
from gridmanager.workers.children import Children
from tests.harness.feeds import HOUR, feed_server, topology, topology_record

EAST, WEST = "condor east.example.org east.example.org:9619", "arc west.example.org"
NOW = time.time()
OUTAGE = topology_record(1, "east.example.org", NOW - HOUR, NOW + HOUR)
NEXT_WEEK = topology_record(2, "east.example.org", NOW + 100 * HOUR, NOW + 101 * HOUR)
SEVERE = topology_record(3, "west.example.org", NOW - HOUR, NOW + HOUR, "Severe")
ELSEWHERE = topology_record(4, "north.example.org", NOW - HOUR, NOW + HOUR)


@pytest.fixture(scope="module")
def children():
    yield (made := Children([]))
    made.close()


@pytest.fixture
def start(tmp_path, children):
    """Starts the parts on one state folder. `start.feed` is their feed's server, and `start.events` what they say."""

    @asynccontextmanager
    async def running(sites=(EAST, WEST), with_feed=True, timeout=30):
        feed = DowntimeFeed("topology", server.url.replace("//", "//ann:secret@") + "?key=secret")
        settings, clock = Settings(downtime_feeds=(feed,) * with_feed, poll=Poll(timeout=timeout)), Clock()
        history, file, fleet = History(tmp_path, print), DrainFile(tmp_path, print), Fleet(known=True)
        for site in map(parse_resource, sites):
            fleet.sites[site.key] = SiteState(site, settings.for_site(site), clock, "ann")
        announcer, calls = Announcer(running.events.append, clock), Calls(children, lambda: settings)
        runtime = Runtime(clock, Tasks(print), None, lambda: settings, history, announcer, calls)
        feeds, wakings = Feeds(runtime, fleet, file, lambda: downtimes.refresh()), []
        drains = Drains(runtime, downtimes := Downtimes(runtime, fleet, file, lambda: wakings.append(1)), fleet)

        async def read(reply):
            server.reply = reply
            await feeds.read(feed)

        yield SimpleNamespace(
            fleet=fleet,
            read=read,
            wakings=wakings,
            listed=drains.listed,
            drained=lambda: [each for each in sites if any(applies(d, parse_resource(each)) for d in fleet.drains)],
            drain=lambda text, **options: drains.drain(protocol.Drain(text, True, **options), "root"),
            resume=lambda text="*", **options: drains.resume(protocol.Drain(text, False, **options), "root"),
        )
        assert await downtimes.save()
        await history.close()

    with feed_server() as server:
        running.feed, running.events = server, []
        running.said = lambda: [each.name for each in running.events]
        yield running


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.mark.parametrize(
    ("resource", "is_drained"),
    [
        ("condor CE.example.org cm.example.org", True),
        ("condor two@ce.example.org cm.example.org", True),
        ("condor alias.example.org ce.example.org:9619", True),
        ("arc https://ce.example.org:8443/arex", True),
        ("condor ce.example.org.uk cm", False),
        ("condor ce.example.org@other.example.org cm", False),
        ("arc ice.example.org", False),
        ("condor other cm1,ce.example.org", False),
    ],
)
def test_a_feed_names_a_host(resource, is_drained):
    assert applies(Drain("ce.example.org", feed="gocdb"), parse_resource(resource)) is is_drained
    assert not applies(Drain("*", feed="gocdb"), parse_resource(resource))


@in_a_loop
async def test_an_outage_drains_and_the_rest_is_shown(start):
    async with start() as service:
        await service.read(topology(OUTAGE, OUTAGE, NEXT_WEEK, SEVERE, ELSEWHERE))
        assert service.drained() == [EAST]
        assert [(row["feed_id"], row["active"], row["drains"], row["sites"]) for row in service.listed()] == [
            ("1", True, True, [EAST]),
            ("4", True, True, []),
            ("3", False, False, [WEST]),
            ("2", False, True, [EAST]),
        ]
        assert [len(site.notices) for site in service.fleet.real_sites()] == [0, 1]
        await service.read(topology(NEXT_WEEK))
        assert service.drained() == []
    assert [(each.name, each.fields["resource"]) for each in start.events] == [
        ("resource_drained", EAST),
        ("resource_resumed", EAST),
    ]


@in_a_loop
async def test_the_jobs_are_planned_again_only_for_an_outage_at_one_of_our_sites(start):
    async with start() as service:
        for records, wakings in (([ELSEWHERE], 0), ([], 0), ([OUTAGE], 1), ([OUTAGE, ELSEWHERE], 1), ([ELSEWHERE], 2)):
            await service.read(topology(*records))
            assert len(service.wakings) == wakings


@in_a_loop
async def test_a_failing_feed_lifts_nothing_and_is_reported_once_through_restarts(start, tmp_path):
    async with start() as service:
        await service.read(topology(OUTAGE))
        for reply in ((503, {}, []), topology()[:-3]):
            await service.read(reply)
    async with start() as service:
        assert service.drained() == [EAST]
        await service.read(b"<html>Back soon</html>")
        await service.read(topology(topology_record(1, "east.example.org", NOW, "tomorrow")))
        assert service.drained() == [EAST]
        assert "record 1 is left out" in next(iter(service.fleet.feeds.values())).problem
        await service.read(topology(OUTAGE))
    assert start.said() == ["resource_drained", "feed_failed", "feed_recovered"]
    assert "secret" not in str(start.events) + (tmp_path / "drains.json").read_text()
    (tmp_path / "history.db").unlink()
    async with start() as service:
        assert service.drained() == [EAST]
    async with start(with_feed=False) as service:
        assert service.listed() == []


@in_a_loop
async def test_a_feed_that_trickles_meets_its_deadline(start, monkeypatch):
    monkeypatch.setattr("gridmanager.service.quality.feeds.SHORTEST_DEADLINE", 0)
    done = threading.Event()
    async with start(timeout=0.5) as service:
        await service.read((200, {}, iter(lambda: b"" if done.wait(0.05) else b" ", b"")))
    done.set()
    assert [each.fields["reason"] for each in start.events] == ["timed out after 0.5 s"]


@in_a_loop
async def test_an_override_is_for_one_entry_and_outlasts_its_changes_and_a_restart(start):
    async with start() as service:
        await service.read(topology(OUTAGE, NEXT_WEEK))
        service.drain("*")
        assert [(row["resource"], row["drained"]) for row in service.resume("*")] == [(EAST, True), (WEST, False)]
        for changed in (True, False):  # The second must not take next week's.
            (row,) = service.resume("east.example.org", reason="it works")
            assert (row["drained"], row["changed"]) == (False, changed)
        await service.read(topology())
    async with start() as service:
        await service.read(topology(topology_record(1, "east.example.org", NOW - HOUR, NOW + 9 * HOUR), NEXT_WEEK))
        assert service.drained() == []
        assert [row["overridden"] for row in service.listed()] == ["by root: it works", None]
        service.resume(id=service.listed()[1]["id"])
        assert [row["drains"] for row in service.listed()] == [False, False]
        await service.read(topology(topology_record(5, "east.example.org", NOW - HOUR, NOW + HOUR)))
        assert service.drained() == [EAST]


@in_a_loop
async def test_an_id_ends_one_drain_and_outlives_a_restart(start):
    async with start() as service:
        (present,) = service.drain("east.example.org")
        (coming,) = service.drain("east.example.org", start=NOW + HOUR)
        (wide,) = service.drain("e*")
    async with start() as service:
        assert [row["id"] for row in service.listed()] == [present["id"], wide["id"], coming["id"]]
        assert not service.resume(id=coming["id"])[0]["drained"]
        assert service.resume(id=present["id"])[0]["match"] == "e*"
        with pytest.raises(RefusalError, match=f"resume --id {wide['id']}"):
            service.resume("east.example.org")
        with pytest.raises(RefusalError, match="no downtime has the id"):
            service.resume(id=present["id"])
        assert [row["id"] for row in service.listed()] == [wide["id"]]


@in_a_loop
async def test_a_drain_may_have_begun_already(start):
    async with start() as service:
        service.drain(WEST)
        assert [service.drain(WEST, start=at)[0]["changed"] for at in (86400, 86400, None)] == [True, False, False]
        assert [(row["start"], row["active"]) for row in service.listed()] == [("1970-01-02T00:00:00.000Z", True)]
        with pytest.raises(RefusalError, match="--until must be later"):
            service.drain(EAST, start=1, until=2)


@pytest.mark.parametrize("name", ["east.example.org", "east*", EAST])
@in_a_loop
async def test_a_site_is_drained_before_it_has_jobs(start, name):
    async with start(sites=[WEST]) as service:
        assert [row["matched"] for row in service.drain(name)] == [False]
        for slip, complaint in (("typo", "typo"), ("condor east.example.org", "is not of the form")):
            with pytest.raises(RefusalError, match=complaint):
                service.drain(slip)
    async with start() as service:
        assert service.drained() == [EAST]
        service.resume("east*" if "*" in name else "east.example.org")
        assert service.listed() == []
