"""Whose event logs a service that has just started must search."""

from types import SimpleNamespace

import pytest

from gridmanager.core.jobs import EXTERNAL, LocalJob, Status
from gridmanager.service.state import unlogged
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import Logged

HOLD = Logged(Status.HELD, 5)


@pytest.mark.parametrize(
    ("before", "is_searched"),
    [
        pytest.param([], False, id="never held"),
        pytest.param([HOLD], True, id="released before it was handed back"),
        pytest.param([HOLD, None], False, id="handed back first"),
    ],
)
def test_an_early_release_is_looked_for_after_a_restart(before, is_searched):
    store, local = Unsaved(), LocalJob("1.0", "ap#1.0#7", "ann", Status.IDLE, "condor ce cm", managed=EXTERNAL)
    unlogged.all_found(store)
    for logged in before:
        unlogged.set_logged(store, SimpleNamespace(local=local), logged)
    unlogged.found(store, local)
    assert unlogged.is_behind(store, SimpleNamespace(local=local, logged=None)) is is_searched
