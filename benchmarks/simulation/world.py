"""What all parts of one run share."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

from benchmarks.chaos.checker import Violation
from benchmarks.chaos.evidence import Evidence, Record
from benchmarks.simulation.timeline import Gate, Script, Timeline
from gridmanager.core.text import iso

if TYPE_CHECKING:
    from benchmarks.simulation.children import Child
    from benchmarks.simulation.files import Files
    from benchmarks.simulation.schedd import Schedd
    from benchmarks.simulation.sites import Site


class Blocked(BaseException):
    """A call hangs. It has had no effect yet, so it is made again if the gate opens. With no gate it hangs for good."""

    def __init__(self, gate: Gate | None = None) -> None:
        self.gate = gate or Gate()


class Killed(BaseException):
    """The child has died in the middle of its call."""


@dataclass
class TimedRecord(Record):
    """Times are monotonic, but for one."""

    account: str = ""
    logged_copies: list[str] = field(default_factory=list)  # Those that the submit events in its log name.
    touched_at: float = 0.0  # When its user last submitted, held, released, removed or moved it.
    arrived_at: float = math.inf  # When a site first had its input.
    ended_at: float = math.inf  # When its last run ended.
    destroyed_at: float = 0.0  # When a wipe last took a copy, in seconds since the epoch.
    over_at: float = math.inf  # When the local queue first had it as completed or removed.


class World:
    """`child` is the one that is making a call."""

    schedd: "Schedd"
    files: "Files"
    child: "Child"
    current: "World"  # For drivers, which are made with no more than their target.

    def __init__(self, seed: int) -> None:
        self.timeline, self.random, self.evidence = Timeline(), Random(f"world {seed}"), Evidence()
        self.sites: dict[str, Site] = {}
        self.records: dict[str, TimedRecord] = {}  # By job id.
        self.violations: list[Violation] = []  # Those that the evidence can't show.
        self.calm_from = math.inf  # When the last fault was healed.
        self.dismissal: Gate | None = Gate()  # Pilots run until it opens.
        self._ambushes: dict[str, list[tuple[list[int], Gate]]] = defaultdict(list)

    def time(self) -> str:
        return iso(self.timeline.wall())

    def note(self, message: str, job: str | None = None) -> None:
        self.evidence.diary.append({"time": self.time(), "event": "chaos", "message": message, "job": job})

    def ambush(self, place: str, seconds: float, steps: int) -> Script:
        """Waits until a call is in the middle of up to so many steps at that place. Blind timing would seldom hit."""
        self._ambushes[place].append(([self.random.randint(1, steps)], gate := Gate()))
        self.timeline.after(seconds, gate.open)
        yield gate

    def pass_by(self, *places: str) -> None:
        """A call is about to take a step at these places."""
        for place in places:
            for steps, gate in self._ambushes.pop(place, ()):
                steps[0] -= 1
                if not steps[0]:
                    gate.open()
                elif gate.waiting:
                    self._ambushes[place].append((steps, gate))
        if not self.child.alive():
            raise Killed

    def acting_for(self, owner: str, what: str) -> None:
        if self.child.owner != owner:
            self.violations.append(Violation("wrong account", f"a child of {self.child.owner} {what} of {owner}"))


class Daemon:
    """Something that can be killed and frozen. It forgets its security sessions with each of its `lives`."""

    def __init__(self) -> None:
        self.up, self.lives = True, 1
        self.frozen: Gate | None = None

    def freeze(self, seconds: float) -> Script:
        self.frozen = gate = Gate()
        yield seconds
        self.frozen = None
        gate.open()

    def kill(self, seconds: float) -> Script:
        self.up = False
        yield seconds
        self.up, self.lives = True, self.lives + 1
