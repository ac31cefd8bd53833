"""Manage mode's rules: the next step for a job, from what the two queues say now.

Nothing here remembers what was done before, so a restart is only another look.
"""

from dataclasses import dataclass
from enum import StrEnum

from gridmanager.core.jobs import (
    ACTIVE,
    BY_A_USER,
    DONE,
    EXTERNAL,
    HOLDS_THAT_STOP,
    OUR_HOLD,
    STARTED,
    LocalJob,
    RemoteAd,
    Status,
    mirrored_status,
)
from gridmanager.core.tracking import Job, Presence

START_SETTLES = 30.0  # Seconds that a site may take to let a copy go after it was told to start it.


class Step(StrEnum):
    ADOPT = "adopt"
    HAND_BACK = "log the hold"
    ENFORCE = "apply periodic policy"
    LOG = "write its event log"
    FLAG = "mark"
    REMOVE = "remove"
    DROP = "drop"
    HOLD_REMOTE = "hold at the site"
    RELEASE_REMOTE = "release at the site"
    DECIDE_STOP = "note that its copy must stop"
    KILL = "kill its copy"
    STOP = "stop its copy"
    HOLD = "hold"
    LOSE = "hold as missing"
    HOLD_DENIED = "hold until its site finds it"
    RESUME = "carry on with its copy"
    GIVE_UP = "give its copy up"
    REQUEST_MOVE = "move"
    FOLLOW_EDIT = "go to the site that it now names"
    REFUSE_INTENT = "drop the request"
    DETACH = "withdraw"
    RERUN = "clear the attempt away"
    LEAVE_BEHIND = "leave the copy behind"
    RESTAGE = "submit afresh"
    REFRESH_PROXY = "refresh the proxy"
    LOOK = "look"
    ARRIVE = "note the arrival"
    MIRROR = "mirror"
    COPY_USAGE = "copy the usage"
    CONCLUDE = "conclude"
    FINISH = "fetch the output"
    SUBMIT = "submit"


TRANSFER_STEPS = frozenset({Step.SUBMIT, Step.FINISH})
_LOG_FIRST = frozenset({Step.HAND_BACK, Step.REMOVE, Step.DROP, Step.CONCLUDE})  # These make up for missing events.
# After these the job's ad would no longer show which events its log lacks.
_AWAIT_THE_LOG = frozenset({Step.LOSE, Step.DETACH, Step.RERUN, Step.LEAVE_BEHIND, Step.RESTAGE, Step.STOP})


@dataclass(slots=True)
class Circumstances:
    """What a job's resource contributes to the decision. Times are in seconds since the epoch."""

    now: float
    usable: bool = True  # It is up and accepts the credential.
    unusable: bool = False  # It is known to be down or denied. Before first contact neither is set.
    readable: bool = False  # It is denied, but the site lets us read all the same.
    down: bool = False
    silent: bool = False  # No good poll for `poll.stale_after`.
    answering: bool = True
    refused_for_long: bool = False
    proxy_expiry: float | None = None
    holds: bool = True  # The site can hold a copy. Otherwise a hold stops it, unless it is a daemon's.
    proves_absence: bool = True  # Its word that it has no such job is proof.


def next_step(
    job: Job,
    around: Circumstances,
    started_for: float = START_SETTLES,
    failing: Step | None = None,
    ruled_on: bool = False,
    logged: bool = True,
    behind: bool = False,
) -> Step | None:
    """`started_for` is how long ago this process started the job's copy, if it did.

    `failing` is a step that has just failed for the job, and `ruled_on` that periodic policy has fired for it.
    `logged` is whether the event that its status calls for is known to be in its log, and `behind` that this may
    lack other events. While the log can't be written, the job goes on for as long as no event is lost by that.
    """
    local = job.local
    if local.status is None or local.managed == DONE or local.other_manager:
        return None
    if local.status in ACTIVE and not local.claimed:
        return Step.ADOPT
    has_its_last_event = logged and local.status is Status.REMOVED
    if not (behind or has_its_last_event) and _flags_differ(job, around):
        return Step.FLAG
    step = _by_status(job, around, started_for, failing, ruled_on, logged)
    if not behind or step in _LOG_FIRST:
        return step
    ends_a_run = step is Step.MIRROR and local.status in STARTED
    return step if step and failing is Step.LOG and step not in _AWAIT_THE_LOG and not ends_a_run else Step.LOG


