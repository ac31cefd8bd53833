"""At a site that can't hold a copy, a hold stops it and a release starts afresh, whatever goes wrong on the way."""

from dataclasses import replace

import pytest

from gridmanager import drivers
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.queue_writer import Round
from gridmanager.access_point.requests import JobPlan, Write
from gridmanager.bindings.ads import value
from gridmanager.core.jobs import Intent, Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans import intents
from gridmanager.core.plans.changes import Kind
from gridmanager.core.plans.facts import Action, Case, Result
from tests.plans.test_interruptions import (
    STORIES,
    Story,
    assert_well,
    crash,
    crash_as_the_site_goes_down,
    deny,
    edit,
    hold,
    interruptions,
    play,
    release,
    remove,
    restart_the_schedd,
)
from tests.plans.world import RELEASED, THERE


@pytest.fixture(autouse=True)
def sites_cannot_hold(monkeypatch):
    kind = replace(drivers.GRID_TYPES["condor"], holds=False)
    monkeypatch.setattr("gridmanager.access_point.job_ads.grid_type_of", lambda text: kind)


def held(world):
    world.schedd.hold()


def unseen(world):
    world.schedd.hold()
    world.schedd.release()


def while_down(world):
    world.down = True
    world.schedd.hold()


def by_a_daemon(world):
    world.schedd.hold(code=0)


POLICY = {"PeriodicHold": "Bad && ReleaseReason =?= undefined"}
HOLDS = {
    "while it waits": Story(held, holds=1),
    "while it runs": Story(held, Status.RUNNING, runs=2, holds=1),
    "released before we look": Story(unseen, Status.RUNNING, runs=2, holds=1),
    "while its site is down": Story(while_down, Status.RUNNING, runs=2, holds=1),
    "by policy": Story(edit("Bad"), Status.RUNNING, POLICY, runs=2, holds=1),
    "by a daemon": Story(by_a_daemon, Status.RUNNING, holds=1),
    "as denied by its site": Story(deny, Status.RUNNING, holds=1),
}


@pytest.mark.parametrize("fault", [crash, restart_the_schedd, crash_as_the_site_goes_down, release, remove])
@pytest.mark.parametrize("name", HOLDS)
def test_only_a_hold_that_somebody_meant_costs_a_run(name, fault):
    story = HOLDS[name]
    for at, world in interruptions(story, fault):
        if world.users_release and story.twist is deny:
            continue  # That is a person's word that it may run twice.
        assert world.runs == world.fetched == story.runs or world.users_removal, world.points[:at]
        assert not [copy for copy in world.copies.values() if copy.staged], world.points[:at]
        if name != "released before we look" and not (fault is crash_as_the_site_goes_down or "down" in name):
            assert_well(story, fault, world)


def test_the_log_has_no_eviction_and_a_second_submission():
    life = [Kind.GRID_SUBMIT, Kind.EXECUTE]
    assert play(HOLDS["while it runs"]).schedd.log == [*life, Kind.HELD, RELEASED, *life, Kind.TERMINATED]


def test_a_job_that_is_held_as_its_copy_is_made_is_started_only_after_its_release():
    actions = [name for _, name in play(STORIES["plain"]).points]
    points = [name for _, name in play(STORIES["plain"], hold, actions.index(Action.CREATE) + 1).points]
    assert (points.count(Action.CREATE), points.count(Action.START)) == (2, 1)


@pytest.mark.parametrize("action", [hold, remove])
def test_the_time_of_the_stopped_run_is_added(action):
    def after_a_minute(world):
        world.schedd.ad.update({"ShadowBday": world.now + 1 - 60, "RemoteWallClockTime": 5.0})
        action(world)

    ad = play(Story(after_a_minute, Status.RUNNING)).schedd.ad
    assert (ad["RemoteWallClockTime"], value(ad, "ShadowBday")) == (65, None)


@pytest.mark.parametrize(
    ("status", "is_seen", "runs"),
    [
        pytest.param(Status.COMPLETED, True, 1, id="its output waits at the site"),
        pytest.param(Status.COMPLETED, False, 1, id="and it is released before we look"),
        pytest.param(Status.RUNNING, True, 2, id="it runs"),
    ],
)
def test_a_hold_of_a_job_that_is_held_already_stops_only_a_copy_that_has_not_ended(status, is_seen, runs):
    def held_twice(world):
        world.copy.enter(status)
        by_a_daemon(world)
        while world.serve():
            pass
        world.schedd.hold(once_more=True)
        while is_seen and world.serve():
            pass
        world.schedd.release()

    world = play(Story(held_twice, Status.RUNNING))
    assert world.runs == world.fetched == runs


@pytest.mark.parametrize("is_seen", [True, False], ids=["the second hold is seen", "it is released before we look"])
def test_output_that_could_not_be_written_is_kept_through_a_hold_that_follows_ours_at_once(is_seen):
    def held_twice(world):
        world.copy.enter(Status.COMPLETED)
        world.output_is_blocked = True
        while world.schedd.status is not Status.HELD:
            world.serve()
        assert world.schedd.external
        world.output_is_blocked = False
        world.schedd.hold(once_more=True)
        while is_seen and world.serve():
            pass
        world.schedd.release()

    world = play(Story(held_twice, Status.RUNNING))
    assert world.runs == world.fetched == 1


def test_a_hold_and_release_during_the_fetch_are_noticed_although_they_fall_into_one_second():
    def in_the_same_second(world):
        entered = world.schedd.ad["EnteredCurrentStatus"]
        unseen(world)
        world.schedd.ad["EnteredCurrentStatus"] = entered

    story = Story(lambda world: (world.start(), world.copy.enter(Status.COMPLETED)))
    fetch = [name for _, name in play(story).points].index(Action.FETCH_OUTPUT) + 1
    assert play(story, in_the_same_second, fetch).runs == 2


def test_an_owners_note_that_output_waits_does_not_keep_a_held_job_running():
    def forged(world):
        world.schedd.ad["GridManagerHoldsBefore"] = f"output {next(iter(world.copies))}"
        world.schedd.hold()

    assert play(Story(forged, Status.RUNNING)).runs == 2


def test_a_count_of_holds_that_was_noted_for_another_copy_stops_nothing():
    def resubmitted_by_stock(world):
        unseen(world)
        world.schedd.ad["GridManagerHoldsBefore"] = "0 another"

    assert play(Story(resubmitted_by_stock, Status.RUNNING)).runs == 1


@pytest.mark.parametrize("earlier_holds", [0, 2])
def test_a_hold_and_release_just_before_the_job_is_marked_as_completed_cost_that_run(earlier_holds):
    story = Story(attributes={"NumHolds": str(earlier_holds)})
    last_write = len(points := play(story).points) - points[::-1].index((Step.FINISH, "JobStatus"))
    assert (play(story).runs, play(story, unseen, last_write).runs) == (1, 2)


def test_a_move_that_is_asked_for_just_after_a_hold_stops_the_copy_too():
    def held_and_moved(world):
        held(world)
        case = Case(local_job(world.schedd.ad), intent=Intent("move", to=THERE))
        Round(world.schedd, Write([JobPlan(case.local, intents.request_move(case, Result(), 0).changes)])).write()

    world = play(Story(held_and_moved, Status.RUNNING))
    assert (world.runs, world.schedd.ad["GridResource"]) == (2, THERE)
