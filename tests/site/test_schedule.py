"""When a site is polled and probed, against a clock that the test turns."""

import pytest

from gridmanager.core.site.schedule import PollSchedule

KEY = ""  # Its slots have no offset.


def run(until, probe=None, at=None, poll_takes=0, probe_interval=5):
    """Returns the seconds at which polls and probes began. `probe` gives their outcomes, and `at` other events."""
    schedule, polls, probes, began = PollSchedule(KEY, 60, probe_interval), [], [], None
    for now in range(1, until + 1):
        if now in (at or {}):
            at[now](schedule, now)
        if began is None and now >= schedule.poll_at:
            polls.append(began := now)
        if began is not None and now >= began + poll_takes:
            schedule.polled(began, now)
            schedule.plan_probe(now)
            began = None
        elif began is None and now >= schedule.probe_at:
            probes.append(now)
            (probe(now) if probe else PollSchedule.all_quiet)(schedule)
            schedule.plan_probe(now)
    return polls, probes


def unexplained(when):
    return lambda now: PollSchedule.bring_forward if when(now) else PollSchedule.all_quiet


def reload(interval=60):
    def apply(schedule, now):
        schedule.configure(interval, 5, now)
        schedule.plan_probe(now)

    return apply


def command(schedule, now):
    schedule.poll_by(now)


POLLS = {
    "the first is at once, and the rest keep their slots": ({}, [1, 60, 120, 180]),
    "a reload moves none": ({"at": dict.fromkeys(range(2, 180, 7), reload())}, [1, 60, 120, 180]),
    "a new interval applies at its next slot": ({"at": {65: reload(40)}}, [1, 60, 80, 120, 160]),
    "one that is asked for leaves a far slot alone": ({"at": {80: command}}, [1, 60, 80, 120, 180]),
    "and takes the place of a near one": ({"at": {100: command}}, [1, 60, 100, 180]),
    "a slow site rests after its answer": ({"poll_takes": 40}, [1, 120]),
    "what a probe can't explain brings one forward": (
        {"probe": unexplained(lambda now: now == 20)},
        [1, 21, 60, 120, 180],
    ),
    "early ones back off": ({"probe": unexplained(lambda now: True)}, [1, 6, 11, 21, 41, 81, 120, 180]),
    "even if the counts stand still meanwhile": (
        {"probe": unexplained(lambda now: now in (5, 10, 15, 25, 45, 85, 125))},
        [1, 6, 11, 21, 41, 81, 120, 180],
    ),
    "until the site is quiet": (
        {"probe": unexplained(lambda now: now < 20 or now == 70)},
        [1, 6, 11, 21, 60, 71, 120, 180],
    ),
}


@pytest.mark.parametrize(("circumstances", "polls"), POLLS.values(), ids=POLLS)
def test_polls(circumstances, polls):
    assert run(180, **circumstances)[0] == polls


PROBES = {
    "they fill the time between polls": ({}, [*range(5, 60, 5), 65, 70]),
    "they can be turned off": ({"probe_interval": None}, []),
    "or be too rare to matter": ({"probe_interval": 60}, []),
    "after a failure they wait for a poll": ({"probe": lambda now: PollSchedule.probe_failed}, [5, 10, 15, 25, 45]),
}


@pytest.mark.parametrize(("circumstances", "probes"), PROBES.values(), ids=PROBES)
def test_probes(circumstances, probes):
    assert run(70, **circumstances)[1] == probes


def test_a_probe_whose_turn_came_late_keeps_the_next_slot():
    schedule = PollSchedule(KEY, 60, 5)
    schedule.polled(0, 0)
    schedule.plan_probe(0)
    schedule.plan_probe(9.5)
    assert (schedule.probe_at, schedule.poll_at) == (10, 60)


@pytest.mark.parametrize("is_large", [True, False])
def test_all_sites_are_probed_at_the_same_moments_and_only_large_polls_come_then(is_large):
    schedules = [PollSchedule(f"site{number}", 60, 5, is_large) for number in range(200)]
    for number, schedule in enumerate(schedules):
        schedule.polled(number / 10, number / 10)
        schedule.plan_probe(number / 10)
    assert {each.probe_at % 5 for each in schedules} == {0}
    assert {round(each.poll_at, 6) % 60 for each in schedules} & set(range(0, 60, 5)) == set(range(0, 60 * is_large, 5))
