"""Four kinds of bad site beside good ones, judged with the shipped `quality` settings, as `status` shows them."""

import time
from types import SimpleNamespace

import pytest

from gridmanager.core.conditions import PHASES
from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, AccessPoint
from tests.harness.queues import PATIENCE
from tests.harness.services import answer, audit, mark, prose, refused, watch
from tests.harness.terminal import on_terminal, widest

# The site's wrapper decides what becomes of a pilot. Its last argument is the pilot's number.
WRAPPERS = {
    "flaky": 'for number; do :; done\n[ $((number * 7 % 15)) -lt 7 ] && exit 1\nexec "$@"',
    "hole": 'echo "pilot $$ found no scratch space" >&2',
    "broken": "exit 1",
}
LONG_NAME = "stalled-hosted-ce29.grid.example.org"
HOLDING = {"SYSTEM_PERIODIC_HOLD": "JobStatus == 1", "SYSTEM_PERIODIC_HOLD_REASON": '"no route"'}
CALM = {"poll": {"interval": "3s"}, "local": {"interval": "1s"}, "ping": {"interval": "3s", "max_interval": "5s"}}
VERDICTS = {"flaky": {"flaky"}, "hole": {"black_hole"}, "broken": {"failing", "black_hole"}, "stalled": {"stalled"}}


@pytest.fixture(scope="module")
def world(module_box):
    box, sites = module_box, {}
    for name, slots in (("east", 16), ("west", 16), ("flaky", 20), ("hole", 3), ("broken", 3)):
        wrapper = box.folder / f"{name}.sh"
        wrapper.write_text("#!/bin/sh\n" + WRAPPERS.get(name, 'exec "$@"') + "\n")
        wrapper.chmod(0o755)
        sites[name] = box.pool(name, slots, {"USER_JOB_WRAPPER": wrapper}, tokens=name == "broken")
    sites |= {"stalled": box.pool(LONG_NAME), "holder": box.pool("holder", extra=HOLDING)}
    ap = AccessPoint(box, **CALM)
    ap.write("pilot", "#!/bin/sh\nexec sleep 3600\n", 0o755)

    def send(name, count, lines=""):
        description = f"universe = grid\ngrid_resource = {sites[name].resource}\nexecutable = pilot\n"
        description += f"arguments = $(Process)\nshould_transfer_files = yes\n{lines}\n"
        description += f"error = $(Cluster).$(Process).err\nqueue {count}"
        return ap.pool.submit(description, ap.owner, ap.folder)

    ap.start()
    waiting = send("stalled", 24, NEVER)
    send("holder", 36)
    ap.seen(waiting, sites["stalled"])
    # `stalled_after` is six hours. Both queues are told that those have passed, before the observer's first look.
    for queue in (ap.pool, sites["stalled"]):
        idle = "JobStatus == 1 && ProcId < 24 && GridResource =!= " + f'"{sites["holder"].resource}"'
        queue.run("condor_qedit", "-constraint", idle, "EnteredCurrentStatus", str(int(time.time()) - 7 * 3600))
    observer = watch(box, ap.pool, **CALM).start()
    for name, count in (("east", 16), ("west", 16), ("flaky", 36), ("hole", 12)):
        send(name, count)
    for number in range(6):
        send("broken", 4, f"scitokens_file = {box.token(ap.folder / f'token{number}', ap.owner)}")
    yield SimpleNamespace(box=box, ap=ap, manager=ap.service, observer=observer, sites=sites, send=send)
    assert ap.service.events("internal_error") == observer.events("internal_error") == []


def rows(service, *options):
    found = answer(service, "status", *options)["sites"]
    return {row["site"].partition("@")[0].partition("-")[0]: row for row in found}


def named(service, expected):
    found = rows(service)
    print({name: (row["verdict"], row["running"], row["succeeded"], row["failed"]) for name, row in found.items()})
    is_named = all(found.get(name, {}).get("verdict") in verdicts for name, verdicts in expected.items())
    return is_named and found["broken"]["failed"] == 24 and found


