"""`why`: where a job is, what it waits for, and what to do, in a few sentences."""

import os
from collections.abc import Mapping

from gridmanager.core import failover
from gridmanager.core.credentials import another_user
from gridmanager.core.events import Field
from gridmanager.core.failures import Cause
from gridmanager.core.health import Health
from gridmanager.core.ids import MalformedError
from gridmanager.core.jobs import DISAPPEARED, ENDED, OUR_HOLD, STARTED, Ending, Status, name_of
from gridmanager.core.releases import WITHOUT_BINDING
from gridmanager.core.site.credentials import outage_of
from gridmanager.core.text import iso, plural, span
from gridmanager.core.tracking import State
from gridmanager.drivers import grid_type_of, parse_resource
from gridmanager.service.api.views import Json, Views, ago
from gridmanager.service.clock import Clock
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.quality import limits
from gridmanager.service.quality.sentences import about_site, advice_while_drained
from gridmanager.service.state.current import LocalState, Mode
from gridmanager.service.state.fleet import NOWHERE, TrackedJob
from gridmanager.service.state.registry import alternatives_problem

HELD_BY_A_PERSON = 1  # The hold code of condor_hold.
_UNTRUSTED = (
    "Check that the job names the site as its certificate does. Tell the site about its certificate. If that is sound,"
    " add its issuer to this host's {}. The job's own credential is not the cause, and the job waits."
)


