"""A queue that is never idle: each second, as many jobs are submitted, started and ended, evenly over the sites."""

import contextlib
import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import meters, pilots, seeding
from benchmarks.accounts import private_accounts
from benchmarks.client import Client
from benchmarks.seeding import Cluster
from benchmarks.sides import TUNED, Side, sandboxed
from benchmarks.tasks import Bench

KINDS = {"submission": meters.GRID_SUBMIT, "start": meters.EXECUTE, "end": meters.TERMINATED}
RUNNING_SHARE = 0.15  # Of the jobs at the outset. The rest are enough for all the starts.
PREPARED = 20  # Jobs at a site that are given their usage and output in one go, shortly before they end.
ROUND_TRIP = 0.1  # Seconds to a factory's sites.
TOLERANCE = 10.0  # Seconds by which a lag may grow at a rate that counts as sustained.
LONGEST_LAG = 150.0  # Seconds. A change that takes longer is not waited for.

Seen = Mapping[tuple[int, str], float]


@dataclass(frozen=True)
class Size:
    jobs: int
    sites: int
    rate: int  # A second, of each kind of change.
    seconds: int  # At that rate, in five periods.
    ramp: tuple[int, ...]  # The rates that follow.
    step: int  # Seconds at each of those.
    stock_interval: int = 60  # Seconds between its polls.
    owners: int = 0  # Any makes it a factory: pilots with tokens and a policy, and distant sites. That needs root.

    @property
    def factory(self) -> bool:
        return self.owners > 0


@dataclass
class Period:
    """Some seconds at one rate. `made` has the moment of each change, by the event that will show it."""

    rate: int
    made: dict[tuple[int, str], float] = field(default_factory=dict)
    ended: float = 0.0
    late: float = 0.0  # Seconds by which the load itself was behind at the end.

    def lags(self, seen: Seen, code: int, now: float | None = None) -> list[float]:
        """A change that has not shown yet counts as showing `now`, or by default at this moment."""
        now = time.monotonic() if now is None else now
        return [seen.get(event, now) - at for event, at in self.made.items() if event[0] == code]


def percentile(values: Iterable[float], percent: int) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def sustained(period: Period, first: Period, seen: Seen, now: float) -> bool | None:
    """Whether each kind's 95th-percentile lag is within TOLERANCE of the first period's. None is too soon to say."""
    if period.late > TOLERANCE:
        return False
    verdict: bool | None = True
    for code in KINDS.values():
        allowed = min(percentile(first.lags(seen, code, now), 95) + TOLERANCE, LONGEST_LAG)
        if percentile(period.lags(seen, code, now), 95) > allowed:
            return False
        if percentile(period.lags(seen, code, math.inf), 95) > allowed:
            verdict = None
    return verdict


@dataclass(eq=False)
class _Stream:
    """One owner's jobs at one site."""

    client: Client
    cluster: Cluster
    folder: Path
    for_new_jobs: dict[str, str]
    to_start: Iterator[int]
    to_end: Iterator[int]


