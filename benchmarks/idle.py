"""What it costs the sites to be watched while nothing changes, with polls and probes at their default intervals."""

import time
from dataclasses import dataclass

from benchmarks import meters, seeding
from benchmarks.sides import TUNED, sandboxed
from benchmarks.tasks import Bench


@dataclass(frozen=True)
class Size:
    jobs: int
    sites: int
    seconds: float


def run(size: Size, bench: Bench) -> None:
    """Stock's tuning only has it take the jobs on sooner."""
    with sandboxed(bench.side, TUNED) as side, side.client() as client:
        sites = [side.site(f"site{number}") for number in range(size.sites)]
        seeding.seed(side, client, [seeding.Cluster(site, size.jobs // size.sites) for site in sites])
        side.start()
        seeding.wait_until_known(side, client, size.jobs)
        bench.ready()
        before = meters.schedd_cpu(sites), side.cpu()
        time.sleep(size.seconds)
        at_sites, own = meters.schedd_cpu(sites) - before[0], side.cpu() - before[1]
        bench.report("idle", {"sites_cores": at_sites / size.seconds, "cores": own / size.seconds})
