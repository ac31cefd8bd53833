"""A site's queue, and the jobs that run there. `drivers.py` makes three kinds of site of it."""

import itertools
from dataclasses import dataclass

from benchmarks.chaos import evidence
from benchmarks.chaos.plan import FAILED
from benchmarks.simulation.timeline import Script
from benchmarks.simulation.world import Daemon, TimedRecord, World
from gridmanager.core.jobs import AWAITS_INPUT, ENDED, OUR_HOLD, Ending, Status

ROUND_TRIP = 0.05  # Seconds, until a fault changes it.
LONGEST_WAIT = 12.0  # Seconds for which a copy waits for a slot. Most wait far less.
LINGERS = 2.0  # Seconds for which a copy that is free to leave stays, at most.


@dataclass(eq=False)
class Copy:
    """`user` is who the site takes its submitter for. `stamp` is the site's count of changes at its last one."""

    id: str
    name: str
    record: TimedRecord
    global_id: str
    user: str
    status: Status = Status.HELD
    hold: tuple[int, int] | None = (AWAITS_INPUT, 0)
    entered: int = 0
    stamp: int = 0
    staged: bool = False
    kept: bool = True
    hidden: bool = False
    starts: int = 0
    exit_code: int = 0
    lease_expiry: int | None = None
    proxy_expiry: int | None = None


class Site(Daemon):
    """Copies go on running while it is down. It `demands` a credential even for reading, or only for writing."""

    def __init__(self, world: World, name: str, prefix: str, demands: bool, reuses_ids: bool) -> None:
        super().__init__()
        self._world, self._timeline, self._reuses_ids = world, world.timeline, reuses_ids
        self.name, self.resource, self.demands = name, f"{prefix} {name}", demands
        self.directory, self.port = Daemon(), 1
        self.round_trip, self.cuts_replies, self.refuses = ROUND_TRIP, False, ""
        self.bloated_by = ""  # The owner whose copies are too much for a poll.
        self.copies: dict[str, Copy] = {}
        self.history: list[Ending] = []
        self.stamp = 0
        self._first_id = 1000 * len(world.sites)  # The evidence tells one job's copies apart by their ids.
        self._ids = itertools.count(self._first_id)

    @property
    def address(self) -> str:
        return f"{self.name}:{self.port}"

    def _enter(self, copy: Copy, status: Status, hold: tuple[int, int] | None = None) -> None:
        self.stamp += 1
        copy.status, copy.hold, copy.entered, copy.stamp = status, hold, int(self._timeline.wall()), self.stamp
        self._world.note(f"The copy {copy.name} is {status.name}.", copy.record.id)

    def has(self, copy: Copy) -> bool:
        return self.copies.get(copy.id) is copy

    def create(self, record: TimedRecord, global_id: str, user: str) -> Copy:
        remote_id = str(next(self._ids))
        copy = self.copies[remote_id] = Copy(
            remote_id, f"{self.name}@#{remote_id}#{self.stamp}", record, global_id, user
        )
        self._enter(copy, Status.HELD, copy.hold)
        return copy

    def start(self, copy: Copy) -> None:
        """Its input has arrived, or it is released."""
        copy.staged, copy.record.arrived_at = True, min(copy.record.arrived_at, self._timeline.now)
        self._enter(copy, Status.IDLE)
        if not copy.record.job.withdrawn:
            self._timeline.after(LONGEST_WAIT * self._world.random.random() ** 3, self._run, copy, copy.stamp)

    def _run(self, copy: Copy, stamp: int) -> None:
        """As the real run's payload does, the job's first copies fail."""
        if self.has(copy) and copy.stamp == stamp:
            record, copy.starts = copy.record, copy.starts + 1
            record.ran += [copy.name] if copy.starts == 1 else []
            copy.exit_code = FAILED if len(record.ran) <= record.job.failures else 0
            self._enter(copy, Status.RUNNING)
            self._timeline.play(self._running(copy, copy.stamp))

    def _running(self, copy: Copy, stamp: int) -> Script:
        yield copy.record.job.seconds
        if copy.record.job.pilot and self._world.dismissal:
            yield self._world.dismissal
        if self.has(copy) and copy.stamp == stamp:
            copy.record.ended_at = self._timeline.now
            self._enter(copy, Status.COMPLETED)

    def hold(self, copy: Copy) -> None:
        self._enter(copy, Status.HELD, OUR_HOLD)

    def remove(self, copy: Copy) -> None:
        if copy.status is not Status.REMOVED:
            copy.record.copies.append(evidence.Copy(copy.name, int(copy.status), copy.starts > 1))
            self._enter(copy, Status.REMOVED)

    def let_leave(self, copy: Copy) -> None:
        if copy.status not in ENDED:
            self.remove(copy)
        copy.kept = False
        self._timeline.after(LINGERS * self._world.random.random(), self._drop, copy)

    def _drop(self, copy: Copy) -> None:
        if self.has(copy):
            del self.copies[copy.id]
            self.history.append(Ending(copy.id, copy.global_id, copy.status, never_started=not copy.staged))

    def wipe(self) -> None:
        for copy in self.copies.values():
            copy.record.destroyed.append(copy.id)
            copy.record.destroyed_at = self._timeline.wall()
            self._world.note(f"The copy {copy.name} is destroyed.", copy.record.id)
        self.copies, self.history = {}, []
        if self._reuses_ids:
            self._ids = itertools.count(self._first_id)
