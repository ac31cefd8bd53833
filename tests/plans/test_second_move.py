"""A move that is asked for while another is under way."""

import msgspec
import pytest

from gridmanager.core import attributes
from gridmanager.core.jobs import Intent, LocalJob, Status
from gridmanager.core.plans.facts import Case, Result
from gridmanager.core.plans.intents import request_move


@pytest.mark.parametrize("progress", [{}, {"killing": True}, {"killing": True, "killed": True}, {"killed": True}])
def test_it_keeps_what_the_first_has_done_to_the_copy(progress):
    first = Intent("move", to="arc second", **progress)
    local = LocalJob("1.0", "ap#1.0#7", "ann", Status.IDLE, "arc first", "arc first copy", intent=first)
    (change,) = request_move(Case(local, intent=Intent("move", to="arc third")), Result(), 0).changes
    stored = msgspec.json.decode(change.values[attributes.INTENT], type=Intent)
    assert stored == Intent("move", to="arc third", **progress)
