"""Something goes wrong before each write and each call of each way through the lifecycle, and no job is the worse."""

from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, takewhile
from operator import eq

import pytest

from benchmarks.chaos.event_order import disorder
from gridmanager.bindings.ads import value
from gridmanager.core.jobs import Status
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans import mirroring
from gridmanager.core.plans.changes import Kind, Set
from gridmanager.core.plans.facts import Action
from gridmanager.core.plans.steps import STAGES
from tests.plans.world import THERE, USERS_REASON, Crash, World


@dataclass(eq=False)
class Story:
    """`twist` happens once, when the job is next at rest with its copy in the status `at`."""

    twist: object = None
    at: Status = Status.IDLE
    attributes: dict = field(default_factory=dict)
    runs: int = 1
    ends: Status = Status.COMPLETED
    holds: int = 0


def lose(world):
    world.copies.clear()


def deny(world):
    world.away, world.copies = world.copies, {}


def deny_for_good(world):
    world.away, world.copies = {}, {}


def renew(world):
    world.now += 500
    world.proxy_expiry = 2 * 10**9


def setting(**values):
    return lambda world: vars(world).update(values)


def edit(name):
    return lambda world: (world.schedd.ad.update({name: True}), world.schedd.sync())


def hold_and_edit(world):
    world.schedd.hold()
    world.schedd.ad["GridResource"], world.edited = THERE, True
    world.schedd.sync()


STORIES = {
    "plain": Story(),
    "retry": Story(attributes={"OnExitRemove": "ExitCode == 0 || NumJobCompletions > 1", "JobMaxRetries": "1"}, runs=2),
    "exit hold": Story(attributes={"OnExitHold": "ExitCode =!= 0"}, runs=2, holds=1),
    "site hold": Story(lambda world: world.copy.enter(Status.HELD, (12, 2)), holds=1),
    "hold by the site's administrator": Story(lambda world: world.copy.enter(Status.HELD, (1, 0)), holds=1),
    "user hold": Story(lambda world: world.schedd.hold(), Status.RUNNING, holds=1),
    "edited while held": Story(hold_and_edit, holds=1),
    "eviction": Story(lambda world: world.copy.enter(Status.IDLE), Status.RUNNING),
    "lost": Story(lose, holds=1),
    "lost while held": Story(lambda world: (world.schedd.hold(), lose(world)), holds=1),
    "denied for a while": Story(deny, holds=1),
    "denied for good": Story(deny_for_good, holds=1),
    "barred move": Story(setting(move="barred")),
    "removal": Story(lambda world: world.schedd.remove(), runs=0, ends=Status.REMOVED),
    "move": Story(setting(move="gentle")),
    "forced move": Story(setting(move="forced"), Status.RUNNING, runs=2),
    "move from a dead site": Story(setting(move="forced", down=True)),
    "outage": Story(setting(down=True), Status.RUNNING),
    "proxy": Story(renew),
    "policy hold": Story(edit("Bad"), attributes={"PeriodicHold": "Bad && ReleaseReason =?= undefined"}, holds=1),
    "policy removal": Story(edit("Bad"), attributes={"PeriodicRemove": "Bad"}, runs=0, ends=Status.REMOVED),
    "nonessential": Story(
        edit("Bad"), attributes={"PeriodicHold": "Bad", "Nonessential": "true"}, runs=0, ends=Status.REMOVED
    ),
    "removal before submission": Story(attributes={"PeriodicRemove": "true"}, runs=0, ends=Status.REMOVED),
    "no site": Story(attributes={"GridResource": '"condor"'}, holds=1),
}


def crash(world):
    raise Crash


def restart_the_schedd(world):
    world.schedd.restart()
    raise Crash


def crash_as_the_site_goes_down(world):
    world.down = True
    raise Crash


def crash_and_lose_the_database(world):
    world.noted = set()
    raise Crash


def hold_and_release(world):
    if world.schedd.hold():
        world.users_release = world.schedd.release()


def fill_the_disk(world):
    world.full_disk = True


def hold(world):
    world.users_hold = world.schedd.hold()


def remove(world):
    world.users_removal = world.schedd.remove()


def release(world):
    world.users_release = world.schedd.release()


def play(story, fault=None, at=0):
    world = World(lambda world, number: number == at and fault(world), **story.attributes)
    world.users_hold = world.users_removal = world.users_release = world.edited = False
    schedd, twist = world.schedd, story.twist
    for _ in range(100):
        served = world.serve()
        if world.users_hold:
            assert (schedd.status, schedd.ad["HoldReason"], schedd.ad["HoldReasonCode"]) == (5, USERS_REASON, 1)
        if served:
            continue
        if schedd.left is not None:
            return world
        assert schedd.external is (schedd.status is not Status.HELD) or schedd.status is Status.REMOVED
        if world.down:
            assert (Kind.TERMINATED in schedd.log) is (schedd.status is Status.COMPLETED)
            world.down = False
        elif world.away and world.copy is None and schedd.ad["GridJobId"].split()[-1] in world.away:
            world.copies, world.away = world.copies | world.away, {}
        elif schedd.status is Status.HELD:
            assert schedd.log.count(Kind.HELD) == schedd.holds or world.users_release
            if schedd.ad["GridResource"] == "condor":
                schedd.ad["GridResource"] = THERE
            world.users_hold = False
            schedd.release()
        elif twist and world.copy and world.copy.status is story.at:
            twist, _ = None, twist(world)
        elif world.copy and world.copy.status is Status.IDLE:
            world.start()
        elif world.copy:
            world.copy.enter(Status.COMPLETED)
    raise AssertionError(f"the job never ends: {world.points[-12:]}")


