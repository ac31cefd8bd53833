"""`make bench`: measures on real pools, and prints each result as a line of JSON. Run nothing else meanwhile."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks import arc, at_size, churn, distance, idle, latency, million, owners, plot, side_by_side, slurm
from benchmarks.tasks import Bench, Result, Task, run_together
from gridmanager_sandbox.install import STABLE

BOTH, OURS = ("ours", "stock"), ("ours",)
QUICK_LIMIT = 240


class Part(NamedTuple):
    run: Callable[[Any, Bench], None]
    sides: tuple[str, ...]
    full: object
    quick: object
    limit: int  # Seconds for one side.
    waits: bool = False  # It needs next to no CPU, so all such parts and their sides run at the same time.


PARTS = {
    "latency": Part(latency.run, BOTH, latency.Size(40, 120), latency.Size(4, 2), 660, waits=True),
    "idle": Part(idle.run, BOTH, idle.Size(10_000, 4, 300), idle.Size(20, 1, 6), 660, waits=True),
    "distance": Part(distance.one_site, BOTH, distance.Size(120), distance.Size(3, stock_interval=2), 660, waits=True),
    "distant-jobs": Part(distance.many_jobs, OURS, distance.Size(2000, limit=2700), distance.Size(5), 3000, waits=True),
    "distant-sites": Part(distance.many_sites, OURS, distance.Size(120, 20), distance.Size(3, 2), 400),
    "side-by-side": Part(
        side_by_side.run, BOTH, side_by_side.Size(10_000, 2_000, 20, 5), side_by_side.Size(40, 20, 2, 2), 900
    ),
    "old-daemons": Part(
        side_by_side.run,
        BOTH,
        side_by_side.Size(10_000, 2_000, 20, 5, STABLE),
        side_by_side.Size(40, 20, 2, 2, STABLE),
        900,
    ),
    "churn": Part(
        churn.run,
        BOTH,
        churn.Size(20_000, 10, 10, 300, (15, 25, 40, 60, 90), 40),
        churn.Size(400, 2, 2, 5, (4,), 2, stock_interval=2),
        1200,
    ),
    "factory-churn": Part(
        churn.run,
        BOTH,
        churn.Size(100_000, 10, 3, 120, (), 0, owners=20),
        churn.Size(400, 2, 2, 5, (), 0, stock_interval=2, owners=2),
        1800,
    ),
    "million": Part(million.run, OURS, million.Size((100_000, 1_000_000), 20, 60), million.Size((32_000,), 2, 1), 2400),
    "arc": Part(arc.run, BOTH, arc.Size(500, 10, 6, 1), arc.Size(5, 3, 3, 1), 1500),
    "slurm": Part(slurm.run, BOTH, slurm.Size(1000, 30, 5, 45, 60, 100), slurm.Size(20, 2, 2, 20, 4, 20), 600),
    "at-size": Part(at_size.run, OURS, at_size.Size(100_000, 200, 120, 130), at_size.Size(400, 4, 2, 2), 1200),
    "owners": Part(owners.run, OURS, owners.Size(500, 5_000, 30, 20), owners.Size(4, 4, 30, 1, (1,), 0.5), 900),
}


@click.command()
@click.option("--quick", is_flag=True, help="A small size that only shows that the benchmark still runs.")
@click.option("--part", "parts", multiple=True, type=click.Choice(list(PARTS)), help="May be repeated. Default: all.")
@click.option("--side", "sides", multiple=True, type=click.Choice(BOTH), default=BOTH, help="Default: both.")
@click.option(
    "--results",
    "record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append the results to this file. Those of earlier runs in it count for the comparison too.",
)
@click.option("--plot", "picture", type=click.Path(path_type=Path), help="Draw the comparison into this PNG file.")
def main(
    quick: bool, parts: tuple[str, ...], sides: tuple[str, ...], record: Path | None, picture: Path | None
) -> None:
    """Exits with 1 if any part could not be finished. The others still run."""
    tasks = [
        Task(name, side, part.run, *((part.quick, QUICK_LIMIT) if quick else (part.full, part.limit)))
        for name, part in PARTS.items()
        for side in part.sides
        if side in sides and name in (parts or PARTS)
    ]
    waiting = [task for task in tasks if PARTS[task.part].waits]
    earlier = [json.loads(line) for line in record.read_text().splitlines()] if record and record.exists() else []
    results: list[Result] = []
    for together in filter(None, [waiting, *([task] for task in tasks if task not in waiting)]):
        for result in run_together(together):
            results.append(result)
            print(json.dumps(result), flush=True)
            if record:
                with record.open("a") as file:
                    print(json.dumps(result), file=file)
    if times := plot.advantages(earlier + results):
        print(json.dumps({"times better": times}))
        if picture:
            plot.draw(times, picture)
    sys.exit(any("error" in result for result in results))


if __name__ == "__main__":
    main()
