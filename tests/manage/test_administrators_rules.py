"""A takeover drops no rule that the administrator has set for the gridmanager."""

from gridmanager_sandbox import wait_for
from tests.harness.desk import AccessPoint
from tests.harness.queues import PATIENCE, id_of
from tests.harness.services import answer, mark, polls

CAP = "GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE"


def test_the_limit_on_jobs_is_counted_as_stock_counts_it(box):
    site = box.pool("site", proxies=True)
    pool = box.pool("ap", extra={CAP: "50, elsewhere, 9, site@, 2"})
    point = AccessPoint(box, pool, local={"constraint": 'Part == "ours"'})
    service = point.start()
    for part in ("ours", "stocks"):
        for name in ("first", "second"):  # Two files, and one holder.
            proxy = box.proxy(point.folder / f"{part}-{name}", point.owner)
            point.submit(site, f'+Part = "{part}"\nx509userproxy = {proxy}', 3)

    def assert_each_has_sent(count):
        def sent():
            ads = pool.jobs("GridJobStatus =!= undefined && JobStatus == 1", ["ClusterId", "ProcId", "Part"])
            return [[id_of(ad) for ad in ads if ad["Part"] == part] for part in ("ours", "stocks")]

        wait_for(lambda: min(map(len, sent())) >= count, f"{count} jobs of each", PATIENCE)
        polls(service, site)
        jobs = sent()
        assert list(map(len, jobs)) == [count, count]
        return jobs

    ours, stocks = assert_each_has_sent(2)
    waiting = next(job["id"] for job in service.jobs() if job["state"] == "unsubmitted")
    assert f"it has its 2 ({CAP})" in " ".join(service.cli("why", waiting).stdout.split())
    point.run("condor_hold", ours[0], stocks[0])
    assert_each_has_sent(2)
    pool.configure(f"{CAP}_CONDOR = 3")
    assert_each_has_sent(3)

    service.reload({"submit": {"max_jobs": 6}})
    service.wait_event("job_submitted", count=6)
    assert not service.events("internal_error")


def test_security_settings_for_the_gahp_hold_and_check_lists_what_is_set(box):
    site = box.pool("site", extra={"SEC_DEFAULT_ENCRYPTION": "NEVER", "SEC_DEFAULT_INTEGRITY": "NEVER"})
    pool = box.pool("ap", quick=False, extra={"C_GAHP_WORKER_THREAD.SEC_CLIENT_ENCRYPTION": "REQUIRED"})
    point = AccessPoint(box, pool.add_named_schedd("second"))
    pool.configure(f"second.{CAP} = 1\nthird.{CAP}_CONDOR = 7\nGRIDMANAGER_MAX_PENDING_REQUESTS = 500")
    assert [each["message"] for each in answer(point.service, "check") if " = " in each["message"]] == [
        f"SECOND.{CAP} = 1 applies as submit.max_jobs.",
        "C_GAHP_WORKER_THREAD.SEC_CLIENT_ENCRYPTION = REQUIRED applies to calls to sites.",
        "GRIDMANAGER_MAX_PENDING_REQUESTS = 500 has no effect here: calls are sized by the time that they take.",
    ]

    point.submit(site, count=2)
    assert point.service.cli("diagnose", site.resource).returncode == 1
    service = point.start()
    service.wait_event(("resource_down", "resource_denied"))
    assert not site.jobs()
    seen = mark(service)
    pool.configure("C_GAHP_WORKER_THREAD.SEC_CLIENT_ENCRYPTION = OPTIONAL")
    service.reload()
    service.wait_event("job_submitted", after=seen)
    polls(service, site)
    assert len(site.jobs()) == 1
