"""Periodic and exit policy, the job's and the system's, with HTCondor's order, codes and reasons.

The schedd applies none of it to a job that is `External`. `on_exit_remove` also carries `max_retries`, `retry_until`
and `success_exit_code`.
"""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from gridmanager.access_point.job_ads import attempt_of
from gridmanager.access_point.requests import ApplyPolicy
from gridmanager.access_point.screening import Screen
from gridmanager.bindings.ads import (
    UNDEFINED,
    Ad,
    job_id,
    number,
    parse_ad,
    parsed,
    parsed_as_configured,
    put,
    source,
    text,
    value,
)
from gridmanager.bindings.expressions import among, in_plain_ascii, literal, status_in
from gridmanager.bindings.queue import Queue
from gridmanager.core import attributes
from gridmanager.core.edit_rules import EditRules
from gridmanager.core.events import Field
from gridmanager.core.failures import shortened
from gridmanager.core.jobs import ACTIVE, EXTERNAL, Status
from gridmanager.core.plans.facts import Hold, Judgement, Ruling
from gridmanager.core.policy import SystemPolicy, SystemRule

JOB_POLICY = 3  # Hold codes.
SYSTEM_POLICY = 26
TURNS = 10  # Passes, within which every running job with a policy is looked at closely.
_SCRATCH = "GridManagerScratch"  # Never written to a queue.


class _Limit(NamedTuple):
    attribute: str
    exceeded: str
    words: str
    code: int


_LIMITS = (
    _Limit("AllowedJobDuration", "{now} - ShadowBday >= AllowedJobDuration", "job", 46),
    _Limit(
        "AllowedExecuteDuration",
        "JobCurrentStartExecutingDate >= ShadowBday && {now} - JobCurrentStartExecutingDate > AllowedExecuteDuration",
        "execute",
        47,
    ),
)


def system_policy(settings: Any) -> SystemPolicy:
    """`settings` are the running schedd's."""

    spellings = {name.upper(): name for name in settings}
    local_name = settings.get("LOCALNAME", "SCHEDD").upper()

    def setting(name: str) -> str | None:
        """The schedd lists each name only as its configuration spells it."""
        forms = (spellings.get(f"{prefix}{name}".upper()) for prefix in ("", f"{local_name}.", "SCHEDD."))
        return next((found for form in forms if form and (found := settings.get(form))), None)

    def for_grid_jobs(name: str) -> str | None:
        return setting(f"GRIDMANAGER.{name}") or setting(name)

    def rules(macro: str) -> Iterator[SystemRule]:
        tags = (for_grid_jobs(f"{macro}_NAMES") or "").replace(",", " ").split()
        for name in (*(f"{macro}_{tag}" for tag in tags), macro):
            # One that doesn't parse is ignored, as by the schedd.
            if (expression := for_grid_jobs(name)) and parsed_as_configured(expression) is not UNDEFINED:
                yield SystemRule(macro, expression, for_grid_jobs(f"{name}_REASON"), for_grid_jobs(f"{name}_SUBCODE"))

    interval = _evaluated(parse_ad("[]"), for_grid_jobs("PERIODIC_EXPR_INTERVAL"), number)
    holds, removals = list(rules("SYSTEM_PERIODIC_HOLD")), list(rules("SYSTEM_PERIODIC_REMOVE"))
    return SystemPolicy(holds, removals, 60 if interval is None else interval, _edit_rules(setting))


def _edit_rules(setting: Callable[[str], str | None]) -> EditRules:
    def words(*names: str) -> str:
        return " ".join(setting(name) or "" for name in names).replace(",", " ")

    def attributes_in(*kinds: str) -> frozenset[str]:
        names = (f"{prefix}{kind}_JOB_ATTRS" for kind in kinds for prefix in ("", "SYSTEM_"))
        return frozenset(words(*names).lower().split())

    all_trusted = _evaluated(parse_ad("[]"), setting("QUEUE_ALL_USERS_TRUSTED")) is True
    protected = frozenset() if all_trusted else attributes_in("PROTECTED")
    return EditRules(protected, attributes_in("IMMUTABLE", "SECURE"), frozenset(words("QUEUE_SUPER_USERS").split()))


