"""Periodic and exit policy, as pure rules over an ad."""

import time

import classad2
import pytest

from gridmanager.access_point import policy

NOW = int(time.time())
RUNNING = f"JobStatus = 2; ShadowBday = {NOW - 100}"
SYSTEM = policy.system_policy(
    {
        "SYSTEM_PERIODIC_HOLD": "ExitCode == 5",
        "SYSTEM_PERIODIC_HOLD_NAMES": "broken, memory",
        "SYSTEM_PERIODIC_HOLD_broken": "1 +",
        "system_periodic_hold_memory": "MemoryUsage > 100",
        "SYSTEM_PERIODIC_HOLD_memory_REASON": 'strcat("used ", MemoryUsage)',
        "SYSTEM_PERIODIC_HOLD_memory_SUBCODE": "9",
        "LOCALNAME": "second",
        "SECOND.SYSTEM_PERIODIC_REMOVE": "Doomed&&true // As HTCondor prints it.",
        "THIRD.SYSTEM_PERIODIC_REMOVE": "true",
        "PERIODIC_EXPR_INTERVAL": "2 * 60",
    }
)
PERIODIC = {
    "nothing fires": ("JobStatus = 1; PeriodicHold = Absent; PeriodicRemove = false", None),
    "a hold comes before a removal": (
        'JobStatus = 1; PeriodicHold = 1; PeriodicHoldReason = "why"; PeriodicHoldSubCode = 4; PeriodicRemove = true',
        ("hold", "why", 3, 4),
    ),
    "a tab stays": ('JobStatus = 1; PeriodicHold = true; PeriodicHoldReason = "a\\tb"', ("hold", "a\tb", 3, 0)),
    "infinity is true": ('JobStatus = 1; PeriodicHold = real("INF"); PeriodicHoldReason = "x"', ("hold", "x", 3, 0)),
    "a named rule of the system": ("JobStatus = 1; MemoryUsage = 200", ("hold", "used 200", 26, 9)),
    "this schedd's own rule": (
        "JobStatus = 1; Doomed = true",
        ("remove", "The system macro SYSTEM_PERIODIC_REMOVE expression 'Doomed && true' evaluated to TRUE", 26, 0),
    ),
    "the current run counts": (
        f"{RUNNING}; RemoteWallClockTime = 60.0; PeriodicRemove = RemoteWallClockTime > 150",
        ("remove", "The job attribute PeriodicRemove expression 'RemoteWallClockTime > 150' evaluated to TRUE", 3, 0),
    ),
    "also through another attribute": (
        f'{RUNNING}; Long = RemoteWallClockTime > 50; PeriodicHold = Long; PeriodicHoldReason = "long"',
        ("hold", "long", 3, 0),
    ),
    "a run that is over does not": (
        f"JobStatus = 1; ShadowBday = {NOW - 100}; PeriodicHold = RemoteWallClockTime > 50",
        None,
    ),
    "allowed job duration": (
        f"{RUNNING}; AllowedJobDuration = 65",
        ("hold", "The job exceeded allowed job duration of 01:05", 46, 0),
    ),
    "allowed execute duration": (
        f"{RUNNING}; JobCurrentStartExecutingDate = {NOW - 90}; AllowedExecuteDuration = 5",
        ("hold", "The job exceeded allowed execute duration of 00:05", 47, 0),
    ),
    "a lease that was given to us": (
        "JobStatus = 1; TimerRemove = 7",
        ("remove", "The job attribute TimerRemove expression '7' evaluated to TRUE", 0, 0),
    ),
}


def ad_of(attributes):
    return classad2.ClassAd(f"[ClusterId = 1; ProcId = 2; {attributes}]")


def test_the_interval_is_an_expression():
    assert SYSTEM.interval == 120


@pytest.mark.parametrize("name", PERIODIC)
def test_periodic_policy(name):
    attributes, expected = PERIODIC[name]
    ruling = policy.periodic(ad_of(attributes), SYSTEM, NOW)
    assert (ruling and (ruling.action, ruling.why.reason, ruling.why.code, ruling.why.subcode)) == expected