class Explainer:
    def __init__(self, clock: Clock, views: Views, local_state: LocalState, mode: Mode, relocation: Relocation) -> None:
        self._clock, self._views, self._local_state = clock, views, local_state
        self._mode, self._relocation = mode, relocation

    def explain(self, job: TrackedJob) -> Json:
        now = self._clock.wall()
        set_aside = self._views.set_aside(job)
        sentences = [*self._here(job, now), *([f"It is {set_aside}"] if set_aside else self._there(job, now))]
        if job.resource.site.name is not NOWHERE:
            sentences += [_site(job, now), *about_site(job, now), _credential(job, now)]
        candidates = _candidates(self._relocation, job) if job.local.alternatives else []
        if problem := alternatives_problem(job.local):
            sentences.append(f"{problem}.")
        sentences = [_sentence(each) for each in sentences]
        advice = self._advice(job, now)
        return {**self._views.job_rows([job])[0], "sentences": sentences, "candidates": candidates, "advice": advice}

    def _here(self, job: TrackedJob, now: float) -> list[str]:
        local = job.local
        since = f" (for {span(now - local.entered)})" if local.entered else ""
        sentences = [f"Job {local.id} of {local.owner} is {name_of(local.status)} in the local queue{since}."]
        if self._local_state.health is not Health.UP:
            sentences.append(
                f"That is as of {ago(self._local_state.since, now)}: the local schedd is {self._local_state.health}."
            )
        if local.status is Status.COMPLETED:
            sentences.append(f"Its result: {Ending(local.id, None, local.status, local.exit_code, local.exit_signal)}")
        if local.status is Status.HELD and local.hold_reason and not local.held_as_missing:
            sentences.append(f"Its hold reason: {local.hold_reason}")
        return sentences

    def _there(self, job: TrackedJob, now: float) -> list[str]:
        state, schedd = job.current_state, job.resource.site.name.schedd
        reason, remote = self._views.reason(job, state), job.site_status
        seen = f"as of {ago(job.last_seen, now)}" if job.last_seen else "as the local job records it"
        if job.resource.site.name is NOWHERE:
            return [f"It can't be served: {reason}."]
        if state is State.MISSING:
            return self._missing(job)
        if state is State.FINISHED:
            return [f"It is over, and {schedd} no longer has it."]
        if state is State.UNSUBMITTED:
            tried = job.local.system_holds or job.local.not_before
            sentences = [f"It has no copy at {schedd} now." if tried else f"It has not been submitted to {schedd}."]
            if reason and reason.startswith("its site is throttled"):
                sentences.append("It waits, and is not held, while trial jobs show whether the site has recovered.")
            if job.local.not_before > now:
                sentences.append(f"Its last attempt failed, and the next is due in {span(job.local.not_before - now)}.")
        elif state is State.UNKNOWN:
            cause = (
                "" if reason == job.resource.reason else f": {reason}"
            )  # The sentences on its resource give that one.
            sentences = [f"It was sent to {schedd} as {job.remote_id}, but there is no fresh answer{cause}"]
            sentences += [f"It was {remote} there, {seen}."] if remote else []
        else:
            sentences = [f"At {schedd} it is job {job.remote_id}, and {remote or 'of no readable status'}, {seen}."]
            held = job.ad.hold_reason if job.ad and job.ad.hold != OUR_HOLD else None
            if held and not _in_hold_reason(job, held):
                sentences.append(f"The site's hold reason: {held}")
        if state is State.FOUND and job.resource.user and (other := another_user(job.site_user, job.resource.user)):
            sentences.append(f"Another credential finds it, but nothing can be done with it: {other}")
        if job.hold_ends_its_copy:
            sentences.append("Its site can't hold a job, so a hold stops its copy. Only then can it start afresh.")
        elif job.remote_id and job.local.status is Status.HELD and not job.resource.site.kind.holds:
            sentences.append("It was first held for a trouble, so its copy is kept. A release follows that.")
        if job.local.intent and job.local.intent.to:
            sentences.append(f"It is moving to {job.local.intent.to}, once its copy at {schedd} is known to be gone.")
        if trouble := job.attempts.trouble:
            told = trouble in (job.resource.reason or "") or _in_hold_reason(job, trouble)
            cause = "" if told else f": {trouble}"
            sentences.append(
                f"The step '{job.attempts.failed_step}' has failed {plural(job.attempts.failures, 'time')}{cause}"
            )
        return sentences

    def _missing(self, job: TrackedJob) -> list[str]:
        local, copy = job.local, f" as {job.remote_id}" if job.remote_id else ""
        if job.remote_id and not job.resource.site.kind.proves_absence:
            return [
                f"It is missing: it was sent to {job.resource.site.name.schedd}{copy}, which denies having it.",
                "That is no proof, since the site says the same while its file system is away. We go on asking.",
            ]
        missing_reason = self._views.missing_reason(job)
        if not missing_reason and local.held_as_missing:
            missing_reason = (local.hold_reason or "").removeprefix(DISAPPEARED).lstrip(":;. ")
        lost = f"It is missing: it was sent to {job.resource.site.name.schedd}{copy}, which no longer has it."
        return (
            [lost, f"{missing_reason[0].upper()}{missing_reason[1:]}".replace("Its history", "The site's history", 1)]
            if missing_reason
            else [lost]
        )

    def _advice(self, job: TrackedJob, now: float) -> str:
        local, resource, state = job.local, job.resource, job.current_state
        manager = "this service" if self._mode.managing else "condor_gridmanager"
        if self._views.set_aside(job):
            force = ", then `condor_rm -forcex`" if local.unread else ""
            return (
                f"Mend that, with `condor_qedit {local.id}` if it is an attribute. It is tried again after an edit,"
                f" and from time to time. Meanwhile any copy carries on. To give it up, `condor_rm {local.id}`{force}."
            )
        if state is State.INVALID:
            return f"Correct the attribute with `condor_qedit {local.id}`, or remove the job."
        if self._local_state.health is not Health.UP:
            return "Bring the local schedd back; `gridmanager check` says what is wrong. Jobs at their sites carry on."
        if self._mode.managing and self._mode.conflict:
            return f"No job is being acted on: {self._mode.conflict}"
        if state is State.MISSING and self._mode.managing and job.remote_id and not resource.site.kind.proves_absence:
            first = ", which takes a first release" if local.status is Status.HELD else ""
            once = "" if local.held_as_missing else f"Once it is held as missing{first}, "
            is_stopping = local.intent and local.intent.kind == "stop"
            then = "the hold will stop its copy if that" if is_stopping else "the job carries on if its copy"
            return (
                f"Wait, or ask the site: {then} returns. {once}`condor_release {local.id}`"
                f" submits it afresh, and it may then run twice; `condor_rm {local.id}` gives it up."
            )
        if state is State.MISSING:
            once = "" if local.status is Status.HELD else f"Once {manager} has held it, "
            if self._mode.managing and job.remote_id and local.status is Status.HELD and not local.held_as_missing:
                once = "Once it is held as missing, which for a job that has run takes a release, "
            return f"{once}`condor_release {local.id}` submits it afresh; `condor_rm {local.id}` gives it up."
        ending = Ending(local.id, None, local.status, local.exit_code, local.exit_signal)
        if advice := _after_failing(ending, local.grid_resource, local.stderr):
            return advice
        if state is State.FINISHED:
            return "Nothing: it will leave the local queue by itself."
        if resource.site.name is NOWHERE:
            return "Raise limits.sites, or remove this owner's jobs for sites that are not needed."
        if resource.health is Health.DENIED and resource.inspection and not resource.inspection.fingerprint:
            return "Mend what keeps this host from reading the credential, such as a mount. The site is not at fault."
        if resource.health is Health.DENIED and WITHOUT_BINDING in (resource.reason or ""):
            return f"Upgrade HTCondor, or add `{WITHOUT_BINDING}` to its configuration and reload this service."
        if resource.health is Health.DENIED and resource.site.kind.if_denied:
            return resource.site.kind.if_denied
        if resource.health is Health.DENIED and not resource.identity.credential:
            return "Submit it with a token or a proxy, or ask the site to accept the methods that this host offers."
        if resource.health is Health.DENIED:
            return "Renew the credential in place, or ask the site to authorize it. It is picked up without a restart."
        if resource.health is Health.DOWN:
            return self._advice_while_down(job, now)
        if resource.user and another_user(job.site_user, resource.user):
            return f"Put a credential of {job.site_user} back in its place. It is picked up without a restart."
        if local.status in ENDED:
            return f"Nothing: {manager} is clearing it from the site."
        if local.status is Status.HELD:
            return _advice_while_held(job)
        if state is State.UNSUBMITTED:
            if self._mode.managing and (advice := advice_while_drained(job)):
                return advice
            if self._mode.managing and (obstacle := limits.obstacle(resource, job.group)):
                return f"Wait, or send it elsewhere with `gridmanager move`: its site is {obstacle}."
            return f"Wait for {manager} to submit it."
        if job.remote_status is Status.IDLE:
            return "Wait: it is in the site's queue. If that takes too long, ask the site why it doesn't start."
        if job.remote_status is Status.COMPLETED:
            return f"Wait for {manager} to fetch its output."
        if job.remote_status is Status.HELD:
            return f"Wait for {manager} to carry the hold or the release across."
        return "Nothing: it is running." if job.remote_status in STARTED else "Wait for the next poll."

    def _advice_while_down(self, job: TrackedJob, now: float) -> str:
        local, outage = job.local, outage_of(job.resource.credential, job.resource.site.health)
        if outage and outage.cause is Cause.UNTRUSTED:
            kind = job.resource.site.kind
            return kind.if_untrusted or _UNTRUSTED.format(kind.authorities)
        if not self._mode.managing:
            return "Wait, or tell the site. It is pinged, and polled as soon as it is back."
        if local.status in ENDED:
            return f"Wait for the site, or let the job go now with `gridmanager abandon {local.id}`."
        if local.status is Status.HELD:
            return f"{_advice_while_held(job)} The site learns of that when it is back."
        move = f"`gridmanager move {local.id} --to GRIDRESOURCE"
        if job.remote_id is None:
            return f"Wait for the site, or {move}`."
        lease = ""
        if local.alternatives and local.lease_expiry:
            lease = f" It moves by itself after its lease ends, in {span(local.lease_expiry - now)}."
        return f"It might be running there. Wait for the site, or {move} --force` and risk it running twice.{lease}"


