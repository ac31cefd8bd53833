"""A site that answers nobody holds no poll's child, and is heard as soon as it is back."""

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


def beat(address):
    return heartbeat(Target(None, None, address))


def connected_to(schedd, service):
    """The ids of the service's processes that have a connection to the schedd."""
    found = set()
    main = psutil.Process(service.pid)
    for process in (main, *main.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if any(each.raddr and f":{each.raddr.port}?" in schedd.sinful() for each in process.net_connections()):
                found.add(process.pid)
    return found


def test_a_frozen_site_holds_one_ping_and_its_return_needs_no_ping_to_fall_due(box, access, site):
    seed(box, access, site)
    service = watch(box, access, {"timeout": "10m"}, ping=NO_PINGS).start()
    polls(service, site)

    site.freeze()
    wait_for(lambda: service.pid in connected_to(site, service), "a call to hang, and a heartbeat")
    hanging = connected_to(site, service) - {service.pid}
    wait_for(lambda: len(now := connected_to(site, service)) == 2 and now.isdisjoint(hanging), "a ping in its place")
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


def test_a_heartbeat_is_answered_by_the_schedd_itself_and_not_by_its_shared_port(box):
    schedd = box.factory("ap")

    async def heartbeats():
        assert await beat(schedd.sinful())
        schedd.freeze()
        waiting = asyncio.create_task(beat(schedd.sinful()))
        await asyncio.to_thread(schedd.run, "condor_status", "-schedd")  # The shared port still serves others.
        await asyncio.wait([waiting], timeout=0.5)
        assert not waiting.done()
        schedd.thaw()
        assert await waiting
        assert not await beat(f"<127.0.0.1:{box.port()}>")

    asyncio.run(asyncio.wait_for(heartbeats(), 60))


@pytest.mark.parametrize("address", ["", "<nonsense>", "<127.0.0.1>", "<127.0.0.1:99999>", "<[::1>", "<127.0.0.1:0>"])
def test_an_address_that_makes_no_sense_gets_no_heartbeat(address):
    assert not asyncio.run(beat(address))
