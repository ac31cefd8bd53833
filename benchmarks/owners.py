"""Very many owners, or very many tokens of one owner, and how a bystander's new jobs and `status` fare beside them."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from benchmarks import meters, seeding
from benchmarks.accounts import private_accounts
from benchmarks.client import Client
from benchmarks.sides import AS_SHIPPED, Side, sandboxed
from benchmarks.tasks import Bench, Figures
from gridmanager.access_point.stock_wrapper import STOCK
from gridmanager_sandbox import SandboxError, Schedd

PAUSE = 2.0  # Seconds between the bystander's submissions, and between calls of `status`.
LONGEST_WAIT = 30.0  # Seconds after a measurement, for the bystander's last jobs. And for any `status`.
ALL_SENT_WITHIN = 300.0  # Seconds, for the owners' jobs.


@dataclass(frozen=True)
class Size:
    owners: int
    tokens: int
    burst: float  # The most seconds for which the burst of tokens is watched.
    poll: int  # The poll interval in seconds. The steady state is measured over one.
    divisors: tuple[int, ...] = (10, 1)  # All is measured at each such fraction of the size.
    local: float = 5  # `local.interval`, as it is shipped.


def run(size: Size, bench: Bench) -> None:
    accounts = private_accounts(size.owners)
    for divisor in size.divisors:
        owners, tokens = accounts[: size.owners // divisor], size.tokens // divisor
        with bench.attempt():
            _many_owners(size, bench, owners)
        with bench.attempt():
            _burst_of_tokens(size, bench, tokens)
        with bench.attempt():
            _tokens_in_flight(size, bench, tokens)


def _many_owners(size: Size, bench: Bench, owners: Sequence[str]) -> None:
    """They submit a job each, two at a time, as fast as condor_submit lets them."""
    bench.say(f"{len(owners)} owners")
    with _trial(size, tokens=False) as trial:
        side = trial.side
        folders = {owner: side.box.workdir(owner) for owner in owners}
        description = "\n".join(f"{key} = {value}" for key, value in _job(trial.site).items())

        def submit_all() -> None:
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(lambda owner: side.access.submit(description, owner, folders[owner]), owners))

        trial.start()
        figures = trial.burst(submit_all, len(owners), ALL_SENT_WITHIN)
        bench.report(f"{len(owners)} owners, burst", figures)
        assert figures["sent"] == len(owners), f"only {figures['sent']} of the owners' jobs were sent"
        bench.report(f"{len(owners)} owners, steady", trial.steady(size.poll))


def _burst_of_tokens(size: Size, bench: Bench, count: int) -> None:
    bench.say(f"{count} tokens, all new")
    with _trial(size, tokens=True) as trial, _owner_of_tokens(trial.side, count) as (client, token):
        description = _job(trial.site) | token
        trial.start()
        figures = trial.burst(lambda: client.submit(trial.side.access, description, count), count, size.burst)
        bench.report(f"{count} tokens, burst", figures)


def _tokens_in_flight(size: Size, bench: Bench, count: int) -> None:
    """The queues are seeded, because each token takes a submission of its own, and all would take many minutes."""
    bench.say(f"{count} tokens, in flight")
    with _trial(size, tokens=True) as trial, _owner_of_tokens(trial.side, count) as (client, token):
        seeding.seed(trial.side, client, [seeding.Cluster(trial.site, count, token)])
        began = time.monotonic()
        trial.side.start()
        seeding.wait_until_known(trial.side, client, count)
        known = time.monotonic() - began
        bench.report(f"{count} tokens, steady", {"known_after_s": known, **trial.steady(size.poll)})


@contextlib.contextmanager
def _owner_of_tokens(side: Side, count: int) -> Iterator[tuple[Client, dict[str, str]]]:
    """With the line that gives each job of a cluster its own file."""
    with side.client(side.box.owners[1], token=True) as client:
        for number in range(count):
            side.box.token(client.folder / f"token{number}", client.owner)
        yield client, {"scitokens_file": f"{client.folder}/token$(Process)"}


def _job(site: Schedd) -> dict[str, str]:
    return {"universe": "grid", "grid_resource": site.resource, "executable": "/bin/true"}


@contextlib.contextmanager
def _trial(size: Size, tokens: bool) -> Iterator["Trial"]:
    settings = {"poll": {"interval": size.poll}, "local": {"interval": size.local}}
    with sandboxed("ours", settings=settings) as side, side.client(token=tokens) as bystander:
        yield Trial(side, bystander, tokens)


class Trial:
    """The load goes to `site`. The bystander sends its jobs there too, and to a second site that has no others."""

    def __init__(self, side: Side, bystander: Client, tokens: bool) -> None:
        assert side.service
        self.side, self._service, self._bystander = side, side.service, bystander
        self.site = side.box.pool("site", extra=AS_SHIPPED, tokens=tokens, quick=False)
        self._sites = {"same_site": self.site, "other_site": self.site.add_schedd("other", AS_SHIPPED)}
        self._log = bystander.folder / "jobs.log"
        self._lines = {"log": str(self._log)} | ({"scitokens_file": str(bystander.folder / "token")} if tokens else {})

    def start(self) -> None:
        """A first job shows that the service is at work."""
        self.side.start()
        with meters.following([self._log]) as seen:
            job = self._submit(self.site)
            meters.seconds_until(lambda: job in seen, time.monotonic(), "a first job", LONGEST_WAIT, pause=0.1)

    def burst(self, submit: Callable[[], object], jobs: int, limit: float) -> Figures:
        """Lasts until that many jobs have their input at the site, or for `limit` seconds."""
        theirs, sent = f'StageInFinish > 0 && Owner != "{self._bystander.owner}"', 0
        with self._measuring() as figures:
            began = time.monotonic()
            submit()
            while sent < jobs and time.monotonic() - began < limit:
                time.sleep(1)
                sent = len(self._bystander.query(self.site, theirs, ["ProcId"]))
        return {"sent": sent, **figures}

    def steady(self, seconds: float) -> Figures:
        time.sleep(seconds / 4)  # The work of the burst or the start dies away.
        with self._measuring() as figures:
            time.sleep(seconds)
        return figures

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[dict[str, float]]:
        """Fills in the figures after the block. A job that never arrives counts with as long as it was waited for."""
        figures: dict[str, float] = {}
        with meters.following([self._log]) as seen:
            before, began = self._cpu(), time.monotonic()
            with (
                meters.sampling(self._submit_to_each, PAUSE) as rounds,
                meters.sampling(lambda: meters.pss(meters.tree(self._service.pid)), 1) as memory,
                meters.sampling(self._status, PAUSE) as answers,
            ):
                yield figures
                seconds, after, standbys = time.monotonic() - began, self._cpu(), self._standbys()
                figures |= {"seconds": seconds, "standbys": len(standbys), "standbys_mb": meters.pss(standbys)}
            jobs = [job for each in rounds for job in each]
            with contextlib.suppress(SandboxError):
                meters.seconds_until(
                    lambda: all(job in seen for _, job, _ in jobs), time.monotonic(), "its jobs", LONGEST_WAIT, 0.1
                )
        for place in self._sites:
            lags = [seen.get(job, time.monotonic()) - at for to, job, at in jobs if to == place]
            figures |= {f"{place}_median_s": statistics.median(lags), f"{place}_worst_s": max(lags)}
        figures["never_arrived"] = sum(job not in seen for _, job, _ in jobs)
        figures["status_worst_s"] = max(took for took, _ in answers)
        figures["status_unanswered"] = sum(not answered for _, answered in answers)
        figures |= {f"{name}cores": (after[name] - before[name]) / seconds for name in after}
        figures |= meters.memory_figures(memory)

    def _submit(self, site: Schedd) -> tuple[int, str]:
        """Returns the event that will show that the job is at its site, with its input."""
        return meters.GRID_SUBMIT, f"{self._bystander.submit(self.side.access, _job(site) | self._lines, 1)}.0"

    def _submit_to_each(self) -> list[tuple[str, tuple[int, str], float]]:
        return [(place, self._submit(site), time.monotonic()) for place, site in self._sites.items()]

    def _status(self) -> tuple[float, bool]:
        began, answered = time.monotonic(), False
        with contextlib.suppress(SandboxError):
            answered = self._service.cli("status", timeout=LONGEST_WAIT).returncode == 0
        return time.monotonic() - began, answered

    def _standbys(self) -> list[psutil.Process]:
        """The `gridmanager-stock` that the schedd keeps for each owner."""
        found = []
        for child in psutil.Process(self.side.access.pid()).children():
            with contextlib.suppress(psutil.Error):
                found += [child] if any(each.startswith(STOCK) for each in child.cmdline()) else []
        return found

    def _cpu(self) -> dict[str, float]:
        return {
            "": meters.cpu(meters.tree(self._service.pid)),
            "standbys_": meters.cpu(self._standbys()),
            "local_schedd_": meters.schedd_cpu([self.side.access]),
        }
