import pytest
from msgspec.structs import replace

from gridmanager.core.jobs import FOUND_AGAIN, OUR_HOLD, Intent, LocalJob, RemoteAd, Status
from gridmanager.core.lifecycle import Circumstances, Step, next_step, proxy_is_due
from gridmanager.core.tracking import Job, Presence
from gridmanager.drivers import location_of

IDLE, RUNNING, HELD, COMPLETED, REMOVED = Status.IDLE, Status.RUNNING, Status.HELD, Status.COMPLETED, Status.REMOVED
NOW = 10_000
LOCAL = LocalJob(
    "1.0", "ap#1.0#7", "ann", IDLE, "condor ce pool", "condor ce pool 5.0", grid_status=IDLE, managed="External"
)
HANDED_BACK = {"status": HELD, "managed": "Schedd"}
NEW = {"grid_job_id": None, "grid_status": None}
EDITED = {"grid_resource": "condor other pool", "grid_status": HELD, "release_reason": "by its user"}
UP = {}
DOWN = {"usable": False, "unusable": True, "down": True, "answering": False}
DENIED = {"usable": False, "unusable": True}
UNASKED = {"usable": False, "answering": False}
MOVE = Intent("move", to="condor other pool")
FORCED = Intent("move", to="condor other pool", force=True)


def copy(status, **fields):
    return RemoteAd("5.0", status, LOCAL.global_id, **fields)


@pytest.mark.parametrize(
    ("local", "ad", "around", "step"),
    [
        (NEW, None, UP, Step.SUBMIT),
        ({**NEW, **HANDED_BACK}, None, UP, None),
        ({**NEW, "not_before": NOW + 1}, None, UP, None),
        ({**NEW, "status": REMOVED, "managed": None}, None, UP, None),
        ({**NEW, "status": REMOVED}, None, UP, Step.DROP),
        (NEW, None, {**DENIED, "refused_for_long": True}, Step.HOLD),
        ({"grid_resource": "condor ce"}, None, UP, Step.HOLD),
        ({"managed": "Schedd"}, copy(IDLE), UP, Step.ADOPT),
        ({**NEW, "managed": None}, None, DOWN, Step.ADOPT),
        ({"other_manager": True}, copy(RUNNING), UP, None),
        ({"status": HELD, "flagged_down": True}, copy(RUNNING), DOWN, Step.HAND_BACK),
        ({"managed": "ScheddDone", "status": COMPLETED}, copy(COMPLETED), UP, None),
        ({"status": COMPLETED, "removed_late": True, "plainly_external": True}, None, DENIED, Step.DROP),
        ({"status": COMPLETED, "removed_late": True}, copy(COMPLETED), DENIED, None),
        ({"status": None}, copy(RUNNING), UP, None),
        ({}, copy(RUNNING), DENIED, None),
        ({}, copy(RUNNING), {**DENIED, "readable": True}, Step.MIRROR),
        ({}, copy(COMPLETED, output_ready=True), {**DENIED, "readable": True}, None),
        (HANDED_BACK, copy(RUNNING), {**DENIED, "readable": True}, None),
        # An edit of GridResource.
        (EDITED, copy(HELD, hold=OUR_HOLD), UP, Step.FOLLOW_EDIT),
        ({**EDITED, "grid_status": RUNNING}, copy(RUNNING), UP, Step.FOLLOW_EDIT),
        ({**EDITED, "flagged_down": True}, None, DOWN, Step.FOLLOW_EDIT),
        ({**EDITED, "flagged_down": True, "grid_status": RUNNING}, None, DOWN, None),
        (EDITED, copy(COMPLETED, output_ready=True), UP, Step.FINISH),
        ({**EDITED, "grid_resource": "condor  ce pool"}, copy(HELD, hold=OUR_HOLD), UP, Step.RELEASE_REMOTE),
        ({"grid_resource": "condor other pool"}, copy(IDLE), UP, None),
        # A hold by policy stops the run before the schedd's policy can release the job.
        ({"status": HELD, "hold_code": 3}, copy(RUNNING), UP, Step.HOLD_REMOTE),
        ({"status": HELD, "hold_code": 3}, copy(HELD, hold=OUR_HOLD), UP, Step.HAND_BACK),
        ({"status": HELD, "hold_code": 1}, copy(RUNNING), UP, Step.HAND_BACK),
        # Following the copy.
        ({}, None, UP, None),
        ({}, copy(IDLE), UP, None),
        ({"grid_status": None}, copy(IDLE), UP, Step.ARRIVE),
        ({}, copy(None), UP, None),
        ({}, copy(RUNNING), UP, Step.MIRROR),
        ({"grid_status": RUNNING}, copy(RUNNING), UP, Step.MIRROR),
        ({"status": RUNNING, "grid_status": RUNNING}, copy(RUNNING), UP, None),
        ({}, copy(COMPLETED), UP, Step.LOOK),
        ({}, copy(COMPLETED, output_ready=True), UP, Step.FINISH),
        (HANDED_BACK, copy(COMPLETED, output_ready=True), UP, None),
        ({}, copy(COMPLETED, output_ready=True), DENIED, None),
        ({}, copy(RUNNING), {**DENIED, "refused_for_long": True}, None),
        ({}, copy(HELD, never_started=True), UP, Step.RESTAGE),
        ({}, copy(REMOVED, never_started=True), UP, Step.RESTAGE),
        ({}, copy(REMOVED), UP, Step.MIRROR),
        # Holds.
        (HANDED_BACK, copy(RUNNING), UP, Step.HOLD_REMOTE),
        ({}, copy(HELD, hold=(12, 2)), UP, Step.MIRROR),
        ({"grid_status": HELD, "hold_reason": "half copied"}, copy(HELD, hold=(12, 2)), UP, Step.MIRROR),
        ({"grid_status": HELD}, copy(HELD, hold=(12, 2)), UP, Step.RELEASE_REMOTE),
        (
            {"grid_status": HELD, "hold_reason": "old", "release_reason": "new"},
            copy(HELD, hold=(12, 2)),
            UP,
            Step.RELEASE_REMOTE,
        ),
        ({}, copy(HELD, hold=OUR_HOLD), UP, Step.RELEASE_REMOTE),
        ({**HANDED_BACK, "grid_status": HELD}, copy(HELD, hold=OUR_HOLD), UP, None),
        # Endings.
        ({"status": REMOVED}, copy(RUNNING), UP, Step.REMOVE),
        ({"status": REMOVED, "flagged_down": True}, copy(RUNNING), DOWN, None),
        ({"status": COMPLETED, "managed": "External"}, copy(COMPLETED), UP, Step.CONCLUDE),
        # Moves and retries.
        ({"intent": MOVE}, copy(IDLE), UP, Step.DETACH),
        ({"intent": MOVE}, copy(IDLE), DENIED, None),
        ({"intent": FORCED}, copy(RUNNING), UP, Step.DETACH),
        ({"intent": FORCED}, copy(RUNNING), DENIED, Step.LEAVE_BEHIND),
        ({"intent": FORCED}, None, UNASKED, None),
        ({**NEW, "intent": MOVE}, None, DENIED, Step.LEAVE_BEHIND),
        ({"intent": Intent("rerun")}, copy(COMPLETED), UP, Step.RERUN),
        ({"intent": Intent("rerun")}, copy(COMPLETED), DENIED, Step.LEAVE_BEHIND),
        # Outages.
        ({}, copy(IDLE), DOWN, Step.FLAG),
        ({"flagged_down": True}, copy(IDLE), DOWN, None),
        ({"flagged_down": True}, None, UNASKED, None),
        ({"flagged_down": True}, copy(COMPLETED, output_ready=True), UP, Step.FLAG),
        ({"flagged_down": True}, copy(IDLE), {**DOWN, "silent": True}, Step.FLAG),
        ({"flagged_unknown": True}, None, UNASKED, None),
        ({"flagged_unknown": True}, copy(IDLE), UP, Step.FLAG),
    ],
)
def test_next_step(local, ad, around, step):
    job = Job(replace(LOCAL, **local), location_of)
    if ad:
        job.see(ad, 1, NOW)
    assert next_step(job, Circumstances(NOW, **around)) is step