def _evaluated(ad: Ad, expression: str | None, read: Any = value) -> Any:
    ad[_SCRATCH] = parsed(expression or "undefined")
    return read(ad, _SCRATCH)


def _truth(found: Field) -> bool | None:
    return None if found is None or isinstance(found, str) else abs(found) >= 1


def _spelling(ad: Ad, name: str) -> str | None:
    return next((each for spelled, each in source(ad).items() if spelled.lower() == name.lower()), None)


def _own(ad: Ad, name: str) -> Hold | None:
    if not _truth(value(ad, name)):
        return None
    usual = f"The job attribute {name} expression '{_spelling(ad, name)}' evaluated to TRUE"
    return Hold(shortened(text(ad, f"{name}Reason") or usual), JOB_POLICY, number(ad, f"{name}SubCode") or 0)


def _system(ad: Ad, rules: list[SystemRule]) -> Hold | None:
    """HTCondor reads a rule in the old syntax, and its reason and subcode in the new one."""
    for rule in rules:
        ad[_SCRATCH] = parsed_as_configured(rule.expression)
        if _truth(value(ad, _SCRATCH)):
            printed = source(ad)[_SCRATCH][1:-1]  # It was parsed in brackets.
            usual = f"The system macro {rule.macro} expression '{printed}' evaluated to TRUE"
            reason, subcode = _evaluated(ad, rule.reason, text), _evaluated(ad, rule.subcode, number)
            return Hold(shortened(reason or usual), SYSTEM_POLICY, subcode or 0)
    return None


def _over_its_time(ad: Ad, now: float) -> Hold | None:
    for limit in _LIMITS:
        exceeded = limit.exceeded.format(now=int(now))
        if (seconds := number(ad, limit.attribute)) is not None and _evaluated(ad, exceeded) is True:
            days, rest = divmod(seconds, 86400)
            clock = f"{days}+{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}".lstrip("0+").removeprefix(":")
            return Hold(f"The job exceeded allowed {limit.words} duration of {clock}", limit.code)
    return None


def periodic(ad: Ad, system: SystemPolicy, now: float) -> Ruling | None:
    """For a job that is neither held nor over. It changes the ad: the current run is added to its wall time."""
    if number(ad, "JobStatus") == Status.RUNNING and (began := number(ad, "ShadowBday")):
        if hold := _over_its_time(ad, now):
            return _ruling(ad, "hold", hold)
        ad["RemoteWallClockTime"] = float((number(ad, "RemoteWallClockTime") or 0) + int(now) - began)
    return _by_periodic_rules(ad, system, now)


def _ruling(ad: Ad, action: Literal["hold", "remove"], why: Hold) -> Ruling:
    return Ruling(action, why, number(ad, "EnteredCurrentStatus") or 0, number(ad, "JobStatus"))


def _by_periodic_rules(ad: Ad, system: SystemPolicy, now: float) -> Ruling | None:
    if (deadline := number(ad, "TimerRemove")) is not None and 0 <= deadline < now:
        reason = f"The job attribute TimerRemove expression '{_spelling(ad, 'TimerRemove')}' evaluated to TRUE"
        return _ruling(ad, "remove", Hold(shortened(reason)))
    if hold := _own(ad, "PeriodicHold") or _system(ad, system.holds):
        return _ruling(ad, "hold", hold)
    removal = _own(ad, "PeriodicRemove") or _system(ad, system.removals)
    return _ruling(ad, "remove", removal) if removal else None


def rulings(queue: Queue, request: ApplyPolicy) -> dict[str, Ruling | str]:
    """One walk of the queue, unless hundreds of jobs need a close look."""
    wanted, names = candidates(request.policy, request.number % TURNS)
    owned = f"Managed =?= {literal(EXTERNAL)} && {status_in(*sorted(ACTIVE))}"
    constraint = f"{owned} && {wanted} && ({request.constraint})"
    found: dict[str, Ruling | str] = {}
    screen = Screen(queue, request.set_aside)
    for ad in screen.query(constraint if request.only is None else f"{among(request.only)} && {constraint}", names):
        if ruling := screen.evaluate(ad, partial(_rule_on, ad, request.policy)):
            found[job_id(ad)] = ruling
    return found | screen.refused


