"""How a shared step that fails finds the job at fault, and serves the rest."""

import asyncio
from types import SimpleNamespace

import classad2
import pytest

from gridmanager.access_point import screening
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.queue_writer import Round
from gridmanager.access_point.requests import JobPlan, LocalRead, QueueRead, Write, Written
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import EXTERNAL, LocalJob, Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.changes import Enter
from gridmanager.service import isolation
from gridmanager.service.announcer import Announcer
from gridmanager.service.clock import Clock
from gridmanager.service.isolation import Isolation, narrow
from gridmanager.service.listeners import Listener
from gridmanager.service.manage.planner import Planner
from gridmanager.service.manage.write_rounds import Writer
from gridmanager.service.state.current import LocalState
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.state.registry import Registry
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Settings
from tests.plans.test_writer import Queue

CRASH, DOWN = Failure(Cause.CRASHED, "it crashed"), Failure(Cause.REFUSED, "connection refused")


def local(job, owner="ann", **fields):
    return LocalJob(job, f"ap#{job}#1", owner, Status.IDLE, "condor site pool", **fields)


class Service:
    """Just enough of one, with three jobs of each of two owners. `fault` is awaited in each round of the writer."""

    def __init__(self, fault=None):
        self.events, self.fleet, self.fault, self.is_up = [], Fleet(), fault, True
        announcer = Announcer(self.events.append, Clock())
        self.runtime = SimpleNamespace(
            clock=Clock(),
            tasks=Tasks(announcer.report_bug),
            settings=Settings,
            store=Unsaved(),
            announcer=announcer,
            calls=SimpleNamespace(children=self, local_timeout=60),
        )
        self.isolation = Isolation(self.runtime, self.fleet, lambda: None)
        self.registry = Registry(self.runtime, self.fleet, Listener())
        self.owners = [[local(f"{n}.{proc}", owner) for proc in range(3)] for n, owner in ((1, "ann"), (2, "bob"))]
        self.read(*self.owners[0], *self.owners[1])

    def read(self, *jobs):
        self.registry.take(QueueRead.of(self.runtime.clock.now(), jobs, [job.id for job in jobs]))

    def named(self, event):
        return [each.fields.get("job") for each in self.events if each.name == event]

    async def call(self, request, *_):
        if not isinstance(request, Write):
            return LocalRead(0, [], []) if self.is_up else DOWN
        jobs = {plan.local.id: plan.local for plan in request.plans}
        return await self.fault(self, jobs) or Written(0, jobs, set(jobs), {}, {}, {}, 0)


@pytest.mark.parametrize(
    ("bad", "found", "most_tries"),
    [([], 0, 4), ([4321], 1, 28), ([0, 2500, 4999], 3, 80), (range(5000), 5000, 140)],
    ids=["it passes", "one job", "a few", "all"],
)
def test_narrowing(bad, found, most_tries):
    bad, served, tries = set(map(str, bad)), [], []

    async def attempt(jobs):
        tries.append(jobs)
        return served.extend(jobs) if bad.isdisjoint(jobs) else CRASH

    failing = [job for jobs, _ in asyncio.run(narrow([[str(n)] for n in range(5000)], attempt)) for job in jobs]
    assert bad <= set(failing) and len(failing) == found
    assert sorted(served + failing) == sorted(map(str, range(5000)))
    assert len(tries) <= most_tries


async def crashes(service, jobs):
    return CRASH if "1.1" in jobs else None


async def hangs(service, jobs):
    if "1.1" in jobs:
        await asyncio.Future()


async def raises(service, jobs):
    assert "1.1" not in jobs


async def always_crashes(service, jobs):
    return CRASH


async def takes_the_schedd_down(service, jobs):
    service.is_up = service.is_up and jobs.keys() != {"1.1"}
    return await crashes(service, jobs)


@pytest.mark.parametrize(
    ("fault", "made", "set_aside"),
    [
        (crashes, [2, 3], ["1.1"]),
        (hangs, [2, 3], ["1.1"]),
        (raises, [2, 3], ["1.1"]),
        (always_crashes, [None, None], []),
        (takes_the_schedd_down, [None, 3], []),
    ],
)
def test_a_round_of_the_writer(monkeypatch, fault, made, set_aside):
    monkeypatch.setattr(isolation, "PATIENCE", 0.02)

    async def main():
        service = Service(fault)
        writer = Writer(service.runtime, service.fleet, service.isolation, LocalState(0), lambda: True)
        replies = await asyncio.gather(*(writer.write([JobPlan(job, []) for job in jobs]) for jobs in service.owners))
        counts = [
            None if isinstance(reply, Failure) else sum(job.id in reply.made for job in jobs)
            for jobs, reply in zip(service.owners, replies, strict=True)
        ]
        assert (counts, list(service.fleet.set_aside), service.named("job_set_aside")) == (made, set_aside, set_aside)

    asyncio.run(asyncio.wait_for(main(), 30))


