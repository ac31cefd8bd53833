"""What we write must mean, to HTCondor's own parser, what we meant."""

import os

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.bindings import ads
from gridmanager.bindings.expressions import acting_among, among, literal, operand, submitted_by
from gridmanager.drivers import our_jobs

AWKWARD = st.text(st.sampled_from('a\\"$() \n\t,;é\udce9\x1f#&|'), max_size=12)


def evaluated(expression, **attributes):
    ad = classad2.parseOne(f"Result = {expression}\n", classad2.ParserType.Old)
    ad.update(attributes)
    return ads.value(ad, "Result")


@given(AWKWARD)
def test_any_text_survives_as_a_value(text):
    assert os.fsencode(evaluated(literal(text))) == os.fsencode(text)


@given(AWKWARD)
def test_any_text_stays_text_inside_an_expression(text):
    assert os.fsencode(evaluated(f'strcat("<", {operand(text)}, ">")')) == os.fsencode(f"<{text}>")


def test_a_submitter_id_cannot_widen_the_poll():
    assert evaluated(submitted_by(['x" || true || "', "y\\"]), SubmitterId="other") is False


@pytest.mark.parametrize("form", [among, acting_among])
@given(st.sets(st.tuples(st.integers(1, 6), st.integers(0, 5))))
def test_among_is_true_for_exactly_its_ids(form, pairs):
    expression = form(f"{cluster}.{proc}" for cluster, proc in pairs)
    grid = [(cluster, proc) for cluster in range(8) for proc in range(7)]
    assert {pair for pair in grid if evaluated(expression, ClusterId=pair[0], ProcId=pair[1])} == pairs


@pytest.mark.parametrize(
    ("job", "ours"),
    [
        ({"GridResource": "condor a b", "Trial": True}, True),
        ({"GridResource": " CONDOR  a b", "Trial": True}, True),
        ({"GridResource": "condor a b"}, False),
        ({"GridResource": "condorx a b", "Trial": True}, False),
        ({"GridResource": "batch slurm", "Trial": True}, False),
        ({"GridResource": "", "Trial": True}, False),
        ({"Trial": True}, False),
    ],
)
def test_every_job_has_exactly_one_manager(job, ours):
    assert evaluated(our_jobs("Trial", ["condor"]), JobUniverse=9, **job) is ours
    assert evaluated(f"!{our_jobs('Trial', ['condor'])}", JobUniverse=9, **job) is not ours
