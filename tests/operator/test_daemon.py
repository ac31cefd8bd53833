"""`run` and `check`: signals, systemd, reloads, and a history database in trouble."""

import resource
import signal
import socket
import sqlite3
from contextlib import closing, suppress

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.seeding import grid_jobs, placed_jobs
from tests.harness.services import PATIENT, answer, prose


@pytest.fixture(scope="module")
def pools(module_box):
    return module_box.pool("ap", stock=False), module_box.pool("site")


@pytest.fixture
def service(module_box, pools):
    service = module_box.service(pools[0], PATIENT)
    yield service
    if service.alive():
        service.stop()
    assert service.events("internal_error") == []


def test_signals_stop_it_cleanly_and_a_second_daemon_is_refused(service):
    first = service.start().pid
    second = service.cli("run")
    assert second.returncode == 1
    assert f"already running on {service.state_dir}" in second.stderr
    assert (service.status()["mode"], service.pid) == ("observe", first)
    assert service.stop() == 0
    service.start().process.send_signal(signal.SIGINT)
    assert service.process.wait() == 0
    assert [each["event"] for each in service.events(("started", "stopped"))] == ["started", "stopped"] * 2
    assert service.output.read_text() == ""
    assert service.cli("status").returncode == 3


def test_systemd_hears_of_start_reload_and_stop_and_is_fed_while_all_is_down(box):
    access_point, site = box.pool("ap", stock=False), box.pool("site")
    placed_jobs(box, access_point, site)
    service, heard = box.service(access_point, PATIENT), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(box.folder / "notify"))
        systemd.settimeout(60)

        def hear(text):
            for _ in range(500):
                heard.append(systemd.recv(4096).decode())
                if text in heard[-1]:
                    return
            pytest.fail(f"no {text} among {set(heard)}")

        service.env |= {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "2000000"}
        service.start()
        hear("READY=1")
        hear("STATUS=1 job at 1 resource.")
        site.kill()
        hear("1 down")
        hear("WATCHDOG=1")
        access_point.kill()
        hear("the local schedd is down")
        hear("WATCHDOG=1")
        for number, messages in ((signal.SIGHUP, ["RELOADING=1", "READY=1"]), (signal.SIGTERM, ["STOPPING=1"])):
            service.process.send_signal(number)
            for message in messages:
                hear(message)
    assert service.process.wait() == 0
    refused = service.cli("check")
    assert refused.returncode == 3
    assert "CONDOR_CONFIG" in refused.stderr


def test_check_says_how_to_mend_manage_mode(module_box):
    service = module_box.service(module_box.pool("stock"), PATIENT)
    assert "stock@localhost answers" in prose(service, "check")
    service.configure({"mode": "manage"})
    for command in ("check", "run"):
        refused = service.cli(command)
        assert refused.returncode == 2
        assert "condor-config" in refused.stderr
    service.take_over()
    assert all(each["ok"] for each in answer(service, "check"))


def test_reload_applies_what_it_can_and_names_the_rest(module_box, pools, service):
    access_point, site = pools
    _, copies = placed_jobs(module_box, access_point, site)
    service.configure({"poll": {"interval": "1000d"}})
    service.start().wait_event("poll")
    hooked = service.folder / "hooked"
    reloaded = service.reload(
        {
            "resources": [{"match": "site@*", "poll": {"interval": "300ms"}}],
            "hooks": [{"events": ["job_status"], "command": ["/usr/bin/tee", "-a", hooked]}],
            "mode": "manage",
            "local": {"constraint": "false"},
        }
    )
    assert reloaded["needs_restart"] == "mode,local.constraint"
    site.run("condor_hold", *copies)
    assert service.wait_event("job_status", remote_status="HELD")["previous"] == "IDLE"
    wait_for(lambda: hooked.exists() and '"HELD"' in hooked.read_text(), "the new hook")
    assert service.status()["mode"] == "observe"

    failed = service.reload({"poll": {"interval": "often"}})
    assert (failed["event"], failed["level"]) == ("reload_failed", "error")
    assert "poll.interval" in failed["reason"]
    service.wait_event("poll", after=len(service.events()), count=2)

    service.configure({"poll": {"interval": 1}, "log": {"format": "text", "level": "info", "file": f"{service.log}2"}})
    service.process.send_signal(signal.SIGHUP)
    service.wait_event("reloaded", count=2)
    site.run("condor_release", *copies)
    wait_for(lambda: "remote_status=IDLE" in service.log.read_text(), "a line of text in the new log")
    assert " debug " not in service.log.read_text()


def test_history_outlives_kill_9_and_nothing_is_announced_twice(module_box, pools, service):
    access_point, site = pools
    (lost, _), copies = placed_jobs(module_box, access_point, site, 2)
    grid_jobs(module_box, access_point, f"condor nowhere 127.0.0.1:{module_box.port()}")
    service.start().wait_event("poll")
    site.run("condor_rm", copies[0])
    service.wait_event("job_fate", job=lost)
    service.wait_event("resource_down")
    before = prose(service, "events")
    service.kill()
    seen = len(service.events())
    service.start()
    prose(service, "poll", status=1)
    assert prose(service, "events").startswith(before)
    assert service.events(("job_missing", "job_fate", "job_status", "resource_down"), after=seen) == []
    assert "condor_rm" in service.job(lost)["reason"]
    assert [each["event"] for each in answer(service, "history", lost)[0]["events"]] == ["job_missing", "job_fate"]

    assert service.reload({"history": {"keep": "10ms"}})["event"] == "reloaded"
    wait_for(lambda: "job_missing" not in service.cli("events").stdout, "old events to be pruned")
    assert service.job(lost)["state"] == "missing"


def test_a_damaged_history_is_set_aside_and_a_newer_one_refused(module_box, pools, service):
    placed_jobs(module_box, *pools)
    service.state_dir.mkdir()
    database, rubbish = service.state_dir / "history.db", b"not a database" * 500
    database.write_bytes(rubbish)
    service.start().wait_event("history_recovered")
    service.wait_event("poll")
    assert [path.read_bytes() for path in service.state_dir.glob("history.db.damaged-*")] == [rubbish]
    assert "history_failed" in prose(service, "events")
    service.stop()

    with closing(sqlite3.connect(database)) as newer:
        newer.execute("PRAGMA user_version = 99")
    before = database.read_bytes()
    refused = service.cli("run")
    assert (refused.returncode, database.read_bytes()) == (2, before)
    assert "upgrade gridmanager" in refused.stderr


def test_polling_goes_on_while_the_history_cannot_be_written(module_box, pools, service):
    access_point, site = pools
    (job,), copies = placed_jobs(module_box, access_point, site)
    service.configure({"log": {"level": "info"}})
    service.start()
    wait_for(lambda: service.cli("poll", site.name).returncode == 0, "a poll")
    limits = resource.prlimit(service.pid, resource.RLIMIT_FSIZE)
    written = (service.state_dir / "history.db-wal").stat().st_size
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (written, limits[1]))  # The log is far shorter.
    try:
        site.run("condor_hold", *copies)
        service.wait_event("job_status", job=job, remote_status="HELD")
        service.wait_event("history_failed")
        site.run("condor_release", *copies)
        service.wait_event("job_status", job=job, previous="HELD")
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(service.pid, resource.RLIMIT_FSIZE, limits)
    assert service.wait_event("history_recovered")["dropped"] == 0
    events = answer(service, "history", job)[0]["events"]
    assert [each["remote_status"] for each in events] == ["HELD", "IDLE"]
