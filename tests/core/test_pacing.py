from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.core.pacing import backoff, next_slot


@given(st.text("abc", max_size=9), st.floats(1, 3600), st.floats(0, 1e6), st.lists(st.floats(0, 0.4), min_size=2))
def test_polls_keep_their_interval_however_late_each_begins(key, interval, start, lateness):
    slots = [next_slot(key, interval, start)]
    for late in lateness:
        slots.append(next_slot(key, interval, slots[-1] + late * interval))
    assert 0.499 * interval <= slots[0] - start <= 1.501 * interval
    assert all(later - earlier == pytest.approx(interval) for earlier, later in pairwise(slots))


def test_sites_are_spread_over_the_interval():
    sixths = [int(next_slot(f"ce{number}.example.org pool", 60, 0) % 60 // 10) for number in range(200)]
    assert all(15 < sixths.count(sixth) < 55 for sixth in range(6))


@pytest.mark.parametrize(
    ("failures", "jitter", "delay"), [(1, 0, 5), (2, 0, 10), (3, 1, 15), (6, 0, 120), (10**6, 0, 120), (9, 1, 90)]
)
def test_backoff(failures, jitter, delay):
    assert backoff(5, failures, 120, jitter) == delay
