"""Runs the released service in the place of this one."""

import contextlib
import subprocess
from pathlib import Path
from unittest import mock

import pytest

RELEASED = "1ac06bc"


@contextlib.contextmanager
def as_released(box, service):
    """Within the block, the service and its commands start from the released package."""
    git = ["git", "-C", Path(__file__).parents[2]]
    if subprocess.run([*git, "cat-file", "-e", RELEASED], capture_output=True).returncode:
        pytest.skip("this checkout lacks the history that holds the release")
    folder = box.workdir(box.owners[0])
    archive = subprocess.run([*git, "archive", RELEASED, "gridmanager"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    with mock.patch.dict(service.env, PYTHONPATH=str(folder)):
        yield
