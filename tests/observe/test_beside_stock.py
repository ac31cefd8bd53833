"""Observe mode is safe, and quiet, beside condor_gridmanager."""

from gridmanager_sandbox import wait_for
from tests.harness.queues import drop
from tests.harness.seeding import local_jobs, seed
from tests.harness.services import alarms, polls, states, watch


def test_a_whole_lifecycle_raises_no_alarm(box):
    access, site, owner = box.pool("access"), box.pool("site", slots=3), box.owners[0]
    folder = box.workdir(owner)
    gate = folder / "gate"
    (folder / "payload").write_text(f"#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.3; done\necho done\n")
    (folder / "payload").chmod(0o755)
    service = watch(box, access).start()

    description = (
        f"universe = grid\ngrid_resource = {site.resource}\nexecutable = payload\noutput = out.$(Process)\n"
        "should_transfer_files = yes\nqueue 3"
    )
    completed, removed, held = access.submit(description, owner, folder)
    for job in (completed, removed, held):
        service.wait_event("job_status", job=job, remote_status="RUNNING", timeout=120)
    access.run("condor_rm", removed)
    access.run("condor_hold", held)
    service.wait_event("job_local_status", job=held, local_status="HELD")
    wait_for(lambda: len(site.jobs("CurrentHosts > 0", ["ProcId"])) == 1, "the site to stop both", 120)
    access.run("condor_release", held)
    gate.touch()

    service.wait_event("job_left", count=3, timeout=180)
    wait_for(lambda: polls(service, site, 1)["jobs"] == 0, "the site to be empty")
    assert (folder / "out.0").read_text() == "done\n"
    assert alarms(service) == []


def test_it_sends_no_write_whatever_it_finds(box, access, site):
    lost, orphaned, held, removed = seed(box, access, site, 4)
    local_jobs(box, access, site.resource)
    drop(site, lost.remote_id)
    drop(access, orphaned.id)
    site.run("condor_hold", held.remote_id)
    access.run("condor_rm", removed.id)
    before = access.commands("write"), site.commands("write")
    assert all(before)

    service = watch(box, access, {"probe_interval": "100ms"}).start()
    service.wait_event("job_fate")
    service.wait_event("orphan")
    polls(service, site)
    assert states(service.jobs())[held.id] == ("found", "HELD")
    service.stop()

    assert (access.commands("write"), site.commands("write")) == before


def test_a_loss_that_the_stock_gridmanager_noticed_first_is_explained_too(box, access, site):
    [pair] = seed(box, access, site)
    service = watch(box, access, {"interval": "1h"}).start()
    polls(service, site, 1)

    service.freeze()
    drop(site, pair.remote_id)
    access.run("condor_hold", pair.id)
    access.run("condor_qedit", pair.id, "HoldReason", '"Job disappeared from remote schedd"', "GridJobId", "undefined")
    service.thaw()

    assert "removed" in service.wait_event("job_fate", job=pair.id)["reason"]
    assert alarms(service) == [("job_missing", pair.id)]
