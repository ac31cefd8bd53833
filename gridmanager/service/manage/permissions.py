"""Keeps an owner from borrowing the writer's rights by a move, or by writing `GridManagerIntent` with condor_qedit.

Each intent that we store on a job is noted in our own database too. One that isn't there may be the owner's own, and is
carried out only if the owner could have made its changes without us.
"""

from collections.abc import Awaitable, Callable, Mapping

import msgspec

from gridmanager.core import attributes
from gridmanager.core.edit_rules import EditRules
from gridmanager.core.failures import Failure
from gridmanager.core.jobs import Intent
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans import intents
from gridmanager.core.plans.changes import Plan, Set, written_by
from gridmanager.core.plans.facts import Case, Result
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import TrackedJob

_FACT = "intent"
# These carry a job's intent out, or store it again and so make it ours.
_CHECKED = (Step.DETACH, Step.KILL, Step.STOP, Step.RERUN, Step.LEAVE_BEHIND, Step.GIVE_UP)


class Permissions:
    """`read_rules` asks the schedd, since nobody tells us of a condor_reconfig."""

    def __init__(self, runtime: Runtime, read_rules: Callable[[], Awaitable[EditRules | Failure]]) -> None:
        self._clock, self._store, self.read_rules = runtime.clock, runtime.store, read_rules

    async def obstacles(self, step: Step, cases: Mapping[TrackedJob, Case]) -> dict[TrackedJob, str] | Failure:
        """Why each of the jobs that must not take this step must not."""
        if step is not Step.REQUEST_MOVE:
            cases = {job: case for job, case in cases.items() if step in _CHECKED and self._needs_rules(case)}
        if not cases:
            return {}
        if isinstance(rules := await self.read_rules(), Failure):
            return rules
        return {job: obstacle for job, case in cases.items() if (obstacle := self._obstacle(rules, step, case))}

    def _needs_rules(self, case: Case) -> bool:
        return case.local.intent is not None and (case.local.intent.to is not None or not self._is_ours(case))

    def _is_ours(self, case: Case) -> bool:
        intent = case.local.intent
        return intent is not None and self._store.facts(_FACT).get(case.local.global_id) == _decision(intent)

    def _obstacle(self, rules: EditRules, step: Step, case: Case) -> str | None:
        if step is Step.REQUEST_MOVE:
            return rules.obstacle_to_moving(case.local, case.by_operator)
        changes = intents.leave_behind(case, Result(), self._clock.wall()).changes
        return rules.obstacle(case.local, (name for each in changes for name in written_by(each)), self._is_ours(case))

    async def before_writing(self, plans: Mapping[TrackedJob, Plan]) -> None:
        intents = {job: text for job, plan in plans.items() for text in _intents(plan) if text}
        for job, text in intents.items():
            self._store.set_fact(_FACT, job.local.global_id, _decision(msgspec.json.decode(text, type=Intent)))
        if intents:
            await self._store.flush()

    def after_writing(self, plans: Mapping[TrackedJob, Plan]) -> None:
        for job, plan in plans.items():
            if _intents(plan)[-1:] == [""]:
                self._store.drop_fact(_FACT, job.local.global_id)


def _intents(plan: Plan) -> list[str]:
    """Those that it stores, in order. An empty one clears the last."""
    sets = (change.values for change in plan.changes if isinstance(change, Set))
    return [str(values[attributes.INTENT] or "") for values in sets if attributes.INTENT in values]


def _decision(intent: Intent) -> str:
    """Less how far it has got, since a crash can come between our note of that and the job's."""
    return msgspec.json.encode([intent.kind, intent.hold, intent.to]).decode()
