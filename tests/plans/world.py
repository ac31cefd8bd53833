"""One job, its schedd, its log and its sites in memory, served by the real rules and the real writer."""

import itertools
from dataclasses import dataclass

import classad2

from gridmanager.access_point import policy
from gridmanager.access_point.eventlog import past_of
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.queue_writer import Round
from gridmanager.access_point.requests import JobPlan, Write
from gridmanager.bindings.ads import is_written_as, value
from gridmanager.bindings.expressions import literal
from gridmanager.core.jobs import ACTIVE, AWAITS_INPUT, CLAIM, ENDED, OUR_HOLD, STARTED, Intent, RemoteAd, Status
from gridmanager.core.lifecycle import Circumstances, Step, next_step, wanted_flags
from gridmanager.core.plans.changes import OWED, Kind
from gridmanager.core.plans.facts import Action, Case, Delegation, Result
from gridmanager.core.plans.log_state import SUBMIT, Logged, bare, lacking, state_of
from gridmanager.core.plans.steps import STAGES
from gridmanager.core.policy import SystemPolicy
from gridmanager.core.tracking import Job, Presence
from gridmanager.drivers import location_of

ID, GLOBAL_ID, HERE, THERE = "1.0", "ap#1.0#7", "condor here pool", "condor there pool"
RELEASED = Kind.RELEASED
USERS_REASON = "the owner's own reason"


class Crash(Exception):
    pass


class Schedd:
    """Stands where the bindings' queue does. It keeps what was last synced, and calls `before` ahead of each write."""

    def __init__(self, before, **attributes):
        self.before, self.log = before, []
        self.ad = classad2.ClassAd(
            {
                "ClusterId": 1,
                "ProcId": 0,
                "GlobalJobId": GLOBAL_ID,
                "Owner": "ann",
                "JobStatus": 1,
                "GridResource": HERE,
            }
        )
        self.ad.update({"EnteredCurrentStatus": 1, "UserLog": "/log"})
        self.ad.update({name: classad2.ExprTree(each) for name, each in attributes.items()})
        self.left = None  # Its ad, once it has left the queue.
        self.holds = 0
        self.stored, self.logged_copies = set(), []  # GridJobIds: those that were ever synced, and those in its log.
        self.sync()

    def sync(self):
        self.stored |= {value(self.ad, "GridJobId")} - {None}
        self._synced = classad2.ClassAd(repr(self.ad))

    def restart(self):
        if self.left is None:
            self.ad = classad2.ClassAd(repr(self._synced))
            if not self.external and self.status in STARTED:
                self.ad["JobStatus"] = 1

    @property
    def status(self):
        return Status(self.ad["JobStatus"])

    @property
    def external(self):
        return is_written_as(self.ad, "Managed", CLAIM) or value(self.ad, "Managed") == "External"

    def _matches(self, jobs, where):
        return self.left is None and ID in jobs and classad2.ExprTree(where or "true").eval(self.ad) is True

    def fetch(self, jobs, names=(), where="true"):
        return {ID: classad2.ClassAd(repr(self.ad))} if self._matches(jobs, where) else {}

    def set(self, jobs, name, to, where=None, durable=True):
        if not jobs:
            return 0
        self.before(name)
        if not self._matches(jobs, where):
            return 0
        self.ad[name] = classad2.ExprTree(literal(to))
        if name == "HoldReasonCode":
            self._count_hold()
        self.holds += (name, to) == ("JobStatus", Status.HELD)
        if durable:
            self.sync()
        return 1

    def _count_hold(self):
        self.ad["NumHolds"] = self.ad.get("NumHolds", 0) + 1

    def act(self, action, jobs, reason, where=None):
        if jobs:
            self.before(action)
            if action != "Release":
                self._drop()
            elif self._matches(jobs, where):
                self.release(reason)

    def _drop(self):
        if self.left is None and self.status is Status.REMOVED and value(self.ad, "UserLog"):
            self.log.append(Kind.ABORTED)
        self.left = self.ad

    def tidy(self):
        """The periodic pass."""
        done = value(self.ad, "Managed") == "ScheddDone"
        if self.status in ENDED and not self.external and (done or not value(self.ad, "GridJobId")):
            self._drop()

    def _user(self, status, **values):
        self.ad["LastJobStatus"] = self.ad["JobStatus"]
        self.ad.update({"JobStatus": int(status), "EnteredCurrentStatus": self.ad["EnteredCurrentStatus"] + 100})
        self.ad.update({name: classad2.ExprTree(literal(each)) for name, each in values.items()})
        self.sync()

    def hold(self, code=1, once_more=False):
        if held := self.left is None and (self.status in ACTIVE or once_more):
            self._count_hold()
            self._user(Status.HELD, HoldReason=USERS_REASON, HoldReasonCode=code, ReleaseReason=None)
            self.holds += 1
            just_held = classad2.ClassAd(repr(self.ad))
            just_held["EnteredCurrentStatus"] = classad2.ExprTree("time()")
            self.log += [] if value(just_held, "Managed") == "External" else [Kind.HELD]
        return held

    def release(self, reason="via condor_release"):
        if released := self.left is None and self.status is Status.HELD:
            self.ad["LastHoldReasonCode"] = self.ad["HoldReasonCode"]
            self._user(Status.IDLE, HoldReason=None, HoldReasonCode=None, ReleaseReason=f"{reason} (by user ann)")
            self.log.append(RELEASED)
        return released

    def remove(self):
        if removed := self.left is None and self.status not in ENDED:
            if value(self.ad, "HoldReasonCode") is not None:
                self.ad["LastHoldReasonCode"] = self.ad["HoldReasonCode"]
            self._user(Status.REMOVED, RemoveReason=USERS_REASON)
            self.tidy()
        return removed


