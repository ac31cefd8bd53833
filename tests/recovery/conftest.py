import pytest

from tests.recovery.support import Grid


@pytest.fixture
def grid(box):
    """Whatever else a test checks, recovery must raise no false alarm."""
    grid = Grid(box)
    yield grid
    assert not grid.service.events("internal_error")
    assert {event["job"] for event in grid.service.events("job_missing")} <= grid.truly_lost