def explain_departed(ending: Ending, recorded: Mapping[str, Field]) -> Json:
    """`recorded` is the last that our own history says of the job in each field."""
    resource = ending.resource or recorded.get("resource")
    kind = grid_type_of(str(resource or ""))
    return {
        "id": ending.id,
        "owner": ending.owner or recorded.get("owner"),
        "resource": resource,
        "grid_type": kind.name if kind else None,
        "remote_id": recorded.get("remote_id"),
        **dict.fromkeys(("remote_status", "last_seen", "group", "site_status")),
        "local_status": name_of(ending.status),
        "state": State.FINISHED,
        "reason": str(ending),
        "sentences": [_sentence(f"Job {ending.id} has left the queue: {ending}")],
        "candidates": [],
        "advice": _after_failing(ending, ending.resource, ending.stderr)
        or f"Nothing. `gridmanager history {ending.id}` shows its life.",
    }


def _after_failing(ending: Ending, resource: str | None, stderr: str | None) -> str | None:
    if ending.status is not Status.COMPLETED or not (ending.exit_code or ending.exit_signal):
        return None
    try:
        where = parse_resource(resource or "").schedd
    except MalformedError:
        where = "its site"
    if stderr and stderr != os.devnull:
        return f"It failed at {where}. See what it said in {stderr}, or with `gridmanager tail {ending.id}`."
    return f"It failed at {where}. To see what it says, submit it with `error = FILE`."