def assert_well(story, fault, world):
    schedd = world.schedd
    ends = Status.REMOVED if world.users_removal else story.ends
    assert schedd.status is ends
    finals = [kind for kind in schedd.log if kind in (Kind.TERMINATED, Kind.ABORTED)]
    assert finals == [Kind.ABORTED if ends is Status.REMOVED else Kind.TERMINATED]
    assert_each_event_is_logged_once(story, fault, world)
    # A release that comes before the trouble is mended, or known, leads to another hold.
    assert schedd.holds <= story.holds + (fault in (hold, release, hold_and_release))
    # A copy that never started is found by its tag and removed, and so is one that a forced move left behind.
    assert not [copy for copy in world.copies.values() if copy.staged and not world.move]
    if world.users_removal:
        assert value(schedd.ad, "RemoveReason") == USERS_REASON
        assert world.runs <= story.runs
    else:
        assert world.runs == world.fetched == story.runs
    if ends is Status.COMPLETED:
        assert "JobMaxRetries" not in story.attributes or schedd.ad["NumJobCompletions"] == 2
        assert (schedd.ad["GridResource"] == THERE) is (
            world.move in ("gentle", "forced") or "GridResource" in story.attributes or world.edited
        )
        assert not world.edited or schedd.ad["GridJobId"].startswith(THERE)
        assert value(schedd.ad, "GridManagerIntent") is None


def assert_each_event_is_logged_once(story, fault, world):
    schedd, log = world.schedd, world.schedd.log
    assert log.count(Kind.GRID_SUBMIT) == len(schedd.stored)
    assert log.count(Kind.HELD) == schedd.holds
    # Only a release in the instant before we log a hold of our own is ever out of order. It is then repeated.
    assert list(disorder(log, early_releases=int(fault in (release, hold_and_release) and story.holds > 0))) == []
    if fault not in (hold, release, remove, hold_and_release):
        # A copy that was made and never started is replaced.
        assert once_each(log) == once_each(undisturbed(story))


def once_each(log):
    return [kind for kind, after in pairwise([*log, None]) if not kind == after == Kind.GRID_SUBMIT]


@cache
def undisturbed(story):
    return play(story).schedd.log


def shared(one, other):
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def interruptions(story, fault):
    """The plain story covers the beginning and the end that another shares with it."""
    points, plain = play(story).points, [] if story is STORIES["plain"] else play(STORIES["plain"]).points
    first, last = shared(points, plain), shared(points[::-1], plain[::-1])
    for at in range(max(first, 1), min(len(points) - last + 1, len(points)) + 1):
        yield at, play(story, fault, at)


@pytest.mark.parametrize(
    "fault",
    [crash, crash_and_lose_the_database, restart_the_schedd, fill_the_disk, hold, release, hold_and_release, remove],
)
@pytest.mark.parametrize("name", STORIES)
def test_every_change_of_every_plan_can_be_interrupted(name, fault):
    story = STORIES[name]
    for at, world in interruptions(story, fault):
        try:
            assert_well(story, fault, world)
        except AssertionError as error:
            raise AssertionError(f"before {world.points[at - 1]}, point {at} of {world.points}") from error


def test_the_stories_reach_every_step():
    reached = {step for story in STORIES.values() for step, _ in play(story).points}
    reached |= {
        step
        for fault in (crash, crash_as_the_site_goes_down, remove)
        for _, world in interruptions(STORIES["plain"], fault)
        for step, _ in world.points
    }
    assert set(STAGES) == set(Step) - {Step.LOOK}
    reached_stages = {STAGES[step] for step in reached} | {STAGES[Step.MIRROR][1:]}  # That part copies the usage.
    # These are in test_stopping.py, except KILL, which is in tests/arc/test_denials.py and the simulation.
    stopping = {STAGES[each] for each in (Step.DECIDE_STOP, Step.KILL, Step.STOP)}
    assert reached_stages == set(STAGES.values()) - stopping


def test_a_plain_job_logs_its_three_events():
    assert play(STORIES["plain"]).schedd.log == [Kind.GRID_SUBMIT, Kind.EXECUTE, Kind.TERMINATED]


def test_an_outage_is_logged_from_its_beginning_to_its_end():
    outage = [Kind.RESOURCE_DOWN, Kind.STATUS_UNKNOWN, Kind.RESOURCE_UP, Kind.STATUS_KNOWN]
    assert play(STORIES["outage"]).schedd.log == [Kind.GRID_SUBMIT, Kind.EXECUTE, *outage, Kind.TERMINATED]


def test_a_job_that_is_removed_as_its_copy_is_made_is_never_started():
    at = play(STORIES["plain"]).points.index((Step.SUBMIT, Action.CREATE)) + 1
    assert (Step.SUBMIT, Action.START) not in play(STORIES["plain"], remove, at).points


def test_a_status_written_with_no_guard_is_caught(monkeypatch):
    monkeypatch.setattr(mirroring, "Enter", lambda status: Set({"JobStatus": int(status)}))
    with pytest.raises(AssertionError):
        list(interruptions(STORIES["plain"], hold))


def test_a_hold_reason_that_the_schedd_brings_back_is_cleared():
    story = Story(lambda world: world.schedd.ad.update({"HoldReason": "Spooling", "ReleaseReason": "Spooled"}))
    assert value(play(story).schedd.ad, "HoldReason") is None


def test_a_hold_of_a_nonessential_job_costs_no_output_that_waits_at_its_site():
    def held_as_it_ends(world):
        world.copy.enter(Status.COMPLETED)
        world.schedd.hold()

    world = play(Story(held_as_it_ends, Status.RUNNING, {"Nonessential": "true"}))
    assert (world.runs, world.fetched) == (1, 1)
