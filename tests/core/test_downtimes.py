from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gridmanager.core.downtimes import occurrence
from gridmanager.core.times import local_time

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
