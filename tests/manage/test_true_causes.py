"""Trouble that is the site's, this host's or our own is reported as such, and costs no job."""

import asyncio
import os

import psutil
import pytest

from gridmanager.bindings.errors import classify
from gridmanager.bindings.requests import Inspect
from gridmanager.core.credentials import Identity
from gridmanager.workers.children import Children
from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, AccessPoint, Desk
from tests.harness.queues import COMPLETED, EXECUTE, HELD, IDLE, RUNNING, copy_id, drop, wait_ad
from tests.harness.services import mark, polls

# Each fault is in force while a file of its name exists.
FAULTS = """
import errno, os

real_fsync, real_open = os.fsync, os.open

def in_force(name):
    return os.path.exists(os.path.join(os.path.dirname(__file__), name))

def fsync(descriptor):
    if in_force("bad-disk") and os.readlink(f"/proc/self/fd/{descriptor}").endswith(".out"):
        raise OSError(errno.EIO, "Input/output error")
    real_fsync(descriptor)

def open_(path, *arguments, **options):
    if in_force("bug") and str(path).endswith("/input"):
        raise ZeroDivisionError
    return real_open(path, *arguments, **options)

os.fsync, os.open = fsync, open_
"""


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.pool("site", slots=2, tokens=True)


@pytest.fixture(scope="module")
def ap(module_box):
    pool = module_box.pool("ap", extra={"EVENT_LOG": "$(LOG)/events"})
    ap = AccessPoint(module_box, pool, submit={"retry_delay": "10ms"})
    ap.write("sitecustomize.py", FAULTS)
    ap.service.env["PYTHONPATH"] += f"{os.pathsep}{ap.folder}"
    ap.start()
    return ap


@pytest.fixture
def desk(ap):
    desk = Desk(ap.box, ap.pool)
    desk.token = ap.box.token(desk.folder / "token", desk.owner)
    desk.lines = f"scitokens_file = {desk.token}\n"
    return desk


def test_a_bug_in_a_child_is_reported_with_its_place_and_the_job_waits(ap, site, desk):
    fault, seen = ap.write("bug", ""), mark(ap.service)
    [job] = desk.submit(site, desk.lines)
    bug = ap.service.wait_event("internal_error", after=seen)
    assert "ZeroDivisionError" in bug["reason"] and "files.py:" in bug["where"]
    polls(ap.service, site, 5)  # Far longer than the eight tries after which a job's own fault holds it.
    assert ap.pool.job(job)["JobStatus"] == IDLE
    fault.unlink()
    desk.open_gate()
    desk.assert_done([job])


def test_output_that_cant_be_flushed_stays_at_the_site(ap, site, desk):
    fault = ap.write("bad-disk", "")
    [job] = desk.submit(site, desk.lines)
    copy = copy_id(ap.pool, job)
    desk.open_gate()
    assert f"{job}.out: Input/output error" in desk.wait_held(job)
    assert site.job(copy)["JobStatus"] == COMPLETED
    fault.unlink()
    desk.run("condor_release", job)
    desk.assert_done([job])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")
def test_a_hold_that_the_site_refuses_is_reported_and_tried_again(ap, site, desk):
    [job] = desk.submit(site, desk.lines)
    desk.wait_logged([job], EXECUTE)
    ap.box.token(desk.token, desk.owner, subject=ap.box.owners[1])
    ap.service.reload()  # So that no child has a session under the old name.
    desk.run("condor_hold", job)
    assert "refused" in ap.service.wait_event("action_failed", job=job, step="hold at the site")["reason"]
    assert site.job(copy_id(ap.pool, job))["JobStatus"] == RUNNING
    ap.box.token(desk.token, desk.owner)
    wait_ad(site, copy_id(ap.pool, job), JobStatus=HELD)
    desk.run("condor_rm", job)


def test_one_release_submits_a_job_that_the_site_dropped_while_it_was_held(ap, site, desk):
    [job] = desk.submit(site, desk.lines + NEVER)
    wait_ad(ap.pool, job, GridJobStatus="IDLE")
    desk.run("condor_hold", job)
    wait_ad(site, copy := copy_id(ap.pool, job), JobStatus=HELD)
    drop(site, copy)
    ap.service.wait_event("job_missing", job=job)
    wait_for(lambda: not ap.pool.job(job).get("GridJobId"), "the job to let go of its copy")
    desk.run("condor_qedit", job, "Requirements", "true")
    desk.run("condor_release", job)
    desk.open_gate()
    desk.assert_done([job])


def test_a_global_event_log_that_cant_be_written_draws_one_warning(ap, site, desk):
    (log := ap.pool.folder / "log" / "events").unlink()
    log.mkdir()
    ap.service.reload()
    desk.open_gate()
    desk.assert_done(desk.submit(site, desk.lines))
    log.rmdir()
    [warning] = ap.service.events("chore_failed")
    assert str(log) in warning["reason"]


def test_a_reload_reaches_a_reused_child_that_is_busy(tmp_path):
    (token := tmp_path / "token").touch()  # An empty token keeps the child waiting for a second.
    request = Inspect([Identity(psutil.Process().username(), str(token))], [True])

    async def reload_meanwhile():
        children = Children()
        try:
            await children.call(Inspect([], []), None, None, 60, "files")
            [server] = [
                each for each in psutil.Process().children() if "workers.forkserver" in " ".join(each.cmdline())
            ]
            [child] = server.children()
            token.touch()
            call = asyncio.create_task(children.call(request, None, None, 60, "files"))
            await asyncio.sleep(0)
            children.renew()
            assert "is empty" in (await call)[0].problem
            child.wait(60)
        finally:
            children.close()

    asyncio.run(reload_meanwhile())


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        (
            "Failed to connect to schedd, errmsg=AUTHENTICATE:1003:Failed to authenticate with any method|AUTHENTICATE:"
            "1004:Failed to authenticate using SSL|AUTHENTICATE:1004:Failed to authenticate using FS|FS:1004:Unable to"
            " lstat(/tmp/FS_XXX{0})",
            "authentication failed (tried FS, SSL)",
        ),
        ('SECMAN:2010:Received "DENIED" from server for user a@b using method SSL. {0}', "not authorized as a@b"),
        ("errmsg=CEDAR:6001:Failed to connect to <127.0.0.1:{0}>", "connection refused"),
        ("SCHEDD failed to send file(s) to <127.0.0.1:{0}>: no file x", "SCHEDD failed to send file(s): no file x"),
    ],
)
def test_the_same_trouble_gets_the_same_short_sentence(said, reason):
    assert {classify(said.format(each)).reason for each in (40001, 40002)} == {reason}
