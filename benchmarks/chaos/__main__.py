"""The command line."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import click

from benchmarks.chaos.plan import KINDS, make_plan
from benchmarks.chaos.planted.sitecustomize import PLANTS
from benchmarks.chaos.report import as_text, summarize
from benchmarks.chaos.run import run
from gridmanager_sandbox import SandboxError


@click.command()
@click.option("--seed", default=1, show_default=True, help="The same seed gives the same faults, jobs and actions.")
@click.option("--faults", default=500, show_default=True, type=click.IntRange(min=1), help="About one a second.")
@click.option("--only", multiple=True, type=click.Choice(list(KINDS)), help="Only this kind of fault. May be repeated.")
@click.option("--plant", type=click.Choice(list(PLANTS)), help="Plant this bug in the service, to test the checker.")
@click.option("--patience", default=90, show_default=True, help="Seconds to wait at the end for the next job to leave.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Copy a failed run's logs here.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def main(
    seed: int, faults: int, only: tuple[str, ...], plant: str | None, patience: int, keep: Path | None, as_json: bool
) -> None:
    """Runs jobs on throwaway real pools under faults, then checks that none came to harm.

    Exits with 1 on any violation, and with 3 if the run could not be finished.
    """
    began = time.monotonic()
    try:
        evidence = run(
            make_plan(seed, faults, only or tuple(KINDS)), plant, patience, keep, partial(click.echo, err=True)
        )
    except SandboxError as error:
        click.echo(f"The run broke off: {error}", err=True)
        sys.exit(3)
    summary = {"seed": seed, "plant": plant, "seconds": round(time.monotonic() - began), **summarize(evidence)}
    click.echo(json.dumps(summary, indent=2) if as_json else as_text(summary))
    sys.exit(1 if summary["violations"] else 0)


if __name__ == "__main__":
    main()
