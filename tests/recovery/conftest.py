import pytest

from tests.harness.desk import AccessPoint


@pytest.fixture
def grid(box):
    """Whatever else a test checks, recovery must raise no false alarm."""
    grid = AccessPoint(box, box.pool("local", stock=False))
    grid.truly_lost = set()
    yield grid
    assert not grid.service.events("internal_error")
    assert {event["job"] for event in grid.service.events("job_missing")} <= grid.truly_lost
