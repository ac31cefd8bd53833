"""At an ARC CE, a job is asked about with another owner's credential only if the site has taken its owner as that user.

A token's issuer and subject are the owner's own text until the site has accepted the token.
"""

from unittest.mock import MagicMock

import pytest

from gridmanager.core.credentials import Inspection
from gridmanager.core.site import calls
from gridmanager.core.site.calls import Part, Question
from gridmanager.service.observe.site_views import jobs_by_part, known
from tests.site.test_machine import DENIED, TIMED_OUT, fails, site

USER = "https://issuer/ann"


def with_ann():
    here = site(views=True)
    here.add("ann", view=USER)
    return here.run(10)


def borrows(here, owner):
    """Whether that owner's job would be in a question that is put with ann's credential."""
    ann = MagicMock(**{"identity.owner": "ann", "site.machine": here.machine})
    job = MagicMock(site_user=USER, **{"resource.identity.owner": owner, "resource.site": ann.site})
    shared = job in known(ann, USER, jobs_by_part(ann.site, [job])[Part(USER)])[0]
    direct = here.machine.credentials.reader_for(USER, owner)
    return shared or (direct is not None and direct.owner != owner)


@pytest.mark.parametrize(
    ("rule", "seconds", "expected"),
    [
        pytest.param(lambda call: None, 0, False, id="not yet verified"),
        pytest.param(fails(TIMED_OUT, 30, "bob"), 100, False, id="its verification never ends"),
        pytest.param(fails(DENIED, owner="bob"), 10, False, id="refused"),
        pytest.param(
            lambda call: ("https://issuer/bob", 0.1) if call.question is Question.VERIFY else None,
            10,
            False,
            id="swapped for a good token of his own while it was verified",
        ),
        pytest.param(lambda call: None, 10, True, id="accepted"),
    ],
)
def test_a_token_that_names_another_owners_user(rule, seconds, expected):
    here = with_ann()
    here.rules = [rule]
    here.add("bob", view=USER)
    assert borrows(here.run(seconds), "bob") is expected


@pytest.mark.parametrize(
    ("accepted_as", "expected"),
    [pytest.param(USER, True, id="renewed"), pytest.param("https://issuer/bob", False, id="now names her user")],
)
def test_a_token_that_was_accepted_and_is_replaced(accepted_as, expected):
    here = with_ann()
    credential = here.add("bob", view=accepted_as)
    here.run(10).machine.inspected(credential, Inspection(None, "new"), USER, here.now)
    assert borrows(here, "bob") is expected


def test_after_a_start_each_owner_of_a_user_is_polled_with_their_own_token_before_an_audit_ends():
    here = site(views=True)
    here.rules = [lambda call: (USER, 3) if call.question is Question.VERIFY else None]
    for owner in ("ann", "bob"):
        here.add(owner, view=USER)
    here.machine.refresh(here.now)
    while calls.Refreshed not in map(type, here.notices):
        here.run(0.1)
    polled = {(call.part.owner, call.credential.owner) for _, call in here.answered if call.question is Question.POLL}
    assert polled == {(None, "ann"), ("ann", "ann"), ("bob", "bob")}

    since = here.run(10).now
    later = {call.part for at, call in here.run(120).asked if at > since and call.question is Question.POLL}
    assert later == {Part(USER)}
