from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gridmanager.core.downtimes import local_time, occurrence, parse_time

ZURICH = ZoneInfo("Europe/Zurich")
NOW = datetime(2031, 3, 3, 12, tzinfo=ZURICH).timestamp()  # A Monday.


@pytest.mark.parametrize(
    ("cron", "start"),
    [
        ("0 8 * * tue", "03-04 08:00"),
        ("0 8 * * 2", "03-04 08:00"),
        ("0 8 * * 0", "03-09 08:00"),
        ("0 8 * * 7", "03-09 08:00"),
        ("0 8 * * 5-7", "03-07 08:00"),
        ("0 8 * * SAT-sun", "03-08 08:00"),
        ("0 8 * * */3", "03-05 08:00"),
        ("0 8 20 * fri", "03-07 08:00"),
        ("0 8 5 * fri", "03-05 08:00"),
        ("30 9 * * mon", "03-03 09:30"),
        ("0 8 * * mon", "03-10 08:00"),
        ("0 8 1 apr *", "04-01 08:00"),
    ],
)
def test_the_downtime_that_is_under_way_or_next_as_cron_would_have_it(cron, start):
    begins, ends = occurrence(cron, 4 * 3600, NOW, ZURICH)
    assert (local_time(begins, ZURICH)[5:16], ends - begins) == (start, 4 * 3600)


@pytest.mark.parametrize(
    ("text", "echo"),
    [
        ("90m", "2031-03-03 13:30:00+01:00"),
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
        ("-1h", "can't be negative"),
    ],
)
def test_bad_times(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_time(text, NOW, ZURICH)
