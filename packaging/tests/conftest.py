"""These test what `make packages` has put into dist/."""

import pytest
from container import CHECKOUT


@pytest.fixture(scope="session")
def deb():
    (package,) = (CHECKOUT / "dist").glob("*.deb")
    return package


@pytest.fixture(scope="session")
def rpm():
    (package,) = (CHECKOUT / "dist").glob("*.rpm")
    return package
