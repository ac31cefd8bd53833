"""A crash or a user can leave the two queues in any state. In none may the next step do harm."""

import random

from gridmanager.core.jobs import ENDED, OUR_HOLD, Intent, LocalJob, RemoteAd, Status
from gridmanager.core.lifecycle import Circumstances, Step, is_at_rest, next_step
from gridmanager.core.plans.steps import LOCAL_STEPS
from gridmanager.core.tracking import Job, Presence
from gridmanager.drivers import location_of

STATES = 60_000
INTENTS = (
    Intent("stop"),
    Intent("stop", killed=True),
    Intent("lost", hold=True),
    Intent("rerun"),
    Intent("move", to="x"),
    Intent("move", to="x", force=True),
)


def any_state(chance):
    pick, often = chance.choice, lambda usual, *rare: usual if chance.random() < 0.75 else chance.choice(rare)
    local = LocalJob(
        "1.0",
        "ap#1.0#7",
        "ann",
        pick([*Status, None]),
        often("condor ce pool", "condor ce", "condor other pool"),
        often("condor ce pool 5.0", None, None, "junk"),
        grid_status=pick([*Status, None]),
        managed=often("External", None, "Schedd", "ScheddDone"),
        hold_reason=pick([None, "why"]),
        flagged_down=often(False, True),
        flagged_unknown=often(False, True),
        lease=often(None, 60),
        not_before=often(0, 2000),
        intent=often(None, *INTENTS),
        denied=often(False, True),
        hold_count=often(None, 1),
        holds_before=pick([None, 0, 1]),
        hold_code=pick([0, 1]),
        last_hold_code=pick([None, 0, 1]),
        release_reason=pick([None, "by policy", "via condor_release (by user ann)"]),
    )
    job = Job(local, location_of, missing_reason=pick([None, "removed"]))
    if job.remote_id:
        job.presence = often(Presence.FOUND, *Presence)
        hold = pick([(12, 2), OUR_HOLD])
        status = pick([*Status, None])
        job.ad = RemoteAd("5.0", status, None, 0, often(False, True), pick([True, False]), hold)
    health = often("up", "down", "denied", "unknown")
    around = Circumstances(
        1000,
        usable=health == "up",
        unusable=health in ("down", "denied"),
        down=health == "down",
        answering=health == "up",
        refused_for_long=health == "denied" and pick([True, False]),
        proxy_expiry=often(None, 9000),
        proves_absence=often(True, False),
    )
    return job, around


def harm(job, around, step):
    local, ad, intent = job.local, job.ad, job.local.intent
    live = local.status not in ENDED and local.status is not Status.HELD
    rules = {
        Step.SUBMIT: live
        and local.managed == "External"
        and not local.grid_job_id
        and not intent
        and local.not_before <= around.now,
        Step.RESTAGE: ad and ad.never_started and job.presence is Presence.FOUND,
        Step.ADOPT: live,
        Step.ENFORCE: live and local.managed == "External",
        Step.HAND_BACK: local.status is Status.HELD,
        Step.DECIDE_STOP: local.hold_count and (local.last_hold_code if live else local.hold_code),
        Step.FOLLOW_EDIT: live
        and local.release_reason
        and "other" in local.grid_resource
        and (around.usable or local.grid_status is Status.HELD),
        Step.KILL: intent and intent.kind == "stop" and not around.proves_absence,
        Step.STOP: intent and intent.kind == "stop" and (around.proves_absence or intent.killed),
        Step.RERUN: intent and intent.kind == "rerun",
        Step.LOSE: local.status not in ENDED and job.presence is Presence.MISSING and around.proves_absence,
        Step.HOLD_DENIED: live and job.presence is Presence.MISSING,
        Step.RESUME: local.denied and job.presence is Presence.FOUND,
        Step.GIVE_UP: live and local.denied and "by user" in (local.release_reason or ""),
        Step.LEAVE_BEHIND: intent and (not job.remote_id or intent.kind in ("lost", "rerun") or intent.force),
        Step.RELEASE_REMOTE: live and ad and ad.status is Status.HELD,
        Step.HOLD_REMOTE: local.status is Status.HELD,
        Step.FINISH: live and not intent and ad and ad.status is Status.COMPLETED and ad.output_ready,
        Step.REMOVE: local.status is Status.REMOVED,
        Step.DROP: local.status in ENDED and not job.remote_id,
        Step.HOLD: live and (job.invalid or around.refused_for_long),
    }
    if not rules.get(step, True):
        return "its precondition fails"
    if step not in LOCAL_STEPS and step is not Step.SUBMIT and not around.usable:
        return "it needs a site that can't be reached"
    return "the job is done with" if local.managed == "ScheddDone" else None


def test_no_state_leads_to_a_harmful_step():
    chance, taken = random.Random(1), set()
    for _ in range(STATES):
        job, around = any_state(chance)
        if step := next_step(
            job,
            around,
            failing=chance.choice([None, *Step]),
            ruled_on=chance.random() < 0.1,
            logged=chance.random() < 0.5,
        ):
            assert harm(job, around, step) is None, (step, job, around)
            taken.add(step)
    assert taken == set(Step) - {
        Step.REQUEST_MOVE,
        Step.REFUSE_INTENT,
        Step.COPY_USAGE,
    }  # Those are the planner's to choose.


def test_neither_time_nor_a_good_poll_gives_a_step_to_a_job_at_rest():
    chance, at_rest = random.Random(2), 0
    for _ in range(STATES):
        job, _ = any_state(chance)
        job.local.delegated_expiry, job.local.delegated_source_expiry = 9000, 20_000
        before = Circumstances(1000, answering=chance.random() < 0.5, proxy_expiry=chance.choice([None, 20_000]))
        later = Circumstances(chance.choice([1001, 8000]), proxy_expiry=chance.choice([None, 20_000, 30_000]))
        if next_step(job, before, started_for=0) is None and is_at_rest(job, later.now, later.proxy_expiry):
            assert next_step(job, later) is None, (job, before, later)
            at_rest += 1
    assert at_rest > 1000