def _rule_on(ad: Ad, system: SystemPolicy, _printed: str) -> Ruling | None:
    return periodic(ad, system, time.time())


def candidates(system: SystemPolicy, turn: int) -> tuple[str, list[str]]:
    """A constraint for the jobs that `periodic` may rule on, and the attributes that it needs of them.

    The schedd evaluates the policy itself, but can't add the current run to the wall time. So running jobs whose
    policy names that time are all fetched. Others might reach it through an attribute, and a share of them is.
    """
    rules = [*system.holds, *system.removals]
    fires = [
        "PeriodicHold",
        "PeriodicRemove",
        "TimerRemove >= 0 && TimerRemove < time()",
        *(f"JobStatus == 2 && {limit.exceeded.format(now='time()')}" for limit in _LIMITS),
        *(_embeddable(rule.expression) for rule in rules),
    ]
    own = "strcat(unparse(PeriodicHold), unparse(PeriodicRemove))"
    has_policy = "true" if rules else f'!regexp("^(false)*$", {own})'
    timed = f'regexp("RemoteWallClockTime", {own}, "i") || (ClusterId + ProcId) % {TURNS} == {turn} && {has_policy}'
    if any("remotewallclocktime" in rule.expression.lower() for rule in rules):
        timed = "true"
    tests = [f"({each}) && true" for each in fires] + [f"JobStatus == 2 && ShadowBday > 0 && ({timed})"]
    # The schedd adds to a reply whatever the attributes in it refer to.
    words = " ".join([*fires, *(f"{rule.expression} {rule.reason or ''} {rule.subcode or ''}" for rule in rules)])
    names = [
        *("ClusterId", "ProcId", "Owner", "EnteredCurrentStatus", "RemoteWallClockTime"),
        *(f"{name}{part}" for name in ("PeriodicHold", "PeriodicRemove") for part in ("Reason", "SubCode")),
        *re.findall(r"[A-Za-z_]\w*", words, re.ASCII),
    ]
    return "(" + " || ".join(f"(({each}) =?= true)" for each in tests) + ")", list(dict.fromkeys(names))


def _embeddable(expression: str) -> str:
    """The expression with no comment, which would swallow the rest of a constraint."""
    ad = parse_ad("[]")
    ad[_SCRATCH] = parsed_as_configured(expression)
    printed = source(ad)[_SCRATCH]
    if printed.isascii() and printed.isprintable() and '\\"' not in printed:
        return printed
    return in_plain_ascii(expression)


def at_exit(ad: Ad, usage: dict[str, Field], system: SystemPolicy) -> Judgement:
    """Judges an attempt by its final usage, to which it adds an exit code if the site gave none.

    Periodic policy has a last look first, and sees a running job even if no poll did. A removal then completes the job.
    """
    if usage.get("ExitCode") is None and usage.get("ExitSignal") is None:
        usage.update(ExitBySignal=False, ExitCode=0)
    for name, each in usage.items():
        put(ad, name, each)
    attempt = _attempt(ad)
    ad["NumJobCompletions"] = attempt
    # We may hear of the end long after it, so the run is measured by its own dates.
    now = time.time()
    ended = number(ad, "CompletionDate") or int(now)
    ad["ShadowBday"] = began = number(ad, "JobCurrentStartDate") or ended
    if number(ad, "JobStatus") != Status.RUNNING:
        ad["JobStatus"], ad["EnteredCurrentStatus"] = int(Status.RUNNING), began
    counts = attempt > 1 or "JobMaxRetries" in ad
    if hold := _over_its_time(ad, ended):
        return Judgement(attempt, counts, hold)
    if ruling := _by_periodic_rules(ad, system, now):
        return Judgement(attempt, counts, ruling.why if ruling.action == "hold" else None)
    hold = _own(ad, "OnExitHold")
    return Judgement(attempt, counts, hold, again=hold is None and _truth(value(ad, "OnExitRemove")) is False)


def after_failure(ad: Ad, reason: str) -> Judgement:
    """Exit policy has nothing to judge when the site gives no exit status."""
    return Judgement(_attempt(ad), hold=Hold(reason))


def _attempt(ad: Ad) -> int:
    counted = number(ad, "NumJobCompletions") or 0
    return attempt_of(value(ad, attributes.ATTEMPT), counted) or counted + 1
