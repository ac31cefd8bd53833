"""The checker's rules, the plan and the readers of a schedd's logs, with no daemons."""

from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks.chaos.checker import check
from benchmarks.chaos.evidence import (
    COMPLETED,
    DISAPPEARED,
    HELD,
    IDLE,
    MAIN,
    REMOVED,
    RUNNING,
    Copy,
    Evidence,
    Move,
    Record,
    Sample,
    Usage,
)
from benchmarks.chaos.plan import ENDS_CHILDREN, ENDS_SERVICE, KINDS, Fault, Job, make_plan
from benchmarks.chaos.queue_log import being_dropped, copies_in, moves_in
from benchmarks.chaos.schedd_log import cut_holds

A, B, ELSEWHERE = "near@localhost#7.0#1", "near@localhost#8.0#2", "far@localhost#3.0#2"
GOOD = Record(Job("job1"), "1.0", ran=[A], status=COMPLETED, exit_code=0, outputs=[A, A], log=[0, 27, 1, 5])
TWO_COPIES = {"ran": [A, B], "outputs": [B, B]}
GONE = {"removed": True, "status": REMOVED, "exit_code": None, "outputs": [None, None], "log": [0, 9]}
WIPED = {**TWO_COPIES, "destroyed": ["7.0"], "unasked_holds": [DISAPPEARED], "releases": 1}
WARNED = f"{DISAPPEARED}. If it is released now it may run twice."
HIDDEN = {"hidden": {"7.0"}, "awaited_holds": {WARNED}}
RETRIED = Job("job1", retries=1, failures=1)


def broken(record=GOOD, **evidence):
    return [violation.rule for violation in check(Evidence({"job1": record}, **evidence))]


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ({}, []),
        (GONE, []),
        (WIPED, []),
        ({**TWO_COPIES, "job": RETRIED}, []),
        ({**TWO_COPIES, "job": Job("job1", retries=1, failures=9), "exit_code": 3}, []),
        ({"status": None}, ["job lost"]),
        ({**GONE, "removed": False}, ["job lost"]),
        ({"queued": True, "status": IDLE}, ["job stuck"]),
        ({**GONE, "queued": True}, ["job stuck"]),
        ({"exit_code": 3}, ["wrong result"]),
        ({**TWO_COPIES, "job": Job("job1", retries=1, failures=9)}, ["wrong result"]),
        (TWO_COPIES, ["ran twice"]),
        ({**TWO_COPIES, "stopped": {A}, "copies": [Copy(A, RUNNING)]}, []),
        ({**TWO_COPIES, "stopped": {ELSEWHERE}, "copies": [Copy(A, RUNNING)]}, ["ran twice", "killed while running"]),
        ({"stopped": {A}}, ["hold ignored"]),
        ({**GONE, "ran": [A, B]}, ["ran twice"]),
        ({**TWO_COPIES, "destroyed": ["7.0"]}, ["ran twice"]),
        ({**TWO_COPIES, "releases": 1}, ["ran twice"]),
        ({"job": RETRIED}, ["attempt skipped"]),
        ({"outputs": [A, None]}, ["output missing"]),
        ({"outputs": [None, None]}, ["output missing"]),
        ({"job": RETRIED, "ran": [A, B]}, ["output missing"]),
        ({"log": [0, 27, 1]}, ["final event"]),
        ({"log": [0, 5, 5]}, ["final event"]),
        ({**GONE, "log": [0, 5, 9]}, ["final event"]),
        ({**GONE, "log": [9, 9], "dropped_by_schedd": True, "interruptions": 1}, []),
        ({**GONE, "log": [9, 9, 9], "dropped_by_schedd": True, "interruptions": 1}, ["final event"]),
        ({**GONE, "log": [], "dropped_by_schedd": True, "interruptions": 1}, ["final event"]),
        ({**GONE, "log": [9, 9], "dropped_by_schedd": True}, ["final event"]),
        ({**GONE, "log": [9, 9], "interruptions": 1}, ["final event"]),
        ({"removed": True}, ["removal undone"]),
        ({**GONE, "queued": True, "status": HELD}, ["removal undone"]),
        ({"undone_holds": 1}, ["hold undone"]),
        ({"unasked_holds": ["via condor_hold"], "releases": 2}, ["release undone"]),
        ({"unasked_holds": ["Error sending files"], "releases": 1}, ["needless hold"]),
        ({"unasked_holds": [DISAPPEARED], "releases": 1}, ["falsely missing"]),
        ({**WIPED, "unasked_holds": [DISAPPEARED] * 2, "releases": 2}, ["falsely missing"]),
        (HIDDEN, []),
        ({**HIDDEN, **WIPED}, []),
        ({**HIDDEN, "awaited_holds": {DISAPPEARED}}, ["no warning"]),
        ({**HIDDEN, "queued": True, "status": HELD}, ["job stuck"]),
        ({**HIDDEN, **TWO_COPIES}, ["ran twice"]),
        ({**HIDDEN, **TWO_COPIES, "moves_asked": 1, "moves": [Move("far", "7.0")]}, ["ran twice"]),
        ({**HIDDEN, **TWO_COPIES, "unasked_holds": [WARNED], "releases": 1}, ["ran twice", "falsely missing"]),
        ({"lapsed": True}, ["lease lapsed"]),
        ({"waited": 20}, []),
        ({"waited": 21}, ["late"]),
        ({"waited": 60, "job": Job("job1", withdrawn=True)}, []),
        ({"waited": 61, "job": Job("job1", withdrawn=True)}, ["late"]),
    ],
)
def test_a_job_is_judged_by_what_became_of_it(changes, rules):
    assert broken(replace(GOOD, **changes)) == rules


