"""`wait`, `history` and `why` over whole lives, under the stock gridmanager and under this one."""

import re
from types import SimpleNamespace

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.queues import cluster
from tests.harness.seeding import grid_jobs
from tests.harness.services import PATIENT, answer, prose
from tests.harness.terminal import on_terminal, terminal, widest

PAYLOAD = '#!/bin/sh\nwhile [ ! -e "$1" ]; do sleep 0.2; done\nexit "$2"\n'
NEVER_STARTS = "+remote_Requirements = false\nrequirements = false"


@pytest.fixture(scope="module", params=["observe", "manage"])
def world(request, module_box):
    box = module_box
    access_point, site = box.pool(f"ap-{request.param}"), box.pool(f"site-{request.param}", slots=3)
    service = box.service(access_point, {**PATIENT, "mode": request.param, "submit": {"retry_delay": 1}})
    if request.param == "manage":
        service.take_over()
    folder = box.workdir(box.owners[0])
    (folder / "payload").write_text(PAYLOAD)
    (folder / "payload").chmod(0o755)

    def submit(gate, code=0, count=1, extra=""):
        payload = f"executable = {folder}/payload\narguments = {folder / gate} {code}\n{extra}"
        return grid_jobs(box, access_point, site.resource, count, payload)

    prose(service.start(), "poll")  # Jobs that its first read finds have no `job_seen`.
    yield SimpleNamespace(
        box=box,
        mode=request.param,
        access_point=access_point,
        site=site,
        service=service,
        submit=submit,
        open=lambda gate: (folder / gate).touch(),
    )
    assert service.events("internal_error") == []
    service.stop()
    for pool in (access_point, site):
        pool.stop()


def outcomes(service, *arguments, status):
    return [(row["outcome"], row["exit_code"]) for row in answer(service, "wait", *arguments, status=status)]


def test_waiting_through_restarts_then_looking_back(world):
    service, access_point = world.service, world.access_point
    (good, bad), (slow,) = world.submit("first", "$(Process)", 2), world.submit("second")
    for job in (good, bad, slow):
        service.wait_event("job_status", job=job, remote_status="RUNNING", timeout=180)
    assert outcomes(service, good, "--timeout", "0", status=3) == [(None, None)]
    assert "gave up after 1s" in service.cli("wait", good, "--timeout", "1s").stderr
    assert "Nothing: it is running" in prose(service, "why", good)

    with terminal(service, "wait", cluster([good]), slow) as screen:
        screen.wait_for("0/3")
        service.kill()
        service.start()
        world.open("first")
        assert outcomes(service, good, slow, "--any", status=0) == [("succeeded", 0), (None, None)]
        screen.wait_for("2/3")
        wait_for(lambda: len(access_point.history(f"ClusterId == {cluster([good])}")) == 2, "two jobs to leave")
        seen = len(service.events())
        access_point.kill()
        service.wait_event("local_down", after=seen)
        assert "Bring the local schedd back" in prose(service, "why", slow)
        access_point.revive()
        world.open("second")
        service.wait_event("job_left", job=slow, timeout=180)
        shown = screen.finish()
    print(shown[-400:])
    assert screen.process.returncode == 1
    assert re.findall(r"(\d+\.\d) completed with exit code (\d)", shown) == [(good, "0"), (bad, "1"), (slow, "0")]

    assert outcomes(service, cluster([good]), "--timeout", "0", status=1) == [("succeeded", 0), ("failed", 1)]
    assert outcomes(service, good, slow, status=0) == [("succeeded", 0)] * 2
    assert "has left the queue: completed with exit code 1" in prose(service, "why", bad)
    (left,) = answer(service, "why", bad)
    assert (left["owner"], left["resource"], left["grid_type"]) == (world.box.owners[0], world.site.resource, "condor")
    assert left["remote_id"]
    (life,) = answer(service, "history", good)
    (attempt,) = life["attempts"]
    assert attempt["resource"] == world.site.resource
    assert min(life["seconds"]["waiting"], life["seconds"]["running"]) > 0
    assert (life["events"][0]["event"], life["events"][-1]["event"]) == ("job_seen", "job_left")
    assert widest(on_terminal(service, "history", good)) <= 80


def test_held_removed_and_lost_jobs_are_bad_news(world):
    service, access_point, site = world.service, world.access_point, world.site
    held, removed, lost = world.submit("never", count=3, extra=NEVER_STARTS)
    for job in (held, removed, lost):
        copy = service.wait_event("job_status", job=job, remote_status="IDLE", timeout=180)["remote_id"]
    site.run("condor_qedit", copy, "LeaveJobInQueue", "false")
    site.run("condor_rm", "-reason", "node on fire", copy)
    access_point.run("condor_hold", held)
    access_point.run("condor_rm", removed)
    service.wait_event("job_local_status", job=lost, local_status="HELD", timeout=180)
    assert [each for each, _ in outcomes(service, cluster([held]), status=1)] == ["held", "removed", "missing"]
    if world.mode == "manage":  # The stock gridmanager may erase the remote id before the site's history is asked.
        service.wait_event("job_fate", job=lost)
        assert prose(service, "why", lost).count("node on fire") == 1
    assert "Somebody held it" in prose(service, "why", held)

    service.reload({"local": {"interval": "1h"}})
    access_point.run("condor_release", held)
    assert outcomes(service, held, "--timeout", "0", status=3) == [(None, None)]
    service.reload({"local": {"interval": "200ms"}})


@pytest.mark.parametrize("world", ["manage"], indirect=True)
def test_a_move_and_a_retry_are_not_the_end(world):
    service, full = world.service, world.box.pool("full")
    (job,) = world.submit("third", 5, extra=f"max_retries = 1\ngrid_resource = {full.resource}")
    service.wait_event("job_status", job=job, remote_status="IDLE")
    with terminal(service, "wait", job) as screen:
        screen.wait_for("0/1")
        prose(service, "move", job, "--to", world.site.resource)
        world.open("third")
        assert f"{job} completed with exit code 5" in screen.finish()
    attempts = answer(service, "history", job)[0]["attempts"]
    assert [each["resource"] for each in attempts] == [full.resource, world.site.resource, world.site.resource]
    assert widest(on_terminal(service, "history", job)) <= 80


def test_a_schedd_that_keeps_no_history_leaves_ours(box):
    access_point = box.pool("ap", stock=False, extra={"HISTORY": ""})
    service = box.service(access_point, PATIENT).start()
    prose(service, "poll")
    (job,) = grid_jobs(box, access_point, f"condor nowhere 127.0.0.1:{box.port()}", extra="leave_in_queue = true")
    service.wait_event("job_seen")
    access_point.run("condor_rm", job)
    service.wait_event("job_local_status", local_status="REMOVED")
    access_point.run("condor_rm", "-forcex", job)
    service.wait_event("job_left")
    for selector in (job, cluster([job])):
        assert outcomes(service, selector, "--timeout", "0", status=1) == [("removed", None)]
    assert service.cli("wait", "4711.0", "--timeout", "0").returncode == 2
