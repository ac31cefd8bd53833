"""What systemd is told when things go wrong, and what the daemon keeps from those who ask too much."""

import json
import os
import re
import select
import shlex
import subprocess
from pathlib import Path

import pytest

from gridmanager.service.api.control import REPLIES_PER_USER
from gridmanager_sandbox import wait_for
from tests.harness.seeding import grid_jobs
from tests.harness.services import PATIENT, connect
from tests.harness.terminal import COMMAND

UNIT = (Path(__file__).parents[2] / "systemd" / "gridmanager.service").read_text()
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")


@pytest.fixture(scope="module")
def pool(module_box):
    return module_box.pool("ap", stock=False)


def test_a_fatal_error_at_start_has_the_priority_err(tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("mode: neither\n")
    with (tmp_path / "journal").open("w+") as journal:
        status = os.fstat(journal.fileno())
        env = {**os.environ, "JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
        assert subprocess.run([*COMMAND, "run", "--config", settings], env=env, stderr=journal).returncode == 2
    assert (tmp_path / "journal").read_text().startswith("<3>gridmanager: ")


def test_the_units_reload_fails_when_the_daemons_does(module_box, pool):
    service = module_box.service(pool, PATIENT).start()

    def reload(settings):
        seen, log = len(service.events()), service.settings["log"]["file"]
        service.configure(settings)
        service.settings["log"]["file"] = log
        lines = [line.replace("$MAINPID", str(service.pid)) for line in re.findall("^ExecReload=(.*)", UNIT, re.M)]
        script = " && ".join(lines).replace("/opt/gridmanager/bin/gridmanager", shlex.join(COMMAND))
        worked = subprocess.run(script.replace("/bin/kill", "kill"), shell=True, env=service.env).returncode == 0
        return worked, service.wait_event(("reloaded", "reload_failed"), after=seen)["event"]

    assert reload({"poll": {"interval": "soon"}}) == (False, "reload_failed")
    assert reload({"poll": {"interval": "2s"}, "log": {"file": "/no/such/folder/log"}}) == (False, "reload_failed")
    assert reload({}) == (True, "reloaded")
    service.stop()


def test_the_unit_may_not_give_files_away():
    assert "CAP_CHOWN" not in UNIT


@needs_root
def test_only_the_operator_reads_a_failed_hooks_words(module_box, pool):
    hook = {"events": ["started"], "command": ["/bin/sh", "-c", "echo hunter2 >&2; exit 1"]}
    service = module_box.service(pool, {**PATIENT, "hooks": [hook]}).start()
    assert service.wait_event("hook_failed")["stderr"] == "hunter2"
    for user, shown in ((None, "hunter2"), (module_box.owners[0], "")):
        events = map(json.loads, service.cli("events", "--json", user=user).stdout.splitlines())
        assert [each["stderr"] for each in events if each["event"] == "hook_failed"] == [shown]
    service.stop()


def test_a_flood_of_questions_is_answered_a_few_at_a_time_whoever_asks(module_box, pool):
    grid_jobs(module_box, pool, "condor far@localhost 127.0.0.1:1", 2000)
    service = module_box.service(pool, PATIENT).start()
    wait_for(lambda: service.cli("jobs").returncode < 2, "the queue to be read")
    connections = [connect(service) for _ in range(20)]
    for each in connections:
        each.sendall(b'{"command": "jobs"}\n')

    def being_answered():
        return select.select(connections, [], [], 0)[0]

    wait_for(lambda: len(being_answered()) >= REPLIES_PER_USER, "the first replies")
    assert service.cli("poll").returncode in (0, 1)  # An order doesn't wait behind them.
    assert len(being_answered()) == REPLIES_PER_USER
    while connections:
        each = wait_for(being_answered, "the next reply")[0]
        assert len(json.loads(each.makefile().readline())["result"]) == 2000
        connections.remove(each)
        each.close()
