"""A job that its site denies having, where that is no proof: the site's file system may only be away.

The job is held and keeps its id. It carries on if the copy returns, and runs again only if a person releases it.
"""

import msgspec

from gridmanager.core import attributes
from gridmanager.core.jobs import CLAIM, DISAPPEARED, FOUND_AGAIN, Intent
from gridmanager.core.plans import holding, intents
from gridmanager.core.plans.changes import Change, Guard, Plan, Release, Set, SetIf, announce
from gridmanager.core.plans.facts import Case, Hold, Result

REASON = (
    f"{DISAPPEARED}: the site denies having it, as it also does while its file system is away. The job carries on by"
    " itself if the site finds it again. If you release it before that, it is submitted afresh and may run twice."
)


def hold(case: Case, result: Result, now: float) -> Plan:
    """The flag follows the reasons, which clear any earlier release, so that only a release from this hold counts."""
    local, why = case.local, Hold(REASON)
    return holding.commit(local, why, [*holding.reasons(local, why), Set({attributes.DENIED: True})])


def resume(case: Case, result: Result, now: float) -> Plan:
    if case.local.held_as_missing:
        # It is ours again first. A release makes it idle, and the schedd's policy must not see a running job so.
        changes: list[Change] = [SetIf("Managed", CLAIM, Guard.HELD), Release()]
        return Plan(changes, announcements=announce("job_released", f"{FOUND_AGAIN}, so it is released."))
    return Plan([Set({attributes.DENIED: None}, durable=True)])


def give_up(case: Case, result: Result, now: float) -> Plan:
    """The site has just been asked once more. A move that was under way goes ahead."""
    if result.copy:
        return Plan()
    intent = msgspec.structs.replace(case.local.intent or Intent("lost"), force=True)
    risk = "The job was released while its site denies having it. It is submitted afresh, and may run twice."
    return Plan([intents.intend(intent)], announcements=announce("job_released", risk))
