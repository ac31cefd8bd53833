"""How often the shipped rules blame a good site: `python -m benchmarks.false_alarms --fleets 500`.

Each seed makes a fleet of good sites and owners whose jobs misbehave in the ways that are nobody's fault but their own.
It runs for a day from an empty queue, through the real rules on a virtual clock. No daemon is needed.
"""

import argparse
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from gridmanager.core import comparison, judging
from gridmanager.core.comparison import MOMENTS, Census, Comparison, Elsewhere
from gridmanager.core.outcomes import Evidence, Outcome
from gridmanager.core.verdicts import BAD, TROUBLED, Run, Sample, Standing, Verdict
from gridmanager.settings.schema import Quality

RULES = Quality()
START, HOUR, DAY = 1_800_000_000, 3600, 86400
STEP = 60  # Seconds between polls, as shipped.
LONGEST_WAIT = 4 * HOUR  # A site that starts nothing for `stalled_after` is not a good one.
SAMPLE = Sample("1.0", None, None)


class Job(NamedTuple):
    site: str
    owner: str
    queued: float
    start: float
    seconds: float
    failed: bool


class Alarm(NamedTuple):
    """`owner` is None for the whole site."""

    site: str
    owner: str | None
    verdict: Verdict
    after: int
    finding: str | None


def between(chance: random.Random, low: float, high: float) -> float:
    """Each order of magnitude is as likely as the next."""
    return math.exp(chance.uniform(math.log(low), math.log(high)))


class Owner:
    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._run, self._spread = between(chance, 120, DAY), chance.uniform(0.1, 1)
        self._failing = chance.choice([0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3])
        self._fails_when = chance.choice(["at once", "at any time", "at the end"])
        self._gives_up_after = between(chance, 2, 600)
        self._no_work = self._periods(chance.choice([0, 2, 4]), [0.3, 0.8, 0.95, 1], 12 * HOUR)
        self._broken = self._periods(chance.choice([0, 0, 1, 2]), [0.5, 1], 4 * HOUR)

    def _periods(self, count: int, shares: list[float], longest: float) -> list[tuple[float, float, float]]:
        starts = [self._chance.uniform(-HOUR, DAY) for _ in range(count)]
        return [(each, each + between(self._chance, 600, longest), self._chance.choice(shares)) for each in starts]

    def _is_hit(self, periods: list[tuple[float, float, float]], start: float) -> bool:
        return any(begin <= start < end and self._chance.random() < share for begin, end, share in periods)

    def run(self, start: float, speed: float, luck: float) -> tuple[float, bool]:
        """How long a job that starts then runs, and whether it fails."""
        chance = self._chance
        seconds = self._run * chance.lognormvariate(0, self._spread) / speed
        if self._is_hit(self._broken, start):
            return chance.uniform(1, 30), True
        if self._is_hit(self._no_work, start):
            return self._gives_up_after * chance.uniform(0.8, 1.25) + chance.uniform(0, 3), False
        if chance.random() >= self._failing * luck:
            return seconds, False
        when = {"at once": chance.uniform(1, 60), "at any time": seconds * chance.random(), "at the end": seconds}
        return when[self._fails_when], True


