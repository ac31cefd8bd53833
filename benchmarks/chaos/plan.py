"""What will happen and when, from the seed alone. Times are in seconds from the start."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal, NamedTuple

ACCESS_POINT = "access"
SCHEDDS = NEAR, FAR, TOKENS, PROXIES = "near", "far", "tokens", "proxies"
ARC = "arc"  # One owner goes there with a token, and the other with a proxy.
SLURM, SSH = "slurm", "ssh"  # One cluster, as this host's own and through a login node. Jobs for that have a proxy.
SITES = (*SCHEDDS, ARC, SLURM, SSH)
LINKED = (FAR, TOKENS, PROXIES, ARC, SSH)  # These are behind a link.
# Who takes each one's jobs.
PARTNERS = {NEAR: FAR, FAR: NEAR, TOKENS: ARC, PROXIES: TOKENS, ARC: PROXIES, SLURM: SSH, SSH: NEAR}
OWNERS = 2
MEAN_GAP = 0.8  # Between the starts of two faults.
RECOVERY = 1.5  # Left to a victim after a fault, so that jobs get somewhere.
# A submission to a distant site takes seconds. Without lulls at the access point, few would ever get through.
LULL, FAULTS_PER_LULL = 10.0, 25
CLUSTER_GAP = 3.0
REVIEW_GAP = 3.0
PILOT_SITES = (*SITES, ARC, PROXIES)  # They take turns.
PILOT_GAP, PILOT_LIFE = 8.0, 50.0
PILOT_PATIENCE = 20  # A pilot's policy removes it if it is idle at a greater age than this.
MAX_MOVES = 2  # The service's failover.max_moves.
FAILED = 3  # The payload's exit code when it is told to fail.
LEASE = 15  # Of the jobs that meet a slow link.


Victim = tuple[str, str]


class Kind(NamedTuple):
    # In a deck that is dealt out before it is shuffled again, so a short run meets most kinds.
    cards: float  # A third is one card in every third deck.
    victim: str  # Faults with the same victim and target never overlap. All others may.
    targets: tuple[str, ...]
    longest: float
    least: float = 0.1  # Its shortest, as a part of that.
    spares: tuple[Victim, ...] = ()  # No fault of these overlaps it either.


# All that a lease's renewal passes through, but for the link. With these spared, no lapse is honest.
WAY_TO_FAR = (("service", ""), *itertools.product(("schedd", "collector"), (ACCESS_POINT, FAR)))

# The longest freezes outlast the service's poll.timeout.
KINDS = {
    "kill service": Kind(4, "service", ("",), 0.3),
    "restart service": Kind(1, "service", ("",), 0.1),
    "freeze service": Kind(1, "service", ("",), 3.0),
    "kill children": Kind(4, "service", ("",), 0.0),
    "freeze children": Kind(1, "service", ("",), 3.0),
    "kill fork server": Kind(2, "service", ("",), 0.0),
    "freeze fork server": Kind(1, "service", ("",), 1.5),
    "kill local schedd": Kind(3, "schedd", (ACCESS_POINT,), 0.8),
    "restart local schedd": Kind(2, "schedd", (ACCESS_POINT,), 0.5),
    "freeze local schedd": Kind(1, "schedd", (ACCESS_POINT,), 3.0),
    "kill remote schedd": Kind(4, "schedd", SCHEDDS, 2.5),
    "freeze remote schedd": Kind(3, "schedd", SCHEDDS, 5.0),
    "wipe spool": Kind(1, "schedd", SCHEDDS, 1.0),
    "forge output": Kind(2, "schedd", SCHEDDS, 7.0, 0.6),
    "kill ARC CE": Kind(2, "server", (ARC,), 2.5),
    "freeze ARC CE": Kind(2, "server", (ARC,), 5.0),
    "wipe ARC CE": Kind(1, "server", (ARC,), 1.0),
    "hide ARC files": Kind(1, "server", (ARC,), 18.0),
    "stop Slurm's controller": Kind(2, "controller", (SLURM,), 6.0),
    "freeze Slurm's controller": Kind(2, "controller", (SLURM,), 6.0),
    "lose sbatch's replies": Kind(2, "sbatch", (SLURM,), 4.0, 0.5),
    "kill sshd": Kind(2, "server", (SSH,), 2.5),
    "kill collector": Kind(2, "collector", (ACCESS_POINT, *SCHEDDS), 2.0),
    "freeze collector": Kind(3, "collector", (ACCESS_POINT, *SCHEDDS), 3.0),
    "cut replies": Kind(5, "link", LINKED, 2.0),
    "lengthen link": Kind(4, "link", LINKED, 6.0),
    "slow link": Kind(1 / 3, "link", (FAR,), LEASE + 5, 0.9, WAY_TO_FAR),
    "rotate token": Kind(4, "token", tuple(map(str, range(OWNERS))), 1.2),
    "renew proxy": Kind(3, "proxy", tuple(map(str, range(OWNERS))), 1.2),
}
ENDS_SERVICE = ("kill service", "restart service")
ENDS_CHILDREN = ("kill children", "kill fork server")


@dataclass(frozen=True)
class Fault:
    at: float
    kind: str
    target: str
    seconds: float
    dice: float  # From 0 to 1, for the kind's own use.

    @property
    def victim(self) -> Victim:
        return KINDS[self.kind].victim, self.target

    @property
    def reserved(self) -> set[Victim]:
        return {self.victim, *KINDS[self.kind].spares}


@dataclass(frozen=True)
class Job:
    name: str
    retries: int = 0
    failures: int = 0
    seconds: float = 0.0
    site: str = NEAR
    fails_over: bool = False  # It lists its site's partner in GridAlternatives.
    pilot: bool = False  # It has a factory's policy, and runs until it is dismissed.
    leased: bool = False  # It has a lease, and much output.
    withdrawn: bool = False  # It never runs, and its policy removes it once it is at its site.

    @property
    def ballasts(self) -> int:
        """How often its result repeats its input."""
        return 30 if self.leased else 1

    @property
    def attempts(self) -> int:
        return min(self.failures, self.retries) + 1

    @property
    def exit_code(self) -> int:
        return FAILED if self.failures > self.retries else 0


@dataclass(frozen=True)
class Cluster:
    at: float
    owner: int
    jobs: tuple[Job, ...]


Verb = Literal["hold", "release", "remove", "move", "dismiss"]


@dataclass(frozen=True)
class Action:
    at: float
    verb: Verb
    job: str


@dataclass(frozen=True)
class Review:
    """The users look for jobs that are held without their asking, and release them."""

    at: float


Entry = Fault | Cluster | Action | Review


@dataclass(frozen=True)
class Plan:
    opening: list[Cluster]  # Pilots that are running, at every site, when the clock starts.
    entries: list[Entry]
    steady_from: float  # The service's main process lives from here on, so that a leak can show.
    settled_from: float  # So do its fork server and its children.
    # With any of these there is a bad neighbour. They are submitted and timed when it is the only trouble left.
    timed: tuple[Cluster, ...] = ()


def make_plan(seed: int, count: int, kinds: Sequence[str] = tuple(KINDS)) -> Plan:
    faults = list(_faults(Random(f"faults {seed}"), count, kinds))
    end = faults[-1].at
    reviews = [Review(REVIEW_GAP * step) for step in range(1, int(end / REVIEW_GAP) + 1)]
    pilots, dismissals = _pilots(end)
    entries: list[Entry] = [
        *faults,
        *_work(Random(f"work {seed}"), end),
        *pilots[len(PILOT_SITES) :],
        *dismissals,
        *reviews,
    ]
    entries.sort(key=lambda entry: entry.at)
    timed = tuple(_timed(end)) if set(kinds) == set(KINDS) else ()
    return Plan(pilots[: len(PILOT_SITES)], entries, faults[count * 2 // 3].at, faults[count * 5 // 6].at, timed)


def _timed(at: float) -> Iterator[Cluster]:
    for owner in range(OWNERS):
        yield from (Cluster(at, owner, (Job(f"timed{owner}{site}", site=site),)) for site in SITES)
        yield Cluster(at, owner, (Job(f"timed{owner}policy", withdrawn=True),))


def _faults(random: Random, count: int, kinds: Sequence[str]) -> Iterator[Fault]:
    at, decks = 2.0, itertools.count()
    deck: list[tuple[str, str]] = []
    free_at: dict[Victim, float] = defaultdict(float)
    retired = {count * 2 // 3: ENDS_SERVICE, count * 5 // 6: ENDS_SERVICE + ENDS_CHILDREN}
    for number in range(count):
        at += random.uniform(0, 2 * MEAN_GAP)
        if number in retired:
            kinds = [kind for kind in kinds if kind not in retired[number]] or kinds
            deck = [card for card in deck if card[0] in kinds]
        if number % FAULTS_PER_LULL == FAULTS_PER_LULL // 2:
            for victim in (("service", ""), ("schedd", ACCESS_POINT)):
                free_at[victim] = max(free_at[victim], at + LULL)
        while not (free := [card for card in deck if free_at[KINDS[card[0]].victim, card[1]] <= at]):
            deck += [card for card in _deck(random, next(decks)) if card[0] in kinds]
            at += 0.1
        deck.remove(free[0])
        kind, target = free[0]
        at = max([at, *(free_at[victim] for victim in KINDS[kind].spares)])
        fault = Fault(at, kind, target, KINDS[kind].longest * random.uniform(KINDS[kind].least, 1), random.random())
        free_at.update(dict.fromkeys(fault.reserved, at + fault.seconds + RECOVERY))
        yield fault


def _deck(random: Random, number: int) -> list[tuple[str, str]]:
    counts = {name: int(kind.cards * (number + 1)) - int(kind.cards * number) for name, kind in KINDS.items()}
    cards = [(name, random.choice(kind.targets)) for name, kind in KINDS.items() for _ in range(counts[name])]
    return random.sample(cards, len(cards))


def _work(random: Random, end: float) -> Iterator[Cluster | Action]:
    names = (f"job{number}" for number in itertools.count(1))
    # Every site has jobs before the first fault.
    starts = [0.0] * len(SITES) + [CLUSTER_GAP * step for step in range(1, int(end / CLUSTER_GAP))]
    for at, site in zip(starts, itertools.cycle(SITES)):
        retries = random.choice((0, 0, 0, 1, 2))
        failures, fails_over = (0, 1, 1, 9) if retries else (0,), random.random() < 0.3
        jobs = tuple(
            Job(next(names), retries, random.choice(failures), random.choice((0, 0.5, 2, 4)), site, fails_over)
            for _ in range(random.randint(1, 5))
        )
        yield Cluster(at, random.randrange(OWNERS), jobs)
        for job in jobs:
            yield from _meddling(random, job.name, at)


def _pilots(end: float) -> tuple[list[Cluster], list[Action]]:
    """Those that are left at the end show whether renewed proxies reach their sites."""
    starts = [0.0] * len(PILOT_SITES) + [PILOT_GAP * step for step in range(1, int(end / PILOT_GAP))]
    pilots = [
        Cluster(at, number % OWNERS, (Job(f"pilot{number}", site=site, pilot=True),))
        for number, (at, site) in enumerate(zip(starts, itertools.cycle(PILOT_SITES)))
    ]
    early = [each for each in pilots if each.at + 2 * PILOT_LIFE < end]
    return pilots, [Action(each.at + PILOT_LIFE, "dismiss", each.jobs[0].name) for each in early]


def _meddling(random: Random, job: str, at: float) -> Iterator[Action]:
    stories: list[list[Verb]] = [
        [],
        ["hold", "release"],
        ["hold", "release", "hold", "release"],
        ["hold", "remove"],
        ["hold", "release", "remove"],
        ["remove"],
        ["move"],
        ["move", "move"],
        ["hold", "move", "release"],
        ["move", "remove"],
    ]
    for step, verb in enumerate(random.choices(stories, weights=(9, 4, 2, 1, 1, 2, 3, 1, 1, 1))[0]):
        at += random.uniform(0.05, 3 if step or verb == "move" else 10)
        yield Action(at, verb, job)
