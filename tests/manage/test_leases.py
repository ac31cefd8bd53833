"""A lease runs out only if the site can't be told in time."""

import time

import pytest

from gridmanager_sandbox import STABLE, install, wait_for
from tests.harness.desk import NEVER, PAYLOAD, AccessPoint, Desk
from tests.harness.queues import EXECUTE, IDLE, PATIENCE, RUNNING, copy_id, wait_ad

LEASE = 12  # Seconds. condor_submit would make it 20, if it were given as job_lease_duration.


@pytest.fixture(scope="module")
def point(module_box):
    point = AccessPoint(module_box)
    point.start()
    return point


def set_clock(site, hours):
    """Of its schedd alone."""
    usr = install.unpacked("faketime", STABLE, "libfaketime", [], "Install libfaketime.")
    fake = {"LD_PRELOAD": str(next(usr.glob("lib/*/faketime/libfaketime.so.1"))), "FAKETIME": f"{hours:+}h"}
    fake |= dict.fromkeys(("FAKETIME_DISABLE_SHM", "FAKETIME_DONT_FAKE_MONOTONIC"), "1")
    site.kill()
    usual, site.env = site.env, site.env | fake
    site._launch("schedd")
    site.env = usual
    site.revive()


def outlast(site, copy, began, status):
    """Waits until the copy has lived for longer than one lease."""

    def look():
        assert (site.job(copy) or {}).get("JobStatus") == status
        return time.monotonic() - began > LEASE + 3

    wait_for(look, "a whole lease to pass", PATIENCE)


def test_a_lease_is_renewed_while_its_job_runs_and_while_its_output_is_fetched(module_box, point):
    site = module_box.pool("slow", slots=3, extra={"SCHEDD_JOB_QUEUE_NOTIFY_UPDATES": 1})  # As short as the lease.
    desk = Desk(module_box, point.pool, gated=False)
    link = module_box.relay(site)
    desk.write("payload", PAYLOAD.replace("exit ", "head -c 3000000 /dev/zero > $name.large; exit "), 0o755)
    link.trickle(50_000, after=100_000)
    running = Desk(module_box, point.pool)
    jobs = desk.submit(link, f"+JobLeaseDuration = {LEASE}", count=2)
    [long] = running.submit(site, f"+JobLeaseDuration = {LEASE}")
    running.wait_logged([long], EXECUTE)
    wait_for(lambda: link.reply_bytes > 300_000, "the fetch to be under way", PATIENCE)
    began = time.monotonic()
    outlast(site, copy_id(point.pool, long), began, RUNNING)
    for job in jobs:
        assert site.job(copy_id(point.pool, job))["TimerRemove"] > time.time()
    link.pass_through()
    running.open_gate()
    desk.assert_done(jobs)
    running.assert_done([long])
    assert not point.service.events(("job_missing", "job_held"))


@pytest.mark.parametrize("hours", [9, -9])
def test_a_lease_lasts_as_long_on_the_sites_clock(module_box, point, hours):
    site = module_box.pool(f"off{abs(hours + 1)}")
    set_clock(site, hours)
    [job] = point.submit(site, f"{NEVER}+JobLeaseDuration = {LEASE}")
    copy, ends = copy_id(point.pool, job), set()

    def renewed():
        ad = wait_ad(site, copy, JobStatus=IDLE) if not ends and site.job(copy) else site.job(copy)
        assert abs(ad["ServerTime"] - time.time() - hours * 3600) < 60
        assert 0 < ad["TimerRemove"] - ad["ServerTime"] <= LEASE + 5
        ends.add(ad["TimerRemove"])
        return len(ends) > 1

    wait_for(renewed, "the lease to be renewed", PATIENCE)
    point.run("condor_rm", job)
