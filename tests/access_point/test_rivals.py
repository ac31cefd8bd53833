"""Which processes count as a stock gridmanager that claims our jobs."""

import shutil
import subprocess

import pytest

from gridmanager.access_point.stock_wrapper import exclusion
from gridmanager.access_point.takeover import _rivals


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
        assert _rivals("1", [exclusion("true", "condor")]) == [str(process.pid)] * is_rival
