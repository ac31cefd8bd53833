"""A queue that takes several pages: the real reader and `LocalQueue`, over a schedd in memory."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import classad2
import pytest

from gridmanager.access_point import reader, screening
from gridmanager.access_point.requests import Describe, LocalSchedd, Page
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.jobs import Status
from gridmanager.service.announcer import Announcer
from gridmanager.service.clock import Clock
from gridmanager.service.listeners import Listener
from gridmanager.service.observe.local_queue import LocalQueue
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.state.registry import Registry
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Limits, Local, Settings

JOBS, PAGES = 18, 4


class World:
    """`before_page` is called with each page's number, and may return a failure."""

    maps_users = False

    def __init__(self, log):
        self.ads, self.log, self.events, self.fleet = {}, log, [], Fleet()
        self.settings, self.before_page = Settings(), lambda number: None
        self.compact()
        for proc in range(JOBS):
            self.put(f"1.{proc}")
        announcer = Announcer(self.events.append, Clock())
        runtime = SimpleNamespace(
            clock=Clock(),
            tasks=Tasks(announcer.report_bug),
            settings=lambda: self.settings,
            store=Unsaved(),
            announcer=announcer,
            calls=SimpleNamespace(children=self, local_timeout=60),
        )
        listener, self.told = Listener(), []
        listener.jobs_changed = self.told.extend
        self.local = LocalQueue(runtime, self.fleet, Registry(runtime, self.fleet, listener), Listener())

    def compact(self):
        self.log.write_text(f"107 {len(self.ads)}\n")

    def put(self, job, is_logged=True, **values):
        ids = dict(zip(("ClusterId", "ProcId"), map(int, job.split(".")), strict=True))
        usual = {"GlobalJobId": f"ap#{job}#1", "Owner": "ann", "JobUniverse": 9, "GridResource": "condor a b"}
        self.ads[job] = classad2.ClassAd(ids | usual | {"JobStatus": 1} | values)
        with self.log.open("a") as file:
            file.write(f"103 {job} JobStatus 1\n" * is_logged)

    def query(self, constraint, names=(), limit=-1):
        return [ad for ad in self.ads.values() if classad2.ExprTree(constraint).eval(ad) is True]

    def summary(self, constraint):
        return classad2.ClassAd({"Jobs": len(self.query(constraint))})

    def fetch(self, jobs, names=(), where="true"):
        return {job: self.ads[job] for job in jobs if job in self.ads}

    def answers(self):
        pass

    async def call(self, request, *_):
        if isinstance(request, Describe):
            return LocalSchedd("ap", "<ap>", str(self.log), None, 5, maps_users=False)
        return (request.page and self.before_page(request.page.number)) or reader.read(self, request)

    def read(self, **options):
        return asyncio.run(self.local.read(**options))

    def named(self, event):
        return [each.fields.get("job") for each in self.events if each.name == event]

    @property
    def statuses(self):
        return {name: job.local.status for name, job in self.fleet.jobs.items()}


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "PAGE", 5)
    return World(tmp_path / "job_queue.log")


@pytest.mark.parametrize(
    ("jobs", "fitting", "pages"),
    [(0, 40_000, 1), (100_000, 40_000, 7), (300_000, 40_000, 16), (1_000_000, 40_000, 16), (100_000, 1000, 51)],
    ids=["none", "pages of the usual size", "larger pages", "no more for a million", "large jobs"],
)
def test_the_number_of_walks(jobs, fitting, pages):
    assert screening.pages_for(jobs, fitting) == pages


def test_a_first_read_shows_its_progress_and_tells_of_no_job_until_it_has_all(world):
    seen = []
    world.before_page = lambda number: seen.append((world.local.state.progress, len(world.told)))
    assert world.read()
    assert sorted(job.local.id for job in world.told) == sorted(world.ads)
    assert seen == [((read, JOBS), 0) for read in (0, 0, 9, 9)]
    assert (world.statuses.keys(), world.local.state.progress, world.named("job_seen")) == (world.ads.keys(), None, [])


