"""The start, the steady state and a full read of a very long queue, while new jobs keep coming. Its jobs are idle."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import meters, pilots, seeding
from benchmarks.client import Client
from benchmarks.seeding import Cluster
from benchmarks.sides import Side, sandboxed
from benchmarks.tasks import Bench, Figures
from gridmanager_sandbox import SandboxError

PAUSE = 10.0  # Seconds between new jobs, and between calls of `status`.
NEW_JOBS = 1000  # At most.


@dataclass(frozen=True)
class Size:
    jobs: tuple[int, ...]  # Each is measured in pools of its own.
    sites: int
    steady: float  # Seconds.


def run(size: Size, bench: Bench) -> None:
    for jobs in size.jobs:
        limits = {"limits": {"jobs": jobs + NEW_JOBS}}
        with bench.attempt(), sandboxed("ours", settings=limits) as side, side.client() as client:
            bench.say(f"seeding {jobs:,} jobs")
            trial = _Trial(side, client, jobs, size.sites)
            bench.report(f"{jobs} jobs, start", trial.measure(trial.start))
            bench.report(f"{jobs} jobs, steady", trial.measure(partial(trial.rest, size.steady)))
            bench.report(f"{jobs} jobs, full read", trial.measure(trial.full_read))
            bench.report(f"{jobs} jobs, past the limit", trial.past_the_limit())


class _Trial:
    def __init__(self, side: Side, client: Client, jobs: int, sites: int) -> None:
        assert side.service
        self._side, self._service, self._client, self._jobs = side, side.service, client, jobs
        side.start()  # With a new database, it would search the event log of each job that it finds claimed.
        seeding.wait_until_known(side, client, 0)
        self._service.stop()
        self._for_new_jobs = side.site("spare")
        clusters = [Cluster(side.site(f"site{number}"), 1) for number in range(sites)]
        seeding.seed(side, client, clusters)
        seeding.multiply(side, client, clusters, jobs // sites)

    def measure(self, stage: Callable[[], Figures]) -> Figures:
        """A new job's wait lasts until its event log shows it at its site."""
        side, client = self._side, self._client
        description = pilots.description(client.folder, self._for_new_jobs.resource)

        def submit() -> tuple[tuple[int, str], float]:
            return (meters.GRID_SUBMIT, f"{client.submit(side.access, description, 1)}.0"), time.monotonic()

        with meters.following([client.folder / "pilots.log"]) as seen:
            with meters.sampling(submit, PAUSE) as new:
                figures = stage()
            meters.seconds_until(lambda: all(each in seen for each, _ in new), time.monotonic(), "the new jobs", 300)
        waits = sorted(seen[each] - at for each, at in new)
        return {**figures, "new_job_median_s": waits[len(waits) // 2], "new_job_longest_s": waits[-1]}

    def _costs(self, work: Callable[[], object]) -> dict[str, float]:
        side = self._side
        began, ours, schedd = time.monotonic(), side.cpu(), meters.schedd_cpu([side.access])
        with meters.sampling(side.memory, 2) as memory:
            work()
        return {
            "seconds": time.monotonic() - began,
            "cpu_s": side.cpu() - ours,
            "local_schedd_cpu_s": meters.schedd_cpu([side.access]) - schedd,
            **meters.memory_figures(memory),
        }

    def start(self) -> Figures:
        """Until every job has been read, and found at its site."""
        began, times, shown = time.monotonic(), dict[str, float](), set[int]()

        def known() -> bool:
            asked_at = time.monotonic()
            try:
                status = self._service.status()
            except SandboxError:
                return False
            finally:
                times["slowest_status_s"] = max(times.get("slowest_status_s", 0), time.monotonic() - asked_at)
            if status["reading"]:
                shown.add(status["reading"]["read"])
            if status["queue_read"]:
                times.setdefault("read_after_s", time.monotonic() - began)
            return sum(row["idle"] for row in status["resources"]) >= self._jobs

        self._side.start()
        costs = self._costs(lambda: meters.seconds_until(known, began, "every job to be known", pause=PAUSE))
        return {**costs, **times, "steps_of_progress": len(shown)}

    def rest(self, seconds: float) -> Figures:
        return self._costs(lambda: time.sleep(seconds))

    def full_read(self) -> Figures:
        """The routine one. The polls go on meanwhile, and are part of the cost."""

        def read() -> None:
            self._service.reload({"local": {"full_interval": 1}})
            meters.seconds_until(lambda: self._service.status()["reading"], time.monotonic(), "it to begin", pause=0.1)
            self._service.reload({"local": {"full_interval": 3600}})
            meters.seconds_until(
                lambda: not self._service.status()["reading"], time.monotonic(), "its end", pause=PAUSE
            )

        return self._costs(read)

    def past_the_limit(self) -> Figures:
        service = self._service
        service.stop()
        service.configure({"limits": {"jobs": self._jobs // 2}})
        began = time.monotonic()
        service.start()
        return {"told_after_s": meters.seconds_until(lambda: bool(service.events("limit_reached")), began, "the limit")}