@dataclass
class Copy:
    status: Status = Status.HELD
    hold: tuple[int, int] | None = (AWAITS_INPUT, 0)
    staged: bool = False
    run: int = 0  # Its number among the copies that have run.

    def enter(self, status, hold=None):
        self.status, self.hold = status, hold


class World:
    """`fault` is called with the number of each write or call, just before it is made."""

    def __init__(self, fault, **attributes):
        self._fault, self._numbers = fault, itertools.count(1)
        self.points = []
        self.schedd = Schedd(self._point, **attributes)
        self.copies = {}
        self.now, self.down, self.move, self.proxy_expiry = 10**9, False, None, None
        self.runs = self.fetched = 0
        self.full_disk = self.refused = self.output_is_blocked = False
        self.away = None  # The copies that a site denies having, if it is one whose word on that is no proof.
        self._logged = None
        self.noted = None  # The events that were on their way, if the database says that the log may lack some.
        self._step = None

    def _point(self, name):
        self.points.append((self._step, name))
        self._fault(self, len(self.points))

    @property
    def copy(self):
        return self.copies.get(location_of(local_job(self.schedd.ad)).remote_id)

    def start(self):
        self.runs += not self.copy.run
        self.copy.run = self.copy.run or self.runs
        self.copy.enter(Status.RUNNING)

    def _seen(self, remote_id):
        if copy := self.copies.get(remote_id):
            over = copy.status in ENDED
            return RemoteAd(remote_id, copy.status, GLOBAL_ID, 0, not copy.staged, over, copy.hold, "the site's")
        return None

    def serve(self):
        """Takes the job's next step, as a service that has just looked at both queues. False if there is none."""
        self.now += 1
        self.schedd.tidy()
        if self.schedd.left is not None:
            return False
        job = Job(local_job(self.schedd.ad), location_of)
        if seen := self._seen(job.remote_id):
            job.see(seen, 1, self.now)
        elif job.remote_id:
            job.presence, job.missing_reason = Presence.MISSING, "it was removed"
        around = Circumstances(
            self.now, usable=not self.down, unusable=self.down, down=self.down, proxy_expiry=self.proxy_expiry
        )
        around.silent, around.answering = self.down, not self.down
        around.proves_absence, around.holds = self.away is None, job.local.hold_count is None
        ruling = policy.periodic(self.schedd.fetch([ID])[ID], SystemPolicy(), self.now)
        logged = self._logged == (job.local.status, self.schedd.holds)
        left_early = bool(self._logged) and self._logged[0] is Status.HELD and not logged
        behind = self.noted is not None or left_early
        step = next_step(job, around, ruled_on=ruling is not None, logged=logged, behind=behind)
        if (
            step is None
            and self.move
            and not self.refused
            and job.local.status in ACTIVE
            and job.local.grid_resource == HERE
        ):
            step = None if job.local.intent else Step.REQUEST_MOVE
        if step is None or (step is Step.SUBMIT and self.down):
            return False
        if job.local.intent and self.move == "barred":
            step, self.refused = Step.REFUSE_INTENT, True
        case = Case(job.local, job.remote_id, job.ad, reason="the reason", ruling=ruling)
        case.proxy_expiry = self.proxy_expiry
        case.intent, case.flags = Intent("move", to=THERE, force=self.move == "forced"), wanted_flags(job, around)
        case.logged = logged and not behind
        self._step = step
        try:
            self._take(step, case, behind)
        except Crash:
            self._logged = None
            self.noted = self.noted or (set() if self.schedd.status in OWED else self.noted)
        return True

    def _take(self, step, case, behind):
        for stage in STAGES[step]:
            if not stage.is_for(case):
                return
            result = self._call(stage.action, case) if stage.action else Result()
            plan = stage.plan(case, result, self.now)
            if plan.events or plan.later_events:
                self.noted = {*(self.noted or ()), *plan.events, *plan.later_events}
            if plan.needs_writer:
                written = Round(self.schedd, Write([JobPlan(case.local, plan.changes, plan.checked)])).write()
                if ID not in written.made:
                    return
                case.local = written.jobs.get(ID, case.local)
                if case.local.status is Status.HELD and not self.schedd.external:
                    self._logged = None
                if plan.logs and not self._log(plan, case.local, behind):
                    return
            if plan.last or plan.trouble:
                return

    def _log(self, plan, local, behind):
        """Returns whether the step goes on."""
        schedd, holds = self.schedd, self.schedd.holds
        kinds = [kind for kind in plan.events if kind not in OWED.values() or kind is OWED.get(local.status)]
        moved_on = kinds != plan.events
        if behind or (kinds and plan.unless_logged):
            copies = iter(schedd.logged_copies)
            events = [Logged(kind, next(copies) if kind is Kind.GRID_SUBMIT else "") for kind in (SUBMIT, *schedd.log)]
            lacks = lacking(state_of(events), local, past_of(schedd.ad), kinds, self.now)
            kinds = [kind for kind in Kind if kind in lacks and (behind or kind in kinds)]
        for kind in kinds if value(schedd.ad, "UserLog") else ():
            self._point(kind.name)
            if self.full_disk:
                self.full_disk, self.noted = False, self.noted or set()
                return bool(plan.changes) and local.status not in OWED
            schedd.log.append(kind)
            schedd.logged_copies += [bare(local.grid_job_id)] if kind is Kind.GRID_SUBMIT else []
            self._point("logged")
        if not moved_on:
            self.noted = None
            is_owed = local.status in ENDED or (local.status is Status.HELD and local.managed == "External")
            if behind or any(kind in OWED.values() for kind in kinds + plan.events):
                self._logged = (local.status, holds) if is_owed else None
        return True

    def _call(self, action, case):
        self._point(action)
        if action is Action.CREATE:
            self._made = f"{next(self._numbers)}.0"
            self.copies[self._made] = Copy()
            return Result(remote_id=self._made, grid_job_id=f"{case.local.grid_resource} {self._made}")
        if action is Action.START:
            self.copies[self._made].enter(Status.IDLE)
            self.copies[self._made].staged = True
        if action in (Action.START, Action.REFRESH_CREDENTIAL):
            return Result(delegation=Delegation(0, 0.25) if self.proxy_expiry else None)
        if (copy := self.copies.get(case.remote_id)) is None:
            return Result()
        if action is Action.FETCH_OUTPUT and self.output_is_blocked:
            return Result(unfit="its output can't be written")
        if action is Action.FETCH_OUTPUT:
            self.fetched, values = copy.run, {"ExitCode": int(copy.run == 1), "ExitBySignal": False}
            return Result(values=values, judgement=policy.at_exit(self.schedd.fetch([ID])[ID], values, SystemPolicy()))
        self._change(action, case, copy)
        return Result(self._seen(case.remote_id), {"NumJobStarts": copy.run})

    def _change(self, action, case, copy):
        withdrawn = action is Action.WITHDRAW and copy.status not in (
            ENDED if case.local.intent.force else ENDED | STARTED
        )
        if action in (Action.CANCEL, Action.PURGE) or withdrawn:
            del self.copies[case.remote_id]
        elif action is Action.HOLD and copy.status in ACTIVE:
            copy.enter(Status.HELD, OUR_HOLD)
        elif action is Action.RELEASE and copy.status is Status.HELD:
            copy.enter(Status.IDLE)
        elif action is Action.CANCEL_UNSTARTED and not copy.staged:
            copy.enter(Status.REMOVED)
