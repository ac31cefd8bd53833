"""What will happen and when, from the seed alone. Times are in seconds from the start."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from benchmarks.chaos import plan as real
from benchmarks.chaos.plan import ARC, FAR, NEAR, PROXIES, SCHEDDS, TOKENS

BATCH = "batch"  # The site that is like Slurm.
SPARE = "spare"  # A schedd that has only the bad neighbour's jobs, until the timed ones come.
SITES = (*SCHEDDS, ARC, BATCH)
PARTNERS = {**real.PARTNERS, BATCH: NEAR}
OWNERS = ("bea", "cal")
SERVICE, ACCESS_POINT = "service", "access"

GAPS = (0.7, 1.5, 3.0)  # Between the starts of two faults, on average. Each run has one of these.
REST = 3.0  # Left to a victim after a fault.
LULL, FAULTS_PER_LULL = 20.0, 25  # For the service and the access point, so that jobs get somewhere.
FAULTS_PER_CLUSTER = 15
LONGEST_JOB = 20.0
LEASE = 60
PILOT_PATIENCE = 60  # A pilot's policy removes it if it is idle at a greater age than this.


class Kind(NamedTuple):
    weight: float
    victim: str  # Faults with the same victim and target never overlap. All others may.
    targets: tuple[str, ...]
    longest: float


KINDS = {
    "kill service": Kind(3, "service", (SERVICE,), 2),
    "restart service": Kind(1, "service", (SERVICE,), 1),
    "freeze service": Kind(1, "service", (SERVICE,), 15),
    "kill children": Kind(5, "children", (SERVICE,), 0),
    "freeze children": Kind(1, "children", (SERVICE,), 15),
    "kill local schedd": Kind(3, "daemon", (ACCESS_POINT,), 5),
    "freeze local schedd": Kind(1, "daemon", (ACCESS_POINT,), 15),
    "kill site": Kind(4, "daemon", SITES, 25),
    "move site": Kind(2, "daemon", SCHEDDS, 5),
    "freeze site": Kind(4, "daemon", SITES, 30),
    "wipe site": Kind(1, "daemon", SITES, 5),
    "hide files": Kind(0.5, "daemon", (ARC,), 90),
    "kill directory": Kind(2, "directory", SCHEDDS, 15),
    "freeze directory": Kind(2, "directory", SCHEDDS, 20),
    "cut replies": Kind(5, "link", SITES, 10),
    "slow link": Kind(4, "link", SITES, 30),
    "refuse credential": Kind(2, "mapping", SITES, 30),
    "rotate token": Kind(3, "token", OWNERS, 6),
    "renew proxy": Kind(3, "proxy", OWNERS, 6),
}
MISCHIEF = (
    "hanging token",
    "hanging calls",
    "hanging files",
    "many tokens",
    "bogus sites",
    "huge copies",
    "refused edits",
    "huge attribute",
    "stray byte",
)
# What a user does to a job, and how often.
STORIES = {
    "": 7,
    "hold release": 4,
    "hold release hold release": 2,
    "hold remove": 1,
    "hold release remove": 1,
    "remove": 2,
    "move": 3,
    "move move": 1,
    "hold move release": 1,
    "move remove": 1,
}


class Fault(NamedTuple):
    at: float
    kind: str
    target: str
    seconds: float


@dataclass(frozen=True)
class Job(real.Job):
    withdrawn: bool = False  # It never runs, and its policy removes it once it is at its site.
    story: str = ""


class Cluster(NamedTuple):
    at: float
    owner: str
    jobs: tuple[Job, ...]


class Plan(NamedTuple):
    faults: list[Fault]
    clusters: list[Cluster]
    neighbour: str  # Before or after the others in the alphabet, since ties go by name.
    mischief: list[str]
    timed: list[Cluster]  # For when the neighbour is the only trouble left. Their times count from then.


def make_plan(seed: int, count: int, only: Sequence[str] = ()) -> Plan:
    """Each run leaves out some kinds of fault, since one kind can hide what another would show."""
    random = Random(f"plan {seed}")
    kinds = [kind for kind in KINDS if (kind in only if only else random.random() < 0.7)]
    gap = random.choice(GAPS)
    faults = list(_faults(random, count, kinds, gap)) if kinds else []
    end = max([fault.at for fault in faults], default=0.0)
    clusters = [*_pilots(random), *_work(random, end, count // FAULTS_PER_CLUSTER + 1)]
    mischief = [each for each in MISCHIEF if each in only] if only else random.sample(MISCHIEF, random.randint(0, 2))
    return Plan(faults, clusters, random.choice(("abe", "zed")), mischief, list(_timed(random)))


def _faults(random: Random, count: int, kinds: Sequence[str], gap: float) -> Iterator[Fault]:
    at, weights = 2.0, [KINDS[kind].weight for kind in kinds]
    free_at: dict[tuple[str, str], float] = defaultdict(float)
    for number in range(count):
        at += random.uniform(0, 2 * gap)
        if number % FAULTS_PER_LULL == FAULTS_PER_LULL // 2:
            for victim in (("service", SERVICE), ("children", SERVICE), ("daemon", ACCESS_POINT)):
                free_at[victim] = max(free_at[victim], at + LULL)
        while True:
            kind = KINDS[name := random.choices(kinds, weights)[0]]
            if free_at[kind.victim, target := random.choice(kind.targets)] <= at:
                break
            at += 0.1
        fault = Fault(at, name, target, kind.longest * random.uniform(0.05, 1))
        free_at[kind.victim, target] = at + fault.seconds + REST
        yield fault


def _pilots(random: Random) -> Iterator[Cluster]:
    """They run to the end, and so show whether leases and renewed proxies reach their sites."""
    for site in (FAR, TOKENS, PROXIES, ARC, BATCH):
        job = Job(f"pilot-{site}", site=site, pilot=True, leased=site in (FAR, TOKENS))
        yield Cluster(0.0, random.choice(OWNERS), (job,))


def _work(random: Random, end: float, count: int) -> Iterator[Cluster]:
    names = (f"job{number}" for number in itertools.count(1))
    for _ in range(count):
        site, retries, fails_over = random.choice(SITES), random.choice((0, 0, 0, 1, 2)), random.random() < 0.3
        jobs = [
            Job(
                next(names),
                retries,
                random.choice((0, 1, 1, 9)) if retries else 0,
                random.choice((0, 2, 8, LONGEST_JOB)),
                site,
                fails_over,
                story=random.choices(list(STORIES), list(STORIES.values()))[0],
            )
            for _ in range(random.randint(1, 4))
        ]
        yield Cluster(random.uniform(0, end), random.choice(OWNERS), tuple(jobs))


def _timed(random: Random) -> Iterator[Cluster]:
    jobs = [Job(f"timed-{site}", seconds=2, site=site) for site in (*SITES, SPARE)]
    for job in (*jobs, Job("timed-policy", withdrawn=True)):
        yield Cluster(random.uniform(0, 30), random.choice(OWNERS), (job,))
