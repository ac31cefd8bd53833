"""The checker's rules for a job's event log."""

from collections import Counter

import pytest

from benchmarks.chaos.event_order import disorder, miscounts
from benchmarks.chaos.queue_log import events_called_for


@pytest.mark.parametrize(
    ("log", "is_right"),
    [
        pytest.param([0, 26, 25, 27, 1, 29, 30, 12, 13, 1, 4, 27, 1, 5], True, id="a long life"),
        pytest.param([27, 13, 12, 13], True, id="a release that overtook its hold, and is repeated"),
        pytest.param([27, 13, 1], False, id="a release with no hold"),
        pytest.param([27, 13, 12], False, id="a hold after its release"),
        pytest.param([27, 12, 12], False, id="a hold twice"),
        pytest.param([27, 1, 1], False, id="a start twice"),
        pytest.param([0, 1], False, id="a start with no submission"),
        pytest.param([27, 4], False, id="an eviction with no start"),
        pytest.param([26, 26, 25], False, id="an outage twice"),
        pytest.param([30], False, id="known but never unknown"),
    ],
)
def test_order(log, is_right):
    assert (not list(disorder(log, early_releases=1))) is is_right


def test_each_change_in_the_queue_has_its_event():
    before = '103 1.0 GridJobId "condor a pool 7.0"\n103 1.0 JobStatus 2\n103 1.0 GridResourceUnavailableTime 9\n'
    after = f"{before}103 1.0 GridResourceUnavailableTime undefined\n103 1.0 JobStatus 1\n"
    wanted, log = events_called_for([before, after])["1.0"], [27, 1, 26, 25, 4]
    assert wanted == Counter(log)
    assert not list(miscounts(log, wanted))
    assert all(list(miscounts([each for each in log if each != lost], wanted)) for lost in log)
    assert list(miscounts([27, *log], wanted))
