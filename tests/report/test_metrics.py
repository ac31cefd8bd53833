import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gridmanager.core.events import Event
from gridmanager.core.outcomes import Outcome
from gridmanager.report import metrics_server
from gridmanager.report.metrics import Metrics
from gridmanager.report.metrics_server import MetricsServer
from gridmanager.report.samples import ResourceSample, SiteSample, Snapshot

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "config" / "alerts.yml"
ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")
SNAPSHOT = Snapshot(
    "observe",
    local_up=True,
    reload_ok=False,
    invalid_jobs=4,
    resources=[
        ResourceSample("ce", "cm", "ann", "up", False, {("found", "IDLE"): 2, ("missing", None): 1}, 1, 900),
        ResourceSample("ce", "cm", "ann", "denied", False, {("found", "IDLE"): 3}, 2, 800),
        ResourceSample("ce", "cm", "ann", "up", False, {}, 0, 5),
        ResourceSample("ce", "cm", "bob", "up", True, {("unsubmitted", None): 1}, 0, None),
        ResourceSample('x"} 1\n\udcff\\', "cm", "bob", "unknown", False, {}, 0, None),
    ],
    sites=[SiteSample("ce", "cm", 700, 60, "flaky"), SiteSample("new", "cm", None, 300)],
)


def promtool(*arguments, stdin=None):
    program = shutil.which("promtool", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    assert program, "promtool is needed: `make test` provides it"
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, timeout=120)
    return result.returncode, (result.stdout + result.stderr).decode()


def used_metrics():
    metrics = Metrics()
    metrics.observe(Event("poll", "", {"schedd": "ce", "pool": "cm", "seconds": 0.3}, 1.0))
    metrics.count_failure("ce", "cm", "timeout")
    metrics.add_site("ce", "cm")
    metrics.count_outcome("ce", "cm", Outcome(1.0, wait=90))
    for _ in range(2):
        metrics.count_outcome("ce", "cm", Outcome(1.0, "failed", reason="private", core_seconds=80, cpu_seconds=7))
    return metrics


