"""What is counted of a job that stock has completed, with a real history and a stand-in for its site."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from gridmanager.core.credentials import Identity
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import Ending, LocalJob, Status
from gridmanager.core.outcomes import Account, Usage
from gridmanager.drivers import parse_resource
from gridmanager.report.history import History
from gridmanager.service.announcer import Announcer
from gridmanager.service.clock import Clock
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.quality.misreports import END_UNKNOWN, PATIENCE
from gridmanager.service.state.current import Mode
from gridmanager.service.state.fleet import Fleet, Resource, SiteState
from gridmanager.settings.schema import Settings

SITE = parse_resource("batch slurm")
JOB = LocalJob("1.0", "ap#1.0#7", "ann", Status.COMPLETED, str(SITE), "batch slurm box slurm/20260101/17", exit_code=0)
DOWN, CANNOT_SAY = Failure(Cause.REFUSED, "it is down"), [Ending("17", None, None)]
RUNS = [Ending("17", None, Status.RUNNING)]


def exited(code, global_id=None):
    return [Ending("17", global_id, Status.COMPLETED, code, seconds=500)]


def cut_short(reason):
    return [Ending("17", None, Status.REMOVED, remove_reason=reason, seconds=500)]


class Service:
    """One run of it. `outcomes` are those that the metrics are told of."""

    def __init__(self, folder, events, outcomes, managing=False):
        self.ahead, self.spawned, self.history = 0, [], History(folder, events.append)
        clock, fleet = Clock(lambda: time.monotonic() + self.ahead, time.time), Fleet(known=True)
        self.site = fleet.sites[SITE.key] = SiteState(SITE, Settings().for_site(SITE), clock, "ann")
        resource = self.site.resources[Identity("ann")] = Resource(self.site, Identity("ann"))
        runtime = SimpleNamespace(
            clock=clock,
            settings=Settings,
            announcer=Announcer(events.append, clock),
            tasks=SimpleNamespace(spawn=self.spawned.append),
            calls=SimpleNamespace(ask=self._ask, limiters=SimpleNamespace(chores=None)),
        )
        registry = SimpleNamespace(resource=lambda *_: resource, group=lambda *_: None)
        ignoring = SimpleNamespace(**dict.fromkeys(("note", "note_submission", "save", "recall"), lambda *_: None))
        listener = SimpleNamespace(outcome_counted=lambda site, outcome: outcomes.append(outcome))
        self.ledger = Ledger(runtime, fleet, registry, None, Mode(managing), ignoring, ignoring, self.history, listener)
        self.ledger.jobs_changed([])

    async def _ask(self, *_):
        return self._answer

    async def reads_history(self):
        await self.ledger._settle([Account(JOB, Usage(wall=100, started=int(time.time()) - 100), None)])

    async def is_told(self, answer):
        self._answer = answer
        self.ledger.misreports.site_polled(self.site, None)
        while self.spawned:
            await self.spawned.pop()


LIVES = {
    "a success": ([exited(0)], ("succeeded", "SUCCEEDED", None, 100), 0),
    "cancelled": ([cut_short("it was cancelled")], ("failed", "FAILED", "Slurm job failed: it was cancelled", 500), 1),
    "its time was up": ([cut_short("time limit")], ("failed", "RAN", "Slurm job failed: time limit", 500), 1),
    "another exit code, told late": ([DOWN, CANNOT_SAY, exited(3)], ("failed", "FAILED", "exit code 3", 500), 1),
    "it ran on, and succeeded": ([RUNS, DOWN, RUNS, exited(0)], ("succeeded", "SUCCEEDED", None, 500), 1),
    "it ran on, and was forgotten": ([RUNS, []], ("failed", "FAILED", f"Slurm job failed: {END_UNKNOWN}", 100), 1),
    "forgotten": ([[]], ("succeeded", "SUCCEEDED", None, 100), 0),
    "another job has its id": ([exited(3, "ap#2.0#7")], ("succeeded", "SUCCEEDED", None, 100), 0),
}


def counted(outcomes):
    return [(each.count, each.evidence.name, each.reason, each.core_seconds) for each in outcomes if each.evidence]


@pytest.mark.parametrize(("answers", "expected", "warnings"), LIVES.values(), ids=LIVES)
def test_its_real_end_counts_once_across_restarts_and_a_takeover(tmp_path, answers, expected, warnings):
    events, outcomes = [], []

    async def main():
        for number, answer in enumerate([DOWN, *answers, exited(9)]):
            service = Service(tmp_path, events, outcomes, managing=number > 1)
            await service.reads_history()
            await service.is_told(answer)
            await service.history.close()

    asyncio.run(main())
    assert (counted(outcomes), [each.name for each in events]) == ([expected], ["job_misreported"] * warnings)
    assert [each.count for each in outcomes].count("submitted") == 1


def test_a_site_that_can_never_say_is_not_waited_for_for_ever(tmp_path):
    async def main():
        service = Service(tmp_path, [], outcomes := [])
        await service.reads_history()
        await service.is_told(CANNOT_SAY)
        assert outcomes == []
        service.ahead = PATIENCE
        await service.is_told(CANNOT_SAY)
        assert counted(outcomes) == [("succeeded", "SUCCEEDED", None, 100)]
        await service.history.close()

    asyncio.run(main())
