"""Manage mode or the tuned stock gridmanager, each on new pools of the same shape with the same jobs."""

import time
from dataclasses import dataclass

from benchmarks import meters, pilots
from benchmarks.sides import TUNED, sandboxed
from benchmarks.tasks import Bench
from gridmanager_sandbox.install import CURRENT

SITES = 4


@dataclass(frozen=True)
class Size:
    jobs: int
    completions: int
    interval: int  # Seconds between polls.
    intervals: int  # How many of them the steady state is measured over.
    suite: str = CURRENT  # Of Debian, whose HTCondor all the daemons are.


def run(size: Size, bench: Bench) -> None:
    tuning = {**TUNED, "GRIDMANAGER_JOB_PROBE_INTERVAL": size.interval}
    settings = {"poll": {"interval": size.interval}}
    with sandboxed(bench.side, tuning, settings, size.suite) as side, side.client() as client:
        sites = [side.site(f"site{number}") for number in range(SITES)]
        side.start()
        bench.say(f"submitting {size.jobs:,} jobs")
        rate = pilots.submit(client, side.access, {site.resource: site for site in sites}, size.jobs // SITES, 1)
        bench.report("submission", {"submitted_per_s": rate})

        def totals() -> dict[str, float]:
            return {
                "cpu_s": side.cpu(),
                "traffic_mb": meters.loopback(),
                "local_schedd_cpu_s": meters.schedd_cpu([side.access]),
                "remote_schedds_cpu_s": meters.schedd_cpu(sites),
            }

        time.sleep(size.interval)
        before = totals()
        with meters.sampling(side.memory, 1) as memory:
            time.sleep(size.interval * size.intervals)
        steady = {name: (total - before[name]) / size.intervals for name, total in totals().items()}
        bench.report("steady state", {**steady, **meters.memory_figures(memory), "processes": len(side.processes())})

        rate = pilots.complete(client, side.access, sites, size.completions // SITES, 0.25)
        bench.report("completion", {"completed_per_s": rate})
