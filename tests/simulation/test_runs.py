"""Short runs of the whole service in memory."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.simulation.campaign import Order, runs
from benchmarks.simulation.plan import MISCHIEF
from benchmarks.simulation.planted import IN_REAL_RUN, PLANTS

ROOT = Path(__file__).parents[2]
# For each bug: a rule that it breaks, the number of faults, and the faults or the mischief that show it.
BUGS = {
    "empty-on-failure": ("falsely missing", 60, "cut replies"),
    "resubmit-lost": ("resubmitted unasked", 10, "wipe site"),
    "unguarded-status": ("hold undone", 200, "kill directory"),
    "careless-move": ("killed while running", 200, "kill directory"),
    "no-renewal": ("stale proxy", 5, "renew proxy"),
    "no-reaping": ("leak", 1, "kill site"),
    "no-catching-up": ("event count", 30, "kill service"),
    "no-search": ("event count", 30, "kill service"),
    "no-leases": ("lease lapsed", 1, "kill site"),
    "one-account": ("wrong account", 1, "kill site"),
    "outage-on-one-hang": ("falsely down", 1, "hanging calls"),
    "no-narrowing": ("late", 1, "huge copies"),
    "first-come-sites": ("late", 1, "bogus sites"),
    "first-come-places": ("late", 1, "hanging files"),
}


def rules_broken(order):
    (result,) = runs([order])
    return {each["rule"] for each in result["violations"]}


def test_jobs_come_through_faults_unharmed():
    (result,) = runs([Order(seed=4, faults=200)])
    assert not result["violations"], result["replay"]
    assert sum(result["faults"].values()) == 200
    assert result["seen"]["jobs completed while faults went on"] >= 10
    assert all(result["seen"][f"copies that ran at {site}"] > 1 for site in ("near", "arc", "batch"))


@pytest.mark.parametrize("mischief", MISCHIEF)
def test_jobs_are_on_time_beside_a_bad_neighbour(mischief):
    (result,) = runs([Order(seed=3, faults=1, only=(mischief,))])
    assert not result["violations"], result["replay"]
    assert result["seen"]["jobs of the bad neighbour"]


@pytest.mark.parametrize("bug", {**IN_REAL_RUN, **PLANTS})
def test_a_planted_bug_is_caught(bug):
    rule, faults, only = BUGS[bug]
    assert any(rule in rules_broken(Order(seed, faults, (only,), bug)) for seed in range(3, 8))


def test_a_failing_run_replays_exactly_in_a_new_process(tmp_path):
    (first,) = runs([Order(seed=7, faults=100, plant="no-reaping")], keep=tmp_path / "first")
    arguments = shlex.split(shlex.split(first["replay"])[2].removeprefix("ARGS="))
    command = [sys.executable, "-m", "benchmarks.chaos", *arguments, "--json", "--keep", tmp_path / "again"]
    again = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": "99"}, capture_output=True)
    assert again.returncode == 1, again.stderr
    assert json.loads(again.stdout)["failed"] == [{name: first[name] for name in ("seed", "replay", "violations")}]
    story = (tmp_path / "first" / "seed-7").read_text()
    assert story.count("job_completed") > 10
    assert story == (tmp_path / "again" / "seed-7").read_text()
