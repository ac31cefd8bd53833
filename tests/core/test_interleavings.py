"""The rules for missing jobs, against a world in which every question takes time and answers arrive in any order."""

import itertools
import random

import pytest
from msgspec.structs import replace

from gridmanager.core.jobs import ENDED, LocalJob, RemoteAd, Status
from gridmanager.core.tracking import Job, Presence, match
from gridmanager.drivers import location_of

RUNS = 1500
STEPS = 150


class World:
    """Two queues, a manager that keeps HTCondor's order of writes, a user, and a site that loses things."""

    def __init__(self, chance):
        self.chance = chance
        self.local = [LocalJob(f"{n}.0", f"ap#{n}.0#1", "ann", Status.IDLE, "condor ce pool") for n in range(3)]
        self.remote = {}
        self.lost = set()
        self.last_id = 0
        self.used = set()
        self.lives = [self.life(job) for job in self.local]

    def life(self, job):
        while True:
            self.last_id += 1
            name = f"{self.last_id}.0"
            if (job.global_id, name) in self.used:
                continue  # With both ids the same, nothing could tell the two copies apart.
            self.used.add((job.global_id, name))
            ad = self.remote[name] = RemoteAd(name, Status.IDLE, job.global_id)
            yield
            job.grid_job_id = f"condor ce pool {name}"
            yield
            ad.status = Status.RUNNING
            yield
            if self.chance.random() < 0.3:
                job.status = self.chance.choice([Status.COMPLETED, Status.REMOVED])
            else:
                job.grid_job_id = None
            yield
            if self.remote.get(name) is ad:
                del self.remote[name]
            yield
            if job.status in ENDED:
                yield from itertools.repeat(None)

    def step(self):
        roll = self.chance.random()
        if roll < 0.03:
            self.lose(list(self.remote))
            self.last_id = 0
        elif roll < 0.1 and self.remote:
            self.lose([self.chance.choice(sorted(self.remote))])
        else:
            next(self.chance.choice(self.lives))

    def lose(self, names):
        self.lost.update((self.remote.pop(name).global_id, name) for name in names)


class Observer:
    """Each errand is a generator that yields wherever time can pass."""

    def __init__(self, world, confirm=Job.confirm):
        self.world, self.confirm = world, confirm
        self.clock = itertools.count(1)
        self.jobs = [Job(replace(job), location_of) for job in world.local]
        self.flagged = []

    def read(self):
        asked_at = next(self.clock)
        yield
        seen = [replace(job) for job in self.world.local]
        yield
        for job, local in zip(self.jobs, seen, strict=True):
            job.read(local, asked_at, next(self.clock))

    def ask(self, jobs):
        asked_at = next(self.clock)
        yield
        ads = [replace(ad) for ad in self.world.remote.values()]
        yield
        return asked_at, match(jobs, ads, asked_at, 0).suspects

    def poll(self):
        _, suspects = yield from self.ask(self.jobs)
        absent_at, absent = yield from self.ask(suspects)
        yield from self.read()
        self.flagged += [(job.local.global_id, job.remote_id) for job in absent if self.confirm(job, absent_at)]


def play(seed, **options):
    chance = random.Random(seed)
    world = World(chance)
    observer = Observer(world, **options)
    errands = []
    for _ in range(STEPS):
        roll = chance.random()
        if roll < 0.25:
            world.step()
        elif roll < 0.4 or not errands:
            errands.append(chance.choice([observer.read, observer.poll])())
        elif next(errand := chance.choice(errands), "done") == "done":
            errands.remove(errand)
    list(observer.read())
    list(observer.poll())
    return world, observer


@pytest.mark.parametrize("first", range(0, RUNS, 500))
def test_exactly_the_lost_jobs_are_flagged_and_each_once(first):
    flags = 0
    for seed in range(first, first + 500):
        world, observer = play(seed)
        assert set(observer.flagged) <= world.lost, seed
        assert len(set(observer.flagged)) == len(observer.flagged), seed
        for job in observer.jobs:
            lost = (job.local.global_id, job.remote_id) in world.lost and job.local.status not in ENDED
            assert (job.presence is Presence.MISSING) is lost, seed
        flags += len(observer.flagged)
    assert flags > 100


def test_the_model_catches_a_verdict_that_ignores_the_local_job():
    def hasty(job, absent_at):
        return job.remote_id is not None

    assert any(set(observer.flagged) - world.lost for world, observer in (play(n, confirm=hasty) for n in range(100)))
