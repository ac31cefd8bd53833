"""Whole sites, judged with the shipped settings over made-up histories."""

import random
from itertools import cycle, islice

import pytest

from benchmarks.false_alarms import HOUR, Job, alarms, good_fleet
from gridmanager.core.shares import Share, by_chance, matched, usual


def jobs(site, count, seconds=900, failing=0.0, owners=("ann",), begin=0, over=600):
    """They start evenly, and the failures are spread evenly among them."""
    starts = [begin + over * number / count for number in range(count)]
    return [
        Job(site, owner, start, start, seconds, int((number + 1) * failing) > int(number * failing))
        for number, (start, owner) in enumerate(zip(starts, islice(cycle(owners), count), strict=True))
    ]


def fine(**how):
    return jobs("east", 60, **how) + jobs("west", 60, **how)


def waiting(site, count, owner="ann"):
    return [Job(site, owner, 0, 99 * HOUR, 900, False)] * count


SIX = ("a", "b", "c", "d", "e", "f")
CASES = {
    "47% fail": (fine() + jobs("it", 60, failing=0.47), "flaky"),
    "47% fail, of several owners": (fine(owners=SIX) + jobs("it", 61, failing=0.47, owners=SIX[:5]), "flaky"),
    "47% fail, and 10% elsewhere": (fine(failing=0.1) + jobs("it", 100, failing=0.47), "flaky"),
    "47% fail, beside a worse site": (fine() + jobs("it", 60, failing=0.47) + jobs("worse", 900, 20, 1), "flaky"),
    "47% fail, while only a worse site starts jobs": (
        fine(over=30) + jobs("it", 60, 400, 0.47, begin=60, over=60) + jobs("worse", 24, 400, 1, begin=60, over=60),
        "flaky",
    ),
    "all fail, while only a flaky site starts jobs": (
        fine(over=30) + jobs("it", 24, 400, 1, begin=60, over=60) + jobs("less", 60, 400, 0.47, begin=60, over=60),
        "failing",
    ),
    "47% fail everywhere": (fine(failing=0.47) + jobs("it", 60, failing=0.47), None),
    "47% fail, with nothing to compare": (jobs("it", 60, failing=0.47), None),
    "20% fail": (fine() + jobs("it", 200, failing=0.2), None),
    "3 of 10 fail": (fine() + jobs("it", 10, failing=0.3), None),
    "it is the favourite of an owner whose jobs often fail": (
        fine() + fine(failing=0.4, owners=["bob"]) + jobs("it", 300, failing=0.4, owners=["bob"]) + jobs("it", 4),
        None,
    ),
    "a black hole that exits 0": (fine() + jobs("it", 24, 2), "black_hole"),
    "a black hole, while pilots elsewhere still run": (fine(seconds=48 * HOUR) + jobs("it", 24, 2), "black_hole"),
    "a black hole that takes minutes": (fine(seconds=48 * HOUR) + jobs("it", 24, 200), "black_hole"),
    "a black hole, beside another": (fine() + jobs("it", 24, 2) + jobs("worse", 900, 2), "black_hole"),
    "a black hole whose runs vary": (fine() + jobs("it", 14, 1) + jobs("it", 10, 9), "black_hole"),
    "half of the runs are short": (fine() + jobs("it", 60, 2) + jobs("it", 60, 280), None),
    "a black hole, of several owners": (fine(owners=SIX) + jobs("it", 24, 2, owners=SIX), "black_hole"),
    "no work anywhere": (fine(seconds=3) + jobs("it", 500, 2), None),
    "the work dries up": (
        fine(seconds=1500) + fine(seconds=3, begin=1800) + jobs("it", 500, 2, begin=1800, over=60),
        None,
    ),
    "an owner with short jobs": (fine() + jobs("it", 500, 2, owners=["bob"]), None),
    "a faster site": (fine() + jobs("it", 60, 290), None),
    "24 of 24 fail, over six owners": (fine(owners=SIX) + jobs("it", 24, failing=1, owners=SIX), "failing"),
    "24 of 24 fail, with nothing to compare": (jobs("it", 24, failing=1, owners=SIX), "failing"),
    "an owner's jobs fail everywhere": (fine(failing=1) + jobs("it", 500, failing=1), None),
    "a broken release reaches a busy site first": (
        fine() + fine(seconds=5, failing=1, begin=1800) + jobs("it", 500, 5, 1, begin=1800, over=60),
        None,
    ),
    "the few that fail are the first to end": (
        jobs("it", 950, 24 * HOUR, over=30) + jobs("it", 50, 10, failing=1, over=30),
        None,
    ),
    "24 are sent, and none starts": (fine() + waiting("it", 24), "stalled"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_a_site_is_called(name):
    history, verdict = CASES[name]
    found = alarms(history, (7 if verdict == "stalled" else 2) * HOUR)
    assert [each.verdict for each in found if (each.site, each.owner) == ("it", None)] == [verdict] * bool(verdict)


@pytest.mark.parametrize(("how", "verdict"), [({"failing": 1}, "failing"), ({"seconds": 1}, "black_hole")])
def test_one_owner_cannot_get_a_site_blamed_that_runs_the_jobs_of_another(how, verdict):
    hostile = fine(owners=["eve"]) + jobs("it", 2000, owners=["eve"], begin=900, **how)
    found = alarms(jobs("it", 12, over=1800) + hostile, HOUR)
    assert [(each.owner, each.verdict) for each in found] == [("eve", verdict)]


def test_a_few_jobs_that_run_elsewhere_do_not_put_off_the_verdict_on_a_site_that_has_run_none():
    history = jobs("east", 4, 48 * HOUR, over=10) + waiting("east", 16) + jobs("it", 24, 1, 1, begin=20, over=30)
    assert [(each.site, each.verdict) for each in alarms(history, 300) if not each.owner] == [("it", "failing")]


@pytest.mark.parametrize("seed", range(3))
def test_good_sites_are_left_alone(seed):
    assert list(alarms(good_fleet(seed), 6 * HOUR)) == []


MISLEADING = {
    "a broken pilot was mended before more jobs started elsewhere": (10071, "owner1", 15),
    "the work came back just after a burst": (10197, "owner0", 4),
    "half of a burst's successes have ended, and half still run": (10133, "owner0", 20),
    "a fast site's jobs are the first to fail at their end": (10213, "owner2", 6),
    "jobs that run elsewhere have yet to fail": (10101, "owner3", 17),
}


@pytest.mark.parametrize(("seed", "owner", "hour"), MISLEADING.values(), ids=MISLEADING)
def test_hours_in_which_a_good_site_looks_bad(seed, owner, hour):
    begin = (hour - 2) * HOUR
    theirs = (job for job in good_fleet(seed) if job.owner == owner and job.start >= begin)
    history = [job._replace(queued=max(job.queued - begin, 0), start=job.start - begin) for job in theirs]
    assert list(alarms(history, 3 * HOUR)) == []


@pytest.mark.parametrize("verdict", ["flaky", "black_hole"])
def test_a_site_that_goes_bad_among_good_ones_is_the_only_one_named(verdict):
    chance, history = random.Random(1), good_fleet(1)
    twins = [job._replace(site="it") for job in history if job.start < 4 * HOUR]
    if verdict == "flaky":
        twins = [job._replace(failed=True, seconds=job.seconds / 2) if chance.random() < 0.47 else job for job in twins]
    else:
        twins = [job._replace(seconds=2, failed=False) for job in twins]
    found = list(alarms(history + twins, 4 * HOUR))
    assert {each.site for each in found} == {"it"}
    assert verdict in [each.verdict for each in found if each.owner is None]


def test_the_chance_is_fishers():
    assert by_chance(Share(3, 4), Share(1, 4)) == pytest.approx(17 / 70)  # The lady tasting tea.
    assert by_chance(Share(10, 10), Share(0, 10)) == pytest.approx(1 / 184_756)
    assert by_chance(Share(1, 10), Share(5, 10)) == by_chance(Share(), Share()) == 1


def test_what_is_usual_elsewhere():
    assert usual([Share(1, 50), Share(3, 50), Share(900, 900)]) == Share(4, 100)
    here, there = matched([(Share(36, 90), Share(40, 100)), (Share(0, 10), Share(0, 9000))])
    assert here.rate == pytest.approx(there.rate)
