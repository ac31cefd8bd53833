"""Manage mode at default settings with a whole factory's jobs, sites and tokens. The queues are seeded directly."""

import json
import random
import socket
import statistics
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, product

from benchmarks import meters
from benchmarks.meters import progress
from gridmanager.sandbox import Sandbox, Schedd, Service

LARGEST_SITE = 0.2  # Its share of the jobs.
STARTS_PER_SECOND = 3  # 100,000 pilots that live for a day make about as many changes.
WATCHDOG = 120  # Seconds, as in the unit.


@dataclass(frozen=True)
class Size:
    jobs: int
    sites: int
    steady: float  # Seconds over which the steady state is measured.
    frozen: float  # Seconds for which sites stay frozen.


class Factory:
    """Each site demands SciTokens, and has the jobs of two owners, each with a token file of its own."""

    def __init__(self, box: Sandbox, sites: int) -> None:
        self.access = box.pool("access", extra={**meters.AS_SHIPPED, "SCHEDD_DEBUG": ""})
        pool = box.pool("site0", extra=meters.AS_SHIPPED, tokens=True)
        self.sites = [pool, *(pool.add_schedd(f"site{number}") for number in range(1, sites))]
        self.jobs = 0
        self._clusters: dict[str, int] = defaultdict(int)
        owners = (box.owners * 2)[:2]
        self._folders = {owner: box.workdir(owner) for owner in owners}
        self._resources = [
            (site, owner, box.token(self._folders[owner] / f"{site.name}.{place}", owner, lifetime=86400))
            for site in self.sites
            for place, owner in enumerate(owners)
        ]

    def grow_to(self, jobs: int) -> None:
        largest = round((jobs - self.jobs) * LARGEST_SITE / 2)
        each, rest = divmod(jobs - self.jobs - 2 * largest, len(self._resources) - 2)
        for place, (site, owner, token) in enumerate(self._resources):
            self._seed(site, owner, str(token), largest if place < 2 else each + (place - 2 < rest))
        self.jobs = jobs

    def _seed(self, site: Schedd, owner: str, token: str, count: int) -> None:
        self._clusters[site.name] += 1
        folder = self._folders[owner]
        ids = self.access.submit(
            f"universe = grid\ngrid_resource = {site.resource}\nexecutable = /bin/true\nscitokens_file = {token}\n"
            f'+GridJobId = "{site.resource} {self._clusters[site.name]}.$(Process)"\n+GridJobStatus = "IDLE"\n'
            f"queue {count}",
            owner,
            folder,
        )
        names = self.access.run("condor_q", "-allusers", ids[0].partition(".")[0], "-af", "ProcId", "GlobalJobId")
        global_ids = [line.split()[1] for line in sorted(names.splitlines(), key=lambda line: int(line.split()[0]))]
        copy = f'executable = /bin/true\n+SubmitterId = "{self.access.name}"\n+SubmitterGlobalJobId = "$(name)"\n'
        site.submit(f"{copy}+StageInFinish = 1\nqueue name from (\n" + "\n".join(global_ids) + "\n)", owner, folder)


class Watchdog:
    """systemd's end of the notify socket."""

    def __init__(self, service: Service) -> None:
        self.fed: list[float] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(service.folder / "notify"))
        service.env.update(NOTIFY_SOCKET=str(service.folder / "notify"), WATCHDOG_USEC=str(WATCHDOG * 10**6))
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while True:
            if self._socket.recv(4096) == b"WATCHDOG=1":
                self.fed.append(time.time())


