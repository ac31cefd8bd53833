"""`make bench`: measures on real pools, and prints the figures as JSON. Run nothing else meanwhile."""

import json
from pathlib import Path

import click

from benchmarks import at_size, latency, plot, side_by_side

PARTS = ("side-by-side", "latency", "at-size")


@click.command()
@click.option("--quick", is_flag=True, help="A small size that only shows that the benchmark still runs.")
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=PARTS, help="Default: all.")
@click.option("--side", "sides", multiple=True, type=click.Choice(["ours", "stock"]), default=["ours", "stock"])
@click.option("--plot", "picture", type=click.Path(path_type=Path), help="Draw the comparison into this PNG file.")
def main(quick: bool, parts: tuple[str, ...], sides: tuple[str, ...], picture: Path | None) -> None:
    figures: dict[str, dict[str, float]] = {side: {} for side in sides}
    compared = []
    if "side-by-side" in parts:
        size = side_by_side.Size(40, 20, 2, 2) if quick else side_by_side.Size(10_000, 2_000, 20, 5)
        compared.append(side_by_side.run(size, list(sides)))
    if "latency" in parts:
        compared.append(latency.run(4, 2, list(sides)) if quick else latency.run(40, 120, list(sides)))
    for results in compared:
        for side in sides:
            figures[side].update(results[side])
    if len(sides) == 2 and compared:
        figures["times better"] = plot.advantages(figures["stock"], figures["ours"])
        if picture:
            plot.draw(figures["times better"], picture)
    if "at-size" in parts:
        figures.update(at_size.run(at_size.Size(400, 4, 4, 4) if quick else at_size.Size(100_000, 200, 300, 130)))
    rounded = {
        group: {name: round(value, 3) for name, value in each.items()} for group, each in figures.items() if each
    }
    print(json.dumps(rounded, indent=2))


if __name__ == "__main__":
    main()
