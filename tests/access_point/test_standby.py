"""`gridmanager-stock` waits for a job of the stock gridmanager's, so that the schedd needn't start it over and over."""

import psutil
import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import Desk
from tests.harness.processes import WRAPPER, children, has_ended
from tests.harness.queues import wait_ad, wait_empty
from tests.harness.services import manager


def starts(pool):
    return (pool.folder / "log" / "SchedLog").read_text().count("Started condor_gmanager")


def standing_by(pool):
    return children(pool.pid(), argument="--leave=")


@pytest.fixture
def trial(box):
    """One job of ours is in flight. The schedd looks for grid jobs only when it is prompted, as it is shipped."""
    pool, ours = box.pool("ap", extra={"SCHEDD_INTERVAL": 300}), box.pool("trial")
    manager(box, pool, local={"constraint": f'split(GridResource)[1] == "{ours.name}"'}).start()
    desk = Desk(box, pool)
    [job] = desk.submit(ours)
    wait_ad(pool, job, GridJobStatus="IDLE")
    wait_for(lambda: standing_by(pool), "the wrapper")
    return pool, ours, desk, job


def test_one_process_outlasts_our_jobs_and_then_serves_the_others(trial):
    pool, ours, desk, job = trial
    [waiting] = standing_by(pool)
    other = ours.add_schedd("other")
    desk.run("condor_qedit", job, "Remark", "1")
    [second] = desk.submit(ours)
    wait_ad(pool, second, GridJobStatus="IDLE")
    desk.run("condor_rm", job, second)
    wait_empty(pool, ours)

    [theirs] = desk.submit(other)
    wait_ad(pool, theirs, GridJobStatus="IDLE", Managed="External")
    assert psutil.Process(waiting.pid).name().startswith("condor_gridmana")
    assert starts(pool) == 1

    desk.run("condor_hold", theirs)
    waiting.wait(60)
    desk.submit(ours)
    wait_for(lambda: standing_by(pool), "the next wrapper")
    desk.run("condor_rm", theirs)
    wait_empty(other)


def test_it_goes_when_the_schedd_is_reconfigured_or_dies(trial):
    pool, ours, desk, _ = trial
    [first] = standing_by(pool)
    pool.configure("")
    first.wait(60)
    desk.submit(ours)  # A current schedd ignores condor_reschedule.
    [second] = wait_for(lambda: standing_by(pool), "the next wrapper")
    psutil.Process(pool.pid()).kill()
    wait_for(lambda: has_ended(second), "the wrapper to end")


def test_after_a_quiet_spell_it_waits_without_the_bindings_and_still_serves_the_others(trial):
    pool, ours, desk, _ = trial
    [waiting] = standing_by(pool)
    other = ours.add_schedd("other")
    wait_for(lambda: not any("condor" in each.path for each in waiting.memory_maps()), "the bindings to be given up")
    wait_for(lambda: psutil.Process(waiting.pid).name().startswith(WRAPPER), "it to have its name back")

    [theirs] = desk.submit(other)
    wait_ad(pool, theirs, GridJobStatus="IDLE", Managed="External")
    assert psutil.Process(waiting.pid).name().startswith("condor_gridmana")
    assert starts(pool) == 1
