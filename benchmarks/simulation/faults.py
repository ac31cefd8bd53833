"""Does each kind of damage, lets it last, and heals it."""

from collections.abc import Callable

from benchmarks.simulation.plan import ACCESS_POINT, OWNERS, Fault
from benchmarks.simulation.service import Host
from benchmarks.simulation.sites import ROUND_TRIP
from benchmarks.simulation.timeline import Gate, Script
from benchmarks.simulation.world import Daemon, World

AMBUSH, AMBUSH_STEPS = 2.0, 8  # A fault waits so many seconds for a call to be in one of its next so many steps.
LONGEST_ROUND_TRIP = 4.0


class Faults:
    def __init__(self, world: World, host: Host) -> None:
        self._world, self._host, self._random = world, host, world.random
        self._kinds: dict[str, Callable[[Fault], Script]] = {
            "kill service": lambda fault: self._end_service(host.service.kill, fault),
            "restart service": lambda fault: self._end_service(host.service.stop, fault),
            "freeze service": self._freeze_service,
            "kill children": self._kill_children,
            "freeze children": self._freeze_children,
            "kill local schedd": lambda fault: self._daemon(fault).kill(fault.seconds),
            "freeze local schedd": lambda fault: self._daemon(fault).freeze(fault.seconds),
            "kill site": lambda fault: self._daemon(fault).kill(fault.seconds),
            "freeze site": lambda fault: self._daemon(fault).freeze(fault.seconds),
            "move site": self._move,
            "wipe site": self._wipe,
            "hide files": self._hide,
            "kill directory": lambda fault: world.sites[fault.target].directory.kill(fault.seconds),
            "freeze directory": lambda fault: world.sites[fault.target].directory.freeze(fault.seconds),
            "cut replies": lambda fault: self._alter(fault, "cuts_replies", True, False),
            "slow link": lambda fault: self._alter(fault, "round_trip", self._slow_round_trip(), ROUND_TRIP),
            "refuse credential": lambda fault: self._alter(fault, "refuses", self._random.choice(OWNERS), ""),
            "rotate token": lambda fault: self._rewrite("token", fault),
            "renew proxy": lambda fault: self._rewrite("proxy", fault),
        }
        self._busy: set[object] = set()

    def inflict(self, fault: Fault, victim: object) -> Script:
        world = self._world
        yield fault.at
        while victim in self._busy:  # A stop can take longer than the plan allows for it.
            yield 0.5
        self._busy.add(victim)
        yield from world.ambush(fault.target, AMBUSH, AMBUSH_STEPS)
        if self._random.random() < 0.3:
            yield 0.05 * self._random.random()  # While the reply is on its way, or between two calls.
        world.note(f"{fault.kind} {fault.target}: begins")
        yield from self._kinds[fault.kind](fault)
        world.note(f"{fault.kind} {fault.target}: healed")
        world.evidence.faults.append(fault.kind)
        self._busy.remove(victim)

    def _daemon(self, fault: Fault) -> Daemon:
        return self._world.schedd if fault.target == ACCESS_POINT else self._world.sites[fault.target]

    def _end_service(self, end: Callable[[], None], fault: Fault) -> Script:
        end()
        yield self._host.service.ended
        yield fault.seconds
        self._host.start()

    def _freeze_service(self, fault: Fault) -> Script:
        self._host.service.loop.frozen = True
        yield fault.seconds
        self._host.service.loop.frozen = False

    def _kill_children(self, fault: Fault) -> Script:
        for child in list(self._host.service.children.living):
            child.close()
        yield fault.seconds

    def _freeze_children(self, fault: Fault) -> Script:
        children, gate = list(self._host.service.children.living), Gate()
        for child in children:
            child.frozen = gate
        yield fault.seconds
        for child in children:
            child.frozen = None
        gate.open()

    def _move(self, fault: Fault) -> Script:
        yield from self._daemon(fault).kill(fault.seconds)
        self._world.sites[fault.target].port += 1

    def _wipe(self, fault: Fault) -> Script:
        self._world.sites[fault.target].wipe()
        yield from self._daemon(fault).kill(fault.seconds)

    def _hide(self, fault: Fault) -> Script:
        copies = list(self._world.sites[fault.target].copies.values())
        for copy in copies:
            copy.hidden = True
            copy.record.hidden.add(copy.id)
        yield fault.seconds
        for copy in copies:
            copy.hidden = False

    def _slow_round_trip(self) -> float:
        return ROUND_TRIP + LONGEST_ROUND_TRIP * self._random.random() ** 2

    def _alter(self, fault: Fault, name: str, damaged: object, healed: object) -> Script:
        setattr(self._world.sites[fault.target], name, damaged)
        yield fault.seconds
        setattr(self._world.sites[fault.target], name, healed)

    def _rewrite(self, name: str, fault: Fault) -> Script:
        """In place, by way of a file that is no good."""
        files = self._world.files
        files.by_path[files.path(fault.target, name)].problem = self._random.choice(("is empty", "has expired"))
        yield fault.seconds
        files.write(fault.target, name)
