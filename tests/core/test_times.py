from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gridmanager.core.times import local_time, parse_end, parse_past, parse_time

ZURICH = ZoneInfo("Europe/Zurich")
NOW = datetime(2031, 3, 3, 12, tzinfo=ZURICH).timestamp()


@pytest.mark.parametrize(
    ("text", "echo"),
    [
        ("90m", "2031-03-03 13:30:00+01:00"),
        ("1930305600", "2031-03-03 13:00:00+01:00"),
        ("now", "2031-03-03 12:00:00+01:00"),
        ("14:30", "2031-03-03 14:30:00+01:00"),
        ("14:30 UTC", "2031-03-03 15:30:00+01:00"),
        ("2031-07-01", "2031-07-01 00:00:00+02:00"),
        ("2031-07-01 8:00", "2031-07-01 08:00:00+02:00"),
        ("2031-07-01T08:00Z", "2031-07-01 10:00:00+02:00"),
        ("2031-10-26 02:30:00+01:00", "2031-10-26 02:30:00+01:00"),
    ],
)
def test_times(text, echo):
    assert local_time(parse_time(text, NOW, ZURICH), ZURICH) == echo


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("2031-10-26 02:30", "ambiguous.*02:30:00.02:00 or .*02:30:00.01:00"),
        ("2031-03-30 02:30", "does not exist in Europe/Zurich"),
        ("8:00", "2031-03-03 08:00:00.01:00 is in the past, by 4h"),
        ("2031-02-30", "is not a time"),
        ("9999-12-31T23:59-12:00", "is not a time"),
        ("03/04/2031", "write a duration from now"),
        ("1930305600000", "thousands of years away"),
        ("-1h", "can't be negative"),
    ],
)
def test_bad_times(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_time(text, NOW, ZURICH)


def test_a_start_may_have_passed():
    assert parse_time("8:00", NOW, ZURICH, may_be_past=True) == NOW - 4 * 3600


@pytest.mark.parametrize(
    ("since", "until", "start", "end"),
    [
        pytest.param("2h", "3600", "03-03 10:00", "03-03 11:00", id="durations"),
        pytest.param("2:00", "3:00", "03-03 02:00", "03-03 03:00", id="last night"),
        pytest.param("14:00", "15:00", "03-02 14:00", "03-02 15:00", id="yesterday afternoon"),
        pytest.param("23:00", "1:00", "03-02 23:00", "03-03 01:00", id="over midnight"),
        pytest.param("11:30", "12:30", "03-03 11:30", "03-03 12:30", id="not over yet"),
        pytest.param("2031-02-01 14:00", "15:00", "02-01 14:00", "02-01 15:00", id="the same day as the start"),
        pytest.param("7d", "9:00", "02-24 12:00", "03-03 09:00", id="a week up to this morning"),
        pytest.param("1930294800", "@1930298400.5", "03-03 10:00", "03-03 11:00", id="epoch seconds"),
        pytest.param("2031-03-01", "now", "03-01 00:00", "03-03 12:00", id="a date"),
    ],
)
def test_periods(since, until, start, end):
    found = parse_past(since, NOW, ZURICH), parse_end(until, since, NOW, ZURICH)
    assert [local_time(each, ZURICH)[5:16] for each in found] == [start, end]


def test_yesterdays_clock_time_is_right_after_the_clocks_have_changed():
    now = datetime(2031, 3, 30, 12, tzinfo=ZURICH).timestamp()
    assert local_time(parse_past("14:00", now, ZURICH), ZURICH) == "2031-03-29 14:00:00+01:00"
