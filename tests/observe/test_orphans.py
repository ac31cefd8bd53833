"""Jobs of ours at a site that no local job owns."""

from gridmanager_sandbox import wait_for
from tests.harness.queues import drop
from tests.harness.seeding import local_jobs, plant_copies, seed
from tests.harness.services import alarms, polls, watch

SPOOLING = ("HoldReasonCode", "16")


def test_only_true_orphans_are_reported_and_only_once(box, access, site):
    seed(box, access, site)
    seed(box, access, site, extra="+Trial = false")  # Someone else looks after this one.
    [waiting] = local_jobs(box, access, site.resource).values()
    [arriving] = plant_copies(box, site, [waiting], extra="hold = true")
    site.run("condor_qedit", arriving, *SPOOLING)
    [leaving] = plant_copies(box, site, [f"{access.name}#98.0#1"], extra="leave_in_queue = true")
    site.run("condor_rm", leaving)
    plant_copies(box, site, ["elsewhere@localhost#1.0#1"])
    [orphan] = plant_copies(box, site, [f"{access.name}#99.0#1"])
    service = watch(box, access, local={"constraint": "Trial =!= false"}).start()

    assert service.wait_event("orphan")["remote_id"] == orphan
    assert polls(service, site, 3)["jobs"] == 5
    service.stop()
    polls(service.start(), site, 3)

    assert alarms(service) == [("orphan", site.name)]
    assert [row["orphans"] for row in service.status()["resources"]] == [1]


def test_a_site_is_watched_after_its_last_job_has_gone_and_then_forgotten(box, access, site):
    [pair] = seed(box, access, site)
    service = watch(box, access).start()
    polls(service, site, 1)
    service.stop()
    drop(access, pair.id)

    service.start().wait_event("orphan", remote_id=pair.remote_id)
    service.reload({"poll": {"forget_after": "1s"}})
    polls(service, site, 6)
    assert [(row["jobs"], row["orphans"]) for row in service.status()["resources"]] == [(0, 1)]

    drop(site, pair.remote_id)
    wait_for(lambda: not service.status()["resources"], "the site to be forgotten")
    asked = site.commands("query")
    local_jobs(box, access, access.resource)
    polls(service, access, 6)  # Another site's polls show that several intervals have passed.
    assert site.commands("query") == asked

    local_jobs(box, access, site.resource)
    polls(service, site, 1)
    assert alarms(service) == [("orphan", site.name)]


def test_removed_copies_that_never_ran_are_let_go_although_they_have_different_owners(box):
    access, site = box.pool("access", stock=False), box.pool("site")
    left = []
    for number, owner in enumerate(box.owners[:2], 77):
        seed(box, access, site, owner=owner)
        left += plant_copies(box, site, [f"{access.name}#{number}.0#1"], owner, "leave_in_queue = true")
    site.run("condor_rm", *left)
    service = watch(box, access, mode="manage")
    service.take_over()

    service.start()

    wait_for(lambda: not site.jobs("JobStatus == 3"), "the copies to leave")
    assert len(site.jobs()) == len(left)


def test_a_copy_that_the_site_is_slow_to_drop_is_removed_and_announced_once(box):
    access, site = box.pool("access", stock=False), box.pool("site", stock=False)
    seed(box, access, site)
    # A removed grid job stays until its manager lets it go, and this site has none.
    lingering = 'universe = grid\ngrid_resource = batch slurm\nhold = true\n+Managed = "External"\n+GridJobId = "x"'
    [copy] = plant_copies(box, site, [f"{access.name}#77.0#1"], extra=lingering)
    site.run("condor_qedit", copy, *SPOOLING)
    service = watch(box, access, mode="manage")
    service.take_over()

    service.start().wait_event("copy_removed", remote_id=copy)
    polls(service, site, 6)

    assert site.job(copy)["JobStatus"] == 3
    assert len(service.events("copy_removed")) == 1
