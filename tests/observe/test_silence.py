"""A site that answers nobody holds none of our children, and is heard as soon as it stirs."""

import asyncio
import contextlib

import psutil
import pytest

from gridmanager.drivers.condor.heartbeat import heartbeat
from gridmanager.drivers.interface import Target
from gridmanager_sandbox import wait_for
from tests.harness.seeding import seed
from tests.harness.services import alarms, polls, watch

NO_PINGS = {"interval": "1h", "max_interval": "1h"}


def knock(address):
    return heartbeat(Target(None, None, address))


def connected_to(schedd, service):
    """Which of the service's processes have a connection to the schedd."""
    found = set()
    main = psutil.Process(service.pid)
    for process in (main, *main.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if any(each.raddr and f":{each.raddr.port}?" in schedd.sinful() for each in process.net_connections()):
                found.add("main" if process == main else "child")
    return found


def test_a_frozen_site_holds_no_child_and_its_return_needs_no_ping_to_fall_due(box, access, site):
    seed(box, access, site)
    service = watch(box, access, {"timeout": "10m"}, ping=NO_PINGS).start()
    polls(service, site)

    site.freeze()
    wait_for(lambda: connected_to(site, service) == {"main", "child"}, "a poll to hang, and a knock")
    wait_for(lambda: connected_to(site, service) == {"main"}, "the poll's child to be ended")
    site.thaw()
    polls(service, site, 1)
    service.reload({"poll": {"timeout": "2s"}})
    site.freeze()
    assert service.wait_event("resource_down")["cause"] == "timed_out"

    service.reload({"poll": {"timeout": "30s"}})
    site.thaw()
    service.wait_event("resource_up")
    polls(service, site, 1)
    assert alarms(service) == [("resource_down", site.name)]


def test_a_knock_is_answered_by_the_schedd_itself_and_not_by_its_shared_port(box):
    schedd = box.factory("ap")

    async def knocks():
        assert await knock(schedd.sinful())
        schedd.freeze()
        waiting = asyncio.create_task(knock(schedd.sinful()))
        await asyncio.to_thread(schedd.run, "condor_status", "-schedd")  # The shared port still serves others.
        await asyncio.wait([waiting], timeout=0.5)
        assert not waiting.done()
        schedd.thaw()
        assert await waiting
        assert not await knock(f"<127.0.0.1:{box.port()}>")

    asyncio.run(asyncio.wait_for(knocks(), 60))


@pytest.mark.parametrize("address", ["", "<nonsense>", "<127.0.0.1>", "<127.0.0.1:99999>", "<[::1>", "<127.0.0.1:0>"])
def test_an_address_that_makes_no_sense_is_not_knocked_at(address):
    assert not asyncio.run(knock(address))
