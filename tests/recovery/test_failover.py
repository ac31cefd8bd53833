"""Drains, and jobs that list other sites."""

import getpass
import json
import time
import urllib.request

from gridmanager_sandbox import wait_for
from tests.harness.desk import alternatives
from tests.harness.feeds import HOUR, gocdb, gocdb_record
from tests.harness.queues import copies, copy_id, settle
from tests.harness.services import answer, polls, prose, refused, take_down


def test_a_drained_site_gets_no_new_jobs_until_it_is_resumed(box, grid):
    site, spare = box.pool("site", slots=1), box.pool("spare")
    service = grid.start()
    gate = grid.gate("there")
    (there,) = grid.submit(site, name="there")
    grid.seen([there], site, "RUNNING")
    assert "no site matches" in refused(service, "drain", "typo", status=2)
    assert answer(service, "drain", site.name, "--dry-run")[0]["changed"]
    assert answer(service, "drain", site.name, "--reason", "upgrade")[0]["changed"]
    (event,) = service.events("resource_drained")
    assert (event["by"], event["reason"]) == (getpass.getuser(), "upgrade")

    service.kill()
    (waiting,) = grid.submit(site)
    (flexible,) = grid.submit(site, alternatives(spare))
    service.start()
    gate.unlink()
    service.wait_event("job_completed", job=there)
    settle(spare, [flexible])
    assert "drained" in service.wait_event("move_requested", job=flexible)["reason"]
    assert [row["drained"] for row in service.status()["resources"] if row["schedd"] == site.name] == [True]
    assert "is drained; resume it first" in refused(service, "move", flexible, "--to", site.resource)
    assert not service.events("job_submitted", job=waiting)

    answer(service, "resume", site.resource)
    service.wait_event("job_completed", job=waiting)
    assert service.events("resource_resumed", by=getpass.getuser())


def test_an_announced_outage_holds_jobs_back_until_it_is_overridden(box, grid):
    site, feed, now, port = box.pool("site", slots=1), box.folder / "feed.xml", int(time.time()), box.port()
    feed.write_bytes(gocdb(gocdb_record(7, site.name.rpartition("@")[2], now - HOUR, now + HOUR)))
    feeds = [{"format": "gocdb", "source": feed, "interval": "500ms"}]
    service = grid.start(downtime_feeds=feeds, metrics={"listen": f"127.0.0.1:{port}"})
    (row,) = wait_for(lambda: answer(service, "downtimes"), "the feed to be read")
    feed.write_text("<html>Back soon</html>")
    wait_for(lambda: prose(service, "events", "--event", "feed_failed"), "the failure to be committed")
    service.kill()
    (job,) = grid.submit(site, "+remote_Requirements = false", codes="3")
    service.start().wait_event("resource_drained", id=row["id"], schedd=site.name)
    assert "drained by GOCDB until" in prose(service, "why", job)
    assert "can't be read: it is an HTML page" in prose(service, "status")
    assert "Its copy from" in refused(service, "downtimes", status=0)
    assert not service.events("job_submitted")

    answer(service, "resume", "--id", row["id"])
    grid.seen([job], site)  # A job that was never seen to wait has no wait to count.
    site.run("condor_qedit", copy_id(grid.pool, job), "Requirements", "true")
    grid.assert_done([job])

    def metric(name):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/metrics"
        ) as page:
            return [float(line.split()[-1]) for line in page.read().decode().splitlines() if line.startswith(name)]

    wait_for(lambda: metric('gridmanager_outcomes_total{outcome="failed"') == [1], "the failure to be counted")
    assert (sum(metric("gridmanager_outcomes_total")), metric("gridmanager_wait_seconds_count")) == (2, [1])
    assert (metric("gridmanager_downtime_feed_up"), len(service.events("feed_failed"))) == ([0], 1)


