"""An owner gets nothing through the service that the local schedd would not give it."""

import asyncio
import json
import os
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace

from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.edit_rules import EditRules
from gridmanager.core.jobs import Intent, LocalJob
from gridmanager.core.lifecycle import Step
from gridmanager.core.plans.facts import Case
from gridmanager.core.site.credentials import Credential, Credentials
from gridmanager.service.manage.permissions import Permissions
from gridmanager.service.observe.site_views import jobs_by_part
from gridmanager.service.state.facts import Unsaved
from gridmanager_sandbox import CURRENT, STABLE, SandboxError, wait_for
from tests.harness.desk import NEVER, AccessPoint, Desk, alternatives
from tests.harness.queues import PATIENCE, copies, copy_id, settle
from tests.harness.seeding import plant_copies
from tests.harness.services import answer, polls, refused

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")


@pytest.fixture(scope="module", params=[CURRENT, STABLE])
def grid(request, module_box):
    box, suite = module_box, request.param
    point = AccessPoint(box, box.pool(f"ap-{suite}", suite=suite), failover={"after_idle": "1s"})
    site, forbidden = box.pool(f"site-{suite}", slots=1, suite=suite), box.pool(f"forbidden-{suite}", suite=suite)
    point.start()
    yield point, site, forbidden
    assert not point.service.events("internal_error")
    point.service.stop()


@pytest.fixture
def configure(grid):
    """Adds lines to the access point's configuration for one test, and clears the queues after it."""
    point, site, forbidden = grid
    added = []
    yield lambda lines: (point.pool.configure(lines), added.append(lines))
    for lines in added:
        point.pool.unconfigure(lines)
    point.pool.run("condor_rm", "-all", check=False)
    settle(site, [])
    settle(forbidden, [])


def set_intent(point, job, **intent):
    point.run("condor_qedit", job, "GridManagerIntent", json.dumps(json.dumps(intent)))


@needs_root
@pytest.mark.parametrize("claim", ['+OsUser = "{}"', '+Owner = "{}"', '+User = "{}@localhost"'])
def test_a_submitter_cant_choose_the_account(grid, configure, claim):
    point, site, _ = grid
    victim = Desk(point.box, point.pool, point.box.owners[1])
    secret = victim.write("secret", "the victim's", 0o600)
    try:
        [job] = point.submit(
            site, f"{claim.format(victim.owner)}\nskip_filechecks = true\ntransfer_input_files = {secret}"
        )
    except SandboxError as refusal:
        assert "OsUser" not in claim and "condor_submit failed" in str(refusal)
        return
    point.service.wait_event(("job_held", "job_submitted"), job=job)
    assert not copies(site)
    assert f"can't read {secret}: Permission denied" in point.wait_held(job)


@needs_root
def test_the_account_is_the_one_that_the_schedd_gave_the_user(box):
    user, account = box.owners[:2]
    point = AccessPoint(box, box.pool("ap", extra={"AP_GENERIC_OS_USERS": account}))
    site = box.pool("site", slots=1)
    point.write("events.log", "", 0o666)
    point.start()
    [job] = point.submit(site)
    point.assert_done([job])
    assert (point.pool.history()[0]["Owner"], (point.folder / f"{job}.result").owner()) == (user, account)


@needs_root
def test_a_protected_grid_resource_binds_the_owner_and_not_the_operator(grid, configure):
    point, site, forbidden = grid
    service = point.service
    configure("PROTECTED_JOB_ATTRS = GridResource")
    [job], [listing] = point.submit(site, NEVER), point.submit(site, f"{NEVER}{alternatives(forbidden)}")
    copy = copy_id(point.pool, job)
    for force in (False, True):
        set_intent(point, job, kind="move", to=forbidden.resource, force=force)
        service.wait_event(("job_move_dropped", "job_moved"), job=job, count=1 + force)
        assert "PROTECTED_JOB_ATTRS" in service.events("job_move_dropped", job=job)[-1]["reason"]
    set_intent(point, job, kind="rerun", to=forbidden.resource)
    assert "PROTECTED_JOB_ATTRS" in refused(service, "move", job, "--to", forbidden.resource, user=point.owner)
    service.wait_event(("job_move_dropped", "action_failed"), job=listing)
    polls(service, site)
    assert "PROTECTED_JOB_ATTRS" in answer(service, "why", listing)[0]["candidates"][1]["reason"]
    assert copy_id(point.pool, job) == copy and not copies(forbidden)

    answer(service, "move", job, "--to", forbidden.resource)
    settle(forbidden, [job])


