"""How soon a change at a site shows in the local queue, at default settings."""

import random
import statistics
import time
from dataclasses import dataclass

from benchmarks import meters, pilots
from benchmarks.sides import sandboxed
from benchmarks.tasks import Bench

SITES = 4


@dataclass(frozen=True)
class Size:
    changes: int
    seconds: float


def run(size: Size, bench: Bench) -> None:
    """The change is a hold. The moments are random, and the same for both sides."""
    chance = random.Random(1)
    with sandboxed(bench.side) as side, side.client() as client:
        sites = {}
        for number in range(SITES):
            site = side.site(f"site{number}")
            sites[site.resource] = site
        side.start()
        pilots.submit(client, side.access, sites, size.changes // SITES, 1)
        bench.ready()
        jobs = [
            (name, site) for site in sites.values() for (name,) in client.query(site, "true", ["SubmitterGlobalJobId"])
        ]
        began = time.monotonic()
        due = sorted(((began + chance.uniform(0, size.seconds), *job) for job in jobs), key=lambda each: each[0])
        made: dict[str, float] = {}
        delays: dict[str, float] = {}

        def step() -> bool:
            while due and due[0][0] <= time.monotonic():
                _, name, site = due.pop(0)
                client.hold(site, f'SubmitterGlobalJobId == "{name}"')
                made[name] = time.monotonic()
            for (name,) in client.query(side.access, "JobStatus == 5", ["GlobalJobId"]):
                delays.setdefault(name, time.monotonic() - made[name])
            return len(delays) == len(jobs)

        meters.seconds_until(step, began, "the holds to arrive", limit=size.seconds + 200, pause=0.2)
        figures = {"latency_s": statistics.median(delays.values()), "worst_latency_s": max(delays.values())}
        bench.report("holds", figures)