@pytest.mark.parametrize(
    ("record", "event", "rules"),
    [
        (replace(GOOD, **WIPED), {"event": "job_missing", "remote_id": "7.0"}, []),
        (replace(GOOD, **WIPED), {"event": "job_missing", "remote_id": "8.0"}, ["falsely missing"]),
        (GOOD, {"event": "job_missing", "remote_id": None}, ["falsely missing"]),
        (replace(GOOD, destroyed=["7.0"]), {"event": "job_missing", "remote_id": "7.0"}, ["resubmitted unasked"]),
        (
            replace(GOOD, job=Job("job1", fails_over=True), destroyed=["7.0"]),
            {"event": "job_missing", "remote_id": "7.0"},
            ["resubmitted unasked"],
        ),
        (replace(GOOD, **HIDDEN), {"event": "job_missing", "remote_id": "7.0"}, []),
        (replace(GOOD, **HIDDEN), {"event": "job_missing", "remote_id": "8.0"}, ["falsely missing"]),
        (GOOD, {"event": "orphan"}, ["false orphan"]),
        (GOOD, {"event": "internal_error"}, ["internal error"]),
        (GOOD, {"event": "action_failed", "reason": "internal error: KeyError"}, ["internal error"]),
        (GOOD, {"event": "action_failed", "reason": "timed out"}, []),
    ],
)
def test_an_alarm_needs_a_cause(record, event, rules):
    assert broken(record, events=[{**event, "job": "1.0"}]) == rules


@pytest.mark.parametrize(
    ("evidence", "rules"),
    [
        ({"leftovers": ["near has 7.0"]}, ["left at a site"]),
        ({"crashes": ["status 1"]}, ["service crashed"]),
        ({"changed_files": [Path("/home/a/payload.sh")]}, ["file changed"]),
        ({"unasked_files": [Path("/home/a/unasked")]}, ["unasked file"]),
        ({"unasked_files": [Path("/home/a/.gridmanager-1.0")]}, ["staging left"]),
    ],
)
def test_the_sites_and_the_service_are_left_as_they_were(evidence, rules):
    assert broken(**evidence) == rules


