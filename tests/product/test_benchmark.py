"""The benchmarks check their own counts as they go. No figure is judged here."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import churn, plot
from benchmarks.tasks import Task, run_together


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks.run", "--quick", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    return {(each["side"], each["measure"]): each["figures"] for each in results if "figures" in each}


@pytest.mark.benchmarks
def test_both_sides_are_measured_at_a_distance(tmp_path):
    figures = bench("--part", "distance", "--plot", tmp_path / "plot.png")

    assert figures["ours", "completion"].keys() == figures["stock", "completion"].keys()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.benchmarks
def test_seeded_jobs_are_started_and_ended_under_churn():
    assert bench("--part", "churn", "--side", "ours")["ours", "lag"]["never_seen"] == 0


@pytest.mark.benchmarks
def test_the_factory_goes_through_all_its_trials():
    figures = bench("--part", "at-size")

    assert figures["ours", "two holds everywhere"]["changes"] == 16
    assert figures["ours", "a quarter frozen"]["flagged"] == 0
    assert figures["ours", "a site loses all"]["lost"] == 76


@pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")
@pytest.mark.benchmarks
def test_many_owners_and_tokens_are_served_and_the_host_gets_no_account():
    accounts = Path("/etc/passwd").read_text()
    figures = bench("--part", "owners")

    assert [figures["ours", f"4 {each}, burst"]["sent"] for each in ("owners", "tokens")] == [4, 4]
    assert [each["never_arrived"] + each["status_unanswered"] for each in figures.values()] == [0] * 4
    assert Path("/etc/passwd").read_text() == accounts


def fails(_, bench):
    bench.report("first", {"figure": 1})
    raise ValueError("no more")


def hangs(_, bench):
    time.sleep(600)


def test_a_task_that_fails_or_hangs_costs_no_figure():
    results = run_together([Task("fails", "ours", fails, None, 60), Task("hangs", "ours", hangs, None, 0)])

    assert [each.get("figures") or each["error"] for each in sorted(results, key=lambda each: each["part"])] == [
        {"figure": 1},
        "ValueError: no more",
        "cut off after 0 s",
    ]


def test_the_last_result_of_each_side_is_compared():
    results = [
        {"part": "distance", "side": side, "figures": {"submitted_per_s": rate}}
        for side, rate in (("ours", 1), ("stock", 2), ("ours", 6))
    ]
    assert plot.advantages([*results, {"part": "idle", "side": "ours", "error": "?"}]) == {
        "Submission rate at 150 ms": 3
    }


@pytest.mark.parametrize(
    ("lags", "now", "late", "verdict"),
    [
        pytest.param([14] * 20, 200, 0, True, id="slower within the tolerance"),
        pytest.param([16] * 20, 200, 0, False, id="slower beyond it"),
        pytest.param([5] * 19 + [None], 200, 0, True, id="one straggler in twenty"),
        pytest.param([5] * 18 + [None] * 2, 110, 0, None, id="two may still come in time"),
        pytest.param([5] * 18 + [None] * 2, 116, 0, False, id="two are overdue"),
        pytest.param([5] * 20, 200, 11, False, id="the load itself fell behind"),
    ],
)
def test_a_rate_is_sustained_while_the_lag_does_not_grow(lags, now, late, verdict):
    first, period, seen = churn.Period(10), churn.Period(20, late=late), {}
    for code in churn.KINDS.values():
        first.made[code, "1.0"], seen[code, "1.0"] = 0, 5
        for proc, lag in enumerate(lags):
            period.made[code, f"2.{proc}"] = 100
            if lag is not None:
                seen[code, f"2.{proc}"] = 100 + lag
    assert churn.sustained(period, first, seen, now) is verdict