def _by_status(
    job: Job, around: Circumstances, started_for: float, failing: Step | None, ruled_on: bool, logged: bool
) -> Step | None:
    local = job.local
    if local.status is Status.REMOVED:
        return _removal(job, around)
    if local.status is Status.COMPLETED:
        # Its `Managed` is no longer our claim once its copy has gone, and its owner may have deleted its token since.
        if job.remote_id is None or (local.removed_late and not local.claimed and around.unusable):
            return Step.DROP
        return Step.CONCLUDE if around.usable else None if logged or local.removed_late else Step.LOG
    if job.hold_ends_its_copy and not local.intent and failing is not Step.DECIDE_STOP:
        return Step.DECIDE_STOP  # Before the schedd gets the job back, and its policy can release it.
    owes_event = local.status is Status.HELD and local.managed == EXTERNAL
    step = _under_way(job, around, started_for)
    # Once the schedd has the job back, its policy may release it before the hold has stopped the run.
    stops_first = step is Step.HOLD_REMOTE and failing is None and local.hold_code != BY_A_USER
    if owes_event and failing is not Step.HAND_BACK and not stops_first:
        return Step.HAND_BACK
    # Policy must judge the job as it is, so news from its site comes first, and above all its end.
    has_ended = around.usable and job.presence is Presence.FOUND and job.remote_status is Status.COMPLETED
    news = (
        Step.FINISH
        if has_ended and not (local.intent or job.hold_ends_its_copy)
        else step
        if step in (Step.MIRROR, Step.RESUME)
        else None
    )
    if ruled_on and local.status in ACTIVE and news in (None, failing) and not local.only_looks_idle:
        return Step.ENFORCE
    return step or (Step.HAND_BACK if owes_event else None)


def is_at_rest(job: Job, now: float, proxy_expiry: float | None) -> bool:
    """Whether a job that needed no step still needs none, after a poll that showed it as it was."""
    local, ad = job.local, job.ad
    if ad is None or job.presence is not Presence.FOUND or ad.never_started:
        return False
    if local.denied or local.flagged_down or local.flagged_unknown:
        return False
    return not (proxy_expiry and proxy_is_due(local, proxy_expiry, now))


def _under_way(job: Job, around: Circumstances, started_for: float) -> Step | None:
    local = job.local
    if job.invalid:
        return None if local.status is Status.HELD else Step.HOLD
    if local.denied and job.presence is Presence.FOUND:
        return Step.RESUME
    if job.presence is Presence.MISSING and not around.proves_absence and not (local.intent and local.intent.is_final):
        return _while_denied(local, around)
    if local.intent:
        return _carrying_out_intent(job, around)
    if job.hold_ends_its_copy:
        return Step.DECIDE_STOP
    if job.remote_id is None:
        if local.status is Status.HELD or local.not_before > around.now:
            return None
        return Step.HOLD if around.refused_for_long else Step.SUBMIT
    if job.presence is Presence.MISSING:
        # Releasing a job that has run is meant to fetch its output, so that one is told of the loss first.
        has_run = Status.COMPLETED in (local.grid_status, job.ad and job.ad.status)
        return Step.LOSE if job.missing_reason is not None and not (local.status is Status.HELD and has_run) else None
    if _is_sent_elsewhere(job, around):
        return Step.FOLLOW_EDIT
    if not around.usable:
        needs_us = job.remote_status is Status.COMPLETED and local.status is not Status.HELD
        if around.refused_for_long and needs_us:
            return Step.HOLD
        return _only_mirroring(job, around) if around.readable else None
    if job.presence is not Presence.FOUND or job.ad is None:
        return Step.LOOK if job.presence is Presence.UNASKED and started_for < START_SETTLES else None
    if job.ad.never_started:
        return Step.RESTAGE if started_for >= START_SETTLES or job.ad.status is Status.REMOVED else Step.LOOK
    if job.ad.status is None:
        return None
    return _mirroring(local, job.ad, around)


def _is_sent_elsewhere(job: Job, around: Circumstances) -> bool:
    """It was held, edited and released. A site that is down is left only if the hold is known to have reached it."""
    local = job.local
    if local.status is not Status.IDLE or local.release_reason is None or not around.holds:
        return False
    is_seen = around.usable and job.presence is Presence.FOUND and job.remote_status is not Status.COMPLETED
    return (is_seen or (around.unusable and local.grid_status is Status.HELD)) and job.names_another_site


