"""The bindings' error texts, and the causes that they stand for."""

import pytest

from gridmanager.bindings.errors import classify
from gridmanager.core.failures import LONGEST_REASON, Cause

QUERY = "Failed to fetch ads from schedd, errmsg="


@pytest.mark.parametrize(
    ("text", "cause", "beginning"),
    [
        (QUERY + "CEDAR:6001:Failed to connect to <127.0.0.1:1>", Cause.REFUSED, "connection refused"),
        (QUERY + "SECMAN:2007:Failed to end classad message.", Cause.TIMED_OUT, "timed out"),
        (QUERY + "SECMAN:2011:Connection closed during command authorization", Cause.TIMED_OUT, "timed out"),
        (QUERY + 'SECMAN:2010:Received "DENIED" from server', Cause.DENIED, "not authorized"),
        (QUERY + "AUTHENTICATE:1003:Failed to authenticate with any method", Cause.DENIED, "authentication failed"),
        (QUERY, Cause.CUT_SHORT, "the reply was cut short"),
        (QUERY + "\n", Cause.CUT_SHORT, "the reply was cut short"),
        ("Failed communication with collector. CEDAR:6001", Cause.NO_DIRECTORY, "its collector does not answer"),
        ("Number of submitted jobs would exceed MAX_JOBS_PER_OWNER", Cause.FULL, "its queue is full"),
        (QUERY + "something new", Cause.REJECTED, "something new"),
    ],
)
def test_causes(text, cause, beginning):
    failure = classify(text)
    assert (failure.cause, failure.reason[: len(beginning)], failure.local) == (cause, beginning, False)
    assert classify(text, local=True).local


def test_what_a_site_says_becomes_one_short_plain_line():
    reason = classify(QUERY + "first\nsecond \x1b[2J\r" + "x" * 10_000).reason
    assert reason.startswith("first second")
    assert reason.isprintable()
    assert len(reason) == LONGEST_REASON
