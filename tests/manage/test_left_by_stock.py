"""What condor_gridmanager leaves half done when it is stopped costs no job its run."""

import contextlib

import psutil
import pytest

from gridmanager_sandbox import CURRENT, STABLE, wait_for
from tests.harness.desk import Desk
from tests.harness.processes import STOCK, children
from tests.harness.queues import EXECUTE, HELD, PATIENCE, RUNNING, copy_id, wait_ad, wait_gone
from tests.harness.services import manager, polls


def kill_stock(pool):
    for stock in children(pool.pid(), STOCK):
        for process in (stock, *stock.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    wait_for(lambda: not children(pool.pid(), STOCK), "condor_gridmanager to end")


def test_a_copy_that_runs_on_under_a_hold_of_stocks_own_is_left_running(box):
    pool, site = box.pool("ap"), box.pool("site", slots=1)
    desk = Desk(box, pool)
    proxy = box.proxy(desk.folder / "proxy", desk.owner)
    [job] = desk.submit(site, f"x509userproxy = {proxy}")
    desk.wait_logged([job], EXECUTE)
    proxy.unlink()
    kill_stock(pool)
    pool.configure("")  # The schedd starts another, which can't read the proxy.
    wait_ad(pool, job, JobStatus=HELD, Managed="Schedd")
    box.proxy(proxy, desk.owner)
    service = manager(box, pool)
    kill_stock(pool)
    service.start()
    polls(service, site, 4)
    assert site.job(copy_id(pool, job))["JobStatus"] == RUNNING
    desk.run("condor_release", job)
    desk.open_gate()
    desk.assert_done([job])
    assert desk.starts() == [job]


@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_a_job_whose_input_stock_had_not_sent_is_submitted_afresh(box, suite):
    """The site keeps a copy whose input has not begun to come, and drops one whose input is cut off."""
    pool, site = box.pool("ap", suite=suite), box.pool("site", slots=2, suite=suite)
    desk, link = Desk(box, pool, gated=False), box.relay(site, round_trip=0.1)
    with desk.write("large", "").open("wb") as large:
        large.truncate(2**30)
    jobs = desk.submit(link, "transfer_input_files = input, large", count=2)
    made = [copy_id(pool, job) for job in jobs]
    service = manager(box, pool)
    wait_for(lambda: list(site.folder.glob("spool/*/*/*/large")), "the input to be on its way", PATIENCE)
    kill_stock(pool)
    desk.write("large", "")
    service.start()
    service.wait_event(("job_missing", "job_completed"), count=2)
    assert not service.events(("job_missing", "job_held"))
    desk.assert_done(jobs)
    wait_gone(site, *made)