@pytest.mark.parametrize("why", ["routine", "compacted"])
def test_a_later_one_finds_what_the_log_did_not_show_and_new_jobs_meanwhile(world, why):
    def submit(number):
        known.append(sum(job.startswith("2.") for job in world.fleet.jobs))
        world.put(f"2.{number * PAGES + 2}")  # In the first page, which is past.

    world.read()
    del world.ads["1.3"]
    world.put("1.6", is_logged=False, JobStatus=5)
    world.before_page, known = submit, []
    if why == "compacted":
        world.compact()
        world.read()
    else:
        world.settings = Settings(local=Local(full_interval=0))
        for _ in range(PAGES):
            world.read(and_a_page=True)
    assert known[1:] == [1, 2, 3]
    assert (world.statuses["1.6"], world.named("job_left"), world.local.state.progress) == (Status.HELD, ["1.3"], None)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_page_that_fails_drops_no_job(world, is_first):
    assert is_first or world.read()
    before = world.statuses
    world.compact()
    world.before_page = lambda number: Failure(Cause.REFUSED, "refused") if number == 2 else None
    assert not world.read()
    assert world.statuses.items() >= before.items() and world.fleet.known is not is_first
    assert (world.local.state.health, world.local.state.progress) == (Health.DOWN, None)
    world.before_page = lambda number: None
    assert world.read() and world.statuses.keys() == world.ads.keys()


def test_past_the_limit_that_is_said_before_any_page_and_jobs_at_a_site_come_first(world):
    said, at_a_site = [], [f"1.{proc}" for proc in range(JOBS - 4, JOBS)]
    for job in at_a_site:
        world.put(job, GridJobId=f"condor a b {job}")
    world.settings = Settings(limits=Limits(jobs=8))
    world.before_page = lambda number: said.append(len(world.named("limit_reached")))
    world.read()
    assert said == [1] * 2 * PAGES
    assert len(world.statuses) == 8 and world.statuses.keys() >= set(at_a_site)


def test_past_the_limit_no_job_that_is_known_is_dropped(world):
    world.settings = Settings(limits=Limits(jobs=JOBS))
    world.read()
    known = world.statuses
    world.put("3.0")
    world.compact()
    world.read()
    assert (world.statuses, len(world.named("limit_reached"))) == (known, 1)


def test_past_the_limit_jobs_at_a_site_come_first_also_if_one_page_has_them_all(world):
    at_a_site = [f"1.{proc}" for proc in range(0, JOBS, PAGES)]
    for job in at_a_site:
        world.put(job, GridJobId=f"condor a b {job}")
    world.settings = Settings(limits=Limits(jobs=len(at_a_site)))
    world.read()
    assert world.statuses.keys() == set(at_a_site)


def test_an_edit_of_a_cluster_takes_no_full_read(world):
    world.read()
    world.before_page = lambda number: pytest.fail("a full read")
    world.put("1.6", is_logged=False, JobStatus=5)
    with world.log.open("a") as file:
        file.write("103 01.-1 JobStatus 5\n")
    assert world.read() and world.statuses["1.6"] is Status.HELD


def test_a_long_read_that_gets_on_is_not_overdue(world):
    due = []
    world.before_page = lambda number: due.append(world.local.rounds.due_at)
    world.read()
    assert due[-1] < world.local.rounds.due_at < due[0]


@pytest.mark.parametrize(
    ("clusters", "procs"),
    [(range(1, 101), 400), (range(1, 201), 1000), (range(16, 640_000, 16), 1), (range(5, 6), 40_000)],
    ids=["a factory's", "large clusters", "every sixteenth number", "one cluster"],
)
def test_pages_and_samples_are_even_whatever_the_ids(clusters, procs):
    jobs = [f"{cluster}.{proc}" for cluster in clusters for proc in range(procs)]
    assert max(Counter(Page.holding(job, 16) for job in jobs).values()) < 1.2 * len(jobs) / 16
    assert 25 < sum(not Page.holding(job, len(jobs) // screening.SAMPLE | 1).number for job in jobs) < 100


def test_past_the_limit_a_job_that_is_set_aside_comes_first_too_if_it_is_at_a_site(world):
    world.put("1.14", GridJobId="condor a b 1.14")
    world.local.isolation.set_aside("read it", {"1.14": "it is too large"})
    world.settings = Settings(limits=Limits(jobs=5))
    world.read()
    assert "1.14" in world.statuses


@pytest.mark.parametrize(("spare", "early"), [(1, {"2.2"}), (0, set())], ids=["with room", "at the limit"])
def test_a_job_that_comes_during_the_first_read_is_served_early_and_takes_no_other_jobs_place(world, spare, early):
    def submit(number):
        served.update(job.local.id for job in world.fleet.early)
        if number == 1:
            world.put("2.2")  # In the first page, which is past.

    world.settings, world.before_page, served = Settings(limits=Limits(jobs=JOBS + spare)), submit, set()
    world.read()
    assert (served, world.fleet.early) == (early, set())
    assert world.statuses.keys() == {f"1.{proc}" for proc in range(JOBS)} | early
