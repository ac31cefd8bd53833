"""The command line, where no daemon or schedd is needed."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from gridmanager import __version__
from gridmanager.cli.main import gridmanager
from tests.harness.terminal import COMMAND

MANUAL = Path(__file__).parents[2] / "docs" / "commands.md"


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "gridmanager.yaml"
    path.write_text(f"state_dir: {tmp_path}/state\n")
    return path


def run(*arguments, **variables):
    env = {**os.environ, **variables}
    return subprocess.run([*COMMAND, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=60)


def test_version():
    done = run("--version")
    assert (done.returncode, done.stdout) == (0, f"gridmanager {__version__}\n")


@pytest.mark.parametrize("name", gridmanager.commands)
def test_help_and_manual_cover_every_command_and_flag(name):
    shown = CliRunner().invoke(gridmanager, [name, "--help"])
    assert shown.exit_code == 0
    assert "--config FILE" in shown.output
    assert name in CliRunner().invoke(gridmanager, ["--help"]).output
    manual = MANUAL.read_text()
    assert f"`{name}" in manual
    assert [flag for flag in re.findall(r"^  (--[\w-]+)", shown.output, re.MULTILINE) if flag not in manual] == []


@pytest.mark.parametrize("command", ["run", "check", "status"])
def test_bad_settings_name_file_line_key_and_cure(config, command):
    config.write_text("mode: observe\npoll:\n  intervall: 5s\n")
    done = run(command, "--config", config)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(rf"gridmanager: {config}:3\b.*poll\.intervall.*\binterval\b.*\n", done.stderr)


def test_the_flag_wins_over_the_variable_on_either_side_of_the_command(config, tmp_path):
    absent = str(tmp_path / "absent.yaml")
    assert absent in run("check", "--offline", GRIDMANAGER_CONFIG=absent).stderr
    for arguments in (("--config", config, "check"), ("check", "--config", config)):
        done = run(*arguments, "--offline", "--json", GRIDMANAGER_CONFIG=absent)
        assert (done.returncode, [each["ok"] for each in json.loads(done.stdout)]) == (0, [True])


@pytest.mark.parametrize("arguments", ["status", "events --follow", "wait 1.0 --timeout 0"])
def test_without_a_daemon_nothing_can_be_found_out(config, arguments):
    done = run(*arguments.split(), "--config", config)
    assert (done.returncode, done.stdout) == (3, "")
    assert "no daemon answers" in done.stderr


@pytest.mark.parametrize("arguments", ["statu", "wait 1 --timeout soon", "jobs --state lost"])
def test_wrong_usage(config, arguments):
    done = run("--config", config, *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert arguments.split()[-1] in done.stderr


def test_commands_that_only_ask_load_nothing_heavy(config):
    imported = run("status", "--config", config, PYTHONPROFILEIMPORTTIME="1").stderr
    assert "gridmanager.cli.client" in imported
    assert not re.findall(r"\| +(htcondor2|classad2|rich|asyncio|apscheduler|cryptography)$", imported, re.MULTILINE)
