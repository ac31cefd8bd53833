import random

import pytest
from msgspec.structs import replace

from gridmanager.core.jobs import OUR_HOLD, Intent, LocalJob, RemoteAd, Status
from gridmanager.core.outcomes import Sighting, Tally, Usage, advance, bill, generic, prove
from gridmanager.core.totals import MOST_REASONS, Totals

NEW = LocalJob("1.0", "ap#1.0#5", "ann", Status.IDLE, "condor east cm")
SENT = replace(NEW, grid_job_id="condor east cm 7.0")
AGAIN = replace(NEW, grid_job_id="condor east cm 8.0")
WALL_TIME = "its history says removed: CE job removed due to exceeding the max walltime"
POLICY = "its history says removed: The system macro SYSTEM_PERIODIC_REMOVE expression 'X' evaluated to TRUE"


def at_site(status, local=SENT, **fields):
    return Sighting(local, RemoteAd("7.0", Status[status], **{"entered": 2**33, **fields}))


def held(reason, code=(26, 0), local=SENT):
    return at_site("HELD", local, hold=code, hold_reason=reason)


def done(code=0, wall=100, local=NEW, **fields):
    job = replace(local, status=Status.COMPLETED, exit_code=code, **fields)
    return Sighting(job, usage=Usage(2, wall, 50, queued=900, started=1000))


def removed(local=NEW, wall=0, started=0):
    return Sighting(replace(local, status=Status.REMOVED), usage=Usage(2, wall, 0, 900, started))


def failed(error):
    reason = f"ARC job failed: LRMS error: {error}"
    return Sighting(replace(NEW, status=Status.HELD, hold_reason=reason, failed_at_site=True))


def killed(error):
    return done(271)._replace(usage=Usage(2, 100, 50, 900, 1000, f"LRMS error: {error}"))


def lost(missing_reason):
    return Sighting(SENT, loss=missing_reason)


