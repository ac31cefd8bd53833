"""The driver for an ARC CE: what it does to copies. `site.py` has what it asks about them."""

import time
from collections.abc import Collection
from itertools import chain

from gridmanager.bindings import credentials
from gridmanager.bindings.ads import parse_ad
from gridmanager.core.credentials import another_user
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.jobs import RemoteAd, Status
from gridmanager.core.plans.facts import WHOLE_LIFE, Result
from gridmanager.drivers import runs
from gridmanager.drivers.arc import diagnose_stages, output, staging, states
from gridmanager.drivers.arc.connection import in_parallel
from gridmanager.drivers.arc.delegation import Delegator
from gridmanager.drivers.arc.rest import Info
from gridmanager.drivers.arc.site import ArcSite
from gridmanager.drivers.arc.submission import Submission
from gridmanager.drivers.interface import Effort, Results, Stream, Task

SETTLES = 60  # Seconds.
_CANCELLED = "canceled by external request"
_DENIES = "the site denies having its copy, which may still run there; `move --force` risks a second run"


class ArcDriver(ArcSite):
    _submission: Submission

    def diagnose(self, stage: str) -> Stage:
        return diagnose_stages.diagnose(self, stage)

    def nodes(self, submitters: Collection[str], remote_ids: Collection[str]) -> dict[str, str]:
        return {each: info.node for each, info in self.rest.infos(remote_ids).items() if info.node}

    def tail(self, task: Task, stream: Stream, most: int) -> bytes:
        name = staging.STDOUT if stream == "Out" else staging.STDERR
        if not (reason := another_user(task.local.site_user, self.credential.user)):
            if (end := self.rest.end_of_file(task.remote_id, name, most)) is not None:
                return end
            reason = "its session folder has no such file: the job has not started, or runs on its node's own disk"
        raise CallError(Failure(Cause.REJECTED, reason))

    def _own(self, tasks: Collection[Task]) -> list[Task]:
        return [task for task in tasks if task.local.site_user in (None, self.credential.user)]

    def _others(self, tasks: Collection[Task]) -> Results:
        """To another user, the site would say that it has no such job."""
        for task in tasks:
            if trouble := another_user(task.local.site_user, self.credential.user):
                yield task.local.id, Result(trouble=trouble)

    def _found(self, tasks: Collection[Task], afresh: bool = False) -> list[tuple[Task, RemoteAd, Info]]:
        own = {task.remote_id: task for task in self._own(tasks)}
        infos = self.rest.infos(own)
        ads = self.copies(infos, {} if afresh else {each: task.local.grid_site_status for each, task in own.items()})
        return [(own[each], ad, infos[each]) for each, ad in ads.items()]

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        self._submission = Submission(self.rest, self.credential.user)
        return self._submission.prepare(tasks, spool)

    def create(self, budget: int, effort: Effort) -> Results:
        delegation = None
        if proxy := self.credential.proxy:
            # It may have been renewed while this batch waited, and other jobs share the delegation.
            delegator = Delegator(self.rest, credentials.load(self.target.identity).proxy or proxy, self.driver_state)
            delegation, self.driver_state = delegator.shared(), delegator.driver_state
        yield from self._submission.create(budget, effort, delegation)

    def start(self, tasks: Collection[Task]) -> Results:
        return self._submission.start(tasks)

    def drop_made(self, besides: Collection[str]) -> None:
        self.remove(self._submission.made_besides(besides))

    def inspect(self, tasks: Collection[Task]) -> Results:
        yield from self._others(tasks)
        for task, ad, _ in self._found(tasks):
            yield task.local.id, Result(ad, runs.so_far(parse_ad(task.ad), ad.status, int(time.time())))

    def kill(self, tasks: Collection[Task]) -> Results:
        yield from self._others(tasks)
        own = self._own(tasks)
        rows = {row.id: row for row in self.rest.act("kill", [task.remote_id for task in own])}
        for task in own:
            if (row := rows.get(task.remote_id)) is None:
                yield task.local.id, Result(trouble=_DENIES)
            elif row.code != "202":
                yield task.local.id, Result(trouble=clipped(f"the site refused: {row.reason}"))

    def cancel(self, tasks: Collection[Task]) -> Results:
        yield from self._others(tasks)
        refused, denied = self.remove([task.remote_id for task in self._own(tasks)])
        for task in tasks:
            if task.remote_id in refused:
                yield task.local.id, Result(trouble=clipped(f"the site refused: {refused[task.remote_id]}"))
            elif task.remote_id in denied:
                yield task.local.id, Result(left_behind=True)

    def withdraw(self, tasks: Collection[Task]) -> Results:
        """One call asks the site to kill a copy, and a later one finds that it has."""
        yield from self._others(tasks)
        found, live = self._found(tasks), self.rest.listing([*states.STATUSES, "KILLING"])
        dying = {ad.id for task, ad, info in found if _may_kill(task, ad.age, info.site_status, live.get(ad.id))}
        queued = [
            ad for task, ad, _ in found if ad.id in dying and live.get(ad.id) == "RUNNING" and not _is_forced(task)
        ]
        for ad, has_started in in_parallel(lambda ad: self._has_output(ad.id), queued):
            if has_started:
                ad.status = Status.RUNNING
                dying.remove(ad.id)
        refused = {row.id for row in self.rest.act("kill", dying) if row.code != "202"}
        over = [ad.id for _, ad, _ in found if ad.output_ready or live.get(ad.id) in states.OVER]
        failures = dict(in_parallel(lambda each: self.rest.record(each, "failed") or "", over))
        gone = {ad.id for _, ad, _ in found if ad.never_started or _CANCELLED in failures.get(ad.id, "")}
        shown = {task.local.id for task, _, _ in found}
        for task in (each for each in self._own(tasks) if each.local.id not in shown):
            is_final = task.local.intent and task.local.intent.is_final
            yield task.local.id, Result(left_behind=True) if is_final else Result(trouble=_DENIES)
        for task, ad, _ in found:
            if ad.id in refused:
                yield task.local.id, Result(trouble="the site did not remove it")
            elif ad.id in gone or ad.id in dying or live.get(ad.id) == "KILLING":
                ad.status, ad.output_ready = Status.REMOVED, ad.id in gone
                yield task.local.id, Result(ad, to_purge=ad.id in gone)
            elif ad.status is Status.COMPLETED or (ad.status is Status.RUNNING and not _is_forced(task)):
                yield task.local.id, Result(ad)
            else:
                yield task.local.id, Result(trouble="the site has yet to say whether it has started or ended")

    def _has_output(self, remote_id: str) -> bool:
        """Where jobs run in the session folder, this shows a start at once. The site's cache takes minutes."""
        return any(self.rest.has_file(remote_id, name) for name in (staging.STDOUT, staging.STDERR))

    def cancel_unstarted(self, tasks: Collection[Task]) -> Results:
        yield from self._others(tasks)
        found = self._found(tasks, afresh=True)
        unstarted = [ad.id for _, ad, _ in found if ad.never_started]
        killed = {row.id for row in self.rest.act("kill", unstarted) if row.code == "202"}
        for task, ad, _ in found:
            ad.status = Status.REMOVED if ad.id in killed else ad.status
            yield task.local.id, Result(ad)

    def fetch_output(self, tasks: Collection[Task], staging_name: str) -> Results:
        yield from self._others(tasks)
        ended = []
        for task, ad, info in self._found(tasks):
            if ad.status is not Status.COMPLETED:
                yield task.local.id, Result(ad)
            elif info.proven and info.site_status in states.OVER:
                ended.append((task, info))
            else:
                yield task.local.id, Result(trouble="the site has yet to say how it ended")
        yield from output.fetch(self.rest, ended, staging_name)

    def purge(self, tasks: Collection[Task]) -> Results:
        refused, denied = self.remove([task.remote_id for task in self._own(tasks)])
        for reason in refused.values():
            raise CallError(Failure(Cause.REJECTED, clipped(f"the site refused to clean a job: {reason}")))
        return ((task.local.id, Result(left_behind=True)) for task in tasks if task.remote_id in denied)

    def refresh_credential(self, tasks: Collection[Task]) -> Results:
        """Jobs from the stock gridmanager have a delegation each."""
        yield from self._others(tasks)
        if (proxy := self.credential.proxy) is None:
            return
        own, delegator = self._own(tasks), Delegator(self.rest, proxy, self.driver_state)
        used = self.rest.delegations_of([task.remote_id for task in own])
        lost = {each for each in set(chain(*used.values())) if not self.rest.has_delegation(each)}
        for task in own:
            if lost.intersection(used.get(task.remote_id, ())):
                yield task.local.id, Result(trouble="the site has lost its delegation, so it keeps its first proxy")
            elif task.remote_id in used:
                for each in used[task.remote_id]:
                    delegator.renew(each)
                self.driver_state = delegator.driver_state
                yield task.local.id, Result(delegation=WHOLE_LIFE)


def _is_forced(task: Task) -> bool:
    return bool(task.local.intent and task.local.intent.stops_a_run)


def _may_kill(task: Task, age: int, cached: str, live: str | None) -> bool:
    """Live, a job is RUNNING for as long as the batch system has it. Only the cache tells whether it still queues."""
    if _is_forced(task):
        return live in (*states.BEFORE_BATCH, "SUBMITTING", "RUNNING")
    if live in ("ACCEPTING", "PREPARING") or (live == "RUNNING" and cached in states.IN_BATCH_QUEUE):
        return age > SETTLES  # The site kills whatever the state, and a fresh job is about to leave these.
    return live in states.BEFORE_BATCH
