"""Each step as its stages: perhaps a call to the site, then the rule that turns its result into a plan."""

from collections.abc import Callable
from typing import NamedTuple

from gridmanager.core.jobs import ENDED
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans import absence, ending, holding, intents, mirroring, stopping, submitting
from gridmanager.core.plans.changes import Plan
from gridmanager.core.plans.facts import Action, Case, Result


def _go_on(case: Case, result: Result, now: float) -> Plan:
    return Plan()


def _look_again(case: Case, result: Result, now: float) -> Plan:
    """The user may have thought better of it since the queue was last read."""
    return Plan(read=True)


class Stage(NamedTuple):
    action: Action | None
    rule: Callable[[Case, Result, float], Plan] = _go_on

    def is_for(self, case: Case) -> bool:
        """The copy of a job that was removed while it was being made never starts, nor one that a hold ends."""
        return self.action is not Action.START or not (case.local.status in ENDED or case.local.hold_ends_its_copy)

    def plan(self, case: Case, result: Result, now: float) -> Plan:
        if result.trouble:
            return Plan(trouble=result.trouble)
        return holding.held_for_trouble(case, result.unfit) if result.unfit else self.rule(case, result, now)


STAGES: dict[Step, tuple[Stage, ...]] = {
    Step.ADOPT: (Stage(None, holding.adopt),),
    Step.HAND_BACK: (Stage(None, holding.log_status), Stage(None, holding.hand_back)),
    Step.ENFORCE: (Stage(None, holding.enforce),),
    Step.HOLD: (Stage(None, holding.hold),),
    Step.HOLD_REMOTE: (Stage(None, _look_again), Stage(Action.HOLD)),
    Step.RELEASE_REMOTE: (Stage(None, _look_again), Stage(Action.RELEASE, holding.released)),
    Step.DECIDE_STOP: (Stage(None, stopping.decide),),
    Step.KILL: (Stage(Action.KILL, stopping.killed),),
    Step.STOP: (Stage(Action.CANCEL, stopping.stopped),),
    Step.SUBMIT: (
        Stage(None, _look_again),
        Stage(Action.PREPARE),
        Stage(Action.CREATE, submitting.record),
        Stage(Action.START, submitting.started),
    ),
    Step.RESTAGE: (Stage(Action.CANCEL_UNSTARTED, intents.restage), Stage(Action.PURGE)),
    Step.FLAG: (Stage(None, mirroring.flag),),
    Step.ARRIVE: (Stage(None, mirroring.arrived),),
    Step.MIRROR: (
        Stage(None, mirroring.read_counts),
        Stage(Action.INSPECT, mirroring.mirror),
    ),
    Step.COPY_USAGE: (Stage(Action.INSPECT, mirroring.mirror),),
    Step.REFRESH_PROXY: (Stage(None, _look_again), Stage(Action.REFRESH_CREDENTIAL, mirroring.refreshed)),
    Step.FINISH: (Stage(None, _look_again), Stage(Action.FETCH_OUTPUT, ending.fetched)),
    Step.LOG: (Stage(None, holding.log_status),),
    Step.CONCLUDE: (Stage(None, holding.log_status), Stage(Action.PURGE, ending.let_go)),
    Step.REMOVE: (Stage(Action.CANCEL, ending.removed_at_site), Stage(None, ending.let_go)),
    Step.DROP: (Stage(None, holding.log_status), Stage(None, ending.let_go)),
    Step.LOSE: (Stage(None, intents.lose),),
    Step.HOLD_DENIED: (Stage(None, absence.hold),),
    Step.RESUME: (Stage(None, absence.resume),),
    Step.GIVE_UP: (Stage(None, _look_again), Stage(Action.INSPECT, absence.give_up)),
    Step.REFUSE_INTENT: (Stage(None, intents.refuse),),
    Step.REQUEST_MOVE: (Stage(None, intents.request_move),),
    Step.FOLLOW_EDIT: (Stage(None, intents.follow_edit),),
    Step.DETACH: (Stage(Action.WITHDRAW, intents.withdrawn),),
    Step.RERUN: (Stage(Action.PURGE, intents.leave_behind),),
    Step.LEAVE_BEHIND: (Stage(None, intents.leave_behind),),
}
LOCAL_STEPS = frozenset(step for step, stages in STAGES.items() if not any(stage.action for stage in stages))
# These calls are given the job's whole ad, if the stage before them reads it.
NEED_ADS = frozenset({Action.PREPARE, Action.INSPECT, Action.FETCH_OUTPUT, Action.REFRESH_CREDENTIAL})
