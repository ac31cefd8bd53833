import pytest

from gridmanager.core.incidents import Incident, Trouble


def incident(family, *troubles):
    """None is a lull."""
    found = Incident("condor ce cm", "ce", family, troubles[0].kind, troubles[0].since)
    for trouble in troubles:
        found.goes_on(trouble) if trouble else found.close(200)
    return found


def verdict(kind, reason, jobs, partial=False):
    return Trouble(kind, 100, reason, jobs=jobs, partial=partial)


VERDICTS = {
    "it gets worse": ([verdict("flaky", "a", 5), verdict("failing", "b", 9)], ("failing", "b", 9)),
    "it gets better": ([verdict("failing", "a", 5), verdict("flaky", "b", 9)], ("failing", "a", 9)),
    "the evidence grows": ([verdict("failing", "a", 5), verdict("failing", "b", 9)], ("failing", "b", 9)),
    "the evidence fades": ([verdict("failing", "a", 5), verdict("failing", "b", 5)], ("failing", "a", 5)),
    "the wait grows": ([verdict("stalled", "2h", 5), verdict("stalled", "3h", 5)], ("stalled", "3h", 5)),
    "it spreads": ([verdict("failing", "one", 5, True), verdict("failing", "all", 5)], ("failing", "all", 5)),
    "one owner lags": ([verdict("holding", "all", 9), verdict("failing", "one", 2, True)], ("holding", "all", 9)),
    "it comes back": ([verdict("failing", "a", 5), None, *[verdict("failing", "b", 3)] * 2], ("failing", "b", 8)),
}


@pytest.mark.parametrize(("troubles", "expected"), VERDICTS.values(), ids=VERDICTS)
def test_a_run_of_bad_verdicts_is_one_incident(troubles, expected):
    found = incident("verdict", *troubles)
    assert (found.kind, found.reason, found.jobs, found.start, found.end) == (*expected, 100, None)


def test_a_restart_does_not_lose_the_reason():
    assert incident("down", Trouble("down", 100, "refused"), Trouble("down", 100, None)).reason == "refused"


@pytest.mark.parametrize(
    ("family", "due_to_end", "over", "since", "same"),
    [
        pytest.param("down", None, True, 260, True, id="an outage flickers"),
        pytest.param("down", None, True, 261, False, id="a second outage"),
        pytest.param("drained", None, True, 201, False, id="a second drain"),
        pytest.param("drained", 150, False, 150, True, id="one downtime follows another"),
        pytest.param("drained", 150, False, 900, False, id="the service was stopped between two downtimes"),
    ],
)
def test_what_is_still_the_same_trouble(family, due_to_end, over, since, same):
    found = incident(family, Trouble(family, 100, "why", due_to_end), *[None] * over)
    assert found.takes_in(since, gap=60) is same


@pytest.mark.parametrize(("due_to_end", "end"), [(None, 200), (900, 200), (150, 150)])
def test_a_drain_ends_when_it_is_resumed_or_runs_out(due_to_end, end):
    assert incident("drained", Trouble("drained", 100, None, due_to_end), None).end == end