class Load:
    """Starts and ends are made in the sites' queues, oldest job first. New jobs go there through their manager.

    HTCondor looks at every file in a job's folder at each transfer, at both ends. So as at a factory, each site's jobs
    have a folder of their own, and as in a site's spool, a folder there has few files.
    """

    def __init__(self, side: Side, clients: Sequence[Client], size: Size) -> None:
        self._side, self._extra = side, pilots.OF_A_FACTORY if size.factory else {}
        self.sites = [side.site(f"site{number}", tokens=size.factory) for number in range(size.sites)]
        ways = [side.box.relay(site, round_trip=ROUND_TRIP) if size.factory else site for site in self.sites]
        each = size.jobs // size.sites // len(clients)
        running, self._streams = round(each * RUNNING_SHARE), list[_Stream]()
        for number, client in enumerate(clients, 1):
            token = {"scitokens_file": str(client.folder / "token")} if size.factory else {}
            streams = [
                self._stream(client, Cluster(site, each, self._extra | token, self._extra, via=way.resource), running)
                for site, way in zip(self.sites, ways, strict=True)
            ]
            seeding.seed(side, client, [stream.cluster for stream in streams], number)
            self._streams += streams
        for stream in self._streams:
            cluster = stream.cluster
            seeding.give_log(side, stream.client, cluster.local_ids(range(each)), stream.folder / "pilots.log")
            stream.client.start(cluster.site, cluster.remote_ids(range(running)), ago=600)
        self.logs = [stream.folder / "pilots.log" for stream in self._streams]
        self.running = running * len(self._streams)
        # Each second's changes are of several owners, and at every site.
        order = sorted(range(len(self._streams)), key=lambda at: (at // size.sites - at % size.sites) % len(clients))
        self._turns = itertools.cycle([self._streams[at] for at in order])

    def _stream(self, client: Client, cluster: Cluster, running: int) -> _Stream:
        output, folder = {"output": "ended.$(Process)"}, self._side.box.workdir(client.owner)
        for_new_jobs = {**cluster.description, "initialdir": "$(folder)"}
        cluster.description = {**cluster.description, **output, "initialdir": str(folder)}
        cluster.at_site = {**cluster.at_site, **output, "MY.SUBMIT_Iwd": f'"{folder}"'}
        return _Stream(client, cluster, folder, for_new_jobs, itertools.count(running), itertools.count())

    def play(self, rate: int, seconds: int) -> Period:
        period, began = Period(rate), time.monotonic()
        for second in range(seconds):
            turns = list(itertools.islice(self._turns, rate))
            self._submit(turns, period)
            for stream, count in Counter(turns).items():
                self._change(stream, count, period)
            time.sleep(max(began + second + 1 - time.monotonic(), 0))
        period.ended = time.monotonic()
        period.late = period.ended - began - seconds
        return period

    def _submit(self, turns: Sequence[_Stream], period: Period) -> None:
        for client in dict.fromkeys(stream.client for stream in turns):
            own = [stream for stream in turns if stream.client is client]
            description = pilots.description(client.folder, "$(site)") | own[0].for_new_jobs
            rows = [{"folder": str(stream.folder), "site": stream.cluster.resource} for stream in own]
            made = client.submit(self._side.access, description, rows)
            period.made.update(((meters.GRID_SUBMIT, f"{made}.{proc}"), time.monotonic()) for proc in range(len(rows)))

    def _change(self, stream: _Stream, count: int, period: Period) -> None:
        client, cluster = stream.client, stream.cluster
        starting, ending = (list(itertools.islice(each, count)) for each in (stream.to_start, stream.to_end))
        assert starting[-1] < cluster.count, "no seeded job is left to start"
        for first in (proc for proc in ending if proc % PREPARED == 0):
            procs = range(first, min(first + PREPARED, cluster.count))
            spool = self._side.box.workdir(client.owner)
            client.edit(cluster.site, cluster.remote_ids(procs), pilots.USAGE | {"Iwd": f'"{spool}"'})
            for proc in procs:
                pilots.write_output(client, spool / f"ended.{proc}")
        client.start(cluster.site, cluster.remote_ids(starting))
        period.made.update(((meters.EXECUTE, job), time.monotonic()) for job in cluster.local_ids(starting))
        client.enter(cluster.site, cluster.remote_ids(ending), pilots.COMPLETED)
        period.made.update(((meters.TERMINATED, job), time.monotonic()) for job in cluster.local_ids(ending))

    def outputs(self) -> list[Path]:
        return [path for each in self._streams for path in each.folder.glob("ended.*") if path.stat().st_size]


def run(size: Size, bench: Bench) -> None:
    tuning = {**TUNED, "GRIDMANAGER_JOB_PROBE_INTERVAL": size.stock_interval}
    owners = private_accounts(size.owners) if size.factory else [None]
    with sandboxed(bench.side, tuning) as side, contextlib.ExitStack() as cleanup:
        side.box.security.admit(filter(None, owners))
        clients = [cleanup.enter_context(side.client(owner, token=size.factory)) for owner in owners]
        bench.say(f"seeding {size.jobs:,} jobs")
        load = Load(side, clients, size)
        with meters.following(load.logs) as seen:
            side.start()
            seeding.wait_until_known(side, clients[0], size.jobs)
            meters.seconds_until(lambda: len(seen) >= load.running, time.monotonic(), "the running jobs to be known")
            bench.say(f"{size.rate} a second for {size.seconds} s")
            periods = _steady(side, load, size, bench)
            while not _settled(periods, seen):  # The last changes must meet a busy manager too.
                load.play(size.rate, 1)
            bench.report("lag", _lags(periods, seen))
            _ramp(load, size, periods, seen, bench)
            ended = sum(code == meters.TERMINATED for code, _ in list(seen))
        assert 0 < ended <= len(load.outputs()), f"{len(load.outputs())} outputs arrived for {ended} jobs"
        assert not any(code == meters.HELD for code, _ in seen), "a job was held"


def _steady(side: Side, load: Load, size: Size, bench: Bench) -> list[Period]:
    def totals() -> dict[str, float]:
        return {
            "cores": side.cpu(),
            "local_schedd_cores": meters.schedd_cpu([side.access]),
            "sites_cores": meters.schedd_cpu(load.sites),
        }

    def sizes() -> dict[str, float]:
        processes = side.processes()
        main, others = meters.pss(processes[:1]), meters.pss(processes[1:])
        return {"memory_mb": main + others, "main_process_mb": main, "processes": len(processes)}

    before, began = totals(), time.monotonic()
    periods, memory = [], []
    for number in range(1, 6):
        with meters.sampling(sizes, 12 if size.factory else 3) as samples:  # Each process takes milliseconds.
            periods.append(load.play(size.rate, size.seconds // 5))
        medians = {name: statistics.median(each[name] for each in samples) for name in samples[0]}
        bench.report(f"period {number}", medians)
        memory.append(medians["memory_mb"])
    took = time.monotonic() - began
    cost = {name: (total - before[name]) / took for name, total in totals().items()}
    rate = size.rate * size.seconds / took
    bench.report("cost", {**cost, "first_memory_mb": memory[0], "last_memory_mb": memory[-1], "rate": rate})
    return periods


def _ramp(load: Load, size: Size, periods: Sequence[Period], seen: Seen, bench: Bench) -> None:
    highest = 0
    for period in itertools.chain(periods[-1:], (load.play(rate, size.step) for rate in size.ramp)):
        while (verdict := sustained(period, periods[0], seen, time.monotonic())) is None:
            load.play(period.rate, 1)
        lags = {f"{kind}_95th_s": percentile(period.lags(seen, code), 95) for kind, code in KINDS.items()}
        bench.report(f"{period.rate} a second", {"sustained": verdict, "load_late_s": period.late, **lags})
        if not verdict:
            break
        highest = period.rate
    bench.report("ramp", {"highest_rate": highest})


def _settled(periods: Sequence[Period], seen: Seen) -> bool:
    all_seen = all(event in seen for period in periods for event in period.made)
    return all_seen or time.monotonic() > periods[-1].ended + LONGEST_LAG


def _lags(periods: Sequence[Period], seen: Seen) -> dict[str, float]:
    figures = {"never_seen": float(sum(event not in seen for period in periods for event in period.made))}
    for kind, code in KINDS.items():
        lags = [lag for period in periods for lag in period.lags(seen, code)]
        figures |= {f"{kind}_median_s": statistics.median(lags), f"{kind}_95th_s": percentile(lags, 95)}
    return figures
