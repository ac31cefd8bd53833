"""A command that comes before the first check for a second manager has ended."""

import pytest

from benchmarks.simulation.plan import make_plan
from benchmarks.simulation.run import run
from benchmarks.simulation.service import Service
from gridmanager.service.api import protocol
from gridmanager.service.api.commands import Caller


def test_a_command_just_after_the_start_waits_for_the_check(monkeypatch):
    start, refusals = Service._start, []

    async def start_and_move(self):
        await start(self)
        with pytest.raises(protocol.RefusalError) as refusal:
            await self._commands.move(protocol.Move(to="condor a b", jobs=["999.0"]), Caller(0))
        refusals.append(str(refusal.value))

    monkeypatch.setattr(Service, "_start", start_and_move)
    run(1, make_plan(1, 1)._replace(faults=[], mischief=[]))
    assert refusals == ["job 999.0 is not among our jobs in the local queue"]
