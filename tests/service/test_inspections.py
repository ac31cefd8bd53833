"""Many owners' reads at a distant site, and the children that make them."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from gridmanager.core.failures import Cause, Failure
from gridmanager.core.plans.facts import Action, Result
from gridmanager.core.policy import SystemPolicy
from gridmanager.drivers.interface import Effort
from gridmanager.drivers.requests import Act, Report
from gridmanager.service.limiters import Limiters
from gridmanager.service.manage.inspections import APART_FOR, MOST_SHARING, TIMEOUT, Inspections
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Settings

POLL = Settings().poll


class Site:
    def __init__(self, key="ce", owner="ann"):
        self.key, self.submitters, self.answering = key, {}, True
        self.kind, self.settings = SimpleNamespace(probes=True, view_of=None), SimpleNamespace(poll=POLL)
        self.resource = SimpleNamespace(site=self, identity=SimpleNamespace(owner=owner), target=None)

    def reader(self):
        return self.resource


class Reads:
    """A call fails if it asks about the job `huge`."""

    def __init__(self):
        self.now, self.site, self.made = 0.0, Site(), []
        calls = SimpleNamespace(limiters=Limiters(), children=self)
        runtime = SimpleNamespace(clock=SimpleNamespace(now=lambda: self.now), tasks=Tasks(pytest.fail), calls=calls)
        self._inspections = Inspections(runtime)

    async def call(self, request, owner, limiter, timeout, reuse):
        self.made.append((request.tasks, timeout))
        if "huge" in request.tasks:
            return Failure(Cause.TIMED_OUT, "timed out")
        return Report(0.0, dict.fromkeys(request.tasks, Result()), Effort())

    def at_once(self, *batches):
        """Whether each got its answer."""

        async def ask(jobs):
            report = await self._inspections.ask(self.site, Act(None, Action.INSPECT, jobs, SystemPolicy(), None))
            return report is not None and set(jobs) <= report.results.keys()

        async def ask_all():
            return await asyncio.gather(*map(ask, batches))

        self.made.clear()
        return asyncio.run(ask_all())


def test_batches_that_wait_together_share_a_call_of_limited_size():
    reads, many = Reads(), [str(number) for number in range(MOST_SHARING)]
    assert reads.at_once(["a"], ["b", "c"], many) == [True] * 3
    assert reads.made == [(["a", "b", "c"], TIMEOUT), (many, TIMEOUT)]


def test_an_owner_whose_copies_cannot_be_read_costs_the_others_one_call():
    reads = Reads()
    assert reads.at_once(["a"], ["huge"]) == [False, False]
    assert reads.at_once(["a"], ["huge"], ["b"]) == [False] * 3
    assert reads.made == []  # Each owner's own child reads them.
    reads.now += APART_FOR + 1
    assert reads.at_once(["a"], ["b"]) == [True, True]
    assert len(reads.made) == 1


@pytest.mark.parametrize(
    ("sites", "owners", "children", "most"),
    [
        pytest.param(3, 1, 1, 3, id="a few sites"),
        pytest.param(10, 1, 4, 3, id="a small factory"),
        pytest.param(200, 1, 20, 10, id="a large one"),
        pytest.param(200, 2, 20, 10, id="of two owners"),
        pytest.param(640, 1, 32, 20, id="past the limit on children"),
    ],
)
def test_sites_are_spread_over_children_while_those_are_few(sites, owners, children, most):
    limiters = Limiters()
    loads = Counter(limiters.shared_child(Site(at, f"owner{at % owners}").resource).name for at in range(sites))
    assert (len(loads), max(loads.values())) == (children, most)