@needs_root
def test_a_forged_intent_clears_no_protected_attribute_and_our_own_still_does(grid, configure):
    point, site, _ = grid
    configure("PROTECTED_JOB_ATTRS = GridJobId, NumJobCompletions, ChirpRank")
    [job] = point.submit(site, NEVER)
    copy = copy_id(point.pool, job)
    set_intent(point, job, kind="lost")
    point.service.wait_event("job_move_dropped", job=job)
    assert copy_id(point.pool, job) == copy

    chirps = "+remote_ChirpRank = 1\n+remote_ChirpOther = 2"
    [retried] = point.submit(site, f"max_retries = 1\n+GridManagerAttempt = -5\n{chirps}", codes="1 0")
    point.assert_done([retried], runs=2)
    [ad] = point.pool.history(f"ClusterId == {retried.split('.')[0]}")
    assert (ad["NumJobCompletions"], ad.get("ChirpRank"), ad["ChirpOther"]) == (2, None, 2)


def test_a_move_that_the_schedd_would_refuse_touches_nothing(grid, configure):
    point, site, forbidden = grid
    configure("IMMUTABLE_JOB_ATTRS = GridResource")
    [job] = point.submit(site, NEVER)
    point.seen([job], site)
    assert "IMMUTABLE_JOB_ATTRS" in refused(point.service, "move", job, "--to", forbidden.resource, "--timeout", "10s")
    assert copies(site, "JobStatus == 1") == [job] and "GridManagerIntent" not in point.pool.job(job)


@needs_root
def test_a_job_cant_pass_for_another_or_bring_another_schedds_copies_within_reach(grid, configure):
    point, site, _ = grid
    other = Desk(point.box, point.pool, point.box.owners[1])
    [theirs], [own] = other.submit(site, NEVER), point.submit(site, "hold = true")
    point.seen([theirs], site)
    point.run("condor_qedit", own, "GlobalJobId", f'"{point.pool.job(theirs)["GlobalJobId"]}"')
    assert "GlobalJobId" in point.service.wait_event("job_invalid", job=own)["reason"]

    # Another schedd has sent this for the other owner, and is about to send its input.
    [waiting] = plant_copies(point.box, site, ["elsewhere#9.0#1"], other.owner, "hold = true")
    site.run("condor_qedit", waiting, "HoldReasonCode", "16")
    point.run("condor_qedit", own, "GlobalJobId", f'"elsewhere#{own}#1"')
    wait_for(lambda: point.service.events("poll", schedd=site.name)[-1]["jobs"] == 2, "its copy to be polled", PATIENCE)
    polls(point.service, site, 4)
    assert site.job(waiting)["JobStatus"] == 5
    site.run("condor_rm", waiting)


JOB = LocalJob("1.0", "ap#1.0#7", "ann", None, "condor ce pool", user="ann@here")
LOCKED = frozenset({"gridresource"})


@pytest.mark.parametrize(
    ("rules", "by_operator", "allowed"),
    [
        pytest.param(EditRules(), False, True, id="nothing is locked"),
        pytest.param(EditRules(protected=LOCKED), False, False, id="protected"),
        pytest.param(EditRules(protected=LOCKED), True, True, id="protected, for an operator"),
        pytest.param(EditRules(LOCKED, super_users=frozenset({"ann@here"})), False, True, id="for a super user"),
        pytest.param(EditRules(immutable=LOCKED), True, False, id="immutable"),
    ],
)
def test_who_may_move_a_job(rules, by_operator, allowed):
    assert (rules.obstacle_to_moving(JOB, by_operator) is None) is allowed


@pytest.mark.parametrize("step", [Step.DETACH, Step.KILL, Step.GIVE_UP])
def test_no_step_makes_an_owners_forged_move_ours(step):
    async def read_rules():
        return EditRules(protected=LOCKED)

    permissions = Permissions(MagicMock(store=Unsaved()), read_rules)
    forged = Case(replace(JOB, intent=Intent("move", to="condor other pool")))
    assert "PROTECTED_JOB_ATTRS" in asyncio.run(permissions.obstacles(step, {"job": forged}))["job"]


@pytest.mark.parametrize(
    ("owner", "claims", "asked"),
    [
        pytest.param("ann", "CN=ann", {"CN=ann"}, id="her own user"),
        pytest.param("ann", "CN=robot", {"CN=robot"}, id="the user of another credential of hers"),
        pytest.param("bob", "CN=ann", set(), id="another owner's user"),
    ],
)
def test_an_arc_job_is_asked_about_only_as_a_user_whose_credential_its_owner_holds(owner, claims, asked):
    holders = {"CN=ann": "ann", "CN=robot": "ann", "CN=bob": "bob"}
    site = MagicMock(**{"machine.credentials": Credentials()})
    for user, name in holders.items():
        site.machine.credentials.add(credential := Credential(Identity(name, user), Inspection(None, user), user))
        site.machine.credentials.changed(credential)
    job = MagicMock(site_user=claims, **{"resource.identity.owner": owner})
    assert {part.view for part in jobs_by_part(site, [job])} == asked
