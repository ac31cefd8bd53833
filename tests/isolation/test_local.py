"""No job's attributes or event log keep other jobs from being read, written, logged or ruled on."""

import os

import pytest

from gridmanager_sandbox import wait_for
from gridmanager_sandbox.hung_mount import hung_mount
from tests.harness.desk import NEVER, AccessPoint, Desk
from tests.harness.queues import ABORT, HELD, HOLD, PATIENCE, cluster, copies, copy_id, wait_ad, wait_gone
from tests.harness.services import answer, mark, prose, recorded

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")

# Each term doubles the work. The schedd can't see into the string, and has no need of the attributes that get this.
TERMS = "; ".join(f"a{each} = a{each + 1} + a{each + 1}" for each in range(18))
ENDLESS = f'[{TERMS}; a18 = regexp("^(x+x+)+$", "{"x" * 18}y")].a0'.replace('"', '\\"').join(('eval("', '")'))


@pytest.fixture(scope="module")
def grid(module_box):
    pool = module_box.pool("ap")
    with pool.config.open("ab") as config:
        config.write(b'SYSTEM_PERIODIC_HOLD = Dish =?= "cr\xeape"\nSYSTEM_PERIODIC_HOLD_REASON = "d\xe9fendu"\n')
    point, site = AccessPoint(module_box, pool), module_box.pool("site", slots=2)
    point.start()
    yield point, Desk(module_box, pool, module_box.owners[-1], gated=False), site
    assert not point.service.events(("internal_error", "local_down", "chore_failed", "orphan", "job_missing"))


def set_aside(service):
    return service.status()["set_aside"]


def test_a_jobs_bytes_reach_its_hold_reason_and_its_log(grid):
    point, _, site = grid
    point.write("d\udce9j\udce0/input", "")
    paths = "log = d\udce9j\udce0/\udcff.log\nerror = d\udce9j\udce0/\udcfe.err\n+Odd = ['\udce9' = 1]\n"
    ways = {
        "p\udce9riodique": f'{NEVER}periodic_hold = Managed =?= "External"\nperiodic_hold_reason = "p\udce9riodique"',
        "termin\udce9": 'on_exit_hold = true\non_exit_hold_reason = "termin\udce9"',
        "d\udce9fendu": f'{NEVER}+Dish = Managed =?= "External" ? "cr\udceape" : ""',
    }
    jobs = {reason: point.submit(site, f"include : {point.write('lines', paths + ways[reason])}")[0] for reason in ways}
    [invalid] = point.submit(site, "include : " + str(point.write("lines", "grid_resource = condor h\udcf4te pool")))
    log = "d\udce9j\udce0/\udcff.log"
    for reason, job in jobs.items():
        wait_for(lambda job=job: HOLD in point.events(job, log), f"the hold of {job}", PATIENCE)
        assert b"Job was held.\n\t%s\n" % os.fsencode(reason) in (point.folder / log).read_bytes()
        shown = os.fsencode(reason).decode(errors="backslashreplace")
        assert point.run("condor_q", job, "-af", "HoldReason") == f"{shown}\n"
        assert point.service.wait_event("job_held", job=job)["reason"] == shown
        assert recorded(point.service, job, "job_held")[0]["reason"] == shown
    wait_ad(point.pool, invalid, JobStatus=HELD)
    assert point.service.job(invalid)["resource"] == "condor h\\xf4te pool"
    point.run("condor_rm", invalid, *jobs.values())
    wait_gone(point.pool, invalid, *jobs.values())


def test_a_job_that_ends_the_read_is_set_aside_and_keeps_its_copy_and_its_lease(grid):
    point, other, site = grid
    service = point.service
    culprit, sibling = point.submit(site, f"{NEVER}job_lease_duration = 3600", 2)
    copy, seen = copy_id(point.pool, culprit), mark(service)
    point.seen([culprit, sibling], site)
    service.stop()
    point.run("condor_qedit", culprit, "GridAlternatives", ENDLESS)

    def lease():
        return int(point.run("condor_q", culprit, "-af", "JobLeaseExpiration"))

    before = lease()
    service.start()  # All leases are then due.
    assert service.wait_event("job_set_aside", job=culprit)["step"] == "read it"
    other.assert_done(other.submit(site))
    wait_for(lambda: lease() > before, "a new lease", PATIENCE)
    wait_for(lambda: set_aside(service) == 1, "the other job to be cleared", PATIENCE)
    assert "1 job set aside" in prose(service, "status")
    assert "It is set aside: we could not read it" in prose(service, "why", culprit)
    assert copy_id(point.pool, culprit) == copy
    assert not service.events("job_left", after=seen, job=culprit)

    point.run("condor_rm", cluster([culprit]))
    wait_gone(point.pool, culprit, sibling)
    wait_for(lambda: not copies(site), "the site to drop the other owner's finished copy too", PATIENCE)
    assert (point.final_events(culprit), copies(site)) == ([ABORT], [])
    assert [each["job"] for each in service.events("job_set_aside", after=seen)] == [culprit]


def test_a_job_that_ends_the_policy_pass_is_set_aside_until_it_is_edited(grid):
    point, other, site = grid
    [culprit], [innocent] = point.submit(site, NEVER), other.submit(site, NEVER)
    point.seen([culprit, innocent], site)
    point.run("condor_qedit", culprit, "PeriodicHoldReason", ENDLESS, "PeriodicHold", 'Managed =?= "External"')
    other.run("condor_qedit", innocent, "PeriodicHold", "true")
    other.wait_held(innocent)
    assert point.service.wait_event("job_set_aside", job=culprit)["step"] == "apply periodic policy"
    point.run("condor_qedit", culprit, "PeriodicHoldReason", '"mended"')
    assert point.wait_held(culprit) == "mended"


def test_a_log_that_hangs_holds_up_no_other_removal(grid):
    point, _, site = grid
    service, folder = point.service, point.write("mount/log", "").parent
    [culprit] = point.submit(site, f"{NEVER}log = mount/log")
    others = point.submit(site, f"{NEVER}log = $(Process).log", 7)
    point.seen([culprit, *others], site)
    service.stop()
    point.run("condor_rm", culprit, *others)
    with hung_mount(folder):
        point.start(poll={"timeout": "5s"})
        assert f"{folder}/log: timed out" in service.wait_event("job_set_aside", job=culprit)["reason"]
        wait_gone(point.pool, *others)
    wait_gone(point.pool, culprit)
    assert point.events(culprit, "mount/log").count(ABORT) == 1
    assert [point.events(job, f"{proc}.log").count(ABORT) for proc, job in enumerate(others)] == [1] * 7


def test_thousands_of_jobs_with_a_huge_attribute_are_set_aside(grid):
    point, other, site = grid
    service, huge = point.service, f'"{"x" * 100_000}"'
    service.stop()
    direct = point.submit(site, f"hold = true\nlog =\n+GridAlternatives = {huge}", 2500)
    hidden = point.submit(site, f"hold = true\nlog =\n+Big = {huge}\n+Nonessential = Big is undefined", 2500)
    point.start(poll={"timeout": "30s"})
    other.assert_done(other.submit(site))
    assert set_aside(service) == 5000
    reasons = [answer(service, "why", jobs[-1])[0]["reason"] for jobs in (direct, hidden)]
    assert "GridAlternatives is too long" in reasons[0] and "Big is too long" in reasons[1]

    point.run("condor_qedit", direct[0], "GridAlternatives", "undefined")
    point.run("condor_release", direct[0])
    point.run("condor_rm", hidden[0])
    wait_gone(point.pool, direct[0], hidden[0])
    assert point.runs(direct[0]) == 1
