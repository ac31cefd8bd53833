import os
import subprocess
import sys
from pathlib import Path

import pytest

from gridmanager_sandbox import wait_for
from gridmanager_sandbox.hung_mount import hung_mount

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
HOLDER = """
import pathlib, sys
from gridmanager_sandbox.hung_mount import hung_mount
with hung_mount(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def is_mounted(folder):
    return str(folder) in Path("/proc/self/mounts").read_text().split()


def stuck_reader(file):
    reader = subprocess.Popen(["cat", file], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: "fuse" in Path(f"/proc/{reader.pid}/wchan").read_text(), "the reader to hang")
    return reader


def test_a_reader_hangs_until_it_is_killed_or_the_mount_goes(tmp_path):
    (tmp_path / "token").write_text("text")
    with pytest.raises(ZeroDivisionError), hung_mount(tmp_path):
        killed = stuck_reader(tmp_path / "token")
        killed.kill()
        assert killed.wait(60) == -9
        left = stuck_reader(tmp_path / "token")
        raise ZeroDivisionError

    assert left.wait(60) == 1
    assert not is_mounted(tmp_path)
    assert (tmp_path / "token").read_text() == "text"


def test_it_is_unmounted_when_its_process_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], cwd=Path(__file__).parents[2], **pipes) as holder:
        holder.stdout.readline()
        assert is_mounted(tmp_path)
        holder.kill()
        wait_for(lambda: not is_mounted(tmp_path), "the mount to go")
