"""When a job's step is tried again. The clock is a number."""

import pytest

from gridmanager.core.lifecycle import Step
from gridmanager.core.retries import HOLD_AFTER_FAILURES, LONGEST_RUN, Attempts

DELAY, LONGEST_PAUSE = 10, 60


def failing(times, step=Step.FINISH, **options):
    attempts = Attempts()
    for _ in range(times):
        attempts.failed(step, "why", 100, DELAY, **options)
    return attempts


@pytest.mark.parametrize(
    ("attempts", "wait"),
    [
        pytest.param(failing(1), 1, id="the first failure is tried again at once"),
        pytest.param(failing(2), 10, id="then after the delay"),
        pytest.param(failing(4), 40, id="which doubles"),
        pytest.param(failing(30), 600, id="up to ten minutes"),
        pytest.param(failing(4, among=16), 1, id="another job may be at fault"),
        pytest.param(failing(4, ours=True), 40, id="a bug of ours does not spin"),
    ],
)
def test_the_wait_after_failures(attempts, wait):
    assert attempts.ready_at(Step.FINISH, LONGEST_PAUSE) == 100 + wait
    assert attempts.ready_at(Step.REMOVE, LONGEST_PAUSE) == 0


@pytest.mark.parametrize(
    ("attempts", "hopeless"),
    [
        pytest.param(failing(HOLD_AFTER_FAILURES), True, id="its own transfer"),
        pytest.param(failing(HOLD_AFTER_FAILURES - 1), False, id="not yet"),
        pytest.param(failing(20, among=2), False, id="never for another's fault"),
        pytest.param(failing(20, ours=True), False, id="never for a bug of ours"),
        pytest.param(failing(20, Step.HOLD_REMOTE), False, id="never for a step that is no transfer"),
    ],
)
def test_when_a_job_is_held(attempts, hopeless):
    assert attempts.is_hopeless(attempts.failed_step) is hopeless


def test_jobs_that_fail_each_for_itself_recover_together():
    assert failing(3, Step.CONCLUDE).largest_batch(Step.CONCLUDE) is None


def test_a_batch_that_fails_is_narrowed_down_to_one_job():
    attempts, sizes = Attempts(), [100]
    while sizes[-1] > 1:
        attempts.failed(Step.FINISH, "stuck", 0, DELAY, among=sizes[-1])
        sizes.append(attempts.largest_batch(Step.FINISH))
    assert sizes == [100, 25, 6, 1]
    assert attempts.largest_batch(Step.REMOVE) is None


@pytest.mark.parametrize(
    ("failed", "then", "cured"),
    [
        pytest.param(Step.FINISH, Step.FINISH, True, id="the step works"),
        pytest.param(Step.FINISH, Step.FLAG, False, id="a step that proves nothing"),
        pytest.param(Step.SUBMIT, Step.SUBMIT, False, id="the site may still drop the input"),
        pytest.param(Step.SUBMIT, Step.ARRIVE, True, id="it has arrived"),
    ],
)
def test_what_clears_a_trouble(failed, then, cured):
    attempts = failing(2, failed)
    attempts.took(then, 200)
    assert (attempts.trouble is None) is cured


def test_steps_that_change_nothing_or_undo_each_other_slow_down():
    same, undoing = Attempts(), Attempts()
    for number in range(LONGEST_RUN + 20):
        same.took(Step.MIRROR, 100)
        undoing.took((Step.HOLD_REMOTE, Step.RELEASE_REMOTE)[number % 2], 100)
    assert same.ready_at(Step.MIRROR, LONGEST_PAUSE) == undoing.ready_at(Step.MIRROR, LONGEST_PAUSE) == 160
    undoing.rest()
    assert undoing.ready_at(Step.MIRROR, LONGEST_PAUSE) == 0


@pytest.mark.parametrize(
    ("attempts", "now", "stale"),
    [
        pytest.param(Attempts(last_at=100), 200, True, id="long at rest"),
        pytest.param(Attempts(last_at=100), 104, False, id="input that was cut off may still arrive"),
        pytest.param(Attempts(Step.FLAG, last_at=100), 200, False, id="a step may be repeating"),
        pytest.param(failing(1), 10_000, False, id="failures count towards a hold"),
    ],
)
def test_only_what_no_longer_matters_is_forgotten(attempts, now, stale):
    assert attempts.is_stale(now) is stale