@pytest.mark.parametrize(
    ("presence", "missing_reason", "local", "step"),
    [
        pytest.param(Presence.SUSPECT, None, {}, None, id="not confirmed"),
        pytest.param(Presence.MISSING, None, {}, None, id="its fate is still being asked"),
        pytest.param(Presence.MISSING, "removed", {}, Step.LOSE, id="lost"),
        pytest.param(Presence.MISSING, "removed", HANDED_BACK, Step.LOSE, id="lost while held"),
        pytest.param(Presence.MISSING, "removed", {**HANDED_BACK, "grid_status": COMPLETED}, None, id="it has run"),
    ],
)
def test_a_lost_job_is_held_and_never_resubmitted(presence, missing_reason, local, step):
    assert (
        next_step(
            Job(replace(LOCAL, **local), location_of, presence=presence, missing_reason=missing_reason),
            Circumstances(NOW),
        )
        is step
    )


@pytest.mark.parametrize(
    ("local", "ad", "options", "step"),
    [
        pytest.param({}, copy(IDLE), {"ruled_on": True}, Step.ENFORCE, id="policy fires"),
        pytest.param({}, copy(RUNNING), {"ruled_on": True}, Step.MIRROR, id="news comes before policy"),
        pytest.param({}, copy(RUNNING), {"ruled_on": True, "failing": Step.MIRROR}, Step.ENFORCE, id="unless it fails"),
        pytest.param({}, copy(COMPLETED), {"ruled_on": True}, Step.LOOK, id="so does its end"),
        pytest.param(
            {"status": IDLE, "grid_status": RUNNING, "release_reason": "The site has the job again (by user condor)"},
            copy(RUNNING),
            {"ruled_on": True, "failing": Step.MIRROR},
            Step.MIRROR,
            id="policy never judges a running job that our own release left idle",
        ),
        pytest.param({"lease": 90}, copy(COMPLETED, output_ready=True), {}, Step.FINISH, id="a lease is no step"),
        pytest.param(
            {"status": HELD},
            copy(RUNNING),
            {"failing": Step.HAND_BACK},
            Step.HOLD_REMOTE,
            id="a full disk lets a hold across",
        ),
    ],
)
def test_no_step_starves_another(local, ad, options, step):
    job = Job(replace(LOCAL, **local), location_of)
    job.see(ad, 1, NOW)
    assert next_step(job, Circumstances(NOW), **options) is step


