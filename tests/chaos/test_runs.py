"""Short runs on real pools, by the command that `make chaos` calls."""

import json

from click.testing import CliRunner

from benchmarks.chaos.__main__ import main


def chaos(*arguments):
    result = CliRunner().invoke(main, ["--json", *arguments], catch_exceptions=False)
    assert result.stdout, result.stderr
    return result.exit_code, json.loads(result.stdout)


def test_jobs_come_through_faults_unharmed():
    status, report = chaos("--seed", "1", "--faults", "16")
    harm = [each for each in report["violations"] if each["rule"] != "late"]  # Other tests share the machine.
    assert not harm, json.dumps(harm, indent=1)
    assert status == bool(report["violations"])
    assert sum(report["faults"].values()) == 16
    timed = report["seen"]["jobs timed beside it"]
    assert timed == 16
    assert report["jobs"]["succeeded"] >= 10 + timed


def test_a_planted_bug_is_caught(tmp_path):
    outages = ("--faults", "12", "--only", "kill remote schedd", "--patience", "0")
    status, report = chaos(*outages, "--plant", "empty-on-failure", "--keep", str(tmp_path))
    assert "falsely missing" in {violation["rule"] for violation in report["violations"]}
    assert status == 1
    assert "job_missing" in next(tmp_path.glob("service-*/log")).read_text()
