"""One seeded run: the faults, a calm in which the neighbour is the only trouble, and the verdict."""

import contextlib
import itertools
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import htcondor2
import psutil

from benchmarks.chaos import plan as real_plan
from benchmarks.chaos.checker import Violation, check
from benchmarks.chaos.evidence import COMPLETED, Sample
from benchmarks.chaos.plan import ARC, PROXIES, TOKENS
from benchmarks.simulation import deadlines, drivers
from benchmarks.simulation.faults import Faults
from benchmarks.simulation.files import Files
from benchmarks.simulation.neighbour import Neighbour
from benchmarks.simulation.plan import BATCH, KINDS, LEASE, OWNERS, PARTNERS, SITES, SPARE, Plan
from benchmarks.simulation.schedd import Connection, Schedd
from benchmarks.simulation.service import Host
from benchmarks.simulation.sites import Copy, Site
from benchmarks.simulation.timeline import Script
from benchmarks.simulation.users import Users
from benchmarks.simulation.world import World
from gridmanager.access_point import screening
from gridmanager.core.jobs import Status
from gridmanager.drivers import GRID_TYPES
from gridmanager.service.manage import takeover
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob

LOOK_EVERY = 2.0  # Seconds.
PAGES = (8, screening.PAGE)  # Jobs. So every other run reads its local queue as if that were a long one.
MOST_TURNS = 20_000  # Of the service's loop between two looks. More than that, and it spins.
DRAINS_WITHIN = 900.0  # Seconds. It has room for the longest back-off of a step that the neighbour made fail.


def run(seed: int, plan: Plan) -> World:
    """The world as the run left it, with all violations in its `violations`."""
    world = World.current = World(seed)
    with tempfile.TemporaryDirectory() as spool, _in_memory(world), patch.object(screening, "PAGE", PAGES[seed % 2]):
        world.files, world.schedd = Files(world), Schedd(world, Path(spool))
        for name in (*SITES, SPARE):
            kind = {ARC: drivers.ARC_LIKE, BATCH: drivers.SLURM_LIKE}.get(name, drivers.SCHEDD_LIKE)
            world.sites[name] = Site(world, name, kind.prefix, name in (TOKENS, PROXIES, ARC), name != ARC)
        with contextlib.closing(world.schedd):
            _Run(world, plan).play()
    return world