IDLE, RUNNING = at_site("IDLE"), at_site("RUNNING")
DENIED = Sighting(SENT, denied=True)
REFUSED = Sighting(replace(NEW, status=Status.HELD), refusal="no such queue")
UNSTARTED = at_site("HELD", hold=(16, 0), hold_reason="Spooling", never_started=True)
HELD_HERE = replace(SENT, status=Status.HELD, grid_status=Status.HELD, hold_reason="why", hold_code=1)
LIVES = {
    "success": ([Sighting(NEW), IDLE, RUNNING, done()], "submitted succeeded", "SUCCEEDED"),
    "never seen in the queue": ([done(3)], "submitted failed", "FAILED"),
    "ended, and its usage not read yet": ([IDLE, done()._replace(usage=None)], "submitted", ""),
    "removed before it was sent": ([Sighting(NEW), removed()], "removed", ""),
    "removed by its user": ([IDLE, RUNNING, removed(SENT)], "submitted removed", ""),
    "input never arrived, then sent afresh": (
        [UNSTARTED, Sighting(NEW), at_site("IDLE", AGAIN), done()],
        "submitted succeeded",
        "SUCCEEDED",
    ),
    "held by the site twice": ([IDLE, held("no"), IDLE, held("no"), removed()], "submitted held removed", "HELD"),
    "held by the site's administrator": ([held("via condor_hold", (1, 0), HELD_HERE)], "submitted held", "HELD"),
    "held by the site, as stock saw": ([Sighting(replace(HELD_HERE, hold_code=13))], "submitted held", "HELD"),
    "its user's hold, carried by us": ([IDLE, held("held here", OUR_HOLD, HELD_HERE)], "submitted", ""),
    "its user's hold, carried by stock": ([IDLE, held("by gridmanager (by user a)", (1, 0))], "submitted", ""),
    "its user's hold, not polled yet": ([IDLE, Sighting(HELD_HERE)], "submitted", ""),
    "refused, and removed": ([Sighting(NEW), REFUSED, removed()], "held removed", "HELD"),
    "refused twice, and then run": (
        [REFUSED, Sighting(NEW), REFUSED, IDLE, done()],
        "held held submitted succeeded",
        "HELD HELD SUCCEEDED",
    ),
    "refused, and then run unseen": ([REFUSED, done()], "held submitted succeeded", "HELD SUCCEEDED"),
    "refused when it was to be retried": (
        [IDLE, at_site("COMPLETED"), REFUSED],
        "submitted failed held",
        "FAILED HELD",
    ),
    "lost, released and run": (
        [IDLE, lost("gone"), Sighting(NEW), at_site("IDLE", AGAIN), done()],
        "submitted missing submitted succeeded",
        "FAILED SUCCEEDED",
    ),
    "lost twice": (
        [IDLE, lost("gone"), Sighting(NEW), at_site("IDLE", AGAIN), Sighting(AGAIN, loss="gone")],
        "submitted missing submitted missing",
        "FAILED FAILED",
    ),
    "lost and found": ([IDLE, lost("gone"), RUNNING, done()], "submitted missing succeeded", "FAILED SUCCEEDED"),
    "denied, and so far no more": ([IDLE, RUNNING, DENIED, Sighting(SENT)], "submitted", ""),
    "denied and found": ([IDLE, DENIED, RUNNING, removed(SENT)], "submitted removed", ""),
    "denied, and found when it had ended": ([IDLE, DENIED, done()], "submitted succeeded", "SUCCEEDED"),
    "denied and removed": ([IDLE, DENIED, removed()], "submitted missing removed", "FAILED"),
    "denied and released": ([DENIED, at_site("IDLE", AGAIN)], "submitted missing submitted", "FAILED"),
    "lost before we saw it": ([Sighting(NEW, loss="gone"), removed()], "submitted missing removed", "FAILED"),
    "lost unseen, then sent again": (
        [Sighting(NEW, loss="gone"), at_site("IDLE", AGAIN), Sighting(AGAIN, loss="gone")],
        "submitted missing submitted missing",
        "FAILED FAILED",
    ),
    "held, then cleared out by the site": ([held("no"), lost(POLICY)], "submitted held missing", "HELD"),
    "cancelled for a move, which its site shows as an end": (
        [IDLE, at_site("COMPLETED", replace(SENT, intent=Intent("move", to="condor west cm"))), Sighting(NEW)],
        "submitted",
        "",
    ),
    "killed at its wall time": ([RUNNING, lost(WALL_TIME), removed()], "submitted removed", "RAN"),
    "timed out in Slurm behind an ARC CE": ([RUNNING, failed("(271) Job timeout")], "submitted failed", "RAN"),
    "killed there by HTCondor": ([RUNNING, failed("(271) job killed: wall")], "submitted failed", "RAN"),
    "for its CPU time, with an exit code": ([killed("(271) job killed: cput")], "submitted failed", "RAN"),
    "for its memory": ([killed("(271) job killed: vmem")], "submitted failed", "FAILED"),
    "after a day, as stock saw it": ([done(271, wall=86400)], "submitted failed", "RAN"),
    "a transfer timed out there": ([RUNNING, failed("Failed in data staging: timeout")], "submitted failed", "FAILED"),
    "held at its wall time": ([RUNNING, held("exceeded allowed execute duration")], "submitted held", "RAN"),
    "held for the wall time that it asks for": ([IDLE, held("maxWallTime is too long")], "submitted held", "HELD"),
    "removed for it": ([IDLE, lost(WALL_TIME)], "submitted missing", "FAILED"),
    "first seen when held at its wall time": ([held("over its wall time")], "submitted held", "RAN"),
    "held for a runtime that is no time": ([RUNNING, held("the container runtime failed")], "submitted held", "HELD"),
    "ran, and removed by the site's policy": ([RUNNING, lost(POLICY)], "submitted", "RAN"),
    "never ran, and removed by the site's policy": ([IDLE, lost(POLICY)], "submitted missing", "FAILED"),
    "killed by a signal after hours": ([done(None, 7200, exit_signal=9)], "submitted failed", "RAN"),
    "killed by a signal at once": ([done(None, 5, exit_signal=9)], "submitted failed", "FAILED"),
    "retried by us": (
        [IDLE, at_site("COMPLETED"), Sighting(NEW, exit_code=1), at_site("IDLE", AGAIN), done(local=AGAIN)],
        "submitted failed submitted succeeded",
        "FAILED SUCCEEDED",
    ),
    "retried by stock between two looks": (
        [IDLE, Sighting(replace(AGAIN, exit_code=1)), done()],
        "submitted failed submitted succeeded",
        "FAILED SUCCEEDED",
    ),
    "moved": ([IDLE, Sighting(NEW), at_site("IDLE", AGAIN), done()], "submitted submitted succeeded", "SUCCEEDED"),
    "an older look comes late": ([IDLE, done(), RUNNING, done()], "submitted succeeded", "SUCCEEDED"),
}


