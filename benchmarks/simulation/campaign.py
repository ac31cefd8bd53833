"""Many short runs on all cores, each in a process of its own, and the report on them."""

import gc
import hashlib
import json
import multiprocessing
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.chaos.evidence import COMPLETED, REMOVED
from benchmarks.simulation.plan import OWNERS, make_plan
from benchmarks.simulation.planted import PLANTS
from benchmarks.simulation.run import run
from benchmarks.simulation.timeline import START

FAULTS_PER_RUN = 500
MOST_TOLD = 5  # Runs whose violations the text gives, and violations of each.
_ENDINGS = {COMPLETED: "completed", REMOVED: "removed"}
_COUNTED = ("faults", "jobs", "seen", "mischief")


class Order(NamedTuple):
    """All that one run depends on."""

    seed: int
    faults: int
    only: tuple[str, ...] = ()
    plant: str | None = None

    @property
    def replay(self) -> str:
        words = ["--simulated", "--seed", str(self.seed), "--faults", str(self.faults)]
        words += [word for each in self.only for word in ("--only", each)]
        return f'make chaos ARGS="{shlex.join([*words, *(("--plant", self.plant) if self.plant else ())])}"'

    def split(self) -> list["Order"]:
        """Into runs with this seed and the next ones."""
        starts = enumerate(range(0, self.faults, FAULTS_PER_RUN), self.seed)
        return [self._replace(seed=seed, faults=min(self.faults - done, FAULTS_PER_RUN)) for seed, done in starts]


def one_run(order: Order, keep: Path | None = None) -> dict[str, Any]:
    """Its `digest` is of all that happened, and when. With `keep`, that is written there if the run fails."""
    assert not sys.flags.hash_randomization, "The order of a set of strings would differ from process to process."
    gc.disable()  # The process is short-lived, and a finalizer must not run at a moment that the seed didn't choose.
    if order.plant:
        PLANTS[order.plant]()
    plan = make_plan(order.seed, order.faults, order.only)
    world = run(order.seed, plan)
    evidence = world.evidence
    story = "".join(f"{json.dumps(each)}\n" for each in sorted((*evidence.events, *evidence.diary), key=_time))
    if keep and world.violations:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"seed-{order.seed}").write_text(story)
    records = [record for record in evidence.jobs.values() if record.account in OWNERS]
    events = Counter(each["event"] for each in evidence.events)
    seen = {
        "simulated seconds": round(world.timeline.now - START),
        "jobs completed while faults went on": evidence.completed_under_faults,
        "copies destroyed by faults": sum(len(record.destroyed) for record in records),
        "copies hidden by faults": sum(len(record.hidden) for record in records),
        "hidden copies whose jobs were held": sum(bool(record.awaited_holds) for record in records),
        "releases by users": sum(record.releases for record in records),
        "moves made": sum(len(record.moves) for record in records),
        "outages of sites announced": events["resource_down"],
        "proxies renewed at sites": events["proxy_refreshed"],
        "proxies checked at the end": evidence.proxies_checked,
        "jobs of the bad neighbour": len(evidence.jobs) - len(records),
    }
    seen |= Counter(f"copies that ran at {copy.partition('@')[0]}" for record in records for copy in record.ran)
    return {
        "seed": order.seed,
        "replay": order.replay,
        "digest": hashlib.sha256(story.encode()).hexdigest(),
        "faults": Counter(evidence.faults),
        "jobs": Counter("still queued" if each.queued else _ENDINGS.get(each.status, "lost") for each in records),
        "seen": seen,
        "mischief": dict.fromkeys(plan.mischief, 1),
        "violations": [each._asdict() for each in world.violations],
    }


def _time(event: dict[str, Any]) -> str:
    return event["time"]


def runs(orders: Iterable[Order], processes: int | None = None, keep: Path | None = None) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with (
        patch.dict(os.environ, PYTHONHASHSEED="0"),
        ProcessPoolExecutor(processes or len(os.sched_getaffinity(0)), context, max_tasks_per_child=1) as pool,
    ):
        futures = [pool.submit(one_run, order, keep) for order in orders]
        try:
            yield from (future.result() for future in futures)
        finally:
            for future in futures:
                future.cancel()


def campaign(order: Order, processes: int | None, keep: Path | None, progress: Callable[[str], None]) -> dict[str, Any]:
    orders, failed = order.split(), []
    totals: dict[str, Counter[str]] = {title: Counter() for title in _COUNTED}
    digest = hashlib.sha256()
    for number, result in enumerate(runs(orders, processes, keep), 1):
        digest.update(result["digest"].encode())
        for title, counts in totals.items():
            counts.update(result[title])
        if result["violations"]:
            failed.append({name: result[name] for name in ("seed", "replay", "violations")})
            progress(
                f"Seed {result['seed']} fails: {', '.join(sorted({each['rule'] for each in result['violations']}))}."
            )
        if number % 20 == 0:
            progress(f"{number} of {len(orders)} runs.")
    counted = {title: dict(sorted((+counts).items())) for title, counts in totals.items()}
    return {"runs": len(orders), "digest": digest.hexdigest()[:16], **counted, "failed": failed}


def as_text(summary: dict[str, Any]) -> str:
    planted = f", with the bug {summary['plant']} planted" if summary["plant"] else ""
    lines = [f"{summary['runs']} runs from seed {summary['seed']}, {summary['seconds']} s{planted}."]
    titles = (
        f"{sum(summary['faults'].values())} faults:",
        f"{sum(summary['jobs'].values())} jobs of well-behaved owners:",
        "Along the way:",
        "Runs in which the bad neighbour had:",
    )
    for name, title in zip(_COUNTED, titles, strict=True):
        lines += [title, *(f"{count:7}  {what}" for what, count in summary[name].items())]
    lines += [f"Digest of all that happened: {summary['digest']}", f"Failed runs: {len(summary['failed']) or 'none'}."]
    for number, failed in enumerate(summary["failed"]):
        lines.append(f"  Seed {failed['seed']}. Replay it with: {failed['replay']}")
        for each in failed["violations"][: MOST_TOLD if number < MOST_TOLD else 0]:
            lines.append(f"    {each['rule']}{' (job ' + each['job'] + ')' if each['job'] else ''}: {each['detail']}")
    return "\n".join(lines)
