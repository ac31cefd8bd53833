"""A command that is forked does what one in a new interpreter does."""

import os
import signal
import sys

import pytest

from gridmanager_sandbox.keeper import Keeper
from tests.harness.preloaded import CHECKOUT


@pytest.mark.parametrize("arguments", [["--version"], ["nosuch"], ["check", "--offline"], ["status"], ["run"]])
def test_a_command_ends_alike(tmp_path, arguments):
    os.mkfifo(config := tmp_path / "fifo") if arguments == ["run"] else (config := tmp_path / "yaml").write_text("")
    usual = {**os.environ, "PYTHONPATH": CHECKOUT, "GRIDMANAGER_CONFIG": config.name, "STATE_DIRECTORY": str(tmp_path)}
    keeper, results, forked = Keeper(None), [], []
    try:
        for number, environment in enumerate((usual, {**usual, "PYTHONNOUSERSITE": "yes"})):
            streams = tmp_path / f"{number}.out", tmp_path / f"{number}.err"
            process = keeper.spawn([sys.executable, "-m", "gridmanager", *arguments], environment, tmp_path, *streams)
            if arguments == ["run"]:
                with config.open("w"), open(f"/proc/{process.pid}/cmdline") as command:  # It waits for its settings.
                    forked.append("preloaded" in command.read())
                    process.send_signal(signal.SIGTERM)
                    process.wait()
            results.append((process.wait(), *(each.read_text() for each in streams)))
    finally:
        keeper.close()
    assert results[0] == results[1]
    assert forked in ([], [True, False])
