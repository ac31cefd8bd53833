"""Sites, collectors, the local schedd and our own children fail, and nothing else is the worse for it."""

import contextlib
import json
import os

import psutil
import pytest

from gridmanager.drivers.condor.shared_port import has_no_schedd
from gridmanager_sandbox import wait_for
from tests.harness.queues import drop
from tests.harness.seeding import grid_jobs, local_jobs, seed
from tests.harness.services import alarms, audit, mark, polls, states, watch


def test_a_killed_and_a_frozen_site_come_back_while_a_third_is_heard(box, access, site):
    killed, frozen = site.add_schedd("killed"), site.add_schedd("frozen")
    pairs = [seed(box, access, each)[0] for each in (site, killed, frozen)]
    service = watch(box, access, {"timeout": "10m"}).start()
    for each in (site, killed, frozen):
        polls(service, each, 1)

    frozen.freeze()
    killed.kill()
    assert service.wait_event("resource_down", schedd=killed.name)["cause"] == "refused"
    polls(service, site)
    site.run("condor_hold", pairs[0].remote_id)
    service.wait_event("job_status", job=pairs[0].id, remote_status="HELD")
    assert service.events("resource_down", schedd=frozen.name) == []  # So the news came while its poll still hung.
    assert states(service.jobs())[pairs[1].id] == ("unknown", "IDLE")

    service.stop()
    service.configure({"resources": [{"match": frozen.name, "poll": {"timeout": "2s"}}]})
    assert service.start().wait_event("resource_down", schedd=frozen.name)["cause"] == "timed_out"
    polls(service, site)
    assert [state for state, _ in states(service.jobs()).values()] == ["found", "unknown", "unknown"]

    service.reload({"resources": []})
    frozen.thaw()
    killed.revive()
    for each in (killed, frozen):
        assert service.wait_event("resource_up", schedd=each.name)["seconds"] > 0
        polls(service, each)
    assert {state for state, _ in states(service.jobs()).values()} == {"found"}
    assert alarms(service) == [("resource_down", killed.name), ("resource_down", frozen.name)]


def test_audit_tells_the_causes_apart(box, access, site):
    killed, frozen = site.add_schedd("killed"), site.add_schedd("frozen")
    closed = site.add_schedd("closed", {"SCHEDD.DENY_READ": "*"})
    for each in (site, killed, frozen, closed):
        local_jobs(box, access, each.resource)
    local_jobs(box, access, f"condor unlisted@localhost {site.address}")
    local_jobs(box, access, f"condor uncollected@localhost 127.0.0.1:{box.port()}")
    killed.kill()
    frozen.freeze()

    status, report = audit(watch(box, access, resources=[{"match": frozen.name, "poll": {"timeout": "5s"}}]))

    rows = {row["schedd"].partition("@")[0]: f"{row['state']}: {row['reason']}" for row in report["resources"]}
    expected = {
        "site": "up: None",
        "killed": "down: connection refused",
        "frozen": "down: timed out",
        "closed": "denied: the site refuses it: not authorized",
        "unlisted": "down: not in its collector",
        "uncollected": "down: its collector does not answer",
    }
    assert (status, {name: text[: len(expected[name])] for name, text in rows.items()}) == (1, expected)


def test_a_site_whose_collector_is_down_is_followed_at_the_address_that_works(box, access, site):
    lost, _ = seed(box, access, site, 2)
    service = watch(box, access).start()
    polls(service, site, 1)

    site.kill("collector")
    service.stop()
    service.start()
    drop(site, lost.remote_id)
    service.wait_event("job_missing")
    assert alarms(service) == [("job_missing", lost.id)]

    site.kill()
    reason = service.wait_event("resource_down")["reason"]
    assert "its collector does not answer" in reason
    site.revive("collector")
    site.revive()
    service.wait_event("resource_up")


def test_the_local_schedd_may_be_down_at_the_start_and_restart(box, access, site):
    lost, kept = seed(box, access, site, 2)
    access.kill()
    service = watch(box, access).start()
    assert "refused" in service.wait_event("local_down")["reason"]
    status, report = audit(service)
    assert (status, report["local"]["state"]) == (3, "down")
    access.revive()
    service.wait_event("local_up")
    polls(service, site, 1)

    access.kill()
    service.wait_event("local_down", count=2)
    drop(site, lost.remote_id)
    polls(service, site, 3)
    assert states(service.jobs()) == {lost.id: ("unknown", None), kept.id: ("found", "IDLE")}

    access.revive()
    service.wait_event("job_missing")
    assert alarms(service) == [("local_down", None), ("local_down", None), ("job_missing", lost.id)]
    assert len(service.events("local_up")) == 2


@pytest.mark.parametrize("log", ["followed", "unreadable"])
def test_jobs_are_followed_as_they_come_change_and_go(box, access, site, log):
    if log == "unreadable":  # The schedd keeps its file, but gives out the new name.
        access.configure(f"JOB_QUEUE_LOG = {os.devnull}/job_queue.log")
    service = watch(box, access)
    assert ("can't read its job queue log" in service.cli("check").stdout) == (log == "unreadable")
    [first] = local_jobs(box, access, site.resource)
    polls(service.start(), site, 1)

    second, _ = local_jobs(box, access, site.resource, 2)
    service.wait_event("job_seen", job=second)
    access.run("condor_hold", second)
    service.wait_event("job_local_status", job=second, local_status="HELD")
    drop(access, first)
    service.wait_event("job_left", job=first)
    access.run("condor_qedit", second, "GridResource", '"batch slurm"')
    service.wait_event("job_left", job=second)
    assert alarms(service) == []


def test_killed_children_and_fork_servers_are_replaced(box, access, site):
    lost, _ = seed(box, access, site, 2)
    service = watch(box, access).start()
    polls(service, site, 1)

    for generation in ("children", "server", "children", "server"):
        site.freeze()  # So that a poll is under way.
        [server] = psutil.Process(service.pid).children()
        wait_for(lambda server=server: any(map(_is_calling(site), server.children())), "a poll to hang")
        for victim in server.children() if generation == "children" else [server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        site.thaw()
        polls(service, site)

    since = mark(service)
    drop(site, lost.remote_id)
    service.wait_event("job_missing", after=since)
    assert alarms(service) == [("job_missing", lost.id)]


def _is_calling(schedd):
    def check(process):
        try:
            return any(each.raddr and f":{each.raddr.port}?" in schedd.sinful() for each in process.net_connections())
        except psutil.Error:
            return False

    return check


def test_a_schedd_that_is_dead_behind_its_shared_port_is_named(box, access):
    site = box.factory("site")
    grid_jobs(box, access, site.resource)
    assert not has_no_schedd(site.sinful())
    site.freeze()
    assert not has_no_schedd(site.sinful())
    site.kill()
    service = watch(box, access)
    assert "its schedd isn't running" in audit(service)[1]["resources"][0]["reason"]
    stages = json.loads(service.cli("diagnose", site.resource, "--json").stdout)
    assert next(each["stage"] for each in stages if each["ok"] is False) == "schedd"