def test_jobs_that_a_failed_round_has_started_can_still_be_read_for_their_logs():
    queue = Queue(3)
    for ad in queue.ads.values():
        ad["UserLog"] = "/log"

    async def call(request, *_):
        if not isinstance(request, Write):
            return LocalRead(0, [], [])
        written = Round(queue, request).write()
        return CRASH if "1.1" in written.ads else written

    async def main():
        service = Service()
        service.call = call
        writer = Writer(service.runtime, service.fleet, service.isolation, LocalState(0), lambda: True)
        plans = [JobPlan(local_job(ad), [Enter(Status.RUNNING)], logs=True) for ad in queue.ads.values()]
        assert not (await writer.write(plans)).made  # So they keep their notes, and their logs are searched.
        written = await writer.write([JobPlan(local_job(ad), [], logs=True) for ad in queue.ads.values()])
        assert (set(written.ads), list(service.fleet.set_aside)) == ({"1.0", "1.2"}, ["1.1"])

    asyncio.run(asyncio.wait_for(main(), 30))


def test_a_bug_in_planning_one_job_drops_no_other():
    def motive(job, step):
        raise ValueError

    async def main():
        service = Service()
        service.read(local("1.1", alternatives="condor other pool"))
        planner = Planner(
            service.runtime,
            service.fleet,
            service.isolation,
            SimpleNamespace(motive=motive),
            lambda: True,
            lambda resource: None,
        )
        planner.only_owner = None
        for _ in range(2):
            planner.reconsider(service.fleet.jobs.values())
            await asyncio.sleep(0)
        steps = {name: job.queued and job.queued.step for name, job in service.fleet.jobs.items()}
        assert steps == {**dict.fromkeys(service.fleet.jobs, Step.ADOPT), "1.1": None}
        assert (service.named("job_set_aside"), service.named("internal_error")) == (["1.1"], [None])

    asyncio.run(main())


def test_a_site_that_stays_silent_costs_a_look_at_its_jobs_only_when_something_changes():
    service, looks = Service(), []
    planner = Planner(service.runtime, service.fleet, service.isolation, None, lambda: True, lambda resource: None)
    planner.reconsider = lambda jobs: looks.append(len(list(jobs)))
    resource = service.fleet.jobs["1.0"].resource
    for seconds in (0, 0, resource.site.settings.poll.stale_after + 1, 0):
        resource.site.made_at -= seconds
        planner.sweep(resource)
    assert looks == [3, 0, 3, 0]


@pytest.mark.parametrize("job", ["1.0", "3.0"], ids=["known before", "never read"])
def test_a_job_that_cannot_be_read_is_neither_gone_nor_anothers_afterwards(job):
    service = Service()
    at_its_site = local(job, grid_job_id="condor site pool 7.0", managed=EXTERNAL)
    if job in service.fleet.jobs:
        service.read(at_its_site)
    service.read(LocalJob(job, f"#{job}", "ann", Status.IDLE, "", forged=True, unread=True))
    assert service.fleet.jobs[job].remote_id == ("7.0" if job == "1.0" else None)
    service.read(at_its_site)
    assert (service.fleet.jobs[job].local, service.fleet.jobs[job].foreign) == (at_its_site, False)
    assert not service.named("job_left") + service.named("job_invalid")


DOUBLED = "; ".join(f"a{each} = strcat(a{each + 1}, a{each + 1})" for each in range(10))
SLOW = "ExitCode = 1 + 2"


@pytest.mark.parametrize(
    ("attributes", "reasons"),
    [
        ('GridAlternatives = strcat("condor ", "a b")', [None, None]),
        (f'Iwd = "{"x" * 40_000}"', ["Iwd is too long"] * 2),
        (f'GridAlternatives = a0; {DOUBLED}; a10 = "{"x" * 100}"', ["its attributes evaluate to more"] * 2),
        (SLOW, ["its owner's expressions take too long"] * 2),
    ],
    ids=["an expression", "a long text", "a long value", "slow"],
)
def test_what_a_read_refuses(monkeypatch, attributes, reasons):
    times = iter([0, 0.6 if attributes == SLOW else 0])
    monkeypatch.setattr(screening, "time", SimpleNamespace(thread_time=lambda: next(times, 0)))
    screen = screening.Screen(None)
    for proc, reason in enumerate(reasons):
        job = screen.job(classad2.ClassAd(f'[ClusterId = 1; ProcId = {proc}; Owner = "ann"; {attributes}]'))
        assert screen.refused[f"1.{proc}"].startswith(reason) if reason else job
    assert screen.job(classad2.ClassAd('[ClusterId = 2; ProcId = 0; Owner = "bob"; ExitCode = 1 + 1]')).exit_code == 2


@pytest.mark.parametrize(
    ("expression", "is_plain"),
    [
        *((each, True) for each in (r'"a\"b\\"', r'"caf\351"', "20 * 60", "-1.5", "true", "undefined")),
        *((each, False) for each in ("Big", "E", "true1", "truetrue", "'a b'", 'eval("1")', "[a = 1]", "{1}")),
        (r'"\" " + Big + " "', False),
        (f'"{"x" * 6000}"', False),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_is_safe_to_read_of_a_job_that_is_set_aside(expression, is_plain):
    ad = classad2.ClassAd(f'[A = "a"; B = {expression}; C = "c"]')
    assert classad2.ExprTree(screening.are_plain(["A", "B", "C", "Absent"])).eval(ad) is is_plain