def run(size: Size) -> dict[str, dict[str, float]]:
    with Sandbox() as box:
        progress(f"at size: starting {size.sites} schedds")
        factory = Factory(box, size.sites)
        service = box.service(factory.access, {"mode": "manage"}, quick=False)
        watchdog = Watchdog(service)
        service.take_over()
        results = {}
        for jobs, seconds in ((size.jobs // 10, size.steady / 2.5), (size.jobs, size.steady)):
            if service.alive():
                service.stop()
            progress(f"at size: seeding {jobs:,} jobs")
            factory.grow_to(jobs)
            results[f"{jobs} jobs"] = _steady(service, factory, seconds)
            progress(f"at size: {results[f'{jobs} jobs']}")
        results["jobs keep starting"] = _flow(service, factory, size.steady * 0.6)
        progress(f"at size: {results['jobs keep starting']}")
        results["jobs start everywhere"] = _everywhere(service, factory)
        progress(f"at size: {results['jobs start everywhere']}")
        results["a quarter frozen"] = _frozen(service, factory, watchdog, size.frozen)
        progress(f"at size: {results['a quarter frozen']}")
        results["a site loses all"] = _loss(service, factory)
        bugs = service.events("internal_error")
        assert not bugs, bugs[0]
    return results


def _timed(service: Service, *command: str) -> tuple[float, str]:
    began = time.monotonic()
    done = service.cli(*command)
    assert done.returncode == 0, done.stderr
    return time.monotonic() - began, done.stdout


def _steady(service: Service, factory: Factory, seconds: float) -> dict[str, float]:
    began = time.monotonic()
    service.start()
    start_up = meters.seconds_until(
        lambda: sum(row["idle"] for row in service.status()["resources"]) == factory.jobs,
        began,
        "every job to be known",
    )
    meters.watch_memory(lambda: meters.tree(service.pid), min(seconds / 4, 20))  # Start-up's work dies away.

    def used() -> tuple[float, float]:
        return meters.cpu(meters.tree(service.pid)) + meters.ended_children_cpu(factory.access), time.monotonic()

    cpu_before, began = used()
    memory = meters.watch_memory(lambda: meters.tree(service.pid), seconds)
    cpu_after, ended = used()
    status, _ = _timed(service, "status")
    listing, rows = _timed(service, "jobs", "--json")
    assert sum(row["state"] == "found" for row in json.loads(rows)) == factory.jobs
    cores = (cpu_after - cpu_before) / (ended - began)
    return {"known_after_s": start_up, "cores": cores, **memory, "status_s": status, "jobs_json_s": listing}


def _flow(service: Service, factory: Factory, seconds: float) -> dict[str, float]:
    """Starts at random resources, at an even pace."""
    candidates = list(product(factory.sites, ("1.1", "2.1", "3.1", "4.1")))
    starts = random.Random(1).sample(candidates, round(seconds * STARTS_PER_SECOND))

    def used() -> tuple[float, float, float]:
        return meters.cpu(meters.tree(service.pid)), meters.schedd_cpu([factory.access]), time.monotonic()

    before, memory = used(), []
    for number, (site, job) in enumerate(starts):
        time.sleep(max(before[2] + number / STARTS_PER_SECOND - time.monotonic(), 0))
        site.run("condor_qedit", job, "JobStatus", "2")
        if number % 10 == 0:
            memory.append(meters.pss(meters.tree(service.pid)))
    ours, schedd, took = (now - then for now, then in zip(used(), before, strict=True))
    lag = meters.seconds_until(
        lambda: len(factory.access.jobs("JobStatus == 2", ["ClusterId", "ProcId"])) == len(starts),
        time.monotonic(),
        "the starts",
        600,
    )
    return {
        "cores": ours / took,
        "local_schedd_cores": schedd / took,
        "memory_mb": statistics.mean(memory),
        "last_mirrored_after_s": lag,
    }


def _everywhere(service: Service, factory: Factory) -> dict[str, float]:
    """The worst case for batching: every resource has a change, and none has many."""
    began, cpu_before = time.monotonic(), meters.schedd_cpu([factory.access])
    for site in factory.sites:
        site.run("condor_qedit", "-constraint", "ProcId == 0", "JobStatus", "2")
    peaks = []

    def mirrored() -> bool:
        peaks.append(meters.watch_memory(lambda: meters.tree(service.pid), 3)["peak_memory_mb"])
        return not meters.has(factory.access, "ProcId == 0 && JobStatus != 2")

    return {
        "mirrored_after_s": meters.seconds_until(mirrored, began, "the starts", 600, pause=0),
        "local_schedd_cpu_s": meters.schedd_cpu([factory.access]) - cpu_before,
        "peak_memory_mb": max(peaks),
    }


def _frozen(service: Service, factory: Factory, watchdog: Watchdog, seconds: float) -> dict[str, float]:
    service.reload({"log": {"level": "debug"}})
    frozen, seen, began = factory.sites[-max(len(factory.sites) // 4, 1) :], len(service.events()), time.time()
    for site in frozen:
        site.freeze()
    memory = meters.watch_memory(lambda: meters.tree(service.pid), seconds)
    ended = time.time()
    polls = {site.name: [began, ended] for site in factory.sites if site not in frozen}
    for event in service.events("poll", after=seen):
        if event["schedd"] in polls:
            polls[event["schedd"]].append(datetime.fromisoformat(event["time"]).timestamp())
    result = {
        "longest_poll_gap_s": max(b - a for times in polls.values() for a, b in pairwise(sorted(times))),
        "longest_watchdog_gap_s": max(
            b - a for a, b in pairwise([began, *(t for t in watchdog.fed if t > began), ended])
        ),
        "frozen": len(frozen),
        "reported_down": len(service.events("resource_down", after=seen)),
        "flagged": len(service.events("job_missing", after=seen)),
        "peak_memory_mb": memory["peak_memory_mb"],
    }
    for site in frozen:
        site.thaw()
    thawed = time.monotonic()
    service.reload({"log": {"level": "info"}})

    def recovered() -> bool:
        all_up = len(service.events("resource_up", after=seen)) >= len(service.events("resource_down", after=seen))
        return all_up and not meters.has(factory.access, "GridResourceUnavailableTime =!= undefined")

    return result | {"recovered_after_s": meters.seconds_until(recovered, thawed, "the recovery", 600, pause=3)}


def _loss(service: Service, factory: Factory) -> dict[str, float]:
    site = factory.sites[0]
    lost = len(site.jobs(attributes=["ClusterId"]))
    site.kill()
    site.wipe_spool()
    before, seen = site.commands("query"), len(service.events())
    site.revive()
    began = time.monotonic()
    flagged = meters.seconds_until(
        lambda: len(service.events("job_missing", after=seen)) >= lost, began, "the flags", 300
    )
    queries = site.commands("query") - before
    held = meters.seconds_until(lambda: len(service.events("job_held", after=seen)) >= lost, began, "the holds", 600)
    return {"lost": lost, "queries": queries, "flagged_after_s": flagged, "held_after_s": held}
