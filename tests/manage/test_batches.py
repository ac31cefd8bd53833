"""Jobs travel in batches, within limits, and none of them suffers for another."""

import re
from collections import Counter

from gridmanager_sandbox import wait_for
from tests.harness.desk import AccessPoint
from tests.harness.queues import HELD, HOLD, PATIENCE, copies, copies_ever, drop, id_of, wait_count, wait_gone
from tests.harness.services import answer, wait_refusal
from tests.harness.tripwire import Tripwire


def clusters(site):
    return Counter(ad["ClusterId"] for ad in site.jobs(attributes=["ClusterId"]))


def idle_at_site(point, count):
    return sorted(wait_count(point.pool, 'GridJobStatus == "IDLE"', count))


def test_one_job_clusters_go_together_and_a_bad_job_is_held_alone(box):
    rules = {
        "SUBMIT_REQUIREMENT_NAMES": "Polite",
        "SUBMIT_REQUIREMENT_Polite": 'Manners =!= "rude"',
        "SUBMIT_REQUIREMENT_Polite_REASON": '"mind your manners"',
    }
    point, site = AccessPoint(box), box.pool("site", extra=rules)
    point.write("fleeting", "")
    good = [job for _ in range(6) for job in point.submit(site, '+Manners = "good"')]
    (rude,) = point.submit(site, '+Manners = "rude"')
    (bereft,) = point.submit(site, '+Manners = "good"\ntransfer_input_files = input, fleeting')
    good += point.submit(site, '+Manners = "good"', 10)
    (point.folder / "fleeting").unlink()
    point.start()

    assert idle_at_site(point, 16) == sorted(good)
    assert re.match(r"ERROR: Failed to submit job\.  .*mind your manners", point.wait_held(rude))
    assert f"{point.folder}/fleeting: No such file" in point.wait_held(bereft)
    assert max(clusters(site).values()) >= 4
    wait_refusal(point.service, rude, "mind your manners")
    assert answer(point.service, "report")[0]["held"] == 1

    point.write("fleeting", "")
    point.run("condor_qedit", rude, "Manners", '"good"')
    point.run("condor_release", rude, bereft)
    idle_at_site(point, 18)
    assert copies(site) == sorted([*good, rude, bereft])
    assert point.holds() == {rude: 1, bereft: 1}


def test_a_full_site_means_waiting(box):
    point = AccessPoint(box)
    limits = ("MAX_JOBS_SUBMITTED", "MAX_JOBS_PER_OWNER", "MAX_JOBS_PER_SUBMISSION")
    by_queue, by_owner, by_submission = sites = [box.pool(limit.lower(), extra={limit: 3}) for limit in limits]
    jobs = {site: point.submit(site, count=10) for site in sites}
    point.start()

    for site in (by_queue, by_owner):
        point.service.wait_event("resource_full", schedd=site.name)
    there = idle_at_site(point, 3 + 3 + 10)
    assert [len(copies(site)) for site in sites] == [3, 3, 10]
    assert max(clusters(by_submission).values()) == 3

    leaving = [job for job in there if job not in jobs[by_submission]]
    point.run("condor_rm", *leaving)
    wait_gone(point.pool, *leaving)
    idle_at_site(point, 3 + 3 + 10)
    assert not point.service.events(("job_held", "action_failed", "resource_down"))


def test_max_jobs_holds_for_each_resource_and_a_long_queue_keeps_nobody_waiting(box):
    point = AccessPoint(box, submit={"max_jobs": 5})
    busy, quiet = box.pool("busy"), box.pool("quiet")
    neighbour = box.owners[-1]
    folder, token = box.workdir(neighbour), box.token(box.workdir(neighbour) / "token", neighbour)
    many = point.submit(busy, count=40)
    others = point.submit(quiet, count=3)
    description = f"universe = grid\ngrid_resource = {busy.resource}\nexecutable = /bin/true"
    others += point.pool.submit(f'{description}\n+ScitokensFile = "{token}"\nqueue 3', neighbour, folder)
    point.start()

    assert idle_at_site(point, 11) == sorted(many[:5] + others)
    point.run("condor_rm", *many[:2])
    wait_for(lambda: idle_at_site(point, 1) == sorted(many[2:7] + others), "the next two in line")
    point.service.wait_event("job_submitted", count=13)
    assert len(point.service.events("job_submitted")) == 13


def test_a_job_that_is_force_removed_mid_batch_costs_the_others_nothing(box):
    point, site = AccessPoint(box), box.pool("site", slots=4)
    tripwire = Tripwire(point, "before")
    jobs, victims = point.submit(site, count=20), {}
    point.start()

    def remove_one_at_each_write():
        for pause in tripwire.paused():
            active = {id_of(ad) for ad in point.pool.jobs("JobStatus <= 2", ["ClusterId", "ProcId"])}
            if len(candidates := [job for job in pause.jobs if job in active]) > 1:
                victims[pause.point] = candidates[0]
                drop(point.pool, candidates[0])
            pause.resume()
        return not point.pool.jobs(attributes=["ClusterId"])

    wait_for(remove_one_at_each_write, "the queue to empty", PATIENCE)
    others = sorted(set(jobs) - set(victims.values()))
    point.assert_done(others)
    assert point.runs(victims["create: submit"]) == 0
    wait_for(lambda: set(copies(site)) <= set(victims.values()), "the others' copies to go")
    assert [job for job in copies_ever(site) if job in others] == others
    assert not point.service.events(("job_held", "job_missing", "action_failed", "internal_error"))


def test_holds_with_many_reasons_at_many_resources_share_their_walks(box):
    """Each reason is a value of its own, and so would be a guarded write of its own."""
    holding = {
        "SYSTEM_PERIODIC_HOLD": "Banned =?= true",
        "SYSTEM_PERIODIC_HOLD_REASON": 'strcat("no ", SubmitterGlobalJobId)',
        "SYSTEM_PERIODIC_HOLD_SUBCODE": "ClusterId * 100 + ProcId",
    }
    point, site = AccessPoint(box), box.pool("site", extra=holding)
    for number in range(12):
        box.token(point.folder / f"token{number}", point.owner)
    jobs = point.submit(site, f'+ScitokensFile = "{point.folder}/token$(Process)"', 12)
    point.start()
    idle_at_site(point, 12)
    site.run("condor_qedit", "-constraint", "true", "Banned", "true")

    wait_count(point.pool, 'Managed == "Schedd"', 12)
    names = ["JobStatus", "HoldReason", "HoldReasonCode", "HoldReasonSubCode"]
    theirs = {ad.pop("SubmitterGlobalJobId"): ad for ad in site.jobs(attributes=[*names, "SubmitterGlobalJobId"])}
    ours = {ad.pop("GlobalJobId"): ad for ad in point.pool.jobs(attributes=[*names, "GlobalJobId"])}
    assert ours == theirs
    assert {ad["JobStatus"] for ad in ours.values()} == {HELD}
    assert [point.events(job).count(HOLD) for job in jobs] == [1] * 12
