"""What a poll costs and covers, and when it comes."""

import os
from itertools import pairwise

import pytest

from gridmanager.drivers.condor.probes import MOST_USERS
from gridmanager_sandbox import CURRENT, OLD_PEERS, STABLE, wait_for
from tests.harness.queues import drop
from tests.harness.seeding import link, local_jobs, plant_copies, seed
from tests.harness.services import alarms, mark, polls, states, watch

USERS = "QUERY_USERREC_ADS"


def test_owners_and_spellings_share_one_query_per_interval(box, access, site):
    spellings = [site.resource, site.resource.upper(), f"condor   {site.name}   {site.address}"]
    owners = (box.owners * 3)[:3]
    for owner, spelling in zip(owners, spellings, strict=True):
        seed(box, access, site, 2, owner, resource=spelling)
    service = watch(box, access).start()
    wait_for(lambda: {row["state"] for row in service.status()["resources"]} == {"up"}, "all to be verified")

    queries, since = site.commands("query"), mark(service)
    last = service.wait_event("poll", after=since, count=8)
    assert set(states(service.jobs()).values()) == {("found", "IDLE")}
    service.stop()

    assert abs(site.commands("query") - queries - len(service.events("poll", after=since))) <= 2  # One at each end.
    assert (last["resources"], last["jobs"]) == (len(set(owners)), 6)
    [spelling] = {each["resource"] for each in service.events("poll")}  # That of whichever job was read first.
    assert spelling.lower() == site.resource
    assert service.events("job_status") == []
    assert alarms(service) == []


def test_a_poll_covers_the_submitter_ids_from_before_and_after_a_rename(box, access, site):
    [before] = seed(box, access, site)
    access.kill()
    access.name = "renamed@localhost"
    access.configure(f"SCHEDD_NAME = {access.name}")
    access.revive()
    [after] = seed(box, access, site, owner=box.owners[-1])
    plant_copies(box, site, ["elsewhere@localhost#1.0#1"])
    assert before.global_id.partition("#")[0] != after.global_id.partition("#")[0]

    service = watch(box, access).start()

    assert polls(service, site)["jobs"] == 2
    assert states(service.jobs()) == {before.id: ("found", "IDLE"), after.id: ("found", "IDLE")}
    assert alarms(service) == []


def test_probes_bring_the_news_and_a_poll_only_for_what_changes_cannot_show(box, access, site):
    first, unstamped, lost = seed(box, access, site, 3)
    [(late, global_id)] = local_jobs(box, access, site.resource).items()
    [late_copy] = plant_copies(box, site, [global_id])
    service = watch(box, access, {"interval": "1h", "probe_interval": "200ms"}).start()
    service.wait_event("orphan", remote_id=late_copy)

    wait_for(lambda: site.commands(USERS) >= 6, "some probes")
    assert len(service.events("poll")) == 1

    site.run("condor_hold", "-reason", "the disk is full", first.remote_id)
    service.wait_event("job_status", job=first.id, previous="IDLE", remote_status="HELD")
    wait_for(lambda: "the disk is full" in (service.job(first.id)["reason"] or ""), "the hold reason")

    link(access, late, site.resource, late_copy)  # The site's counts stay as they are.
    service.wait_event("job_status", job=late, remote_status="IDLE")
    assert len(service.events("poll")) == 1

    site.run("condor_qedit", unstamped.remote_id, "EnteredCurrentStatus", "1", "JobStatus", "5")
    service.wait_event("job_status", job=unstamped.id, remote_status="HELD")
    drop(site, lost.remote_id)
    service.wait_event("job_missing", job=lost.id)


@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_a_quiet_site_need_not_fork_for_a_probe(box, access, suite):
    access.configure("SEC_FS_ENFORCE_CHANNEL_BINDING = false")
    site = box.pool("site", suite=suite, extra=OLD_PEERS)
    [pair] = seed(box, access, site)
    service = watch(box, access, {"interval": "1h", "probe_interval": "200ms"}).start()
    wait_for(lambda: site.commands(USERS), "the site to be found quiet")

    queries, probes = site.commands("query"), site.commands(USERS)
    wait_for(lambda: site.commands(USERS) >= probes + 6, "some probes")
    assert site.commands("query") == queries

    site.run("condor_hold", pair.remote_id)
    service.wait_event("job_status", job=pair.id, remote_status="HELD")


@pytest.mark.parametrize("why", ["too many users", "it knows no reader"])
def test_a_site_whose_users_cannot_be_listed_is_probed_for_its_totals(box, access, site, why):
    [pair] = seed(box, access, site)
    if why == "too many users":
        site.run("condor_qusers", "-add", *(f"user{number}@localhost" for number in range(MOST_USERS)))
    else:
        site.configure("SEC_READ_AUTHENTICATION_METHODS = PASSWORD")
    service = watch(box, access, {"interval": "1h", "probe_interval": "200ms"}).start()
    service.wait_event("poll")

    queries = site.commands("query")
    wait_for(lambda: site.commands("query") >= queries + 10, "some probes")
    site.run("condor_hold", pair.remote_id)
    service.wait_event("job_status", job=pair.id, remote_status="HELD")

    assert site.commands(USERS) <= 1
    assert (len(service.events("poll")), alarms(service)) == (1, [])


