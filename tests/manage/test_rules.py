"""The parts of manage mode that need the bindings but no daemon."""

import classad2
import htcondor2
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gridmanager.bindings.ads import local_job, text
from gridmanager.drivers.condor import copy as remote_job
from gridmanager.drivers.condor.actions import exit_policy

PIECES = [*"$$$(()):[] #,a", "$(", "$$(", "ENV", "DOLLAR", "$F", "$INT(", "item0"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
@example("$(DOLLAR)")
@example("$INT($")
@example("$(a:$)")
def test_macro_expansion_leaves_any_text_as_it_was(words):
    description, _ = remote_job.description([{"Text": f'"{words}"'}])
    assert text(classad2.ClassAd(f"[Text = {description.expand('MY.Text')}]"), "Text") == words


SYSTEM = {
    "SYSTEM_PERIODIC_HOLD": "ExitCode == 5",
    "SYSTEM_PERIODIC_HOLD_NAMES": "broken, memory",
    "SYSTEM_PERIODIC_HOLD_broken": "1 +",
    "SYSTEM_PERIODIC_HOLD_memory": "MemoryUsage > 100",
    "SYSTEM_PERIODIC_HOLD_memory_REASON": 'strcat("used ", MemoryUsage)',
    "SYSTEM_PERIODIC_HOLD_memory_SUBCODE": "9",
}


@pytest.fixture
def system_policy():
    for name, expression in SYSTEM.items():
        htcondor2.param[name] = expression
    yield
    for name in SYSTEM:
        htcondor2.param[name] = ""


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("ExitCode = 0; PeriodicHold = Absent; OnExitHold = false", None),
        ('OnExitHold = true; OnExitHoldReason = "why"; OnExitHoldSubCode = 2', ("why", 3, 2)),
        ('OnExitHold = true; PeriodicHold = true; PeriodicHoldReason = "first"', ("first", 3, 0)),
        ("MemoryUsage = 200; OnExitHold = true", ("used 200", 26, 9)),
        ("ExitCode = 5", ("The system macro SYSTEM_PERIODIC_HOLD expression 'ExitCode == 5' evaluated to TRUE", 26, 0)),
    ],
)
def test_the_hold_for_a_job_that_has_ended(system_policy, attributes, expected):
    ad = classad2.ClassAd(f"[{attributes}]")
    hold = exit_policy.hold_for(local_job(ad), ad)
    assert (hold and hold[1:]) == expected
