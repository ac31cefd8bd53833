"""How soon a change at a site shows in the local queue. Both sides run at once, at their default settings."""

import random
import statistics
import time

from benchmarks import meters
from benchmarks.meters import progress
from gridmanager.sandbox import Sandbox

SITES = 4


def run(changes: int, seconds: float, sides: list[str]) -> dict[str, dict[str, float]]:
    """The change is a hold. Each one hits a job of either side at the same moment, chosen at random."""
    chance = random.Random(1)
    with Sandbox() as box:
        owner = box.owners[0]
        sites = [box.pool(f"site{number}", extra=meters.AS_SHIPPED) for number in range(SITES)]
        access = {side: box.pool(side, extra=meters.AS_SHIPPED) for side in sides}
        if "ours" in access:
            service = box.service(access["ours"], {"mode": "manage"}, quick=False)
            service.take_over()
            service.start()
        for pool in access.values():
            for number, site in enumerate(sites):
                job = f"universe = grid\ngrid_resource = {site.resource}\nexecutable = /bin/true\n"
                pool.submit(
                    f"{job}+Change = $(Process) * {SITES} + {number}\nqueue {changes // SITES}",
                    owner,
                    box.workdir(owner),
                )
        meters.seconds_until(
            lambda: not any(meters.has(pool, 'GridJobStatus =!= "IDLE"') for pool in access.values()),
            time.monotonic(),
            "the jobs to be idle at their sites",
        )
        progress(f"latency: {changes} changes over {seconds:g} s")
        began = time.monotonic()
        due = {change: began + chance.uniform(0, seconds) for change in range(changes)}
        made: dict[int, float] = {}
        delays: dict[str, dict[int, float]] = {side: {} for side in sides}

        def step() -> bool:
            for change in [each for each, at in due.items() if at <= time.monotonic() and each not in made]:
                sites[change % SITES].run("condor_hold", "-constraint", f"Change == {change}", user=owner)
                made[change] = time.monotonic()
            for side, pool in access.items():
                for change in map(int, pool.run("condor_q", "-allusers", "-hold", "-af", "Change").split()):
                    delays[side].setdefault(change, time.monotonic() - made[change])
            return all(len(each) == changes for each in delays.values())

        meters.seconds_until(step, began, "the holds to arrive", limit=seconds + 300, pause=0.1)
    return {
        side: {"latency_s": statistics.median(each.values()), "worst_latency_s": max(each.values())}
        for side, each in delays.items()
    }
