"""Submits copies to a remote schedd. A copy is held there until its input arrives, which is what starts it."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

from gridmanager.bindings.ads import Scalar, parse_ad
from gridmanager.bindings.queue import Queue
from gridmanager.core.batches import units_of
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.ids import Site
from gridmanager.core.plans.facts import NEVER_DUE, Delegation, Result
from gridmanager.drivers import files, parse_resource
from gridmanager.drivers.condor import clock, copy, dedicated, delegation, usage
from gridmanager.drivers.condor.names import cannot_send
from gridmanager.drivers.interface import Effort, Results, Task

# A submission takes nine round trips and one for each job. During all but these, the schedd answers nobody else.
FIXED_ROUND_TRIPS = 9
FREE_ROUND_TRIPS = 5

# How the bindings report that the schedd took only so many: -4 is a limit on one submission, others on the queue.
_NO_MORE = re.compile(r"expected next ProcId to be (\d+), but Schedd says (-[2-4])\b")
_NOT_SUBMITTED = "ERROR: Failed to submit job.  "  # The stock gridmanager's words.
_REFUSAL = re.compile(r"Unable to commit transaction.*SCHEDD:|Submit:-?\d+:")


class _Draft(NamedTuple):
    job: str
    site: Site  # As the job spells it.
    attributes: dict[str, str]
    units: int
    to_keep: dict[str, Scalar]
    delegation: Delegation | None
    lease: int | None
    parallel: bool


class Submission:
    """One batch on its way. It stays in one child: the bindings send input only from the process that submitted."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._clusters: deque[list[_Draft]] = deque()
        self._full = False
        self._made: dict[str, _Draft] = {}  # By remote id.
        self._receipt: Any = None
        self._lead = 0  # Of the site's clock.

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        alike: dict[Hashable, list[_Draft]] = defaultdict(list)
        presented = self._queue.presents()
        for task in tasks:
            local, ad = task.local, parse_ad(task.ad)
            if reason := copy.unsupported(ad):
                yield local.id, Result(unfit=cannot_send(local.grid_resource, reason))
            elif problem := files.input_problem(ad, spool):
                cure = "Restore the file or correct the job, then release it"
                yield local.id, Result(unfit=cannot_send(local.grid_resource, f"{problem}. {cure}."))
            else:
                attributes = copy.build(local, ad, spool)
                units = units_of(sum(map(len, attributes.values())))
                to_keep, proxy = usage.to_keep(ad), delegation.terms(ad) if local.proxy else None
                if proxy and not (presented and presented.proxy):
                    # It can't be sent, and the site takes the token. Nor will a site renew one that it never had.
                    attributes = {name: each for name, each in attributes.items() if name.lower() != "x509userproxy"}
                    to_keep, proxy = {**to_keep, **NEVER_DUE}, None
                site = parse_resource(local.grid_resource)
                parallel = dedicated.is_parallel(ad)
                draft = _Draft(local.id, site, attributes, units, to_keep, proxy, local.lease, parallel)
                alike[copy.cluster_key(attributes)].append(draft)
        self._clusters.extend(alike.values())
        self._lead = clock.lead(self._queue) if any(task.local.lease for task in tasks) else 0

    def create(self, budget: int, effort: Effort) -> Results:
        """One transaction, for one cluster."""
        if self._full and not self._clusters:
            raise CallError(Failure(Cause.FULL, "its queue is full, or holds all that it allows this owner"))
        drafts = self._next_cluster(budget)
        if drafts[0].parallel and dedicated.must_wait(self._queue, drafts[0].attributes["SubmitterId"]):
            drafts += (draft for cluster in self._clusters for draft in cluster if draft.parallel)
            self._clusters = deque(cluster for cluster in self._clusters if not cluster[0].parallel)
            yield from ((draft.job, Result(trouble=dedicated.ONE_AT_A_TIME, blameless=True)) for draft in drafts)
            return
        now = int(time.time())  # A lease begins only now, however long the batch has waited for its turn.
        copies = [copy.with_lease(draft.attributes, now + self._lead + (draft.lease or 0)) for draft in drafts]
        description, rows = copy.description(copies)
        began = time.monotonic()
        try:
            with self._queue.calling() as schedd:
                self._receipt = receipt = schedd.submit(description, spool=True, itemdata=iter(rows))
        except CallError as error:
            yield from self._refused(drafts, error)
            return
        round_trips = FIXED_ROUND_TRIPS + len(drafts)
        effort.units = sum(draft.units for draft in drafts)
        effort.seconds = (time.monotonic() - began) * (1 - FREE_ROUND_TRIPS / round_trips)
        self._made = {f"{receipt.cluster()}.{proc}": draft for proc, draft in enumerate(drafts, receipt.first_proc())}
        for remote_id, draft in self._made.items():
            values = {**draft.to_keep, **({"JobLeaseExpiration": now + draft.lease} if draft.lease else {})}
            yield draft.job, Result(values=values, remote_id=remote_id, grid_job_id=f"{draft.site} {remote_id}")

    def _next_cluster(self, budget: int) -> list[_Draft]:
        drafts, count = self._clusters.popleft(), 0
        while count < len(drafts) and (not count or drafts[count].units <= budget):
            budget -= drafts[count].units
            count += 1
        if rest := drafts[count:]:
            self._clusters.appendleft(rest)
        return drafts[:count]

    def _refused(self, drafts: list[_Draft], error: CallError) -> Results:
        if limit := _NO_MORE.search(error.failure.reason):
            room = int(limit[1])
            if room and limit[2] == "-4":
                self._clusters.extendleft(reversed(list(_pieces(drafts, room))))
            else:
                self._clusters, self._full = deque([drafts[:room]] if room else []), True
        elif not _REFUSAL.search(error.failure.reason):
            raise error
        elif len(drafts) > 1:
            self._clusters.extendleft([drafts[len(drafts) // 2 :], drafts[: len(drafts) // 2]])
        else:
            reason = f"{_NOT_SUBMITTED}{error.failure.reason}. The site refused the job: correct it, then release it."
            yield drafts[0].job, Result(unfit=reason)

    def start(self, tasks: Collection[Task]) -> Results:
        wanted, began = {task.local.id for task in tasks}, time.monotonic()
        # Input goes to a whole cluster or to none of it. A copy that is removed takes its share, and stays removed.
        unwanted = [remote_id for remote_id, draft in self._made.items() if draft.job not in wanted]
        if self._queue.act("Remove", unwanted, "its job has left the access point"):
            raise CallError(Failure(Cause.CUT_SHORT, "the site did not remove a copy whose job has gone"))
        try:
            with self._queue.calling() as schedd:
                schedd.spool(self._receipt)
        except CallError as error:
            blamed = re.search(r"target job (\d+\.\d+)", error.failure.reason)
            if not blamed or blamed[1] not in self._made or error.failure.cause is not Cause.REJECTED:
                raise
            self._queue.takes_writes()
            yield self._made[blamed[1]].job, Result(trouble=error.failure.reason)
            return
        seconds = time.monotonic() - began
        for remote_id, draft in self._made.items():
            if draft.job in wanted:
                yield draft.job, Result(remote_id=remote_id, delegation=draft.delegation, seconds=seconds)
        self._queue.set(unwanted, "LeaveJobInQueue", False)


def _pieces(drafts: list[_Draft], size: int) -> Iterator[list[_Draft]]:
    return (drafts[start : start + size] for start in range(0, len(drafts), size))
