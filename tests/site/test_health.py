"""Outages, refusals and their back-off, against a clock that the test sets."""

import pytest

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.pacing import NEVER
from gridmanager.core.site.credentials import Credential, judge
from gridmanager.core.site.reachability import Reachability

REFUSED, TIMED_OUT, CRASHED = (Failure(cause, str(cause)) for cause in (Cause.REFUSED, Cause.TIMED_OUT, Cause.CRASHED))
OURS = Failure(Cause.CRASHED, "could not start a child", local=True)
GOOD = Inspection(fingerprint="a")


def fails(failure, at):
    return lambda site: site.ping_failed(failure, at, first=5, longest=120)


def shows_life(at):
    return lambda site: site.showed_life(at)


def down(times):
    return [fails(REFUSED, 0)] * times


ANSWERS, CALL_FAILS = Reachability.ping_answered, Reachability.call_failed
PINGS = {
    "a site with an address needs no ping": ([], None, NEVER),
    "a failed call asks for a ping, and is no outage": ([CALL_FAILS], None, 0),
    "a failed ping is an outage": ([fails(REFUSED, 100)], REFUSED, 105),
    "the delay doubles": ([*down(2), fails(TIMED_OUT, 100)], TIMED_OUT, 120),
    "up to the longest": ([*down(20), fails(REFUSED, 100)], REFUSED, 220),
    "failed calls don't hurry it": ([fails(REFUSED, 100), CALL_FAILS], REFUSED, 105),
    "an answer ends the outage": ([*down(20), ANSWERS], None, NEVER),
    "and the next starts afresh": ([*down(20), ANSWERS, fails(REFUSED, 100)], REFUSED, 105),
    "our own failure is never an outage": ([fails(OURS, 0), fails(OURS, 100)], None, 110),
    "nor is one crash": ([fails(CRASHED, 100)], None, 105),
    "but two are": ([fails(CRASHED, 0), fails(CRASHED, 100)], CRASHED, 110),
    "a sign of life cuts the back-off short": ([*down(20), shows_life(7)], REFUSED, 7),
    "a false one isn't believed again soon": (
        [*down(20), shows_life(7), fails(REFUSED, 8), shows_life(11)],
        REFUSED,
        128,
    ),
    "but later it is": ([*down(20), shows_life(7), fails(REFUSED, 8), shows_life(40)], REFUSED, 40),
    "a true one doesn't count against the next": (
        [*down(1), shows_life(1), ANSWERS, fails(REFUSED, 2), shows_life(3)],
        REFUSED,
        3,
    ),
    "nor does one from a silence too short to be an outage": (
        [shows_life(1), fails(REFUSED, 5), shows_life(6)],
        REFUSED,
        6,
    ),
    "a site that is up needs none": ([shows_life(7)], None, NEVER),
}


@pytest.mark.parametrize(("events", "outage", "ping_at"), PINGS.values(), ids=PINGS)
def test_pings(events, outage, ping_at):
    site = Reachability("address")
    for event in events:
        event(site)
    assert (site.outage, site.ping_at) == (outage, ping_at)


def test_a_site_with_no_address_is_pinged_first():
    assert Reachability().ping_at == 0


BUSY = {
    "timed out while a call got somewhere": (TIMED_OUT, 110, True),
    "the progress came before the question": (TIMED_OUT, 99, False),
    "there was none": (TIMED_OUT, None, False),
    "a refused connection is an outage all the same": (REFUSED, 110, False),
}


@pytest.mark.parametrize(("failure", "progress_at", "busy"), BUSY.values(), ids=BUSY)
def test_a_site_that_is_working_for_us_is_not_down(failure, progress_at, busy):
    site = Reachability("address")
    if progress_at:
        site.progress_at = progress_at
    assert site.is_only_busy(failure, asked_at=100) is busy


def test_what_was_known_before_an_outage_is_unconfirmed_until_a_poll():
    site = Reachability("address")
    fails(REFUSED, 0)(site)
    site.ping_answered()
    assert site.poll_failure is REFUSED
    site.poll_answered(10, 1000)
    assert (site.poll_failure, site.polled_at, site.last_poll) == (None, 10, 1000)


def accepts(credential):
    credential.accept("a", "")


def refuses(at):
    return lambda credential: credential.refuse("no", at, first=5, longest=120)


def rotates(at):
    return lambda credential: credential.replace(credential.inspection, "", at)


VERIFICATIONS = {
    "a file that wasn't read yet isn't tried": ([], None, NEVER),
    "nor is a bad one": ([], Inspection("expired"), NEVER),
    "a new credential is tried at once": ([], GOOD, 0),
    "an accepted one isn't tried again": ([accepts], GOOD, NEVER),
    "until it rotates": ([accepts, rotates(50)], Inspection(fingerprint="b"), 0),
    "or a call is denied": ([accepts, lambda each: setattr(each, "again_at", 60)], GOOD, 60),
    "refusals back off": ([refuses(0), refuses(5), refuses(15)], GOOD, 35),
    "a rotation cuts that short": ([refuses(0), refuses(5), rotates(6)], GOOD, 6),
    "acceptance resets it": ([refuses(0), refuses(5), accepts, refuses(100)], GOOD, 105),
}


@pytest.mark.parametrize(("events", "inspection", "due_at"), VERIFICATIONS.values(), ids=VERIFICATIONS)
def test_verifications(events, inspection, due_at):
    credential = Credential(Identity("ann"), inspection)
    for event in events:
        event(credential)
    assert credential.due_at == due_at


UP, DOWN = Reachability("address", reached=True), Reachability("address", reached=True, outage=REFUSED)
TAKEN, NOT_TAKEN = {"accepted": "a"}, {"accepted": "a", "refusal": "no"}
VERDICTS = {
    "not reached yet": (GOOD, Reachability(), TAKEN, (Health.UNKNOWN, None)),
    "not verified yet": (GOOD, UP, {}, (Health.UNKNOWN, None)),
    "up": (GOOD, UP, TAKEN, (Health.UP, None)),
    "polls fail": (GOOD, Reachability(reached=True, poll_failure=CRASHED), TAKEN, (Health.UP, "polls fail: crashed")),
    "refused": (GOOD, UP, NOT_TAKEN, (Health.DENIED, "no")),
    "an outage comes before a refusal": (GOOD, DOWN, NOT_TAKEN, (Health.DOWN, "refused")),
    "a bad file comes before an outage": (Inspection("expired"), DOWN, TAKEN, (Health.DENIED, "expired")),
}


@pytest.mark.parametrize(("inspection", "site", "verification", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_a_resources_health(inspection, site, verification, verdict):
    assert judge(Credential(Identity("ann"), inspection, **verification), site) == verdict
