import pytest

from gridmanager.core.ids import MalformedError, job_of, natural_order, parse_selector
from gridmanager.drivers import parse_alternatives, parse_job_id, parse_resource


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ("CONDOR CE.Example.ORG ce.example.org", True),
        ("  condor   ce.example.org\tce.example.org ", True),
        ("condor ce.example.org ce.example.org:9618", True),
        ("condor ce.example.org ce.example.org:9619", False),
        ("condor ce.example.org ce.example.org:96180", False),
        ("condor other@ce.example.org ce.example.org", False),
    ],
)
def test_spellings_of_one_schedd(other, same):
    assert (parse_resource(other) == parse_resource("condor ce.example.org ce.example.org")) is same


@pytest.mark.parametrize("text", ["", "condor", "condor a", "batch pbs x", "condor a b\x1b[2J"])
def test_a_malformed_resource_says_what_is_expected(text):
    with pytest.raises(MalformedError, match="condor <schedd> <pool>"):
        parse_resource(text)


def test_a_grid_job_id_gives_its_site_and_a_canonical_id():
    assert parse_job_id("condor a b:9618  012.03 ") == (parse_resource("condor a b"), "12.3")


@pytest.mark.parametrize("text", ["12.3", "condor a b", "condor a b 12", "condor a b 1.-1", "condor a b 1.2 || true"])
def test_a_malformed_grid_job_id_is_refused(text):
    with pytest.raises(MalformedError):
        parse_job_id(text)


@pytest.mark.parametrize(("text", "selector"), [("12", "12"), ("012.00", "12.0")])
def test_selectors(text, selector):
    assert parse_selector(text) == selector


@pytest.mark.parametrize("text", ["", "1.", ".1", "1.2.3", "-1", "1\n", "\N{ARABIC-INDIC DIGIT ONE}", "9" * 11])
def test_a_malformed_selector_is_refused(text):
    with pytest.raises(MalformedError, match=r"write 12\.3"):
        parse_selector(text)


@pytest.mark.parametrize(("global_id", "job"), [("ap#12.3#170", "12.3"), ("ap", None), ("ap#x#1", None)])
def test_the_job_in_a_global_id(global_id, job):
    assert job_of(global_id) == job


def test_remote_ids_of_any_form_are_sorted_by_their_numbers():
    assert sorted(["10.0", "b2", "9.10", "a", "9.2"], key=natural_order) == ["9.2", "9.10", "10.0", "a", "b2"]


def test_alternatives_keep_their_order_and_lose_repeats():
    assert [site.schedd for site in parse_alternatives("condor b p, condor a p,, condor B p:9618,")] == ["b", "a"]


def test_a_remark_may_follow_a_resource_but_not_an_alternative():
    assert str(parse_resource("condor a b # the new one")) == "condor a b"
    with pytest.raises(MalformedError, match="not of the form"):
        parse_alternatives("condor a p condor b p")
