import pytest


@pytest.fixture
def access(box):
    """An access point whose grid jobs nobody touches."""
    return box.pool("access", stock=False)


@pytest.fixture
def site(box):
    """A site with no slots."""
    return box.pool("site")
