"""What is recorded of attempts that go wrong, with a real history and stand-ins for the children."""

import asyncio
import time
from types import SimpleNamespace

from gridmanager.core.causes import Remains
from gridmanager.core.credentials import Identity
from gridmanager.core.jobs import LocalJob, RemoteAd, Status
from gridmanager.core.outcomes import Evidence, Outcome, Sighting
from gridmanager.core.totals import Scope
from gridmanager.drivers import parse_resource
from gridmanager.report import stored_failures
from gridmanager.report.history import History
from gridmanager.service.clock import Clock
from gridmanager.service.quality import causes as module
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Settings

SITE = parse_resource("condor ce pool")


class World:
    """A job's stderr says its own file name. Files under /hung hang, and a call for the owner `stuck` never returns."""

    def __init__(self, folder):
        self.bugs, self.read, settings, clock = [], [], Settings(), Clock()
        self.tasks, self.history = Tasks(self.bugs.append), History(folder, self.bugs.append)
        calls = SimpleNamespace(children=SimpleNamespace(call=self._call))
        runtime = SimpleNamespace(clock=clock, tasks=self.tasks, settings=lambda: settings, calls=calls)
        self.causes = module.Causes(runtime, self.history)
        self.site = SiteState(SITE, settings.for_site(SITE), clock, "ann")
        self.resource, self._jobs = Resource(self.site, Identity("ann")), 0

    async def _call(self, request, owner, *_, **__):
        if owner == "stuck":
            await asyncio.Event().wait()
        found = []
        for file in request.files:
            self.read.append(file.path)
            if file.path.startswith("/hung/"):
                break
            found.append(Remains(line=file.path.rpartition("/")[2]))
        return found

    def note(self, outcome, owner="ann", stderr=None, ad=None):
        self._jobs += 1
        local = LocalJob(f"{self._jobs}.0", "", owner, Status.COMPLETED, str(SITE), stderr=stderr)
        self.causes.note(outcome, Sighting(local, ad), Scope(str(SITE), owner), self.resource, None, None)

    def fail(self, owner, stderr, count=1):
        for _ in range(count):
            self.note(Outcome(time.time(), "failed", Evidence.FAILED, "exit code 1"), owner, stderr)

    async def counts(self, account=None):
        wanted = stored_failures.Wanted(account, 0, time.time())
        rows = await self.history.read(lambda file: stored_failures.by_cause(file, wanted))
        return {row["cause"]: row["count"] for row in rows}


def run(folder, scenario):
    async def main():
        world = World(folder)
        try:
            async with asyncio.timeout(120):
                await scenario(world)
        finally:
            await world.tasks.stop()
            await world.history.close()
        assert world.bugs == []

    asyncio.run(main())


def test_files_that_hang_cost_only_their_own_causes(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "AFTER_A_HANG", 0.001)

    async def scenario(world):
        world.fail("stuck", "/home/never read", 2000)
        world.fail("ann", "/hung/never read", 300)
        world.fail("ann", "/home/no space", 150)
        while "no space" not in (counts := await world.counts("ann")) or counts["no space"] < 150:
            await asyncio.sleep(0.01)
        assert await world.counts() == {"exit code 1": 2300, "no space": 150}
        assert world.read.count("/hung/never read") == 1

    run(tmp_path, scenario)


def test_a_short_success_counts_only_once_its_site_is_a_black_hole(tmp_path):
    async def scenario(world):
        for seconds in (1, 2, 200):
            outcome = Outcome(time.time(), "succeeded", Evidence.SUCCEEDED, seconds=seconds, exited=True)
            world.note(outcome, stderr="/home/no work")
        await world.causes.catch_up(None)
        assert (await world.counts(), world.read) == ({}, [])
        world.site.standing.too_short = 10
        await world.causes.catch_up(None)
        assert await world.counts() == {"no work": 2}

    run(tmp_path, scenario)


def test_short_runs_elsewhere_leave_a_black_hole_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_SHORT_IN_ALL", 100)

    async def scenario(world):
        outcome, hole = Outcome(time.time(), "succeeded", Evidence.SUCCEEDED, seconds=1, exited=True), world.resource
        world.resource = Resource(SiteState(SITE, world.site.settings, Clock(), "bob"), Identity("bob"))
        for _ in range(200):
            world.note(outcome, "bob", "/home/no work")
        world.resource = hole
        for _ in range(200):
            world.note(outcome, stderr="/home/no space")
        world.site.standing.too_short = 10
        await world.causes.catch_up(None)
        assert await world.counts() == {"no space": module.FEWEST_SHORT}

    run(tmp_path, scenario)


def test_the_owner_who_has_the_most_loses_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_failures, "MOST_ROWS", 100)

    async def scenario(world):
        world.fail("ann", "/dev/null", 10)
        world.fail("bob", "/dev/null", 990)
        assert [await world.counts(each) for each in ("ann", "bob")] == [{"exit code 1": 10}, {"exit code 1": 90}]

    run(tmp_path, scenario)


def test_a_sites_hold_reason_is_blanked_too(tmp_path):
    async def scenario(world):
        ad = RemoteAd("7.0", Status.HELD, hold=(13, 0), hold_reason="slot1@wn3: GET https://u:hunter@se/x failed")
        world.note(Outcome(time.time(), "held", Evidence.HELD, "cut"), ad=ad)
        stored = await world.history.read(lambda file: file.execute("SELECT node, text FROM failures").fetchall())
        assert stored == [("wn3", "slot1@wn3: GET https://u:[blanked]@se/x failed")]

    run(tmp_path, scenario)
