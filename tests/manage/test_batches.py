"""Jobs travel in batches, within limits, and none of them suffers for another."""

from collections import Counter

from gridmanager.sandbox import wait_for
from tests.manage.faults_support import PATIENCE, AccessPoint, Tripwire


def clusters(point, site):
    return Counter(ad["ClusterId"] for _, ad in point.copies(site))


def test_one_job_clusters_go_together_and_a_bad_job_is_held_alone(box):
    rules = {
        "SUBMIT_REQUIREMENT_NAMES": "Polite",
        "SUBMIT_REQUIREMENT_Polite": 'Manners =!= "rude"',
        "SUBMIT_REQUIREMENT_Polite_REASON": '"mind your manners"',
    }
    point, site = AccessPoint(box), box.pool("site", extra=rules)
    (point.work / "fleeting").touch()
    good = [job for _ in range(6) for job in point.submit(site, '+Manners = "good"')]
    (rude,) = point.submit(site, '+Manners = "rude"')
    (bereft,) = point.submit(site, '+Manners = "good"\ntransfer_input_files = input, fleeting')
    good += point.submit(site, '+Manners = "good"\nqueue 10')
    (point.work / "fleeting").unlink()
    point.service.start()

    assert sorted(point.wait_idle_at_site(16)) == sorted(good)
    assert "mind your manners" in point.wait_held(rude)
    assert f"{point.work}/fleeting: No such file" in point.wait_held(bereft)
    assert len(clusters(point, site)) <= 5  # Halving 17 jobs until one is alone.

    (point.work / "fleeting").touch()
    point.user("condor_qedit", rude, "Manners", '"good"')
    point.user("condor_release", rude, bereft)
    point.wait_idle_at_site(18)
    assert sorted(job for job, _ in point.copies(site)) == sorted([*good, rude, bereft])
    assert point.holds() == {rude: 1, bereft: 1}


def test_a_full_site_means_waiting(box):
    point = AccessPoint(box)
    limits = ("MAX_JOBS_SUBMITTED", "MAX_JOBS_PER_OWNER", "MAX_JOBS_PER_SUBMISSION")
    by_queue, by_owner, by_submission = sites = [box.pool(limit.lower(), extra={limit: 4}) for limit in limits]
    jobs = {site: point.submit(site, "queue 10") for site in sites}
    point.service.start()

    for site in (by_queue, by_owner):
        point.service.wait_event("resource_full", schedd=site.name)
    there = point.wait_idle_at_site(4 + 4 + 10)
    assert [len(point.copies(site)) for site in sites] == [4, 4, 10]
    assert max(clusters(point, by_submission).values()) == 4

    leaving = [job for job in there if job not in jobs[by_submission]]
    point.user("condor_rm", *leaving)
    wait_for(lambda: not point.queue().keys() & set(leaving), "the removed jobs to go")
    point.wait_idle_at_site(4 + 4 + 10)
    assert len(point.service.events("resource_full")) >= 2
    assert not point.service.events(("job_held", "action_failed", "resource_down"))


def test_max_jobs_holds_for_each_resource_and_a_long_queue_keeps_nobody_waiting(box):
    point = AccessPoint(box, settings={"submit": {"max_jobs": 5}})
    busy, quiet = box.pool("busy"), box.pool("quiet")
    neighbour = box.owners[-1]
    folder, token = box.workdir(neighbour), box.token(box.workdir(neighbour) / "token", neighbour)
    many = point.submit(busy, "queue 40")
    others = point.submit(quiet, "queue 3")
    description = f"universe = grid\ngrid_resource = {busy.resource}\nexecutable = /bin/true"
    others += point.pool.submit(f'{description}\n+ScitokensFile = "{token}"\nqueue 3', neighbour, folder)
    point.service.start()

    assert sorted(point.wait_idle_at_site(11)) == sorted(many[:5] + others)
    point.user("condor_rm", *many[:2])
    wait_for(lambda: sorted(point.wait_idle_at_site(1)) == sorted(many[2:7] + others), "the next two in line")
    assert len(point.service.events("job_submitted")) == 13


def test_a_job_that_is_force_removed_mid_batch_costs_the_others_nothing(box):
    point, site = AccessPoint(box), box.pool("site", slots=4)
    tripwire = Tripwire(point, "before", most_per_job=1000)
    jobs, victims = point.submit(site, "queue 30"), []
    point.service.start()

    def remove_one_at_each_write():
        for pause in tripwire.paused():
            queue = point.queue()
            candidates = [job for job in pause.jobs if job in queue and queue[job]["JobStatus"] in (1, 2)]
            if len(candidates) > 1:
                victims.append(candidates[0])
                point.user("condor_rm", victims[-1])
                point.user("condor_rm", "-forcex", victims[-1], check=False)  # It may have gone already.
            pause.resume()
        return not point.queue()

    wait_for(remove_one_at_each_write, "the queue to empty", PATIENCE)
    assert len(victims) >= 5
    point.assert_done(set(jobs) - set(victims))
    assert not point.service.events(("job_held", "job_missing", "action_failed", "internal_error"))