def _while_denied(local: LocalJob, around: Circumstances) -> Step | None:
    """A release by periodic policy is nobody's word that the job may run twice, so it is held again."""
    if local.status is Status.HELD:
        return None
    if local.denied and local.released_by_a_person:
        return Step.GIVE_UP if around.usable else None
    return Step.HOLD_DENIED


def _only_mirroring(job: Job, around: Circumstances) -> Step | None:
    """The steps that change nothing at the site."""
    if job.presence is not Presence.FOUND or job.ad is None or job.ad.never_started or job.ad.status is None:
        return None
    step = _mirroring(job.local, job.ad, around)
    return step if step in (Step.ARRIVE, Step.MIRROR) else None


def wanted_flags(job: Job, around: Circumstances) -> tuple[bool, bool]:
    """Whether the job should be flagged as at a down resource, and as of unknown status."""
    local = job.local
    # No outage is logged for a held job, but one that was logged must be closed.
    down = around.down and (local.flagged_down or local.status is not Status.HELD)
    if not around.usable and not around.unusable:
        down = local.flagged_down
    unknown = job.remote_id is not None and (around.silent or (local.flagged_unknown and not around.answering))
    return down, unknown


def _flags_differ(job: Job, around: Circumstances) -> bool:
    local = job.local
    if not (around.down or around.silent or local.flagged_down or local.flagged_unknown):
        return False
    if local.status is Status.REMOVED and not local.grid_job_id:
        return False
    return local.status is not Status.COMPLETED and wanted_flags(job, around) != (
        local.flagged_down,
        local.flagged_unknown,
    )


def _removal(job: Job, around: Circumstances) -> Step | None:
    if job.remote_id is not None:
        return Step.REMOVE if around.usable else None
    # The schedd drops a removed job by itself unless one of these two holds it back.
    return Step.DROP if job.local.grid_job_id or job.local.managed == EXTERNAL else None


def _carrying_out_intent(job: Job, around: Circumstances) -> Step | None:
    intent = job.local.intent
    assert intent is not None
    if job.remote_id is None or intent.kind == "lost":
        return Step.LEAVE_BEHIND
    if intent.kind == "stop":
        step = Step.STOP if around.proves_absence or intent.is_final else Step.KILL
        return step if around.usable else Step.LEAVE_BEHIND if around.unusable and intent.force else None
    cannot_run_twice = intent.kind == "rerun" or intent.killed
    if around.usable:
        return Step.RERUN if cannot_run_twice else Step.DETACH
    return Step.LEAVE_BEHIND if around.unusable and (intent.force or cannot_run_twice) else None


def _mirroring(local: LocalJob, ad: RemoteAd, around: Circumstances) -> Step | None:
    if local.status is Status.HELD:
        if not around.holds:
            return None
        if ad.status in ACTIVE:
            is_meant = local.hold_code in HOLDS_THAT_STOP or local.grid_status is Status.HELD
            return Step.HOLD_REMOTE if is_meant else None
        # Fetching the output tells the log that the job ran, and goes by GridJobStatus to do so once.
        return Step.MIRROR if local.grid_status is not ad.status and ad.status is not Status.COMPLETED else None
    if ad.status is Status.COMPLETED:
        return Step.FINISH if ad.output_ready else Step.LOOK
    if ad.status is Status.HELD:
        return Step.RELEASE_REMOTE if local.released_from_sites_hold or ad.hold == OUR_HOLD else Step.MIRROR
    if ad.status is local.status is Status.IDLE and local.grid_status is None:
        return Step.ARRIVE
    if local.grid_status is not ad.status or local.status is not mirrored_status(local.status, ad.status):
        return Step.MIRROR
    is_adopted = local.hold_count is not None and local.holds_before is None
    if (
        is_adopted
        or local.has_stale_hold_reason
        or (ad.site_status, ad.user) != (local.grid_site_status, local.site_user)
    ):
        return Step.ARRIVE
    if around.proxy_expiry and ad.status is not Status.REMOVED and proxy_is_due(local, around.proxy_expiry, around.now):
        return Step.REFRESH_PROXY
    return None


def proxy_is_due(local: LocalJob, source_expiry: float, now: float) -> bool:
    """The file was renewed, or a copy with a shorter life than the file is running out."""
    sent = local.delegated_expiry or 0
    if source_expiry > (local.delegated_source_expiry or sent):
        return True
    # A job adopted from the stock gridmanager has no due time.
    return sent < source_expiry - 60 and now >= (local.delegation_due or sent - 3600)