def test_news_needs_no_poll_at_a_site_that_never_stops_changing(box, access, site):
    pairs = seed(box, access, site, 12)
    service = watch(box, access, {"interval": "1h", "probe_interval": "200ms"}).start()
    service.wait_event("poll")
    site.run("condor_hold", pairs[0].remote_id)
    service.wait_event("job_status", job=pairs[0].id, remote_status="HELD")

    for released, held in pairwise(pairs):  # In turn: two changes that cancel out in the counts may wait for a poll.
        site.run("condor_hold", held.remote_id)
        service.wait_event("job_status", job=held.id, remote_status="HELD")
        site.run("condor_release", released.remote_id)
        service.wait_event("job_status", job=released.id, previous="HELD", remote_status="IDLE")

    assert len(service.events("poll")) < len(pairs) / 3  # A change between a probe's two questions may cost one.
    assert alarms(service) == []


def test_a_new_hold_reason_is_fetched_although_the_status_stays(box, access, site):
    [pair] = seed(box, access, site)
    site.run("condor_hold", "-reason", "first", pair.remote_id)
    service = watch(box, access).start()
    polls(service, site, 1)
    wait_for(lambda: "first" in (service.job(pair.id)["reason"] or ""), "the first reason")

    site.run("condor_qedit", pair.remote_id, "HoldReason", '"second"', "HoldReasonSubCode", "7")

    wait_for(lambda: service.job(pair.id)["reason"] == "second", "the second reason")


def test_past_a_limit_the_rest_is_served_until_it_is_raised(box, access, site):
    other = site.add_schedd("other")
    served = seed(box, access, site, 3)
    [beyond] = seed(box, access, other)
    local_jobs(box, access, site.resource, 2)
    service = watch(box, access, limits={"jobs": 4, "sites": 1}).start()

    polls(service, site, 3)
    assert sorted(each["limit"] for each in service.events("limit_reached")) == ["jobs", "sites"]
    found = {pair.id: ("found", "IDLE") for pair in served}
    assert states(service.jobs()) == {**found, beyond.id: ("unknown", None)}
    assert "limits.sites" in service.job(beyond.id)["reason"]

    service.reload({"limits": {"jobs": 10, "sites": 2, "reply": 2}})
    assert "limits.reply" in service.wait_event("poll_failed", schedd=site.name, cause="too_large")["reason"]
    polls(service, other)
    now = states(service.jobs())
    assert (len(now), now[beyond.id], now[served[0].id]) == (6, ("found", "IDLE"), ("unknown", "IDLE"))
    assert alarms(service) == [("poll_failed", site.name)]


def test_a_reload_asks_the_local_schedd_only_about_what_has_changed(box, access, site):
    seed(box, access, site)
    service = watch(box, access, local={"interval": "1h"}).start()
    polls(service, site, 2)
    [new] = local_jobs(box, access, site.resource, 1)
    queries = access.commands("query")

    service.reload({"poll": {"timeout": "30s"}})

    wait_for(lambda: new in states(service.jobs()), "the new job")
    assert access.commands("query") - queries == 1  # A full read takes two: a count and a page.


def test_the_first_change_after_a_start_does_not_wait_for_the_next_read(box, access, site):
    seed(box, access, site)
    service = watch(box, access, local={"interval": "90s"}).start()
    polls(service, site, 2)
    [new] = local_jobs(box, access, site.resource, 1)

    wait_for(lambda: new in states(service.jobs()), "the new job", 60)


SMALL_CHILDREN = """
import sys
if "gridmanager.workers.forkserver" in sys.orig_argv:
    from gridmanager.workers import child
    child.MEMORY_LIMIT //= 8  # Filling the whole of it would take a minute.
"""


def test_a_reply_larger_than_memory_allows_fails_only_its_own_poll(box, access, site, tmp_path):
    other = site.add_schedd("other")
    [drowned], [healthy] = seed(box, access, site), seed(box, access, other)
    # The schedd stores the list once and sends it with each job. Parsed, the ten million items take some 400 MB.
    flood = f'+SubmitterId = "{access.name}"\n+HoldReasonSubCode = {{{",".join("1" * 50_000)}}}\nqueue 200'
    site.submit(f"executable = /bin/true\n{flood}", box.owners[0], box.workdir(box.owners[0]))
    service = watch(box, access, {"interval": "1h", "timeout": "5m"}, ping={"interval": "1h"})
    (tmp_path / "sitecustomize.py").write_text(SMALL_CHILDREN)
    service.env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    service.start()

    assert service.wait_event("poll_failed", schedd=site.name, timeout=300)["cause"] in ("crashed", "too_large")
    assert states(service.jobs()) == {drowned.id: ("unknown", None), healthy.id: ("found", "IDLE")}
    assert alarms(service) == [("poll_failed", site.name)]


def test_a_hold_at_a_calm_site_is_seen_with_its_code(box, access, site):
    [pair] = seed(box, access, site)
    service = watch(box, access).start()
    polls(service, site, 3)
    service.freeze()
    site.run("condor_hold", pair.remote_id)
    site.run("condor_qedit", pair.remote_id, "HoldReasonCode", "16")  # It waits for its input, which is no news.
    service.thaw()
    polls(service, site)
    assert service.events("job_status") == []
    site.run("condor_qedit", pair.remote_id, "HoldReasonCode", "3")
    service.wait_event("job_status", remote_status="HELD")


def test_a_local_schedd_that_writes_nothing_is_seldom_asked_and_its_end_is_still_noticed(box, access, site):
    seed(box, access, site)
    service = watch(box, access, local={"interval": "1s"}).start()
    polls(service, site, 5)
    before = access.commands("query")
    polls(service, site, 12)
    assert access.commands("query") - before <= 2
    access.kill()
    service.wait_event("local_down")
