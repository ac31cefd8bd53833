"""`events`, hooks, metrics and the warning about a credential."""

import http.client
import json
import re
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gridmanager_sandbox import wait_for
from tests.harness.queues import cluster
from tests.harness.seeding import grid_jobs, placed_jobs
from tests.harness.services import PATIENT, connect, prose

BURST = 1_000  # Their events overfill a socket's buffer several times.


def lines(path):
    whole = path.read_text().rpartition("\n")[0] if path.exists() else ""
    return [json.loads(line) for line in whole.splitlines()]


def test_a_burst_reaches_subscribers_and_hooks_despite_stuck_ones(box):
    access_point, site = box.pool("ap", stock=False), box.pool("site")
    jobs, copies = placed_jobs(box, access_point, site, BURST)
    folder = box.folder
    recorder = ["/bin/sh", "-c", 'echo "$1" >> "$0/starts"; cat >> "$0/hooked"', folder, "$(id); *"]
    hooks = [
        {"events": ["job_missing"], "command": recorder},
        {"events": ["job_missing"], "command": ["/bin/sleep", "600"], "timeout": "200ms"},
        {"events": ["job_missing"], "command": ["/bin/sh", "-c", "echo pager is off >&2; exit 7"]},
    ]
    service = box.service(access_point, {**PATIENT, "hooks": hooks}).start()
    service.wait_event("poll")
    followers = [service.spawn("events", "--follow") for _ in range(2)]
    wait_for(lambda: all(lines(each.stdout) for each in followers), "the subscribers to connect")
    followers[1].send_signal(signal.SIGSTOP)
    with connect(service) as dead:
        dead.sendall(b'{"command": "events", "follow": true}\n')
    site.run("condor_rm", cluster(copies))

    def missing(path):
        return sorted(each["job"] for each in lines(path) if each["event"] == "job_missing")

    for path in (followers[0].stdout, folder / "hooked"):
        wait_for(lambda path=path: missing(path) == sorted(jobs), f"every loss in {path.name}", 120)
    starts = (folder / "starts").read_text().splitlines()
    assert set(starts) == {"$(id); *"}
    assert len(starts) < BURST / 20
    service.wait_event("hook_failed", command="/bin/sleep")
    assert "pager is off" in service.wait_event("hook_failed", command="/bin/sh")["stderr"]
    service.wait_event("job_fate", count=BURST, timeout=120)
    assert site.commands("QUERY_SCHEDD_HISTORY") in range(1, 30)

    service.stop()
    service.start()
    followers[1].send_signal(signal.SIGCONT)
    recorded = [json.loads(line) for line in service.cli("events").stdout.splitlines()]
    for each in followers:
        wait_for(lambda each=each: lines(each.stdout)[: len(recorded)] == recorded, "every event, once and in order")
    rest = prose(service, "events", "--after", str(recorded[-3]["seq"])).splitlines()
    assert [json.loads(line) for line in rest[:2]] == recorded[-2:]
    assert {"seq", "time", "level", "event", "message"} <= recorded[0].keys()


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize("mode", ["observe", "manage"])
def test_metrics_and_the_warning_follow_jobs_sites_and_credentials(box, mode):
    access_point, site, owner = box.pool("ap", stock=mode == "manage"), box.pool("site", tokens=True), box.owners[0]
    port = box.port()
    settings = {"mode": mode, "metrics": {"listen": f"127.0.0.1:{port}"}, "credentials": {"warn_before": "30m"}}
    service = box.service(access_point, {**PATIENT, **settings})
    if mode == "manage":
        service.take_over()
    service.start()
    folder, jobs = box.workdir(owner), []
    for name, lifetime in (("long-token", 7200), ("short-token", 1200)):
        extra = f"scitokens_file = {box.token(folder / name, owner, lifetime=lifetime)}"
        if mode == "manage":
            jobs += grid_jobs(box, access_point, site.resource, 2, extra)
        else:
            jobs += placed_jobs(box, access_point, site, 2, extra)[0]

    def samples(name, **labels):
        families = text_string_to_metric_families(get(port, "/metrics")[1])
        found = [each for family in families for each in family.samples if each.name == f"gridmanager_{name}"]
        return [each.value for each in found if labels.items() <= each.labels.items()]

    def expect(name, value, **labels):
        wait_for(lambda: samples(name, **labels) == [value], f"{name} to be {value}")

    expect("jobs", 4, state="found", remote_status="IDLE", schedd=site.name, owner=owner)
    expect("resource_up", 1)
    assert get(port, "/readyz")[0] == 200
    assert "-token" not in get(port, "/metrics")[1]
    assert samples("poll_duration_seconds_count")[0] >= 1

    warning = service.wait_event("credential_expiring")
    assert (warning["credential"], warning["level"]) == (str(folder / "short-token"), "warning")
    left = samples("credential_expiry_timestamp_seconds")[0] - samples("last_poll_timestamp_seconds")[0]
    assert 900 < left <= 1200
    assert re.search(r"short-token, is good and expires in (1\d|20)m", prose(service, "why", jobs[-1]))

    lost = service.job(jobs[0])["remote_id"]
    site.run("condor_qedit", lost, "LeaveJobInQueue", "false", user=owner)
    site.run("condor_rm", lost, user=owner)
    expect("missing_jobs", 1)
    expect("orphan_jobs", 0)
    service.reload({"poll": {"interval": "often"}})
    expect("last_reload_successful", 0)
    site.kill()
    expect("resource_up", 0)
    assert sum(samples("poll_failures_total")) >= 1
    access_point.kill()
    wait_for(lambda: get(port, "/readyz")[0] == 503, "readiness to go")
    assert get(port, "/healthz")[0] == 200
    assert len(service.events("credential_expiring")) == 1
    assert (folder / "short-token").read_text().strip() not in service.log.read_text()