def live(sightings, short_run=None):
    mark, outcomes = 0, []
    for step, seen in enumerate(sightings):
        new, found = advance(Tally.unpacked(mark), seen, 1000 + 10 * step, short_run)
        mark, outcomes = new.packed(), outcomes + found
        assert 0 <= mark < 2 ** (61 if DENIED in sightings else 60)
    return outcomes


def words(outcomes):
    counts = " ".join(each.count for each in outcomes if each.count)
    return counts, " ".join(each.evidence.name for each in outcomes if each.evidence)


@pytest.mark.parametrize("name", LIVES)
def test_each_attempt_counts_once_however_often_it_is_seen(name):
    sightings, *expected = LIVES[name]
    assert list(words(live(sightings))) == expected
    assert list(words(live([seen for seen in sightings for _ in range(3)]))) == expected


@pytest.mark.parametrize(
    ("sightings", "expected"),
    [
        ([done(wall=59)], ("submitted failed", "FAILED")),
        ([done(wall=60)], ("submitted succeeded", "SUCCEEDED")),
        ([RUNNING, lost(POLICY)], ("submitted missing", "FAILED")),
        ([done()._replace(usage=Usage())], ("submitted succeeded", "SUCCEEDED")),
    ],
)
def test_a_short_run_is_a_failure(sightings, expected):
    assert words(live(sightings, short_run=60)) == expected


def added(outcomes):
    totals = Totals()
    for outcome in outcomes:
        totals.count(outcome)
    return totals


def test_waits_and_usage():
    watched = added(live([IDLE, IDLE, RUNNING, done()]))
    assert (watched.median_wait, watched.core_seconds, watched.cpu_seconds) == (pytest.approx(20, rel=0.05), 200, 50)
    assert added(live([done()])).median_wait == pytest.approx(100, rel=0.05)
    assert added(live([RUNNING])).median_wait is None
    assert added(live([RUNNING, RUNNING, RUNNING, removed(SENT, started=1000)])).core_seconds == 60


def test_an_attempt_that_the_job_outlives_is_billed_once():
    outcomes = live([RUNNING, at_site("COMPLETED"), Sighting(NEW, exit_code=1), removed(wall=15, started=1000)])
    [unbilled] = [each for each in outcomes if each.unbilled is not None]
    assert added(outcomes).core_seconds == 0
    assert bill(unbilled, Usage(8, 25, 9, started=1000)).core_seconds == 200
    assert bill(unbilled, Usage(8, 999, 9, started=2000)).core_seconds == 160


def test_the_time_for_which_a_copy_was_denied_is_not_billed():
    outcomes = live([RUNNING, RUNNING, DENIED, DENIED, DENIED, Sighting(NEW)])
    assert [each.unbilled for each in outcomes if each.unbilled] == [20]


def test_a_long_run_is_evidence_once():
    mark, _ = advance(Tally(), RUNNING, 1000, None)
    assert prove(mark, 1059, 60) == (mark, [])
    mark, outcomes = prove(mark, 1060, 60)
    assert words(outcomes) == ("", "RAN")
    assert prove(mark, 9999, 60) == (mark, [])


def test_like_reasons_are_counted_together():
    reason = (
        "Error from slot1_{0}@wn{0}.example.org: job {0}.0 at <10.0.0.{0}:9618> can't write /scratch/dir_{0} (errno 28)"
    )
    assert generic(reason.format(7)) == generic(reason.format(31))
    assert generic(reason.format(7)).endswith("(errno 28)")


def test_a_new_reason_can_become_the_commonest_among_many():
    stored, chance = Totals(reasons={f"old {number}": 5 for number in range(MOST_REASONS)}), random.Random(1)
    for _ in range(20):
        stored.absorb(Totals(reasons={"new": 1, str(chance.random()): 1}))
    assert (len(stored.reasons), stored.reasons["new"]) == (MOST_REASONS, 20)
