"""The one plot: how many times better than the stock gridmanager."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.tasks import Result

# For each part's figure: its title, and whether more is better.
MEASURES = {
    ("side-by-side", "cpu_s"): ("CPU per poll interval", False),
    ("side-by-side", "traffic_mb"): ("Traffic per poll interval", False),
    ("side-by-side", "memory_mb"): ("Memory", False),
    ("side-by-side", "submitted_per_s"): ("Submission rate", True),
    ("side-by-side", "completed_per_s"): ("Completion rate", True),
    ("latency", "latency_s"): ("Remote change to local change", False),
    ("side-by-side", "local_schedd_cpu_s"): ("Local schedd's CPU", False),
    ("side-by-side", "remote_schedds_cpu_s"): ("Remote schedds' CPU", False),
    ("idle", "sites_cores"): ("Remote schedds' CPU, default settings", False),
    ("distance", "submitted_per_s"): ("Submission rate at 150 ms", True),
    ("distance", "completed_per_s"): ("Completion rate at 150 ms", True),
    ("arc", "submitted_per_s"): ("Submission rate to an ARC CE at 150 ms", True),
    ("churn", "start_median_s"): ("Lag of a start under churn", False),
    ("churn", "end_median_s"): ("Lag of an end under churn", False),
    ("churn", "highest_rate"): ("Highest rate of churn", True),
}


def advantages(results: Iterable[Result]) -> dict[str, float]:
    """Of a figure that was measured again, the last counts."""
    figures = {
        (result["side"], result["part"], name): value
        for result in results
        for name, value in result.get("figures", {}).items()
    }
    return {
        title: round(ours / stock if more else stock / ours, 2)
        for key, (title, more) in MEASURES.items()
        if (ours := figures.get(("ours", *key))) and (stock := figures.get(("stock", *key)))
    }


def draw(times: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1 + 0.3 * len(times)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(times), list(times.values()), color="#2a6f97"), fmt="%.1f", padding=3)
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Times better than condor_gridmanager (dashed: equal)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