def good_fleet(seed: int) -> list[Job]:
    chance, jobs = random.Random(seed), []
    sites = {
        f"site{number}": (between(chance, 0.6, 1.6), chance.uniform(0.8, 1.2), between(chance, 10, 1800))
        for number in range(chance.randint(4, 20))
    }
    for name in [f"owner{number}" for number in range(chance.randint(1, 4))]:
        owner, used = Owner(chance), chance.sample(sorted(sites), chance.randint(max(3, len(sites) // 2), len(sites)))
        bursts = [0.0] * chance.randint(0, 1) + [chance.uniform(0, DAY) for _ in range(chance.choice([0, 2, 6]))]
        for site in used:
            speed, luck, wait = sites[site]
            times = [chance.uniform(0, DAY) for _ in range(round(24 * between(chance, 0.5, 60)))]
            times += [at for at in bursts if chance.random() < 0.7 for _ in range(round(between(chance, 5, 100)))]
            for queued in times:
                start = queued + min(wait * chance.lognormvariate(0, 1), LONGEST_WAIT)
                jobs.append(Job(site, name, queued, start, *owner.run(start, speed, luck)))
    return jobs


@dataclass
class _Place:
    standing: Standing = field(default_factory=Standing)
    idle: dict[int, float] = field(default_factory=dict)
    running: dict[int, int] = field(default_factory=dict)

    def census(self, now: int) -> Census:
        running = [Run(start, now - start) for start in self.running.values()]
        return Census(len(self.idle), 0, next(iter(self.idle.values()), None), True, running)


def alarms(jobs: list[Job], seconds: int = DAY) -> Iterator[Alarm]:
    """Each bad verdict as it begins, on a site or on one owner's jobs there. Times count from 0."""
    changes = defaultdict(list)
    for number, job in enumerate(jobs):
        for stage, at in enumerate((job.queued, job.start, job.start + job.seconds)):
            changes[int(at // STEP) + 1].append((at, stage, number))
    sites: defaultdict[str, Standing] = defaultdict(Standing)
    places: defaultdict[str, defaultdict[str, _Place]] = defaultdict(lambda: defaultdict(_Place))
    for step in range(seconds // STEP + 1):
        now, due = START + step * STEP, defaultdict(set)
        for at, stage, number in sorted(changes.pop(step, ())):
            job = jobs[number]
            place = places[job.site][job.owner]
            if stage == 0:
                place.idle[number] = START + at
                sites.setdefault(job.site, Standing())
                continue
            if stage == 1:
                del place.idle[number]
                place.running[number], outcome = int(START + at), Outcome(START + at, started=True)
            else:
                del place.running[number]
                evidence = Evidence.FAILED if job.failed else Evidence.SUCCEEDED
                outcome = Outcome(START + at, evidence=evidence, seconds=job.seconds, exited=True)
                due[job.site].add(job.owner)
            for standing in (place.standing, sites[job.site]):
                standing.note(outcome, SAMPLE, RULES)
        everyone = due if step % 10 else {site: set(owners) for site, owners in places.items()}
        chosen = {
            site: everyone[site] for site in everyone if step % 60 == 0 or _is_suspect(sites[site], places[site], now)
        }
        yield from _review(sites, places, chosen, now)


def _is_suspect(site: Standing, places: dict[str, _Place], now: int) -> bool:
    """Most sites have too few failures and short runs for any verdict, and reviewing those hourly saves much time."""
    standings, bad, short, is_often = [each.standing for each in places.values()], 0, 0, False
    if any(each.verdict in TROUBLED for each in (site, *standings)):
        return True
    for standing in standings:
        standing.age(now, RULES)
        counts, quick = standing.charges, sum(run.seconds <= MOMENTS for run in standing.runs)
        bad, is_often = bad + counts.bad, is_often or counts.bad >= max(RULES.flaky_share * counts.total, 1)
        short += (
            len(standing.runs) if 2 * quick >= sum(run.start >= now - RULES.window for run in standing.runs) > 0 else 0
        )
    return (is_often and bad >= RULES.flaky_share * RULES.min_jobs) or short >= RULES.bad_share * RULES.min_jobs


def _review(
    sites: dict[str, Standing], places: dict[str, defaultdict[str, _Place]], due: dict[str, set[str]], now: int
) -> Iterator[Alarm]:
    census = cache(lambda site, owner: places[site][owner].census(now))

    @cache
    def other_sites(owner: str) -> Callable[[str], list[Elsewhere]]:
        used = {site: there[owner].standing for site, there in places.items() if owner in there}
        found = {site: Elsewhere.of(standing, census(site, owner), now, RULES) for site, standing in used.items()}
        return comparison.other_sites(found, RULES.min_jobs)

    def elsewhere(owner: str, site: str) -> list[Elsewhere]:
        return other_sites(owner)(site)

    for site in due:
        standings = {**{owner: place.standing for owner, place in places[site].items()}, None: sites[site]}
        before = {owner: standing.verdict for owner, standing in standings.items()}
        owners = {
            owner: Comparison(place.standing, census(site, owner), partial(elsewhere, owner, site), now, RULES)
            for owner, place in places[site].items()
        }
        for owner in sorted(due[site]):
            judging.review(owners[owner], now, RULES)
        judging.review_site(sites[site], list(owners.values()), now, RULES)
        for owner, standing in standings.items():
            if standing.verdict and standing.verdict in BAD and before[owner] not in BAD:
                yield Alarm(site, owner, standing.verdict, now - START, standing.finding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first fleet")
    arguments, total = parser.parse_args(), Counter[str]()
    for seed in range(arguments.seed, arguments.seed + arguments.fleets):
        jobs = good_fleet(seed)
        total.update({"site-days": len({job.site for job in jobs}), "jobs": len(jobs)})
        for alarm in alarms(jobs):
            total["alarms on one owner's jobs at a site" if alarm.owner else "alarms on a site"] += 1
            print(f"seed {seed}:", *alarm, flush=True)
        if (seed + 1 - arguments.seed) % 10 == 0 or seed + 1 == arguments.seed + arguments.fleets:
            print(f"Up to seed {seed}:", ", ".join(f"{count:,} {what}" for what, count in total.items()), flush=True)


if __name__ == "__main__":
    main()
