"""In observe mode: a job whose end the stock gridmanager may have wrong counts only once its site has spoken."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from gridmanager.core.failures import Failure
from gridmanager.core.jobs import ACTIVE, Ending, LocalJob, Status, name_of
from gridmanager.core.outcomes import Usage
from gridmanager.drivers.requests import RemoteEndings
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Resource, SiteState

MOST_AT_ONCE = 2000  # Jobs of one resource, after one poll.
MOST_WAITING = 20_000  # Of one resource. Any further job counts as it was logged.
PATIENCE = 86400.0  # Seconds for a site that can't say.
END_UNKNOWN = "it had not ended when the stock gridmanager completed it, and its end is unknown"
_FACT = "unconfirmed"
_NAMES = ("id", "global_id", "owner", "os_user", "grid_resource", "grid_job_id", "token", "proxy")
_KEPT = (*_NAMES, "exit_code", "exit_signal", "stderr")


class Completion(msgspec.Struct, gc=False):
    """As the stock gridmanager logged it, with the job's `tally` from before. This is a stored format."""

    job: dict[str, Any]
    remote_id: str
    group: str | None
    usage: Usage
    time: float
    tally: int
    went_on: bool = False  # Its site has shown the copy as alive since.

    @classmethod
    def of(
        cls, local: LocalJob, remote_id: str, group: str | None, usage: Usage, time: float, tally: int
    ) -> "Completion":
        return cls({name: getattr(local, name) for name in _KEPT}, remote_id, group, usage, time, tally)

    @property
    def local(self) -> LocalJob:
        return LocalJob(status=Status.COMPLETED, **self.job)


Ended: TypeAlias = list[tuple[Completion, LocalJob]]  # Each with the job as it really ended.


def disagreement(logged: Ending, at_site: Ending) -> str | None:
    """What the site says instead of a completion, if that is something else."""
    if logged.status is not Status.COMPLETED or at_site.status is None:
        return None
    if at_site.status in ACTIVE:
        return f"it is still {name_of(at_site.status)}"
    if at_site.status is Status.REMOVED:
        return at_site.remove_reason
    same = (logged.exit_code, logged.exit_signal) == (at_site.exit_code, at_site.exit_signal)
    return None if same else f"it was {at_site}" if at_site.exit_signal else f"it {at_site}"


class MisreportWatch(Listener):
    """Such a job leaves the queue within seconds, often while its site is down. So it is asked about after each poll.

    `count` is given each completion once.
    """

    def __init__(self, runtime: Runtime, store: Facts, count: Callable[[Resource, Ended], None]) -> None:
        self._calls, self._announcer, self._tasks = runtime.calls, runtime.announcer, runtime.tasks
        self._clock, self._store, self._count = runtime.clock, store, count
        # By global id, with the monotonic time at which we give up.
        self._waiting: defaultdict[Resource, dict[str, tuple[Completion, float]]] = defaultdict(dict)
        self._asking: set[Resource] = set()

    def recall(self, resource_of: Callable[[LocalJob], Resource | None]) -> None:
        for stored in self._store.facts(_FACT).values():
            completion = msgspec.json.decode(stored, type=Completion)
            if resource := resource_of(completion.local):
                self._wait(resource, completion)

    def hold_back(self, resource: Resource, completion: Completion) -> bool:
        """Whether there is room for it."""
        if has_room := len(self._waiting[resource]) < MOST_WAITING:
            self._save(completion)
            self._wait(resource, completion)
        return has_room

    def _save(self, completion: Completion) -> None:
        self._store.set_fact(_FACT, completion.job["global_id"], msgspec.json.encode(completion).decode())

    def _wait(self, resource: Resource, completion: Completion) -> None:
        resource.kept_until = self._clock.now() + PATIENCE
        self._waiting[resource][completion.job["global_id"]] = completion, resource.kept_until

    def resource_forgotten(self, resource: Resource) -> None:
        if waiting := self._waiting.pop(resource, None):
            self._count(resource, [each for one, _ in waiting.values() for each in self._conclude(resource, one, None)])

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        for resource in () if failure else (self._waiting.keys() & site.resources.values()) - self._asking:
            self._asking.add(resource)
            self._tasks.spawn(self._compare(resource))

    async def _compare(self, resource: Resource) -> None:
        """Those that stay go to the back of the line."""
        asked = dict(islice(self._waiting.get(resource, {}).items(), MOST_AT_ONCE))
        request = RemoteEndings(resource.target, [], [each.remote_id for each, _ in asked.values()])
        try:
            answer = await self._calls.ask(resource, request, self._calls.limiters.chores)
        finally:
            self._asking.discard(resource)
        if (waiting := self._waiting.get(resource)) is None:
            return
        failed, ended = isinstance(answer, Failure), []
        endings = {} if isinstance(answer, Failure) else {each.id: each for each in answer or ()}
        for global_id, (completion, until) in asked.items():
            if waiting.pop(global_id, None) is None:
                continue
            theirs = endings.get(completion.remote_id)
            if theirs and theirs.global_id not in (None, global_id):
                theirs = None
            if (failed or (theirs and theirs.status is None)) and self._clock.now() < until:
                waiting[global_id] = completion, until
            else:
                ended += self._conclude(resource, completion, theirs)
        if not waiting:
            resource.kept_until = 0.0
            del self._waiting[resource]
        self._count(resource, ended)

    def _conclude(self, resource: Resource, completion: Completion, theirs: Ending | None) -> Ended:
        """A copy that is alive counts once it has ended."""
        local = completion.local
        logged = Ending(local.id, local.global_id, local.status, local.exit_code, local.exit_signal)
        reason = disagreement(logged, theirs) if theirs else None
        if reason and not completion.went_on:
            message = f"The stock gridmanager logged the job as {logged}, but its site says otherwise."
            fields = {"job": local.id, "remote_id": completion.remote_id, "reason": reason}
            self._announcer.say_of_resource(resource, "job_misreported", message, **fields)
        if theirs and theirs.status in ACTIVE:
            completion.went_on = True
            self._save(completion)
            self._wait(resource, completion)
            return []
        if theirs and theirs.status is Status.COMPLETED:
            local.exit_code, local.exit_signal = theirs.exit_code, theirs.exit_signal
        elif reason or completion.went_on:
            local.exit_code = local.exit_signal = None
            local.failed_at_site = True
            local.hold_reason = f"{resource.site.kind.failure_prefix}: {reason or END_UNKNOWN}"
        if completion.went_on:
            completion.time = self._clock.wall()
        if theirs and theirs.seconds is not None and (reason or completion.went_on):
            completion.usage = replace(completion.usage, wall=theirs.seconds)
        self._store.drop_fact(_FACT, local.global_id)
        return [(completion, local)]
