import pytest

from benchmarks.chaos import stage


@pytest.fixture(autouse=True)
def patient_service(monkeypatch):
    """`make chaos` has the machine to itself. Beside other tests, a sound site can take over 2 s to answer."""
    monkeypatch.setitem(stage.SETTINGS["poll"], "timeout", "6s")