def values(metrics):
    """Each value by its name and its label values, in the order of the labels' names."""
    return {
        (sample.name.removeprefix("gridmanager_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(metrics.render(SNAPSHOT).decode())
        for sample in family.samples
    }


def test_resources_are_aggregated_by_site_and_owner():
    found = values(used_metrics())
    expected = {
        ("resource_up", "ann", "cm", "ce"): 0,
        ("resource_up", "bob", "cm", "ce"): 1,
        ("resources", "ann", "cm", "ce", "up"): 2,
        ("resource_drained", "bob", "cm", "ce"): 1,
        ("jobs", "ann", "cm", "IDLE", "ce", "found"): 5,
        ("jobs", "ann", "cm", "none", "ce", "missing"): 1,
        ("missing_jobs", "ann", "cm", "ce"): 1,
        ("missing_jobs", "bob", "cm", "ce"): 0,
        ("orphan_jobs", "ann", "cm", "ce"): 3,
        ("credential_expiry_timestamp_seconds", "ann", "cm", "ce"): 800,
        ("credential_expiry_timestamp_seconds", "bob", "cm", "ce"): None,
        ("last_poll_timestamp_seconds", "cm", "ce"): 700,
        ("last_poll_timestamp_seconds", "cm", "new"): None,
        ("poll_interval_seconds", "cm", "new"): 300,
        ("poll_duration_seconds_sum", "cm", "ce"): 0.3,
        ("poll_failures_total", "timeout", "cm", "ce"): 1,
        ("outcomes_total", "failed", "cm", "ce"): 2,
        ("outcomes_total", "succeeded", "cm", "ce"): 0,
        ("core_seconds_total", "cm", "ce"): 160,
        ("cpu_seconds_total", "cm", "ce"): 14,
        ("wait_seconds_bucket", "60.0", "cm", "ce"): 0,
        ("wait_seconds_bucket", "600.0", "cm", "ce"): 1,
        ("site_verdict", "cm", "ce", "flaky"): 1,
        ("events_total", "poll"): 1,
        ("events_total", "orphan"): 0,
        ("mode", "observe"): 1,
        ("local_up",): 1,
        ("last_reload_successful",): 0,
        ("invalid_jobs",): 4,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert "private" not in str(found)


def test_a_forgotten_site_leaves_no_counters():
    metrics = used_metrics()
    metrics.count_failure("other", "cm", "refused")
    metrics.forget("ce", "cm")
    metrics.forget("never seen", "cm")
    left = [key for key in values(metrics) if "cm" in key and key[0].endswith(("_total", "_sum"))]
    assert left == [("poll_failures_total", "refused", "cm", "other")]


def test_promtool_accepts_the_metrics():
    assert promtool("check", "metrics", stdin=used_metrics().render(SNAPSHOT)) == (0, "")


@pytest.mark.parametrize("arguments", [("check", "rules", ALERTS), ("test", "rules", ALERT_TESTS)])
def test_promtool_accepts_the_alerts(arguments):
    status, output = promtool(*arguments)
    assert status == 0, output


def test_alerts_use_real_metrics_and_all_are_tested_and_documented():
    exported = set(re.findall(r"# TYPE gridmanager_(\w+)", used_metrics().render(SNAPSHOT).decode()))
    assert set(re.findall(r"gridmanager_(\w+)", ALERTS.read_text())) <= exported
    alerts = {rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
    assert alerts == set(re.findall(r"alertname: (\w+)", ALERT_TESTS.read_text()))
    assert exported | alerts <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "monitoring.md").read_text()))


async def ask(server, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(f"{request}\r\n\r\n".encode())
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    return int(head.split()[1]), body


def serve(test, snapshot=lambda: SNAPSHOT, ready=lambda: True):
    async def main():
        server = MetricsServer(used_metrics(), ("127.0.0.1", 0), snapshot, ready)
        try:
            return await asyncio.wait_for(test(server), 30)
        finally:
            server.close()

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("line", "ready", "status"),
    [
        ("GET /healthz HTTP/1.1", False, 200),
        ("GET /readyz HTTP/1.1", False, 503),
        ("GET /readyz?verbose HTTP/1.0", True, 200),
        ("HEAD /metrics HTTP/1.1", True, 200),
        ("GET /other HTTP/1.1", True, 404),
        ("POST /metrics HTTP/1.1", True, 405),
        ("hello", True, 400),
        pytest.param(f"GET /{'x' * 9000} HTTP/1.1", True, 400, id="oversized"),
    ],
)
def test_routes(line, ready, status):
    answer, body = serve(lambda server: ask(server, line), ready=lambda: ready)
    assert answer == status
    assert bool(body) != line.startswith("HEAD")


def test_scrapes_share_a_snapshot_taken_on_the_loop_until_it_is_old():
    threads = []

    async def test(server):
        pages = await asyncio.gather(*(ask(server, "GET /metrics HTTP/1.1") for _ in range(20)))
        assert all(b"gridmanager_resource_up{" in body for _, body in pages)
        assert threads == [threading.current_thread()]
        while len(threads) < 2:
            await ask(server, "GET /metrics HTTP/1.1")
            await asyncio.sleep(0.05)

    serve(test, snapshot=lambda: threads.append(threading.current_thread()) or SNAPSHOT)


def test_a_failing_snapshot_is_an_error_page(caplog):
    assert serve(lambda server: ask(server, "GET /metrics HTTP/1.1"), snapshot=lambda: 1 / 0)[0] == 500
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("clients", "deadline"), [(80, 600), (1, 0.5)])
def test_idle_clients_are_dropped_and_lock_nobody_out(monkeypatch, clients, deadline):
    monkeypatch.setattr(metrics_server, "CLIENT_DEADLINE", deadline)

    async def test(server):
        idle = [await asyncio.open_connection("127.0.0.1", server.port) for _ in range(clients)]
        assert await idle[0][0].read() == b""
        assert (await ask(server, "GET /healthz HTTP/1.1"))[0] == 200
        for _, writer in idle:
            writer.close()

    serve(test)


def test_a_loop_that_is_stuck_is_not_healthy(monkeypatch):
    monkeypatch.setattr(metrics_server, "CLIENT_DEADLINE", 0.2)

    async def test(server):
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:  # This blocks the loop.
            client.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            return client.recv(100)

    assert b" 200 " not in serve(test)


def test_an_address_is_refused_until_its_server_closes():
    async def test(server):
        arguments = (Metrics(), ("127.0.0.1", server.port), lambda: SNAPSHOT, lambda: True)
        with pytest.raises(OSError, match="in use"):
            MetricsServer(*arguments)
        server.close()
        MetricsServer(*arguments).close()

    serve(test)
