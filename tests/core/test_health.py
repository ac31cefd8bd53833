"""Outages, refusals and their back-off, against a clock that the test sets."""

import pytest

from gridmanager.core.credentials import Inspection
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health, SiteHealth, Verification, judge
from gridmanager.core.pacing import NEVER

REFUSED, TIMED_OUT, CRASHED = (Failure(cause, str(cause)) for cause in (Cause.REFUSED, Cause.TIMED_OUT, Cause.CRASHED))
OURS = Failure(Cause.CRASHED, "could not start a child", local=True)
GOOD = Inspection(fingerprint="a")


def fails(failure, at, asked_at=None):
    return lambda site: site.ping_failed(failure, at if asked_at is None else asked_at, at, first=5, longest=120)


def stirs(at):
    return lambda site: site.showed_life(at)


def down(times):
    return [fails(REFUSED, 0)] * times


ANSWERS, CALL_FAILS = SiteHealth.ping_answered, SiteHealth.call_failed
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
    "a sign of life cuts the back-off short": ([*down(20), stirs(7)], REFUSED, 7),
    "even if it came during a ping": ([*down(20), stirs(90), fails(TIMED_OUT, 100, asked_at=70)], TIMED_OUT, 100),
    "a false one isn't believed again soon": ([*down(20), stirs(7), fails(REFUSED, 8), stirs(11)], REFUSED, 128),
    "but later it is": ([*down(20), stirs(7), fails(REFUSED, 8), stirs(40)], REFUSED, 40),
    "a true one doesn't count against the next": (
        [*down(1), stirs(1), ANSWERS, fails(REFUSED, 2), stirs(3)],
        REFUSED,
        3,
    ),
    "nor does one from a silence too short to be an outage": ([stirs(1), fails(REFUSED, 5), stirs(6)], REFUSED, 6),
    "a site that is up needs none": ([stirs(7)], None, NEVER),
}


@pytest.mark.parametrize(("events", "outage", "ping_at"), PINGS.values(), ids=PINGS)
def test_pings(events, outage, ping_at):
    site = SiteHealth("address")
    for event in events:
        event(site)
    assert (site.outage, site.ping_at) == (outage, ping_at)


def test_a_site_with_no_address_is_pinged_first():
    assert SiteHealth().ping_at == 0


BUSY = {
    "timed out while a call got somewhere": (TIMED_OUT, 110, True),
    "the progress came before the question": (TIMED_OUT, 99, False),
    "there was none": (TIMED_OUT, None, False),
    "a refused connection is an outage all the same": (REFUSED, 110, False),
}


@pytest.mark.parametrize(("failure", "progress_at", "busy"), BUSY.values(), ids=BUSY)
def test_a_site_that_is_working_for_us_is_not_down(failure, progress_at, busy):
    site = SiteHealth("address")
    if progress_at:
        site.saw_progress(progress_at)
    assert site.is_only_busy(failure, asked_at=100) is busy


def test_what_was_known_before_an_outage_is_unconfirmed_until_a_poll():
    site = SiteHealth("address")
    fails(REFUSED, 0)(site)
    site.ping_answered()
    assert site.poll_failure is REFUSED
    site.poll_answered(10, 1000)
    assert (site.poll_failure, site.polled_at, site.last_poll) == (None, 10, 1000)


def accepts(verification):
    verification.accept("a")


def refuses(at):
    return lambda verification: verification.refuse("no", at, first=5, longest=120)


def rotates(at):
    return lambda verification: verification.credential_changed(at)


VERIFICATIONS = {
    "a file that wasn't read yet isn't tried": ([], None, NEVER),
    "nor is a bad one": ([], Inspection("expired"), NEVER),
    "a new credential is tried at once": ([], GOOD, 0),
    "an accepted one isn't tried again": ([accepts], GOOD, NEVER),
    "until it rotates": ([accepts, rotates(50)], Inspection(fingerprint="b"), 0),
    "or a call is denied": ([accepts, lambda each: each.ask_again(60)], GOOD, 60),
    "refusals back off": ([refuses(0), refuses(5), refuses(15)], GOOD, 35),
    "a rotation cuts that short": ([refuses(0), refuses(5), rotates(6)], GOOD, 6),
    "acceptance resets it": ([refuses(0), refuses(5), accepts, refuses(100)], GOOD, 105),
}


@pytest.mark.parametrize(("events", "inspection", "due_at"), VERIFICATIONS.values(), ids=VERIFICATIONS)
def test_verifications(events, inspection, due_at):
    verification = Verification()
    for event in events:
        event(verification)
    assert verification.due_at(inspection) == due_at


UP, DOWN = SiteHealth("address", reached=True), SiteHealth("address", reached=True, outage=REFUSED)
TAKEN, NOT_TAKEN = Verification(accepted="a"), Verification(accepted="a", refusal="no")
VERDICTS = {
    "not reached yet": (GOOD, SiteHealth(), TAKEN, (Health.UNKNOWN, None)),
    "not verified yet": (GOOD, UP, Verification(), (Health.UNKNOWN, None)),
    "up": (GOOD, UP, TAKEN, (Health.UP, None)),
    "polls fail": (GOOD, SiteHealth(reached=True, poll_failure=CRASHED), TAKEN, (Health.UP, "polls fail: crashed")),
    "refused": (GOOD, UP, NOT_TAKEN, (Health.DENIED, "no")),
    "an outage comes before a refusal": (GOOD, DOWN, NOT_TAKEN, (Health.DOWN, "refused")),
    "a bad file comes before an outage": (Inspection("expired"), DOWN, TAKEN, (Health.DENIED, "expired")),
}


@pytest.mark.parametrize(("inspection", "site", "verification", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_a_resources_health(inspection, site, verification, verdict):
    assert judge(inspection, site, verification) == verdict