@pytest.mark.parametrize("name", PERIODIC)
def test_the_schedd_is_asked_for_each_job_that_policy_would_rule_on(name):
    attributes, expected = PERIODIC[name]
    constraints = [classad2.ExprTree(policy.candidates(SYSTEM, turn)[0]) for turn in range(policy.TURNS)]
    passes = sum(constraint.eval(ad_of(attributes)) is True for constraint in constraints)
    assert passes == (1 if name == "also through another attribute" else policy.TURNS if expected else 0)


@pytest.mark.parametrize(
    ("attributes", "usage", "expected"),
    [
        pytest.param("PeriodicHold = Absent; OnExitHold = false", {"ExitCode": 0}, None, id="none"),
        pytest.param('OnExitHold = true; OnExitHoldReason = "why"; OnExitHoldSubCode = 2', {}, ("why", 3, 2), id="own"),
        pytest.param(
            'OnExitHold = true; PeriodicHold = true; PeriodicHoldReason = "1st"', {}, ("1st", 3, 0), id="order"
        ),
        pytest.param("OnExitHold = true", {"MemoryUsage": 200}, ("used 200", 26, 9), id="final usage"),
    ],
)
def test_the_hold_for_a_job_that_has_ended(attributes, usage, expected):
    hold = policy.at_exit(ad_of(attributes), usage, SYSTEM).hold
    assert (hold and (hold.reason, hold.code, hold.subcode)) == expected


@pytest.mark.parametrize(
    ("expression", "fires"),
    [
        pytest.param(r'!regexp("^\w+\.\w+$", Experiment)', False, id="backslashes are plain text"),
        pytest.param(r'regexp("^\w+\.prod", Experiment)', True, id="and match"),
        pytest.param(r'size("a\"b") == 3', True, id="except before a quote"),
        pytest.param('Folder == "c:\\"', True, id="that is not the last"),
        pytest.param("JobStatus == 1 // a comment", True, id="a comment to the end"),
        pytest.param("JobStatus == /* 2 */ 1", True, id="a comment inside"),
        pytest.param('size("caf\udce9") == 4', True, id="Latin-1"),
        pytest.param("JobStatus == 1 and more", False, id="one that parses only in part is ignored"),
    ],
)
def test_system_policy_is_in_the_syntax_of_configuration_files(expression, fires):
    system = policy.system_policy({"SYSTEM_PERIODIC_REMOVE": expression})
    attributes = r'JobStatus = 1; Experiment = "cms.prod"; Folder = "c:\\"'
    assert bool(policy.periodic(ad_of(attributes), system, NOW)) is fires
    asked = classad2.parseOne(f"Asked = {policy.candidates(system, 0)[0]}", classad2.ParserType.Old)
    assert asked.lookup("Asked").eval(ad_of(attributes)) is fires


def test_a_rule_that_is_given_for_the_gridmanager_comes_first():
    system = policy.system_policy({"SYSTEM_PERIODIC_HOLD": "true", "GRIDMANAGER.SYSTEM_PERIODIC_HOLD": "false"})
    assert policy.periodic(ad_of("JobStatus = 1"), system, NOW) is None


@pytest.mark.parametrize(
    ("attributes", "code", "again"),
    [
        pytest.param("OnExitRemove = false", None, True, id="it runs again"),
        pytest.param("OnExitRemove = false; PeriodicRemove = ExitCode == 42", None, False, id="a removal ends it"),
        pytest.param("OnExitHold = true; PeriodicRemove = ExitCode == 42", None, False, id="also before a hold"),
        pytest.param("PeriodicHold = NumJobStarts >= 1 && JobStatus == 1", None, False, id="it was never seen to run"),
        pytest.param("PeriodicHold = EnteredCurrentStatus < 1000", None, False, id="and its wait is not its run"),
        pytest.param("AllowedJobDuration = 50", 46, False, id="it ran too long"),
        pytest.param("AllowedJobDuration = 70", None, False, id="we only heard of it late"),
    ],
)
def test_the_order_of_policy_at_the_end_of_a_run(attributes, code, again):
    usage = {"ExitCode": 42, "NumJobStarts": 1, "JobCurrentStartDate": 1000, "CompletionDate": 1060}
    judged = policy.at_exit(ad_of(f"JobStatus = 1; EnteredCurrentStatus = 5; {attributes}"), usage, SYSTEM)
    assert (judged.hold and judged.hold.code, judged.again) == (code, again)
