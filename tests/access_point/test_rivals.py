"""Which processes count as a stock gridmanager that claims our jobs."""

import os
import shutil
import subprocess

import pytest

from gridmanager.access_point.stock_wrapper import exclusion
from gridmanager.access_point.takeover import _rivals, _Schedd

SCHEDD = _Schedd("ap", 1, os.getuid(), os.getgid())


@pytest.mark.parametrize(
    ("command", "is_rival"),
    [
        ("condor_gridmanager -C true", True),
        (f"condor_gridmanager -C true{exclusion('true', 'condor')}", False),
        ("", False),
    ],
    ids=["claims them", "leaves them", "is starting or exiting"],
)
def test_only_one_that_shows_a_claim_is_a_rival(tmp_path, monkeypatch, command, is_rival):
    monkeypatch.setenv("CONDOR_CONFIG", str(tmp_path))
    program = shutil.copy("/bin/sh", tmp_path / "condor_gridmanager")
    with subprocess.Popen([command], executable=program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"echo ready\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"ready\n"
        assert _rivals(SCHEDD, [exclusion("true", "condor")]) == [str(process.pid)] * is_rival


@pytest.mark.parametrize(("name", "is_rival"), [("ap", True), ("other", False)])
def test_one_that_another_schedd_left_behind_is_no_rival(tmp_path, monkeypatch, name, is_rival):
    monkeypatch.setenv("CONDOR_CONFIG", str(tmp_path))
    program = shutil.copy("/bin/sh", tmp_path / "condor_gridmanager")
    command = [program, "-c", "echo; read line", "-n", name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        assert _rivals(SCHEDD, [exclusion("true", "condor")]) == [str(process.pid)] * is_rival