def test_a_site_gets_time_to_release_a_job_that_was_just_spooled():
    job = Job(replace(LOCAL), location_of)
    job.see(copy(HELD, never_started=True), 1, NOW)
    assert next_step(job, Circumstances(NOW), started_for=2) is Step.LOOK


@pytest.mark.parametrize(
    ("sent", "source_then", "source_now", "due"),
    [
        (NOW + 600, NOW + 600, NOW + 600, False),
        (NOW + 600, NOW + 600, NOW + 9000, True),
        (NOW + 600, None, NOW + 600, False),
        (NOW + 80_000, NOW + 500_000, NOW + 500_000, False),
        (NOW + 100, NOW + 500_000, NOW + 500_000, True),
    ],
)
def test_when_a_proxy_is_sent_again(sent, source_then, source_now, due):
    local = replace(LOCAL, delegated_expiry=sent, delegated_source_expiry=source_then)
    assert proxy_is_due(local, source_now, NOW) is due


@pytest.mark.parametrize(("due_time", "due"), [(NOW + 1, False), (NOW, True)])
def test_a_short_lived_delegation_waits_for_its_due_time(due_time, due):
    local = replace(LOCAL, delegated_expiry=NOW + 100, delegated_source_expiry=NOW + 9000, delegation_due=due_time)
    assert proxy_is_due(local, NOW + 9000, NOW) is due


@pytest.mark.parametrize(
    ("local", "step"),
    [
        pytest.param({"hold_code": 1}, Step.HOLD_REMOTE, id="condor_hold"),
        pytest.param({"hold_code": 3}, Step.HOLD_REMOTE, id="its own policy"),
        pytest.param({"hold_code": 26}, Step.HOLD_REMOTE, id="the system's policy"),
        pytest.param({"hold_code": 12, "grid_status": HELD}, Step.HOLD_REMOTE, id="the site's, since released there"),
        pytest.param({"hold_code": 0}, None, id="condor_gridmanager's own"),
        pytest.param({"hold_code": 4}, None, id="a bad credential"),
    ],
)
def test_only_a_hold_that_somebody_meant_stops_a_run(local, step):
    job = Job(replace(LOCAL, **HANDED_BACK, **local), location_of, presence=Presence.FOUND, ad=copy(RUNNING))
    assert next_step(job, Circumstances(NOW)) is step


BY_A_PERSON, BY_POLICY = "via condor_release (by user ann)", "The job attribute PeriodicRelease expression 'true'"


@pytest.mark.parametrize(
    ("local", "step"),
    [
        pytest.param({}, Step.HOLD_DENIED, id="it is held"),
        pytest.param({**HANDED_BACK, "denied": True}, None, id="and keeps its id"),
        pytest.param(HANDED_BACK, None, id="as does one that its owner held"),
        pytest.param({"denied": True, "release_reason": BY_A_PERSON}, Step.GIVE_UP, id="a person's release"),
        pytest.param({"release_reason": BY_A_PERSON}, Step.HOLD_DENIED, id="a release from another hold"),
        pytest.param({"denied": True, "release_reason": BY_POLICY}, Step.HOLD_DENIED, id="a release by policy"),
        pytest.param(
            {"denied": True, "release_reason": f"{FOUND_AGAIN} (by user root)"}, Step.HOLD_DENIED, id="our own release"
        ),
        pytest.param({"intent": MOVE}, Step.HOLD_DENIED, id="an unforced move"),
        pytest.param({"intent": FORCED}, Step.DETACH, id="a forced move"),
        pytest.param({"intent": Intent("stop")}, Step.HOLD_DENIED, id="a hold and release that never reached the copy"),
        pytest.param({"intent": Intent("stop", killed=True)}, Step.STOP, id="a hold whose kill the site took"),
        pytest.param({"intent": replace(MOVE, killed=True)}, Step.RERUN, id="a move whose copy was seen dead"),
    ],
)
def test_a_denial_that_is_no_proof_never_becomes_one(local, step):
    job = Job(replace(LOCAL, **local), location_of, presence=Presence.MISSING, missing_reason="it keeps no history")
    assert next_step(job, Circumstances(NOW, proves_absence=False)) is step


@pytest.mark.parametrize(("logged", "step"), [(False, Step.FLAG), (True, None)])
def test_no_outage_is_logged_after_a_jobs_removal(logged, step):
    job = Job(replace(LOCAL, status=REMOVED), location_of)
    assert next_step(job, Circumstances(NOW, **DOWN), logged=logged) is step
