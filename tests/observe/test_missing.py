"""A job that a site has lost is flagged once, and no other job ever is."""

import contextlib
import re
import subprocess

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.queues import drop
from tests.harness.seeding import link, plant_copies, seed
from tests.harness.services import alarms, audit, mark, polls, states, watch


def test_a_job_removed_at_the_site_is_flagged_once_with_a_null_status(box, access, site):
    lost, kept = seed(box, access, site, 2)
    service = watch(box, access)
    status, report = audit(service)
    assert (status, states(report["jobs"])) == (0, {lost.id: ("found", "IDLE"), kept.id: ("found", "IDLE")})
    polls(service.start(), site, 1)

    drop(site, lost.remote_id)

    event = service.wait_event("job_missing")
    assert (event["level"], event["remote_id"], event["remote_status"]) == ("warning", lost.remote_id, None)
    polls(service, site, 3)
    expected = {lost.id: ("missing", None), kept.id: ("found", "IDLE")}
    assert states(service.jobs()) == expected
    service.stop()
    status, report = audit(service)
    assert (status, states(report["jobs"]), report["resources"][0]["missing"]) == (1, expected, 1)
    assert "removed" in report["jobs"][0]["reason"]
    polls(service.start(), site, 3)
    assert alarms(service) == [("job_missing", lost.id)]


def test_a_job_that_reappears_is_found_and_can_go_missing_again(box, access, site):
    [pair] = seed(box, access, site)
    service = watch(box, access).start()
    polls(service, site, 1)
    site.kill()
    log = site.folder / "spool" / "job_queue.log"
    backup = log.read_bytes()
    log.write_bytes(b"")
    site.revive()
    service.wait_event("job_missing", job=pair.id)

    site.kill()
    log.write_bytes(backup)
    site.revive()

    service.wait_event("job_found", job=pair.id, remote_status="IDLE")
    assert states(service.jobs()) == {pair.id: ("found", "IDLE")}
    drop(site, pair.remote_id)
    service.wait_event("job_missing", job=pair.id, count=2)


def test_ids_handed_out_again_after_a_wiped_spool_are_not_our_jobs(box, access, site):
    pairs = [seed(box, access, site)[0] for _ in range(3)]
    service = watch(box, access).start()
    polls(service, site, 1)

    service.freeze()
    site.kill()
    site.wipe_spool()
    site.revive()
    reused = plant_copies(box, site, [f"{access.name}#99.0#1"]) + plant_copies(box, site, ["elsewhere@localhost#2.0#1"])
    reused += site.submit("executable = /bin/true", box.owners[0], box.workdir(box.owners[0]))
    assert reused == [pair.remote_id for pair in pairs]
    service.thaw()

    service.wait_event("job_missing", count=3)
    service.wait_event("orphan", remote_id=reused[0])
    polls(service, site)
    assert set(states(service.jobs()).values()) == {("missing", None)}


def test_jobs_that_changed_locally_meanwhile_are_not_missing(box, access, site):
    removed, gone, resubmitted, cleared, lost = seed(box, access, site, 5)
    service = watch(box, access, local={"interval": "1h"}).start()  # Only a fresh look can tell it of the changes.
    polls(service, site, 1)

    service.freeze()
    access.run("condor_rm", removed.id)
    drop(access, gone.id)
    link(access, resubmitted.id, site.resource, plant_copies(box, site, [resubmitted.global_id])[0])
    access.run("condor_qedit", cleared.id, "GridJobId", "undefined")
    drop(site, *(pair.remote_id for pair in (removed, gone, resubmitted, cleared, lost)))
    service.thaw()

    service.wait_event("job_missing")
    polls(service, site, 3)
    assert alarms(service) == [("job_missing", lost.id)]
    assert {job: state for job, (state, _) in states(service.jobs()).items()} == {
        removed.id: "finished",
        resubmitted.id: "found",
        cleared.id: "unsubmitted",
        lost.id: "missing",
    }


@contextlib.contextmanager
def running_at(schedd, port):
    command = [schedd.installation.program("condor_schedd"), "-f", "-p", port]
    with subprocess.Popen(command, env=schedd.env, cwd=schedd.folder) as process:
        try:
            wait_for(lambda: schedd.run("condor_q", "-allusers", "-af", "ProcId", check=False), "it to answer")
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("submitter", ["access@localhost", "elsewhere@localhost"])
def test_another_schedd_at_the_old_address_is_not_believed(box, access, site, submitter):
    [pair] = seed(box, access, site)
    stranger = site.add_schedd("stranger")
    assert plant_copies(box, stranger, [f"{submitter}#99.0#1"]) == [pair.remote_id]
    stranger.kill()
    service = watch(box, access).start()
    polls(service, site)

    service.freeze()
    site.kill()
    with running_at(stranger, re.split("[:?]", site.sinful())[1]):
        service.thaw()
        assert "stranger@localhost" in service.wait_event("resource_down")["reason"]
        site.revive()
        service.wait_event("resource_up")
    polls(service, site)
    assert states(service.jobs()) == {pair.id: ("found", "IDLE")}
    assert alarms(service) == [("resource_down", site.name)]


def test_nothing_is_concluded_from_replies_that_are_cut_short_or_trickle(box, access, site):
    relay = box.relay(site)
    pairs = seed(box, access, site, 40, resource=relay.resource)
    service = watch(box, access).start()
    polls(service, relay, 3)
    before = relay.reply_bytes
    polls(service, relay, 4)
    whole = (relay.reply_bytes - before) // 4

    for share in (0.4, 0.55, 0.7):
        cuts = relay.cuts
        relay.cut(int(whole * share))
        wait_for(lambda cuts=cuts: relay.cuts >= cuts + 2, "polls to be cut")
    assert service.wait_event("poll_failed")["cause"] == "cut_short"
    assert set(states(service.jobs()).values()) == {("unknown", "IDLE")}
    relay.pass_through()
    polls(service, relay)

    since = mark(service)
    service.reload({"poll": {"timeout": "2s"}})
    relay.trickle(20, after=whole // 2)
    service.wait_event(("poll_failed", "resource_down"), after=since, cause="timed_out")
    service.reload({"poll": {"timeout": "30s"}})
    relay.pass_through()
    polls(service, relay)
    assert states(service.jobs()) == {pair.id: ("found", "IDLE") for pair in pairs}
    assert service.events(("job_missing", "job_status", "orphan", "internal_error")) == []
