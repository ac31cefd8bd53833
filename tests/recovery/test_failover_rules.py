"""The pure rules that choose among a job's sites."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.core import failover
from gridmanager.core.failover import HALF_LIFE, Candidate, Record
from gridmanager.core.ids import MalformedError
from gridmanager.core.jobs import LocalJob, Status
from gridmanager.drivers import listed_sites, parse_resource

A, B, C = (parse_resource(f"condor {name} pool") for name in "abc")


def job(**fields):
    return LocalJob("1.0", "here#1.0#1", "ann", Status.IDLE, str(A), **fields)


@pytest.mark.parametrize(
    ("candidates", "chosen"),
    [
        ([], None),
        ([Candidate(A, "drained", 100)], None),
        ([Candidate(A, None, 10_000, degraded="failing"), Candidate(B, None, 1, wait=9999)], B),
        ([Candidate(A, None, 100, degraded="stalled")], A),
        ([Candidate(A, "down", 100), Candidate(B, None, 1)], B),
        ([Candidate(A, None, 10), Candidate(B, None, 10)], A),
        ([Candidate(A, None, 10), Candidate(B, None, 11)], B),
        ([Candidate(A, None, 10, wait=600), Candidate(B, None, 6)], B),
        ([Candidate(A, None, 10, wait=600), Candidate(B, None, 4)], A),
        ([Candidate(A, None, 10, failures=1), Candidate(B, None, 6)], B),
    ],
)
def test_the_best_site(candidates, chosen):
    best = failover.best(candidates)
    assert (best and best.site) == chosen


@pytest.mark.parametrize(
    ("fields", "sites"),
    [
        ({}, (A,)),
        ({"alternatives": f"{B}, {C},"}, (A, B, C)),
        ({"alternatives": f"CONDOR A  pool:9618,{B},{B}"}, (A, B)),
        ({"alternatives": str(B), "origin": str(C)}, (C, B)),
    ],
)
def test_only_sites_that_the_job_names_are_listed(fields, sites):
    assert listed_sites(job(**fields)) == sites


@pytest.mark.parametrize("text", ["b", "batch pbs b", f"{B} {C}", f"{B}, condor c"])
def test_one_bad_entry_spoils_the_list(text):
    with pytest.raises(MalformedError, match="is not of the form"):
        listed_sites(job(alternatives=text))


@pytest.mark.parametrize(
    ("moves", "copy", "allowed"), [(2, "copy", True), (3, "copy", False), (4, None, True), (5, None, False)]
)
def test_moves_are_bounded(moves, copy, allowed):
    assert failover.may_move(job(moves=moves, grid_job_id=copy), max_moves=3, sites=2) is allowed


@pytest.mark.parametrize(
    ("lease", "expiry", "now", "expired"),
    [
        (None, 1000, 9999, False),
        (60, None, 9999, False),
        (60, 1000, 1060, False),
        (60, 1000, 1061, True),
        (3600, 1000, 1300, False),
        (3600, 1000, 1301, True),
    ],
)
def test_a_lease_is_over_only_after_a_grace(lease, expiry, now, expired):
    assert failover.lease_has_expired(job(lease=lease, lease_expiry=expiry), now) is expired


def test_a_record_fades():
    record = Record()
    record.add(0, failures=4, wait=100)
    record.add(HALF_LIFE)
    assert (record.failures, record.typical_wait) == (2, 50)


@given(st.lists(st.tuples(st.floats(0, 1e6), st.floats(0, 1e5)), min_size=1))
def test_the_typical_wait_never_exceeds_the_longest(seen):
    record = Record()
    for now, wait in seen:
        record.add(now, wait=wait)
    assert 0 <= record.typical_wait <= max(wait for _, wait in seen) + 1e-6
