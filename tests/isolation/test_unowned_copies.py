"""A copy that never ran and whose job is gone is removed by trying credentials, of which a neighbour has many."""

import asyncio
from types import SimpleNamespace

from gridmanager.core.credentials import Identity
from gridmanager.core.health import Health
from gridmanager.core.jobs import RemoteAd, Status
from gridmanager.drivers import parse_resource
from gridmanager.service.announcer import Announcer
from gridmanager.service.clock import Clock
from gridmanager.service.observe.orphans import MOST_TRIED, OrphanWatch
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import Condition, Fleet, Resource, SiteState
from gridmanager.settings.schema import Settings


def tries_after_each_poll(right, polls):
    async def discard(resource, copies, reason):
        tries[-1].append(resource.identity.token)
        return list(copies) if resource.identity.token == right else []

    async def confirm(ads):
        return [RemoteAd("7.0", Status.REMOVED, "ap#1.0#7", never_started=True, kept=True)]

    name, clock, tries = parse_resource("condor ce pool"), Clock(), []
    site = SiteState(name, Settings().for_site(name), clock, "ann")
    for identity in (*(Identity("ann", token=f"ann{number}") for number in range(30)), Identity("bob", token="bob")):
        resource = site.resources[identity] = Resource(site, identity, submitters={"ap"})
        resource.condition = Condition(Health.UP, None, 0)
    runtime = SimpleNamespace(calls=None, store=Unsaved(), announcer=Announcer(lambda _: None, clock), clock=clock)
    watch = OrphanWatch(runtime, site, Fleet(), None, SimpleNamespace(may_remove=True, discard=discard))
    watch.confirm = confirm
    for _ in range(polls):
        tries.append([])
        asyncio.run(watch.examine())
    return tries


def test_the_other_owner_has_the_second_turn():
    assert tries_after_each_poll("bob", 1) == [["ann0", "bob"]]


def test_a_poll_is_followed_by_few_tries_and_in_time_by_all():
    tries = tries_after_each_poll(None, 15)
    assert {len(each) for each in tries} == {MOST_TRIED + 1}
    assert len(set().union(*tries)) == 31