@contextlib.contextmanager
def _in_memory(world: World) -> Iterator[None]:
    """Replaces all that would differ between two processes, or that isn't there. The hashes are for sets' order."""
    names, timeline = itertools.count(), world.timeline

    def schedd_status() -> str:
        return psutil.STATUS_SLEEPING if world.schedd.up and not world.schedd.frozen else psutil.STATUS_STOPPED

    with contextlib.ExitStack() as stack:
        for owner, name, replacement in (
            (time, "time", timeline.wall),
            (time, "monotonic", timeline.monotonic),
            (time, "thread_time", lambda: 0.0),
            (secrets, "token_hex", lambda _: str(next(names))),
            (os, "geteuid", lambda: 0),
            (psutil, "Process", lambda _: SimpleNamespace(status=schedd_status)),
            (htcondor2, "Schedd", Connection),
            (takeover, "SpoolLock", lambda *_, **__: SimpleNamespace(managers=list)),
            (TrackedJob, "__hash__", lambda job: hash(job.local.id)),
            (Resource, "__hash__", lambda resource: hash(resource.key)),
            (SiteState, "__hash__", lambda site: hash(site.name.key)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(patch.dict(GRID_TYPES, drivers.GRID_TYPES))
        stack.enter_context(patch.dict(real_plan.PARTNERS, PARTNERS))
        yield


class _Run:
    def __init__(self, world: World, plan: Plan) -> None:
        self._world, self._plan, self._timeline, self._evidence = world, plan, world.timeline, world.evidence
        self._host = Host(world)
        self._users, self._neighbour = Users(world, self._host), Neighbour(world, plan.neighbour)
        self._over = False

    def play(self) -> None:
        self._timeline.play(self._script())
        while not self._over:
            if self._host.service.loop.is_closed():
                self._timeline.step()
            else:
                self._host.service.live()
        for job in self._world.schedd.jobs.values():
            self._world.schedd.note_ending(job)
        self._evidence.leftovers = self._leftovers()
        self._world.violations += check(self._evidence)

    def _script(self) -> Script:
        world, plan, timeline, play = self._world, self._plan, self._timeline, self._timeline.play
        faults, end = Faults(world, self._host), max(each.at for each in (*plan.faults, *plan.clusters))
        for fault in plan.faults:
            play(faults.inflict(fault, (KINDS[fault.kind].victim, fault.target)))
        for script in (*map(self._users.submit, plan.clusters), self._users.review(), self._watch_for_spinning()):
            play(script)
        early = [each for each in plan.mischief if world.random.random() < 0.5]
        for mischief in early:
            play(self._neighbour.misbehave(mischief, world.random.uniform(max(end - 200, 0), end)))
        yield end
        yield from self._until(lambda: len(self._evidence.faults) == len(plan.faults))
        world.calm_from = timeline.now
        world.note("All is healed.")
        self._evidence.completed_under_faults = sum(each.status == COMPLETED for each in world.records.values())

        play(self._count_children())
        yield deadlines.RECOVERY
        timed_from = timeline.now
        for mischief in [each for each in plan.mischief if each not in early]:
            play(self._neighbour.misbehave(mischief, world.random.uniform(0, 15)))
        for cluster in plan.timed:
            play(self._users.submit(cluster))
        while timeline.now < timed_from + LEASE or not self._is_done():
            self._look_at_leases()
            yield LOOK_EVERY
        world.violations += deadlines.check(world, timed_from, timeline.now)
        self._look_at_proxies()

        world.note("The pilots are dismissed, and the neighbour leaves.")
        self._neighbour.leave()
        dismissal, world.dismissal = world.dismissal, None
        dismissal.open()
        give_up_at = timeline.now + DRAINS_WITHIN
        yield from self._until(lambda: not (world.schedd.jobs or self._leftovers()) or timeline.now > give_up_at)
        self._end()

    def _end(self) -> None:
        self._over = True
        self._host.service.kill()

    def _until(self, condition: Callable[[], bool]) -> Script:
        while not condition():
            yield LOOK_EVERY

    def _is_done(self) -> bool:
        """Whether each well-behaved job is over, or late."""
        now, calm_from = self._timeline.now, self._world.calm_from
        judged = (each for each in self._world.records.values() if each.account in OWNERS and not each.job.pilot)
        return all(min(each.over_at, deadlines.deadline(each, calm_from)) < now for each in judged)

    def _running_pilots(self) -> Iterator[Copy]:
        for copy in (copy for site in self._world.sites.values() for copy in site.copies.values()):
            if copy.record.job.pilot and copy.status is Status.RUNNING and copy.record.account in OWNERS:
                yield copy

    def _look_at_leases(self) -> None:
        """The sites are lenient, since faults can keep any service from renewing a lease. Now there is no excuse."""
        for copy in self._running_pilots():
            copy.record.lapsed |= copy.lease_expiry is not None and copy.lease_expiry < self._timeline.wall()

    def _look_at_proxies(self) -> None:
        files = self._world.files
        for copy in self._running_pilots():
            if copy.proxy_expiry is not None:
                self._evidence.proxies_checked += 1
                newest = files.by_path[files.path(copy.record.account, "proxy")].expiry
                copy.record.stale_proxy = copy.proxy_expiry < newest

    def _leftovers(self) -> list[str]:
        copies = (copy for site in self._world.sites.values() for copy in site.copies.values())
        return [f"{copy.name}, a copy of {copy.record.id}, is {copy.status.name}" for copy in copies]

    def _count_children(self) -> Script:
        while True:
            children = self._host.service.children.living
            self._evidence.samples.append(Sample({}, len(children), sum(each.is_stray for each in children), False))
            yield LOOK_EVERY

    def _watch_for_spinning(self) -> Script:
        while (loop := self._host.service.loop).turns < MOST_TURNS:
            loop.turns = 0
            yield LOOK_EVERY
        self._world.violations.append(Violation("service spins", f"{loop.turns:,} turns before {self._world.time()}"))
        self._end()
