"""The command line."""

import json
import sys
import time
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

import click

from benchmarks.chaos.plan import KINDS, make_plan
from benchmarks.chaos.planted.sitecustomize import PLANTS
from benchmarks.chaos.report import as_text, summarize
from benchmarks.chaos.run import run
from benchmarks.simulation import campaign, plan, planted
from gridmanager_sandbox import SandboxError

FAULTS, SIMULATED_FAULTS = 500, 100_000
SIMULATED_KINDS = (*plan.KINDS, *plan.MISCHIEF)


@click.command()
@click.option("--simulated", is_flag=True, help="Run in memory, on a virtual clock, as many short runs.")
@click.option("--seed", default=1, show_default=True, help="The same seed gives the same faults, jobs and actions.")
@click.option(
    "--faults",
    type=click.IntRange(min=1),
    help=f"{FAULTS} by default, about one a second. If simulated, {SIMULATED_FAULTS:,}.",
)
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(dict.fromkeys((*KINDS, *SIMULATED_KINDS)))),
    help="Only this kind of fault. May be repeated.",
)
@click.option(
    "--plant",
    type=click.Choice(list({**PLANTS, **planted.PLANTS})),
    help="Plant this bug in the service, to test the checker.",
)
@click.option("--patience", default=90, show_default=True, help="Seconds to wait at the end for the next job to leave.")
@click.option("--processes", type=click.IntRange(min=1), help="Simulated runs at once. By default, one for each core.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Copy a failed run's logs here.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def main(
    simulated: bool,
    seed: int,
    faults: int | None,
    only: tuple[str, ...],
    plant: str | None,
    patience: int,
    processes: int | None,
    keep: Path | None,
    as_json: bool,
) -> None:
    """Runs jobs under faults, on throwaway real pools or in memory, then checks that none came to harm.

    Exits with 1 on any violation, and with 3 if the run could not be finished.
    """
    began, progress = time.monotonic(), partial(click.echo, err=True)
    _require_among(only, SIMULATED_KINDS if simulated else KINDS, "--only")
    _require_among([plant] if plant else [], planted.PLANTS if simulated else PLANTS, "--plant")
    if simulated:
        order = campaign.Order(seed, faults or SIMULATED_FAULTS, only, plant)
        found, text = campaign.campaign(order, processes, keep, progress), campaign.as_text
    else:
        try:
            evidence = run(make_plan(seed, faults or FAULTS, only or tuple(KINDS)), plant, patience, keep, progress)
        except SandboxError as error:
            click.echo(f"The run broke off: {error}", err=True)
            sys.exit(3)
        found, text = summarize(evidence), as_text
    summary = {"seed": seed, "plant": plant, "seconds": round(time.monotonic() - began), **found}
    click.echo(json.dumps(summary, indent=2) if as_json else text(summary))
    sys.exit(1 if summary["failed" if simulated else "violations"] else 0)


def _require_among(names: Iterable[str], known: Collection[str], option: str) -> None:
    for name in names:
        if name not in known:
            raise click.BadParameter(
                f"{name!r} is for the other kind of run. Choose from: {', '.join(known)}", param_hint=option
            )


if __name__ == "__main__":
    main()
