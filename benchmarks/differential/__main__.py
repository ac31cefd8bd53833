"""The command line."""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from benchmarks.differential import cluster, commands, scenarios, settings
from benchmarks.differential.rounds import Comparison, Outcome, describe, play
from benchmarks.differential.stage import RESTARTS
from gridmanager_sandbox import CURRENT, Sandbox, install


def _show(keep: Path | None, comparison: Comparison) -> None:
    if comparison.unlisted:
        click.echo(describe(comparison).encode(errors="backslashreplace"))
    if keep and (comparison.unlisted or len(comparison.stock) > 1):
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{comparison.scenario.name}.json").write_text(json.dumps(asdict(comparison), indent=1))


def play_seed(seed: int, size: int, only: tuple[str, ...], tries: int, keep: Path | None) -> Outcome:
    draw = cluster.of_seed if seed >= cluster.SLURM_FROM else scenarios.of_seed
    drawn = [draw(seed, number) for number in range(size)]
    with Sandbox() as box:
        chosen = [each for each in drawn if not only or each.name in only]
        restarts = RESTARTS[:-1] if seed >= cluster.SLURM_FROM else RESTARTS  # Stock can't outlast Slurm's.
        restart = restarts[seed % len(restarts)]
        return play(
            box,
            settings.configuration(random.Random(seed)),
            chosen,
            restart,
            tries,
            keep and keep / str(seed),
            partial(_show, keep),
        )


@click.command()
@click.option("--seed", default=1, show_default=True, help="That of the first round. Each further round has the next.")
@click.option("--rounds", default=20, show_default=True, help="Each has new pools, with a configuration of its own.")
@click.option("--size", default=100, show_default=True, help="Scenarios in a round.")
@click.option("--only", multiple=True, help="Only this scenario, such as 3.17. May be repeated.")
@click.option("--tries", default=3, show_default=True, help="How often stock may run a scenario that differs.")
@click.option("--processes", default=1, show_default=True, help="Rounds at once.")
@click.option(
    "--keep", type=click.Path(file_okay=False, path_type=Path), help="Put results that differ here, and their logs."
)
def main(
    seed: int, rounds: int, size: int, only: tuple[str, ...], tries: int, processes: int, keep: Path | None
) -> None:
    """Runs generated scenarios through condor_gridmanager and through the service, and compares the results.

    Exits with 1 if there is a difference that docs/compatibility.md doesn't list.
    """
    began, counts, listed = time.monotonic(), Counter[str](), Counter[str]()
    htcondor = install.find(CURRENT)
    for name in commands.unaccounted(htcondor, scenarios.generated_commands()) + settings.unaccounted(htcondor):
        click.echo(f"HTCondor has the submit command or setting {name}, which is neither generated nor excused.")
        counts["troubles"] += 1
    seeds = sorted({int(name.partition(".")[0]) for name in only}) or range(seed, seed + rounds)
    with ProcessPoolExecutor(processes) as pool:
        played = {pool.submit(play_seed, each, size, only, tries, keep): each for each in seeds}
        for future in as_completed(played):
            outcome = future.result()
            differing = [each for each in outcome.comparisons if each.unlisted]
            for line in outcome.troubles:
                click.echo(line)
            click.echo(f"Round {played[future]}: {len(differing)} of {len(outcome.comparisons)} differ.")
            counts.update(each.scenario.site for each in outcome.comparisons)
            counts.update(all=len(outcome.comparisons), differing=len(differing), troubles=len(outcome.troubles))
            counts.update(retried=sum(len(each.stock) > 1 for each in outcome.comparisons))
            listed.update(name for each in outcome.comparisons for name in each.listed)
    click.echo(
        f"{counts['all']:,} scenarios, {counts['arc']:,} of them at an ARC CE and {counts['slurm'] + counts['ssh']:,}"
        f" in Slurm, in {time.monotonic() - began:.0f} s."
        f" Stock ran {counts['retried']:,} of them again. {counts['differing']:,} differ outside the list."
    )
    for name, count in listed.most_common():
        click.echo(f"{count:7,}  {name}")
    sys.exit(1 if counts["differing"] or counts["troubles"] else 0)


if __name__ == "__main__":
    main()