def test_the_bad_sites_are_named_in_both_modes_and_the_good_ones_are_not(world):
    for site, verdict in (("broken", {}), ("hole", {}), ("flaky", {"verdict": "flaky"})):
        world.observer.wait_event("site_degraded", schedd=world.sites[site].name, timeout=PATIENCE, **verdict)
    not_stalled = {name: verdicts for name, verdicts in VERDICTS.items() if name != "stalled"}
    for service, expected in ((world.observer, VERDICTS), (world.manager, not_stalled)):
        found = wait_for(lambda each=service, wanted=expected: named(each, wanted), "the verdicts", PATIENCE)
        assert [found[name]["condition"] for name in ("east", "west", "holder")] == ["up", "up", "holding"]
        assert {row["state"] for row in found.values()} == {"up"}
        assert all(row["jobs"] == sum(row[phase] for phase in PHASES) for row in found.values())
        assert "against 0% of the same owners' jobs elsewhere" in found["flaky"]["verdict_reason"]
        blamed = {each["schedd"] for each in service.events(("site_degraded", "owner_degraded", "resource_degraded"))}
        assert not blamed & {world.sites["east"].name, world.sites["west"].name}
    tokens = answer(world.observer, "status", "--resource", "broken*")["resources"]
    assert [(row["failed"], row["verdict"]) for row in tokens] == [(4, None)] * 6


def test_a_black_hole_that_exits_with_0_has_a_cause_in_both_modes(world):
    for service in (world.observer, world.manager):
        wait_for(lambda each=service: rows(each)["hole"]["cause"], "the cause", PATIENCE)
        (found,) = answer(service, "failures", "--resource", "hole*")
        assert found["cause"] == rows(service)["hole"]["cause"] == "pilot # found no scratch space"
        assert found["outcome"] == "exit code 0, within moments"


def test_status_is_a_morning_check(world):
    table = on_terminal(world.observer, "status", NO_COLOR="1")
    print(table)
    assert widest(table) <= 80
    assert all(site.name in table for site in world.sites.values())
    assert list(rows(world.observer))[-4:-2] == ["stalled", "flaky"]
    assert set(rows(world.observer, "--trouble")) == {*VERDICTS, "holder"}
    assert 7 * 3600 <= rows(world.observer, "--resource", "stalled*")["stalled"]["oldest_idle_seconds"] < 8 * 3600
    assert rows(world.observer, "--owner", "someone-else") == {}
    assert "no site" in refused(world.observer, "status", "--resource", "nosuch*", status=2)
    assert prose(world.observer, "status", "--by", "resource").count(world.sites["broken"].name) == 6


def test_one_look_shows_the_site_that_holds_everything_and_the_one_that_starts_nothing(world):
    status, report = audit(world.observer)
    bad = {row["site"]: row["verdict_reason"] for row in report["sites"] if row["verdict"]}
    assert (status, bad.keys()) == (1, {world.sites["holder"].name, world.sites["stalled"].name})
    assert bad[world.sites["holder"].name].startswith("it holds 36 of 36 jobs")


def test_verdicts_and_their_beginnings_survive_a_kill(world):
    def verdicts():
        return {name: (row["verdict"], row["verdict_since"]) for name, row in rows(world.observer).items()}

    before, seen = verdicts(), mark(world.observer)
    world.observer.kill()
    world.observer.start().wait_event("poll", after=seen, count=3, schedd=world.sites["east"].name)
    assert verdicts() == before
    assert world.observer.events(("site_degraded", "site_recovered"), after=seen) == []


def test_failures_over_many_tokens_throttle_the_owners_next_token(world):
    world.manager.reload({"quality": {"throttle": True}})
    token = world.box.token(world.ap.folder / "token6", world.ap.owner)
    jobs = world.send("broken", 8, f"scitokens_file = {token}\n{NEVER}")
    wait_for(lambda: "3 trial jobs under way" in str(world.manager.job(jobs[-1])), "the trials", PATIENCE)
    found = rows(world.manager)
    assert (found["broken"]["throttled"], found["broken"]["unsubmitted"] >= 5) == (True, True)
    assert not found["flaky"]["throttled"]
