"""The one plot: how many times better than the stock gridmanager."""

from pathlib import Path

# For each figure: its title, and whether more is better.
MEASURES = {
    "cpu_s": ("CPU per poll interval", False),
    "traffic_mb": ("Traffic per poll interval", False),
    "memory_mb": ("Memory", False),
    "submitted_per_s": ("Submission rate", True),
    "completed_per_s": ("Completion rate", True),
    "latency_s": ("Remote change to local change", False),
    "local_schedd_cpu_s": ("Local schedd's CPU", False),
    "remote_schedds_cpu_s": ("Remote schedds' CPU", False),
}


def advantages(stock: dict[str, float], ours: dict[str, float]) -> dict[str, float]:
    return {
        title: ours[name] / stock[name] if more else stock[name] / ours[name]
        for name, (title, more) in MEASURES.items()
        if stock.get(name) and ours.get(name)
    }


def draw(times: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(times), list(times.values()), color="#2a6f97"), fmt="%.1f", padding=3)
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Times better than condor_gridmanager (dashed: equal)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
