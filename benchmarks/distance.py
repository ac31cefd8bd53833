"""Sites across an ocean, behind links that only delay. Our settings are the defaults."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks import meters, pilots
from benchmarks.client import CallError
from benchmarks.sides import TUNED, Side, sandboxed
from benchmarks.tasks import Bench, Figures
from gridmanager_sandbox import Pool, SandboxError, Schedd

ROUND_TRIP = 0.15
ASKING_PAUSE = 0.2  # Seconds between a site's own queries, and so the most by which a wait can be missed.


@dataclass(frozen=True)
class Size:
    jobs: int  # For each site.
    sites: int = 1
    stock_interval: int = 20  # Seconds between its polls.
    limit: float = 900  # Seconds for the jobs to arrive.


def one_site(size: Size, bench: Bench) -> None:
    tuning = {**TUNED, "GRIDMANAGER_JOB_PROBE_INTERVAL": size.stock_interval}
    with sandboxed(bench.side, tuning) as side, side.client() as client:
        site = side.site("site")
        resource = _link(side, site, site, ROUND_TRIP)
        side.start()
        bench.ready()
        with _own_queries(side, site) as waits:
            rate = pilots.submit(client, side.access, {resource: site}, size.jobs, 0.25)
        bench.report("submission", {"submitted_per_s": rate, "longest_wait_s": max(waits)})
        with _own_queries(side, site) as waits:
            rate = pilots.complete(client, side.access, [site], size.jobs, 0.25)
        bench.report("completion", {"completed_per_s": rate, "longest_wait_s": max(waits)})


def many_jobs(size: Size, bench: Bench) -> None:
    """One service sends to a site at the usual round trip, and at the same time to one at twice that."""
    with sandboxed(bench.side) as side, ThreadPoolExecutor() as threads:
        sites = {trip: side.site(f"site{trip}") for trip in (ROUND_TRIP, 2 * ROUND_TRIP)}
        resources = {trip: _link(side, site, site, trip) for trip, site in sites.items()}
        side.start()
        bench.ready()
        sending = {trip: threads.submit(_send, side, resources[trip], sites[trip], size) for trip in sites}
        for trip, future in sending.items():
            with bench.attempt():
                figures = future.result()
                bench.report(f"{trip * 1000:g} ms", figures)
                assert figures["arrived"] == figures["copies"] == size.jobs, "not one copy of each job"
                assert not figures["outages"], "an outage was reported"


def _send(side: Side, resource: str, site: Schedd, size: Size) -> Figures:
    assert side.service
    with side.client() as client, _own_queries(side, site) as waits:
        began = time.monotonic()
        client.submit(side.access, pilots.description(client.folder, resource), size.jobs)
        with contextlib.suppress(SandboxError):  # How many did arrive is then the figure.
            meters.seconds_until(
                lambda: pilots.arrived(client, side.access, resource, site), began, "the jobs", size.limit
            )
        seconds = time.monotonic() - began
        arrived = len(set(client.query(site, "JobStatus == 1", ["SubmitterGlobalJobId"])))
        copies = len(client.query(site, "true", ["ProcId"])) + len(site.history(attributes=["ProcId"]))
    return {
        "arrived": arrived,
        "copies": copies,
        "outages": len(side.service.events(("resource_down", "poll_failed"), resource=resource)),
        "submitted_per_s": arrived / seconds,
        "longest_wait_s": max(waits),
    }


def many_sites(size: Size, bench: Bench) -> None:
    """First one site alone, and then that many others at once."""
    with sandboxed(bench.side) as side, side.client() as client:
        pool = side.site("site")
        with ThreadPoolExecutor(4) as threads:
            sites = list(threads.map(pool.add_schedd, (f"site{number}" for number in range(size.sites))))
        alone = {_link(side, pool, pool, ROUND_TRIP): pool}
        together = {_link(side, pool, site, ROUND_TRIP): site for site in sites}
        side.start()
        one = pilots.submit(client, side.access, alone, size.jobs, 0.25)
        bench.report("one site", {"submitted_per_s": one})
        total = pilots.submit(client, side.access, together, size.jobs, 0.5)
        bench.report("all sites", {"submitted_per_s": total, "times_one_site": total / one, "outages": side.outages()})


def _link(side: Side, pool: Pool, schedd: Schedd, round_trip: float) -> str:
    return side.box.relay(pool, schedd, round_trip=round_trip).resource


@contextlib.contextmanager
def _own_queries(side: Side, site: Schedd) -> Iterator[list[float]]:
    """How long each of a stream of small queries waits. They are made at the site, not through the link."""

    def answered() -> bool:
        try:
            client.has(site, "true")
        except CallError:
            return False
        return True

    def wait() -> float:
        return meters.seconds_until(answered, time.monotonic(), "the site to answer", pause=ASKING_PAUSE)

    with side.client() as client, meters.sampling(wait, ASKING_PAUSE) as waits:
        yield waits
