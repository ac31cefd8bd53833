import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gridmanager.service.systemd import Notifier

UNITS = Path(__file__).parents[2] / "systemd"
PROGRAM = "/opt/gridmanager/bin/gridmanager"


@pytest.fixture(params=["path", "abstract"])
def listener(request, tmp_path, monkeypatch):
    name = str(tmp_path / "n") if request.param == "path" else f"@gridmanager-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("\0" + name[1:] if request.param == "abstract" else name)
        listener.settimeout(10)
        monkeypatch.setenv("NOTIFY_SOCKET", name)
        yield listener


def test_messages(listener):
    notifier = Notifier()
    notifier.ready()
    notifier.watchdog()
    notifier.status("3 jobs\nREADY=1\udcff")
    notifier.stopping()
    notifier.reloading()
    *plain, reloading = (listener.recv(8192) for _ in range(5))
    assert plain == [b"READY=1", b"WATCHDOG=1", rb"STATUS=3 jobs\nREADY=1\xff", b"STOPPING=1"]
    assert int(reloading.removeprefix(b"RELOADING=1\nMONOTONIC_USEC=")) > 0


def test_a_long_status_fits_in_a_message(listener):
    Notifier().status("\U0001f600" * 5000)
    assert 1000 < len(listener.recv(65536)) < 4096


def test_a_listener_that_stalls_or_goes_away_does_no_harm(listener):
    notifier = Notifier()
    for _ in range(2000):
        notifier.watchdog()
    assert listener.recv(100) == b"WATCHDOG=1"
    listener.close()
    notifier.stopping()


@pytest.mark.parametrize(
    ("microseconds", "process", "interval"),
    [("60000000", "", 30), ("1000000", "own", 0.5), ("1000000", "0", None), ("0", "", None), ("soon", "", None)],
)
def test_watchdog_interval_and_a_clean_environment(listener, monkeypatch, microseconds, process, interval):
    monkeypatch.setenv("WATCHDOG_USEC", microseconds)
    monkeypatch.setenv("WATCHDOG_PID", process.replace("own", str(os.getpid())))
    assert Notifier().watchdog_interval == interval
    assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"} & set(os.environ)


def test_outside_systemd(monkeypatch):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    notifier = Notifier()
    notifier.ready()
    assert notifier.watchdog_interval is None


@pytest.mark.parametrize(
    ("file", "unit"),
    [("gridmanager.service", "gridmanager.service"), ("gridmanager@.service", "gridmanager@a.service")],
)
def test_systemd_accepts_the_unit(tmp_path, file, unit):
    text = (UNITS / file).read_text()
    assert f"\nExecStart={PROGRAM} run" in text
    # systemd-analyze wants the program to exist.
    (tmp_path / unit).write_text(text.replace(PROGRAM, sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / unit], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    # A misspelt directive is only a warning, and the host's own units may draw others.
    assert unit not in result.stdout + result.stderr


def test_the_template_differs_only_in_what_names_the_instance():
    plain, template = (
        set((UNITS / file).read_text().splitlines()) for file in ("gridmanager.service", "gridmanager@.service")
    )
    differing = {line.partition("=")[0] for line in plain ^ template if not line.startswith("#")}
    commands = {"ExecStart", "ExecReload"}
    assert differing == {"Description", "EnvironmentFile", "StateDirectory", "SyslogIdentifier", *commands}