SERIES = {
    "the main process swings": (lambda step: Sample({MAIN: Usage(60 + step % 3, 20 + step % 5 * 10)}), False),
    "its memory grows": (lambda step: Sample({MAIN: Usage(60 + step, 20)}), True),
    "its descriptors grow": (lambda step: Sample({MAIN: Usage(60, 20 + step)}), True),
    "the fork server's descriptors grow": (lambda step: Sample({"fork server 7": Usage(30, 5 + step)}), True),
    "a child that lives on grows": (lambda step: Sample({"child 8": Usage(30 + step, 5)}), True),
    "later children are larger": (lambda step: Sample({f"child {step // 10}": Usage(30 + step, 5)}), False),
    "children come and go": (lambda step: Sample({}, descendants=10 + step % 7 * 8, strays=step % 4), False),
    "children pile up": (lambda step: Sample({}, descendants=10 + step), True),
    "children return after the last kill": (lambda step: Sample({}, descendants=min(10 * step, 30)), False),
    "children are still being killed": (lambda step: Sample({}, descendants=step, settled=step > 20), False),
    "zombies pile up": (lambda step: Sample({}, descendants=20, strays=step // 5), True),
}


@pytest.mark.parametrize(("sample", "leaks"), SERIES.values(), ids=SERIES)
def test_growth_is_a_leak_and_a_swing_is_not(sample, leaks):
    assert broken(samples=[sample(step) for step in range(40)]) == ["leak"] * leaks


def test_a_few_samples_show_no_leak():
    assert broken(samples=[Sample({MAIN: Usage(60, 20 + 2 * step)}) for step in range(10)]) == []


MOVED = {"moves_asked": 1, "moves": [Move("far", "7.0")], "ran": [ELSEWHERE], "outputs": [ELSEWHERE] * 2}
AT_BOTH = {**MOVED, "ran": [A, ELSEWHERE]}
FAILS_OVER = {"moves_asked": 0, "job": Job("job1", fails_over=True)}
EXPIRED = {**GONE, "removed": False, "expired": True, "log": [0, 27, 1, 9], "copies": [Copy(A, RUNNING)]}
ROWS = {
    "moved before it ran": ({**MOVED, "copies": [Copy(A, IDLE)]}, []),
    "moved while held, after a start": ({**AT_BOTH, "copies": [Copy(A, HELD)]}, []),
    "moved after its site had put it back to idle": ({**AT_BOTH, "copies": [Copy(A, IDLE)]}, []),
    "moved after a wipe": ({**AT_BOTH, "destroyed": ["7.0"]}, []),
    "moved while running": ({**AT_BOTH, "copies": [Copy(A, RUNNING)]}, ["ran twice", "killed while running"]),
    "moved after it had ended": ({**AT_BOTH, "copies": [Copy(A)]}, ["ran twice"]),
    "a copy that never ran excuses no other": ({**AT_BOTH, "copies": [Copy(A), Copy(B, IDLE)]}, ["ran twice"]),
    "a release is no move": ({**TWO_COPIES, "releases": 1, "copies": [Copy(A, HELD)]}, ["ran twice"]),
    "moved unasked": ({**MOVED, "moves_asked": 0}, ["wrong site"]),
    "failed over": ({**MOVED, **FAILS_OVER}, []),
    "failed over from a site where it ran on": ({**AT_BOTH, **FAILS_OVER}, ["ran twice"]),
    "failed over to a site that it did not list": (
        {**MOVED, **FAILS_OVER, "job": Job("job1", site="tokens", fails_over=True)},
        ["wrong site"],
    ),
    "failed over after a wipe": ({**AT_BOTH, **FAILS_OVER, "destroyed": ["7.0"]}, []),
    "alternatives are no move, after a wipe": ({**TWO_COPIES, **FAILS_OVER, "destroyed": ["7.0"]}, ["ran twice"]),
    "alternatives are no move, after a start": ({**TWO_COPIES, **FAILS_OVER, "copies": [Copy(A, IDLE)]}, ["ran twice"]),
    "a move that was only asked for": ({**TWO_COPIES, "moves_asked": 1, "destroyed": ["7.0"]}, ["ran twice"]),
    "a move excuses only the copy that it left": (
        {**TWO_COPIES, **FAILS_OVER, "moves": [Move("far"), Move("near", "3.0")], "destroyed": ["7.0"]},
        ["ran twice"],
    ),
    "ran at its alternative with no move": ({**MOVED, **FAILS_OVER, "moves": []}, ["wrong site"]),
    "removed by its user while running": ({**GONE, "copies": [Copy(A, RUNNING)]}, []),
    "one removal and two copies stopped": (
        {**GONE, "copies": [Copy(A, RUNNING), Copy(B, RUNNING)]},
        ["killed while running"],
    ),
    "expired while waiting at its site": ({**EXPIRED, "copies": [Copy(A, IDLE)]}, []),
    "expired before its start was known": ({**EXPIRED, "log": [0, 27, 9]}, []),
    "expired as its site started it again": ({**EXPIRED, "copies": [Copy(A, RUNNING, restarted=True)]}, []),
    "expired as it started after a wipe": ({**EXPIRED, "destroyed": ["6.0"]}, []),
    "expired though it had run all along": (EXPIRED, ["reset to idle"]),
    "its proxy was not renewed": ({"stale_proxy": True}, ["stale proxy"]),
}


@pytest.mark.parametrize(("changes", "rules"), ROWS.values(), ids=ROWS)
def test_moves_policy_and_proxies_are_judged_by_what_the_sites_saw(changes, rules):
    assert broken(replace(GOOD, **changes)) == rules


def test_a_plan_follows_from_its_seed():
    assert make_plan(7, 100) == make_plan(7, 100) != make_plan(8, 100)


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_has_every_kind_overlaps_and_a_steady_end(seed):
    plan = make_plan(seed, 500)
    faults = [entry for entry in plan.entries if isinstance(entry, Fault)]
    assert len(faults) == 500
    assert {fault.kind for fault in faults} == set(KINDS)
    assert sum(one.at + one.seconds > other.at for one, other in pairwise(faults)) > 100
    assert all(fault.at < plan.steady_from for fault in faults if fault.kind in ENDS_SERVICE)
    assert all(fault.at < plan.settled_from for fault in faults if fault.kind in ENDS_CHILDREN)
    assert any(fault.seconds > 12 for fault in faults if fault.kind == "hide ARC files")
    for victim in {fault.victim for fault in faults}:
        same = [fault for fault in faults if victim in fault.reserved]
        assert all(one.at + one.seconds < other.at for one, other in pairwise(same))


def test_a_queue_log_gives_the_jobs_that_were_committed_and_not_destroyed():
    log = """107 1 CreationTimestamp 1700000000
105
103 01.-1 ChaosName "job1"
103 1.0 JobStatus 5
103 1.1 ChaosName "job2"
103 1.2 ChaosName "job3"
106
102 1.2
105
103 2.0 ChaosName "job4"
10"""
    assert copies_in(log) == [("job1", "1.0"), ("job2", "1.1")]


SUBMITTED = '103 01.-1 ChaosName "job1"\n103 1.0 JobStatus 1\n'
SENT = '103 1.0 Managed "External"\n103 1.0 GridJobId "condor a pool 7.0"\n'
HANDED_BACK, REMOVAL = '103 1.0 Managed "Schedd"\n', "103 1.0 JobStatus 3\n"
AT_A_KILL = {
    "removed before any manager had it": (REMOVAL, True),
    "removed by its policy after its copy was lost": (
        f"{SENT}103 1.0 GridJobId undefined\n{HANDED_BACK}{REMOVAL}",
        True,
    ),
    "its remote id was deleted": (f"{SENT}104 1.0 GridJobId\n{HANDED_BACK}{REMOVAL}", True),
    "its drop was not committed": (f"{REMOVAL}105\n102 1.0\n", True),
    "not removed": ("", False),
    "completed": ("103 1.0 JobStatus 4\n", False),
    "its removal was not committed": (f"105\n{REMOVAL}", False),
    "dropped already": (f"{REMOVAL}102 1.0\n", False),
    "ours, with no copy yet": (f'103 1.0 Managed "External"\n{REMOVAL}', False),
    "handed back with its copy": (f"{SENT}{HANDED_BACK}{REMOVAL}", False),
    "we have logged its end": (f'{REMOVAL}103 1.0 Managed "ScheddDone"\n', False),
}


@pytest.mark.parametrize(("writes", "excused"), AT_A_KILL.values(), ids=AT_A_KILL)
def test_a_kill_excuses_a_second_abort_event_only_while_the_schedd_itself_drops_the_job(writes, excused):
    assert being_dropped(SUBMITTED + writes) == ["job1"] * excused


def test_queue_logs_give_each_move_once_with_the_copy_that_it_left():
    first = """103 01.-1 GridResource "condor a pool"
103 1.0 GridJobId "condor a pool 7.0"
103 1.1 GridResource "condor a pool"
103 1.0 GridJobId undefined
103 1.0 GridResource "arc b"
105
103 1.1 GridResource "arc b"
"""
    second = """103 1.0 GridResource "arc b"
103 01.-1 GridResource "condor a pool"
103 1.0 GridResource "condor a pool"
"""
    assert moves_in([first, second]) == {"1.0": [Move("arc b", "7.0"), Move("condor a pool", None)]}


def test_only_a_hold_that_the_schedd_took_back_counts_as_cut():
    log = """12/29/26 10:58:38 Job 50.0 put on hold: held at the access point (by user nobody)
12/29/26 10:58:39 Shadow pid 27784 for job 50.0 exited with status 102
12/29/26 10:58:39 (cid:750) actOnJobs: client not responding: aborting
12/29/26 10:58:40 Job 52.0 put on hold: held at the access point (by user nobody)
12/29/26 10:58:40 Job 52.1 put on hold: held at the access point (by user nobody)
12/29/26 10:58:41 (cid:756) actOnJobs: client not responding: aborting
12/29/26 10:58:42 Job 53.0 put on hold: held at the access point (by user nobody)
"""
    assert cut_holds(log) == dict.fromkeys(("52.0", "52.1"), datetime(2026, 12, 29, 10, 58, 41).timestamp())
