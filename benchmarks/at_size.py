"""Manage mode at default settings with a whole factory's jobs, sites and tokens. The queues are seeded directly."""

import json
import random
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, product

from benchmarks import meters, pilots, seeding
from benchmarks.factory import Factory
from benchmarks.seeding import Cluster
from benchmarks.sides import sandboxed
from benchmarks.tasks import Bench, Figures
from gridmanager_sandbox import Service

STARTS_PER_SECOND = 3  # 100,000 pilots that live for a day make about as many changes.
WATCHDOG = 120  # Seconds, as in the unit.
PATIENCE = 150  # Seconds for any one thing to show.
# Which of each resource's jobs are changed, by proc id. Only these have a job event log.
TO_START, TO_HOLD, TO_HOLD_AT_SOME, TO_START_IN_TURN = range(2), range(2, 4), range(4, 9), range(9, 11)
SOME = 0.15  # Of the resources.


@dataclass(frozen=True)
class Size:
    jobs: int
    sites: int
    steady: float  # Seconds over which the steady state is measured. With a tenth of the jobs, half of that.
    frozen: float  # Seconds for which sites stay frozen.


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


def run(size: Size, bench: Bench) -> None:
    bench.say(f"starting {size.sites} schedds")
    with sandboxed("ours") as side, Factory(side, size.sites) as factory:
        service = factory.service
        watchdog = Watchdog(service)
        bench.say(f"seeding {size.jobs // 10:,} jobs")
        factory.grow_to(size.jobs // 10)
        with bench.attempt():
            bench.report(f"{factory.jobs} jobs", _steady(factory, size.steady / 2))
        service.stop()

        bench.say(f"seeding {size.jobs:,} jobs")
        clusters = factory.grow_to(size.jobs)
        factory.on_each(
            clusters,
            lambda client, cluster: seeding.give_log(
                side, client, cluster.local_ids(range(TO_START_IN_TURN.stop)), client.folder / "jobs.log"
            ),
        )
        walk = factory.walk()
        bench.report("one walk", {"local_schedd_cpu_s": walk})
        some = clusters[-max(round(len(clusters) * SOME), 1) :]
        measures: dict[str, Callable[[], Figures]] = {
            f"{size.jobs} jobs": lambda: _steady(factory, size.steady),
            "two starts everywhere": lambda: _at_once(factory, clusters, TO_START, meters.EXECUTE, walk),
            "two holds everywhere": lambda: _at_once(factory, clusters, TO_HOLD, meters.HELD, walk),
            "five holds at some": lambda: _at_once(factory, some, TO_HOLD_AT_SOME, meters.HELD, walk),
            "jobs keep starting": lambda: _flow(factory, clusters, size.steady / 2),
            "a quarter frozen": lambda: _frozen(factory, watchdog, size.frozen),
            "those return": lambda: _return(factory),
            "a site loses all": lambda: _loss(factory),
        }
        for name, measure in measures.items():
            with bench.attempt():
                bench.report(name, measure())


def _timed(service: Service, *command: str) -> tuple[float, str]:
    began = time.monotonic()
    done = service.cli(*command)
    assert done.returncode == 0, done.stderr
    return time.monotonic() - began, done.stdout


def _steady(factory: Factory, seconds: float) -> Figures:
    side, began = factory.side, time.monotonic()
    side.start()
    seeding.wait_until_known(side, factory.client, factory.jobs)
    start_up = time.monotonic() - began
    time.sleep(min(seconds / 4, 10))  # Start-up's work dies away.
    before, began = side.cpu(), time.monotonic()
    with meters.sampling(side.memory, 1) as memory:
        time.sleep(seconds)
    cores = (side.cpu() - before) / (time.monotonic() - began)
    status, _ = _timed(factory.service, "status")
    listing, rows = _timed(factory.service, "jobs", "--json")
    assert sum(row["state"] == "found" for row in json.loads(rows)) == factory.jobs
    times = {"known_after_s": start_up, "status_s": status, "jobs_json_s": listing}
    return {"cores": cores, **meters.memory_figures(memory), **times}


def _shown(factory: Factory, jobs: Sequence[str], code: int, since: float) -> float:
    """Seconds until each job's log has the event. Asking the schedd again and again would add to its cost."""
    with meters.following(factory.logs) as seen:
        return meters.seconds_until(
            lambda: all((code, job) in seen for job in jobs), since, "the changes", PATIENCE, pause=0.1
        )


def _check_queue(factory: Factory, jobs: Sequence[str], status: int) -> None:
    found = factory.client.query(factory.side.access, f"JobStatus == {status}", ["ClusterId", "ProcId"])
    missed = set(jobs) - {f"{cluster}.{proc}" for cluster, proc in found}
    assert not missed, f"{len(missed)} jobs have their event, but not the status {status}"


def _at_once(factory: Factory, clusters: Sequence[Cluster], procs: range, code: int, walk: float) -> Figures:
    """The worst case for batching: every resource has a change, and none has many."""
    side, held = factory.side, code == meters.HELD
    jobs = [job for cluster in clusters for job in cluster.local_ids(procs)]
    began, cpu_before = time.monotonic(), meters.schedd_cpu([side.access])
    with meters.sampling(side.memory, 0.5) as memory:
        if held:
            factory.on_each(clusters, lambda client, each: client.hold(each.site, each.remote_ids(procs)))
        else:
            factory.on_each(
                clusters, lambda client, each: client.enter(each.site, each.remote_ids(procs), pilots.RUNNING)
            )
        changed = time.monotonic()
        seconds = _shown(factory, jobs, code, changed)
    cpu = meters.schedd_cpu([side.access]) - cpu_before
    _check_queue(factory, jobs, pilots.HELD if held else pilots.RUNNING)
    return {
        "changes": len(jobs),
        "changing_took_s": changed - began,
        "mirrored_after_s": seconds,
        "local_schedd_cpu_s": cpu,
        "local_schedd_walks": cpu / walk,
        "peak_memory_mb": max(memory),
    }


def _flow(factory: Factory, clusters: Sequence[Cluster], seconds: float) -> Figures:
    """Starts at random resources, at an even pace."""
    side = factory.side
    starts = random.Random(1).sample(list(product(clusters, TO_START_IN_TURN)), round(seconds * STARTS_PER_SECOND))

    def used() -> tuple[float, float, float]:
        return side.cpu(), meters.schedd_cpu([side.access]), time.monotonic()

    before = used()
    with meters.sampling(side.memory, 2) as memory:
        for number, (cluster, proc) in enumerate(starts):
            time.sleep(max(before[2] + number / STARTS_PER_SECOND - time.monotonic(), 0))
            factory.owner_of(cluster).enter(cluster.site, cluster.remote_ids([proc]), pilots.RUNNING)
    ours, schedd, took = (now - then for now, then in zip(used(), before, strict=True))
    jobs = [job for cluster, proc in starts for job in cluster.local_ids([proc])]
    lag = _shown(factory, jobs, meters.EXECUTE, before[2] + took)
    _check_queue(factory, jobs, pilots.RUNNING)
    cost = {"cores": ours / took, "local_schedd_cores": schedd / took, **meters.memory_figures(memory)}
    return {**cost, "last_mirrored_after_s": lag}


def _frozen(factory: Factory, watchdog: Watchdog, seconds: float) -> Figures:
    service = factory.service
    service.reload({"log": {"level": "debug"}})
    frozen, seen, began = factory.sites[-max(len(factory.sites) // 4, 1) :], len(service.events()), time.time()
    for site in frozen:
        site.freeze()
    with meters.sampling(factory.side.memory, 1) as memory:
        time.sleep(seconds)
    ended = time.time()
    polls = {site.name: [began, ended] for site in factory.sites if site not in frozen}
    for event in service.events("poll", after=seen):
        if event["schedd"] in polls:
            polls[event["schedd"]].append(datetime.fromisoformat(event["time"]).timestamp())
    return {
        "longest_poll_gap_s": max(b - a for times in polls.values() for a, b in pairwise(sorted(times))),
        "longest_watchdog_gap_s": max(
            b - a for a, b in pairwise([began, *(t for t in watchdog.fed if t > began), ended])
        ),
        "frozen": len(frozen),
        "reported_down": len(service.events("resource_down", after=seen)),
        "flagged": len(service.events("job_missing", after=seen)),
        "peak_memory_mb": max(memory),
    }


def _return(factory: Factory) -> Figures:
    side, service = factory.side, factory.service

    def all_up() -> bool:
        down = {event["schedd"] for event in service.events("resource_down")}
        return down <= {event["schedd"] for event in service.events("resource_up")}

    def cleared() -> bool:
        return not factory.client.has(side.access, "GridResourceUnavailableTime =!= undefined")

    with meters.sampling(side.memory, 0.5) as memory:
        for site in factory.sites:
            if not site.answers():
                site.thaw()
        thawed = time.monotonic()
        up = meters.seconds_until(all_up, thawed, "the sites to be up", PATIENCE, pause=0.25)
        seconds = meters.seconds_until(cleared, thawed, "the outage to be cleared", PATIENCE)
    service.reload({"log": {"level": "info"}})
    return {"reported_up_after_s": up, "recovered_after_s": seconds, "peak_memory_mb": max(memory)}


def _loss(factory: Factory) -> Figures:
    """Its few jobs that are held already are left out."""
    site, service = factory.sites[0], factory.service
    there = f'GridResource == "{site.resource}" && JobStatus != {pilots.HELD}'
    lost = {
        f"{cluster}.{proc}"
        for cluster, proc in factory.client.query(factory.side.access, there, ["ClusterId", "ProcId"])
    }
    site.kill()
    site.wipe_spool()
    before, seen = site.commands("query"), len(service.events())
    site.revive()
    began = time.monotonic()

    def seconds_until(event: str) -> float:
        return meters.seconds_until(
            lambda: lost <= {each["job"] for each in service.events(event, after=seen)}, began, event, PATIENCE
        )

    flagged = seconds_until("job_missing")
    queries = site.commands("query") - before
    return {
        "lost": len(lost),
        "queries": queries,
        "flagged_after_s": flagged,
        "held_after_s": seconds_until("job_held"),
    }
