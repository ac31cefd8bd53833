"""No owner's credentials or sites keep another owner's jobs from their site."""

import os

import pytest

from gridmanager_sandbox import wait_for
from gridmanager_sandbox.hung_mount import hung_mount
from tests.harness.desk import NEVER, AccessPoint, Desk
from tests.harness.queues import PATIENCE, copy_id
from tests.harness.services import answer, polls

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")


@pytest.fixture(scope="module")
def grid(module_box):
    """The first owner's credential is the one that shared polls begin with."""
    point, site = AccessPoint(module_box, limits={"sites": 4}), module_box.pool("site", slots=2, tokens=True)
    other = Desk(module_box, point.pool, module_box.owners[-1], gated=False)
    module_box.token(other.folder / "token", other.owner)
    point.start()
    yield point, other, site
    assert not point.service.events("internal_error")


def test_a_token_on_a_mount_that_hangs_stops_only_its_own_jobs(module_box, grid):
    point, other, site = grid
    service, folder = point.service, point.write("mount/token", "").parent
    token = module_box.token(folder / "token", point.owner)
    [waiting] = point.submit(site, f"{NEVER}scitokens_file = {token}")
    copy = copy_id(point.pool, waiting)
    other.assert_done(other.submit(site, "scitokens_file = token"))

    with hung_mount(folder):
        denied = service.wait_event("resource_denied", credential=str(token))
        assert denied["reason"] == f"the token file {token} can't be read within 5 s on this host"
        other.assert_done(other.submit(site, "scitokens_file = token"))
        polls(service, site)
        [why] = answer(service, "why", waiting)
        assert denied["reason"] in " ".join(why["sentences"]) and "such as a mount" in why["advice"]
    service.wait_event("resource_up", credential=str(token))
    assert copy_id(point.pool, waiting) == copy
    assert not service.events(("resource_down", "job_missing", "job_held"))


def test_one_owner_cannot_use_up_the_sites_and_their_room_goes_with_the_jobs(module_box, grid):
    point, other, _ = grid
    service, new_site = point.service, module_box.pool("new", slots=1)
    bogus = point.submit(new_site, f"grid_resource = condor ce$(Process)@localhost 127.0.0.1:{module_box.port()}", 8)
    service.wait_event("limit_reached", limit="sites")
    other.assert_done(other.submit(new_site))

    [late] = point.submit(module_box.relay(new_site))
    wait_for(lambda: "limits.sites" in ((service.job(late) or {}).get("reason") or ""), "the job to wait", PATIENCE)
    point.run("condor_rm", *bogus)
    point.assert_done([late])
    wait_for(lambda: not any("ce" in row["schedd"] for row in service.status()["resources"]), "them to go", PATIENCE)
