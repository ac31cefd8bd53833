"""Batch sizes, against a clock and sites that are only arithmetic."""

import pytest

from gridmanager.core.batches import FORGET_AFTER, BatchSize, Limits, gathering, share, units_of

SUBMISSIONS = Limits(target=2.4, first=4, most=250)


def settle(size, seconds_for, calls=12):
    """The durations of that many calls, each as large as is allowed."""
    durations = []
    for now in range(calls):
        durations.append(seconds_for(size.size(now)))
        size.measured(size.size(now), durations[-1], now)
    return durations


@pytest.mark.parametrize(
    ("round_trip", "expected"),
    [
        pytest.param(0.001, 250, id="next door"),
        pytest.param(0.05, 43, id="a continent"),
        pytest.param(0.15, 11, id="an ocean"),
        pytest.param(0.29, 4, id="half the world"),
    ],
)
def test_batches_grow_up_to_the_target_and_never_past_it(round_trip, expected):
    size = BatchSize(SUBMISSIONS)
    assert max(settle(size, lambda jobs: (4 + jobs) * round_trip)) <= SUBMISSIONS.target
    assert expected <= size.size(12) <= expected + 1


@pytest.mark.parametrize(
    ("limits", "then", "expected"),
    [
        pytest.param(SUBMISSIONS, lambda size: size.measured(250, 4.8, 20), 125, id="a slow call shrinks it in step"),
        pytest.param(SUBMISSIONS, lambda size: size.measured(1, 1.0, 20), 250, id="a quick small one leaves it"),
        pytest.param(SUBMISSIONS, lambda size: size.measured(1, 9.0, 20), 1, id="never below one"),
        pytest.param(SUBMISSIONS, lambda size: size.timed_out(250, 20), 4, id="a time-out starts again"),
        pytest.param(SUBMISSIONS, lambda size: size.timed_out(4, 20), 2, id="and halves a small one"),
        pytest.param(Limits(3, 100, 250, 100), lambda size: size.measured(5, 9.0, 20), 100, id="round trips alone"),
    ],
)
def test_shrinking(limits, then, expected):
    size = BatchSize(limits)
    settle(size, lambda jobs: 0.01)
    then(size)
    assert size.size(21) == expected


def test_an_old_measurement_is_forgotten():
    size = BatchSize(SUBMISSIONS)
    size.measured(4, 0.01, 0)
    assert (size.size(1), size.size(FORGET_AFTER + 1)) == (16, 4)


def test_a_large_ad_counts_as_several_jobs():
    assert [units_of(size) for size in (3_000, 100_000)] == [1, 4]


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        pytest.param(5, 10, id="a few go together"),
        pytest.param(120, 20, id="spread"),
        pytest.param(9000, 50, id="capped"),
    ],
)
def test_sharing_among_connections(waiting, expected):
    assert share(waiting, connections=6, size=50, least=10) == expected


@pytest.mark.parametrize(
    ("waiting", "since_emptied", "poll_interval", "expected"),
    [
        pytest.param(1, 1, 60, 3, id="a trickle waits"),
        pytest.param(1, 4, 60, 0, id="the first job in a while goes at once"),
        pytest.param(20, 0, 60, 0, id="a burst goes at once"),
        pytest.param(1, 0, 15, 1, id="frequent polls shorten the wait"),
        pytest.param(1, 0, 600, 4, id="rare polls don't lengthen it"),
    ],
)
def test_gathering(waiting, since_emptied, poll_interval, expected):
    assert gathering(waiting, since_emptied, poll_interval) == expected