def _advice_while_held(job: TrackedJob) -> str:
    local, release = job.local, f"`condor_release {job.local.id}`"
    by_a_person, keeps_copy = local.hold_code == HELD_BY_A_PERSON, bool(job.remote_id) and job.resource.site.kind.holds
    if keeps_copy and job.names_another_site:
        return f"{release} sends it to {local.grid_resource}, which it now names."
    if _held_by_its_site(job):
        held = _sentence(f"The site held it: {local.hold_reason}")
        own = "" if by_a_person else f" If the job is at fault, mend it, then {release}."
        return f"{held} Take that up with {job.resource.site.name.schedd}, or `condor_rm {local.id}`.{own}"
    if by_a_person:
        return f"Somebody held it. {release} lets it go on." + " An edit does not reach its copy." * keeps_copy
    return f"Mend what the hold reason names, then {release}."


def _held_by_its_site(job: TrackedJob) -> bool:
    """A hold that was carried from here to the site has another reason there."""
    if not (ad := job.ad) or ad.hold in (None, OUR_HOLD):
        return False
    return _in_hold_reason(job, ad.hold_reason) if ad.hold_reason else job.local.grid_status is Status.HELD


def _sentence(text: str) -> str:
    """Reasons from jobs and sites come with and without a full stop."""
    return f"{text.rstrip('. ')}."


def _in_hold_reason(job: TrackedJob, text: str) -> bool:
    return job.local.status is Status.HELD and text in (job.local.hold_reason or "")


def _site(job: TrackedJob, now: float) -> str:
    site = job.resource.site
    if site.health.outage and site.down_since:
        return f"The site has been down for {span(now - site.down_since)}: {site.health.outage.reason}."
    if site.health.poll_failure:
        return f"The site answers pings, but polls fail: {site.health.poll_failure.reason}."
    if site.health.last_poll:
        return f"The site is up; it was last polled {ago(site.health.last_poll, now)}."
    return "The site has not been polled yet."


def _credential(job: TrackedJob, now: float) -> str:
    resource = job.resource
    path, expiry = resource.identity.credential, resource.expiry
    if not resource.site.kind.takes_credentials:
        is_shut_out = resource.health in (Health.DENIED, Health.DOWN) and not resource.site.health.outage
        why = f", who has been shut out for {span(now - resource.since)}: {resource.reason}" * is_shut_out
        return f"The calls are made as {resource.identity.owner}{why}."
    if resource.health is Health.DENIED and path is None:
        return f"It names no token or proxy, and has been denied for {span(now - resource.since)}: {resource.reason}."
    if resource.health is Health.DENIED:
        return f"Its credential has been no good for {span(now - resource.since)}: {resource.reason}."
    if path is None:
        return f"The job names no token or proxy{resource.site.kind.without_credential}."
    if resource.inspection is None:
        return f"Its credential, {path}, has not been checked yet."
    expires = f"expires in {span(expiry - now)} ({iso(expiry)})" if expiry else "does not expire"
    if warning := resource.inspection.warning:
        return f"Of its two credentials, one is good and {expires}, but {warning}."
    return f"Its credential, {path}, is good and {expires}."


def _candidates(relocation: Relocation, job: TrackedJob) -> list[Json]:
    found = [candidate for candidate, _ in relocation.candidates(job, contact=False)]
    chosen, own = failover.best(found), job.resource
    moves = failover.may_move(job.local, own.site.settings.failover.max_moves, len(found) + 1)
    obstacle = limits.obstacle(own, job.group) if job.remote_id is None or own.health is not Health.UP else None
    stay = obstacle and obstacle.partition(":")[0]  # The sentences have given the cause.
    rows = [{"resource": str(own.site.name), "chosen": True, "reason": f"its site now{f', {stay}' if stay else ''}"}]
    for each in found:
        if obstacle := relocation.obstacle(job) or each.obstacle:
            verdict = obstacle
        elif not moves:
            verdict = f"usable, but the job has moved {plural(job.local.moves, 'time')} (failover.max_moves)"
        else:
            verdict = f"{'first choice if the job must move' if each is chosen else 'usable, but ranks lower'}: {each}"
        rows.append({"resource": str(each.site), "chosen": False, "reason": verdict})
    return rows
