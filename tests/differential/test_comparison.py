"""The comparison finds what it must, and allows only what the docs list."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.differential import lives, scenarios
from benchmarks.differential.differences import LISTED, compare
from benchmarks.differential.results import Result
from benchmarks.differential.scenarios import Run, Scenario

EVENTS = ["000 submitted", "027 sent", "001 executing", "012 held\n\tCode 3", "013 released", "009 aborted"]
ATTRIBUTES = {"jobstatus": "3", "numjobstarts": "1", "numholds": "1", "gridjobstatus": '"HELD"'}
SAME = Result(["near <a>"], ATTRIBUTES, {"job.out": "text"}, {"events.log": EVENTS}, ["a letter"], [])
CHANGES = {
    "a second run": {"runs": ["near <a>"] * 2},
    "another site": {"runs": ["far <a>"]},
    "another count": {"attributes": {**ATTRIBUTES, "numjobstarts": "2"}},
    "another count of holds": {"attributes": {**ATTRIBUTES, "numholds": "2"}},
    "a status at the site that is wrong": {"attributes": {**ATTRIBUTES, "gridjobstatus": '"RUNNING"'}},
    "a further attribute": {"attributes": {**ATTRIBUTES, "holdreason": '"x"'}},
    "a lost file": {"files": {}},
    "a lost event": {"logs": {"events.log": EVENTS[:2] + EVENTS[3:]}},
    "a doubled event": {"logs": {"events.log": [*EVENTS, EVENTS[-1]]}},
    "events out of order": {"logs": {"events.log": [*EVENTS[:3], EVENTS[4], EVENTS[3], EVENTS[5]]}},
    "another hold code": {"logs": {"events.log": [event.replace("Code 3", "Code 0") for event in EVENTS]}},
    "no mail": {"mail": []},
    "a run that is not stopped": {"notes": ["run 1 went on"]},
}


@pytest.mark.parametrize("action", ["hold", "force_remove"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_difference_is_found(change, action):
    scenario = Scenario("x", runs=(Run(during=(action,)),))
    assert compare(scenario, SAME, SAME) == ([], [])
    assert compare(scenario, SAME, replace(SAME, **CHANGES[change]))[1]


def test_a_job_that_is_stuck_under_both_is_no_agreement():
    stuck = replace(SAME, notes=["stuck waiting for its next turn"])
    assert compare(Scenario("x"), stuck, stuck)[1]


def test_the_allowed_differences_are_those_in_the_docs():
    text = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
    table = text.partition("## Differences that the scenarios show")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| \*\*(.+?)\*\*", table, re.MULTILINE)) == sorted(LISTED)


def test_scenarios_repeat_and_have_every_action():
    drawn = [scenarios.of_seed(1, number) for number in range(300)]
    assert drawn == [scenarios.of_seed(1, number) for number in range(300)]
    plans = [plan for each in drawn for plan in (each.waiting, *each.holds, *(run.during for run in each.runs))]
    assert {action for plan in plans for action in plan if " = " not in action} == set(lives.ACTIONS)


@pytest.mark.parametrize(("ours", "differs"), [('"FINISHED"', False), ('"FAILED"', True), ('"None"', True)])
def test_a_status_that_stock_has_lost_at_an_arc_ce_must_still_be_the_right_one(ours, differs):
    def completed(status):
        return replace(SAME, attributes={"jobstatus": "4", "exitcode": "0", "gridjobstatus": status})

    assert bool(compare(Scenario("x", site="arc"), completed('"None"'), completed(ours))[1]) is differs
