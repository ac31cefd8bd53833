"""A hold reason as frameworks, and people who read our log, get it."""

import classad2

from gridmanager.access_point.job_ads import local_job
from gridmanager.core.events import Event
from gridmanager.core.failures import clipped, shortened
from gridmanager.core.plans import intents
from gridmanager.core.plans.facts import Case, Result
from gridmanager.report.log import _as_text


def test_a_long_reason_is_cut_without_dots():
    assert shortened("x" * 5000) == clipped("x" * 5000) == "x" * 594 + " [cut]"


def test_our_log_escapes_the_reason_of_a_hold_at_exit_once():
    ad = classad2.ClassAd(
        r"""[ClusterId = 1; ProcId = 0; GlobalJobId = "ap#1.0#7"; JobStatus = 2; HoldReason = "termin\351";
        GridManagerIntent = "{\"kind\": \"rerun\", \"hold\": true}"]"""
    )
    [held] = intents.leave_behind(Case(local_job(ad)), Result(), 0).announcements
    assert r' reason="termin\xe9" ' in _as_text(Event(held.event, held.message, held.fields, 0))
