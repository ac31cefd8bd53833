import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_still_runs(tmp_path):
    """It checks its own counts as it goes. No figure is judged here."""
    parts = ["--part", "side-by-side", "--part", "at-size", "--plot", tmp_path / "plot.png"]
    command = [sys.executable, "-m", "benchmarks.run", "--quick", *parts]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["ours"].keys() == figures["stock"].keys()
    assert figures["a site loses all"]["lost"] == 80
    assert figures["a quarter frozen"]["flagged"] == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