def test_unsubmitted_jobs_leave_a_site_that_is_down_denied_or_full(box, grid):
    dead, guarded, small = box.pool("dead"), box.pool("guarded", tokens=True), box.pool("small")
    large, unnamed = box.pool("large"), box.pool("unnamed")
    dead.kill()
    service = grid.start(resources=[{"match": "small*", "submit": {"max_jobs": 2}}])
    bystander = grid.submit(unnamed)
    (stays,) = grid.submit(dead, f'+GridAlternatives = "{large.resource}, condor half"')
    assert "'condor half' is not of the form" in service.wait_event("job_invalid", job=stays)["reason"]

    crowd = grid.submit(small, alternatives(large), count=5)
    service.wait_event("job_submitted", count=3, resource=large.resource)
    (from_denied,) = grid.submit(guarded, alternatives(large))
    (from_dead,) = grid.submit(dead, alternatives(guarded, small, large))
    grid.seen([from_denied, from_dead], large)

    assert len(copies(small)) == 2 and copies(unnamed) == bystander
    assert sorted(copies(small) + copies(large)) == sorted([*crowd, from_denied, from_dead])
    reasons = {event["job"]: event["reason"] for event in service.events("move_requested", by="failover")}
    assert reasons.pop(from_dead).startswith("its site is down")
    assert reasons.pop(from_denied).startswith("its site is denied")
    assert [reason.split(":")[0] for reason in reasons.values()] == ["its site is full"] * 3
    assert grid.pool.job(stays)["GridResource"] == dead.resource
    candidates = answer(service, "why", from_dead)[0]["candidates"]
    assert {each["resource"]: (each["chosen"], each["reason"].split(":")[0]) for each in candidates} == {
        large.resource: (True, "its site now"),
        dead.resource: (False, "down"),
        guarded.resource: (False, "denied"),
        small.resource: (False, "full"),
    }


def test_an_idle_job_is_moved_but_not_for_ever(box, grid):
    first, second = box.pool("first"), box.pool("second")
    service = grid.start(failover={"after_idle": "1s", "max_moves": 2})
    (loyal,) = grid.submit(first)
    (job,) = grid.submit(first, alternatives(second))
    service.wait_event("job_submitted", job=job, count=3)
    polls(service, first, 5)
    moves = service.events("move_requested")
    assert [(each["job"], each["to"]) for each in moves] == [(job, second.resource), (job, first.resource)]
    assert all("idle at its site" in each["reason"] for each in moves)
    assert (copies(first), copies(second)) == ([loyal, job], [])
    assert "failover.max_moves" in answer(service, "why", job)[0]["candidates"][1]["reason"]


def test_a_job_at_a_dead_site_stays_until_its_lease_has_expired(box, grid):
    site, spare, chosen = box.pool("site"), box.pool("spare"), box.pool("chosen")
    service = grid.start(failover={"after_down": "1s"})
    (stranded,) = grid.submit(site, alternatives(spare))
    (leased,) = grid.submit(site, f"{alternatives(spare)}\njob_lease_duration = 3600")
    (moving,) = grid.submit(site, f"{alternatives(spare)}\njob_lease_duration = 3600")
    grid.seen([stranded, leased, moving], site)
    take_down(service, site)
    unforced = json.dumps({"kind": "move", "to": chosen.resource})
    grid.pool.run("condor_qedit", moving, "GridManagerIntent", json.dumps(unforced))
    for job in stranded, leased, moving:
        service.wait_event("job_stranded", job=job)
    assert "might be running there" in answer(service, "why", stranded)[0]["advice"]
    assert not service.events("move_requested")

    grid.pool.run("condor_qedit", leased, moving, "JobLeaseExpiration", "1000")
    grid.seen([moving], chosen)
    grid.seen([leased], spare)
    assert "lease has expired" in service.wait_event("move_requested", job=leased)["reason"]
    site.revive()
    settle(site, [stranded])
    assert copies(spare) == [leased] and len(service.events("job_stranded", job=stranded)) == 1
