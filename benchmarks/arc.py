"""Jobs with a token, sent to an ARC CE that is configured as shipped and starts none of them."""

import os
import time
from dataclasses import dataclass

from benchmarks import arc_ceiling, meters, pilots
from benchmarks.arc_ceiling import READY
from benchmarks.sides import TUNED, sandboxed
from benchmarks.tasks import Bench

ROUND_TRIPS = (0, 0.15)
STOCK_CONNECTIONS = 2  # For each poll.
# As shipped, stock makes one request at a time.
THREADS = {"ARC_GAHP_USE_THREADS": "true"}


@dataclass(frozen=True)
class Size:
    jobs: int
    interval: int  # Seconds between polls.
    intervals: int  # How many of them the steady state is measured over.
    short_interval: int  # Measured for as long. What it adds is the cost of the polls.


def run(size: Size, bench: Bench) -> None:
    if bench.side == "ours":
        arc_ceiling.run(size.jobs, bench)
    for round_trip in ROUND_TRIPS:
        with bench.attempt():
            _measure(size, bench, round_trip)


def _measure(size: Size, bench: Bench, round_trip: float) -> None:
    tuning = {**TUNED, **THREADS, "GRIDMANAGER_JOB_PROBE_INTERVAL": size.interval}
    settings = {"grid_types": ["condor", "arc"], "poll": {"interval": size.interval}}
    with sandboxed(bench.side, tuning, settings) as side, side.client() as client:
        site = side.box.arc("site", quick=False)
        link = side.box.arc_link(site, round_trip)
        token = side.box.token(client.folder / "token", client.owner)
        description = {**pilots.description(client.folder, link.resource), "scitokens_file": str(token)}
        side.start()

        def totals() -> dict[str, float]:
            return {"connections": link.connections, "cpu_s": side.cpu(), "server_cpu_s": meters.cpu(site.processes)}

        def since(before: dict[str, float]) -> dict[str, float]:
            return {name: total - before[name] for name, total in totals().items()}

        def steady(interval: int) -> dict[str, float]:
            side.poll_every(interval)
            time.sleep(size.interval)
            before, seconds = totals(), size.interval * size.intervals
            time.sleep(seconds)
            spent = since(before)
            # Ours keep to a timetable. Stock's interval begins when its last poll has ended.
            polls = seconds / interval if side.service else spent["connections"] / STOCK_CONNECTIONS
            return {**spent, "polls": polls}

        def held() -> int:
            """The stock gridmanager holds a job after one failed request."""
            return sum(code == meters.HELD for code, _ in meters.job_events((client.folder / "pilots.log").read_text()))

        def arrived() -> bool:
            return list(site.jobs().values()).count(READY) + held() >= size.jobs

        bench.say(f"submitting {size.jobs:,} jobs at {round_trip * 1000:g} ms")
        os.sync()
        before, began = totals(), time.monotonic()
        client.submit(side.access, description, size.jobs)
        seconds = meters.seconds_until(arrived, began, "the jobs to be ready at the site", limit=240, pause=0.25)
        figures = {"submitted_per_s": size.jobs / seconds, "seconds": seconds, "held": held(), **since(before)}
        bench.report(f"submission at {round_trip * 1000:g} ms", figures)

        # The short interval goes first, so that what is left over from the submission counts against the polls.
        time.sleep(size.interval * size.intervals)
        fast, slow = steady(size.short_interval), steady(size.interval)
        polls = fast["polls"] - slow.pop("polls")
        bench.report(f"interval at {round_trip * 1000:g} ms", {name: slow[name] / size.intervals for name in slow})
        each = {name: (fast[name] - slow[name]) / polls for name in slow}
        bench.report(f"poll at {round_trip * 1000:g} ms", {**each, "polls": polls})

        followed = client.query(side.access, "JobStatus == 1 && GridJobStatus =!= undefined", ["GridJobId"])
        one_each = sorted(name.split()[-1] for (name,) in followed) == sorted(site.jobs())
        assert one_each or (bench.side == "stock" and held()), "not one copy of each job"
        assert not side.outages(), "an outage was reported"
