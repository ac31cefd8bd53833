"""The driver for a remote schedd: what it does to copies. `site.py` has what it asks about them."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from gridmanager.bindings.ads import Ad, has, remote_ad
from gridmanager.bindings.expressions import Expression, status_in
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.jobs import ACTIVE, AWAITS_INPUT, ENDED, OUR_HOLD, STARTED, RemoteAd, Status
from gridmanager.core.plans.facts import Result
from gridmanager.drivers.condor import clock, copy, delegation, diagnose_stages, output, peek, redirection
from gridmanager.drivers.condor.site import RemoteSchedd
from gridmanager.drivers.condor.submission import Submission
from gridmanager.drivers.condor.usage import is_starting, usage, was_held_in_a_run
from gridmanager.drivers.interface import Effort, Results, Stream, Task

# The site tests these as it acts, so a copy that has just changed is left alone.
_ACTIVE = status_in(*sorted(ACTIVE))
_NOT_OVER = f"!{status_in(*sorted(ENDED))}"
_WAITING = status_in(Status.IDLE, Status.HELD)
_UNSTARTED = f"{status_in(Status.HELD)} && HoldReasonCode =?= {AWAITS_INPUT} && {copy.UNSTAGED}"


class CondorDriver(RemoteSchedd):
    environment = redirection.ENVIRONMENT
    _submission: Submission

    def diagnose(self, stage: str) -> Stage:
        return diagnose_stages.diagnose(self.target, self.queue, stage)

    def tail(self, task: Task, stream: Stream, most: int) -> bytes:
        reason = "the site does not have the job"
        for _, slim, ad in self._whole_copies([task]):
            if slim.status in STARTED and not has(ad, "RoutedToJobId"):
                return peek.peek(self.queue, task.remote_id, stream, most)
            if slim.status in STARTED:
                reason = "the site is a CE, which gives no way to its worker nodes. The file comes when the job ends"
            elif slim.status is Status.COMPLETED:
                reason = "the job has ended there, and its output is still to be fetched"
            else:
                status = Status.IDLE if slim.never_started else slim.status
                reason = f"the job is {status.name.lower() if status else 'in no known state'} there, and not running"
        raise CallError(Failure(Cause.REJECTED, reason))

    def _copies(self, tasks: Collection[Task]) -> list[tuple[Task, RemoteAd]]:
        """Those that the site has now. No call goes to a remote id that wasn't first seen here to be the job's."""
        found = {ad.id: ad for ad in self.look_unproven([task.remote_id for task in tasks]).ads}
        pairs = [(task, ad) for task in tasks if (ad := found.get(task.remote_id))]
        if not all(ad.is_copy_of(task.local.global_id) for task, ad in pairs):
            self.prove_name()
        return [(task, ad) for task, ad in pairs if ad.is_copy_of(task.local.global_id)]

    def _whole_copies(self, tasks: Collection[Task]) -> list[tuple[Task, RemoteAd, Ad]]:
        found = self.queue.fetch([task.remote_id for task in tasks])
        triples = [(task, remote_ad(ad), ad) for task in tasks if (ad := found.get(task.remote_id)) is not None]
        return [(task, slim, ad) for task, slim, ad in triples if slim.is_copy_of(task.local.global_id)]

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        self._submission = Submission(self.queue)
        yield from self._submission.prepare(tasks, spool)
        self.queue.takes_writes()  # So that the handshake takes none of the time for which we have the site's turn.

    def create(self, budget: int, effort: Effort) -> Results:
        return self._submission.create(budget, effort)

    def start(self, tasks: Collection[Task]) -> Results:
        return self._submission.start(tasks)

    def inspect(self, tasks: Collection[Task]) -> Results:
        for task, slim, ad in self._whole_copies(tasks):
            slim.starting = is_starting(ad)
            yield task.local.id, Result(slim, usage(ad), held_in_a_run=was_held_in_a_run(ad))

    def hold(self, tasks: Collection[Task]) -> Results:
        """A run that began while this call waited is left to the next, since its job may have been released."""
        active = [task for task, ad in self._copies(tasks) if ad.status in ACTIVE]
        refused = 0
        for was_idle, where in ((True, status_in(Status.IDLE)), (False, _ACTIVE)):
            some = [task for task in active if bool(task.copy and task.copy.status is Status.IDLE) is was_idle]
            refused += self.queue.act("Hold", _ids(some), "held at the access point", where, OUR_HOLD[1])
        for task, ad in self._copies(tasks):
            yield task.local.id, Result(ad, trouble="the site refused" if refused and ad.status in ACTIVE else None)

    def release(self, tasks: Collection[Task]) -> Results:
        before = {task.local.id: ad for task, ad in self._copies(tasks)}
        held = [task for task in tasks if (ad := before.get(task.local.id)) and ad.status is Status.HELD]
        self.queue.act("Release", _ids(held), "released at the access point")
        for task, ad in self._copies(tasks):
            old = before.get(task.local.id)
            stuck = ad.status is Status.HELD and old and (ad.entered, ad.hold) == (old.entered, old.hold)
            yield task.local.id, Result(ad, trouble="the site did not release it" if stuck else None)

    def cancel(self, tasks: Collection[Task]) -> Results:
        there, used = self._before_removal(tasks)
        left = self.remove(_ids(there), "removed at the access point")
        return ((task.local.id, Result(left.get(task.remote_id), used.get(task.local.id, {}))) for task in there)

    def withdraw(self, tasks: Collection[Task]) -> Results:
        there, used = self._before_removal(tasks)
        for force, where in ((False, _WAITING), (True, _NOT_OVER)):
            some = [task for task in there if bool(task.local.intent and task.local.intent.force) is force]
            left = self.remove(_ids(some), "moved to another site", where)
            for task in some:
                yield task.local.id, Result(left.get(task.remote_id), used.get(task.local.id, {}))

    def _before_removal(self, tasks: Collection[Task]) -> tuple[list[Task], dict[str, dict[str, Field]]]:
        """Those that have a copy, and the usage of runs that a hold stopped, which a site writes after the hold."""
        copies = self._copies(tasks)
        held = self._whole_copies([task for task, ad in copies if ad.status is Status.HELD])
        return [task for task, _ in copies], {task.local.id: usage(ad) for task, _, ad in held if "JobStartDate" in ad}

    def cancel_unstarted(self, tasks: Collection[Task]) -> Results:
        unstarted = [task for task, ad in self._copies(tasks) if ad.never_started]
        self.queue.set(_ids(unstarted), "LeaveJobInQueue", Expression(copy.KEEP))  # condor_gridmanager's would leave.
        self.queue.act("Remove", _ids(unstarted), "its input never arrived", _UNSTARTED)
        found = {task.remote_id: ad for task, ad in self._copies(tasks)}
        found |= {ad.id: ad for ad in self.removed_unstarted({*_ids(tasks)} - found.keys())}
        for task in tasks:
            if (ad := found.get(task.remote_id)) and ad.is_copy_of(task.local.global_id):
                yield task.local.id, Result(ad)

    def fetch_output(self, tasks: Collection[Task], staging_name: str) -> Results:
        copies = self._whole_copies(tasks)
        yield from ((task.local.id, Result(slim)) for task, slim, _ in copies if slim.status is not Status.COMPLETED)
        ended = [(task, ad) for task, slim, ad in copies if slim.status is Status.COMPLETED]
        yield from output.fetch(self.queue, ended, staging_name)

    def purge(self, tasks: Collection[Task]) -> Results:
        copies = self._copies(tasks)
        active = _ids(task for task, ad in copies if ad.status not in ENDED)
        if self.queue.act("Remove", active, "over at the access point", _NOT_OVER):
            raise CallError(Failure(Cause.REJECTED, "the site refused to remove a copy that is still active"))
        self.let_leave(_ids(task for task, _ in copies))
        return iter(())

    def renew_lease(self, tasks: Collection[Task]) -> Results:
        by_expiry: dict[int, list[Task]] = defaultdict(list)
        for task, ad in self._copies(tasks):
            if task.local.lease_expiry and ad.status is not Status.REMOVED:
                by_expiry[task.local.lease_expiry].append(task)
        for expiry, some in by_expiry.items():
            refused = self.queue.set_each(_ids(some), "TimerRemove", expiry + clock.lead(self.queue), tell_shadow=True)
            yield from ((task.local.id, Result(trouble=refused.get(task.remote_id))) for task in some)

    def refresh_credential(self, tasks: Collection[Task]) -> Results:
        for task, _ in self._copies(tasks):
            yield task.local.id, delegation.refresh(self.queue, task)


def _ids(tasks: Iterable[Task]) -> list[str]:
    return [task.remote_id for task in tasks]
