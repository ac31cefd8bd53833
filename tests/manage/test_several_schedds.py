"""On a host with several schedds, following the manual never leaves a job with no manager, or with another's files."""

import os
import signal
import subprocess
import sys

import pytest

from gridmanager.access_point.spool_lock import LockError, SpoolLock
from gridmanager_sandbox import CURRENT, STABLE, wait_for
from tests.harness.desk import Desk
from tests.harness.processes import STOCK, WRAPPER, children
from tests.harness.queues import PATIENCE, copy_id, wait_ad, wait_empty
from tests.harness.services import manager, refused

SETTINGS = {"mode": "manage", "poll": {"timeout": "30s"}}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")


def stock_gridmanagers(schedd):
    return children(schedd.pid(), STOCK)


@pytest.mark.parametrize(("suite", "taken"), [(CURRENT, 0), (STABLE, 1)])
def test_one_schedd_is_taken_over_and_handed_back(box, suite, taken):
    host, site = box.factory("ap", {"SCHEDD_INTERVAL": 300}, suite), box.pool("site", stock=False, suite=suite)
    ours, other = host.schedds[taken], host.schedds[1 - taken]
    service = manager(box, ours).start()
    assert service.cli("check").returncode == 0
    desks = {schedd: Desk(box, schedd) for schedd in (other, ours)}
    for schedd, desk in desks.items():
        desk.write("own.sh", f"#!/bin/sh\necho {schedd.name}\n", 0o755)
        assert desk.submit(site, "executable = own.sh\ncopy_to_spool = true") == ["1.0"]
    wait_ad(other, "1.0", GridJobStatus="IDLE")
    wait_ad(ours, "1.0", GridJobStatus="IDLE")
    assert [event["job"] for event in service.events("job_submitted")] == ["1.0"]
    assert "gridmanager-stock" not in other.run("condor_config_val", "-address", other.sinful(), "GRIDMANAGER")
    sent = (site.folder / "spool" / copy_id(ours, "1.0").partition(".")[0]).rglob("*")
    assert f"#!/bin/sh\necho {ours.name}\n" in [each.read_text() for each in sent if each.is_file()]

    service.stop()
    service.hand_back()
    wait_for(lambda: not children(ours.pid(), WRAPPER), "the wrapper to end", PATIENCE)
    host.configure("")
    wait_for(lambda: stock_gridmanagers(ours), "the stock gridmanager", 60)
    desks[ours].run("condor_rm", "1.0")
    wait_empty(ours)


def test_check_says_when_older_lines_strand_another_schedd(box):
    host = box.factory("ap")
    first, second = (box.service(schedd, SETTINGS) for schedd in host.schedds)
    lines = first.cli("condor-config").stdout.splitlines()
    host.configure("\n".join(line for line in lines if line.startswith(("GRIDMANAGER =", "GRIDMANAGER_ARGS ="))))
    first.start()
    checked = first.cli("check")
    assert checked.returncode == 1
    assert f"the schedd {host.schedds[1].name} also leaves jobs" in checked.stderr
    second.start()
    assert first.cli("check").returncode == 0

    running = second.cli("condor-config").stdout
    host.schedds[1].kill()
    assert '== "ap2"' in running
    assert second.cli("condor-config").stdout == running


@needs_root
def test_check_lists_every_obstacle_and_once_it_passes_jobs_flow(box):
    """With channel binding left on at an old schedd, no owner can write to it, and root only by the pool's key."""
    host = box.factory("ap", {"SEC_FS_ENFORCE_CHANNEL_BINDING": "true"}, STABLE)
    for_tokens = {"COLLECTOR.SEC_READ_AUTHENTICATION_METHODS": "SCITOKENS,FS"}
    site, desk = box.pool("site", extra=for_tokens, stock=False, tokens=True, suite=STABLE), Desk(box, host)
    token = f"scitokens_file = {box.token(desk.folder / 'token', desk.owner)}"
    desk.submit(site, token)
    [rival] = wait_for(lambda: stock_gridmanagers(host), "the stock gridmanager")
    service = box.service(host, SETTINGS)
    log = service.log
    service.configure({"log": {"file": "/no/such/folder/log"}})
    said = refused(service, "check", status=2)
    assert [each for each in ("log.file", "gridmanager condor-config", f"kill {rival.pid}") if each not in said] == []

    service.configure({"log": {"file": log}})
    service.take_over()
    rival.terminate()
    rival.wait(PATIENCE)
    assert service.cli("check").returncode == 0
    service.start()
    by_name = f"grid_resource = {site.resource.replace('127.0.0.1', 'localhost')}"  # As its certificate has it.
    wait_ad(host, desk.submit(site, f"{token}\n{by_name}")[0], GridJobStatus="IDLE")


@needs_root
def test_root_must_be_a_queue_super_user(box):
    pool = box.pool("ap", stock=False, extra={"SEC_DEFAULT_AUTHENTICATION_METHODS": "FS,CLAIMTOBE"})
    service = box.service(pool, SETTINGS)
    service.env.update(_CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS="CLAIMTOBE", _CONDOR_SEC_CLAIMTOBE_USER=box.owners[0])
    assert "Add that to QUEUE_SUPER_USERS" in refused(service, "check", status=2)


@needs_root
def test_only_a_manager_keeps_another_from_starting(box):
    pool = box.pool("ap", stock=False)
    hold = "import fcntl,os; f=os.open('.',0); os.setuid(65533); fcntl.flock(f,2); fcntl.lockf(f,1); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold], cwd=pool.folder / "spool", **pipes) as user:
        user.stdout.readline()
        first, second = box.service(pool, SETTINGS).start(), box.service(pool, SETTINGS)
        for command in ("check", "run"):
            assert f"process {first.pid} holds a lock" in refused(second, command)
        user.send_signal(signal.SIGTERM)


def test_a_spool_that_cant_be_opened_is_an_obstacle(tmp_path):
    with pytest.raises(LockError, match="can't be locked against a second manager"):
        SpoolLock(str(tmp_path / "absent"), managing=True)
