"""The pools do what the other tests take for granted."""

import os
import time

import psutil
import pytest

from gridmanager_sandbox import SandboxError, wait_for

HELD = "executable = /bin/true\nhold = true\n"


def test_a_job_runs_and_all_sockets_are_on_loopback(box):
    pool, owner = box.pool("site", slots=2), box.owners[0]
    folder = box.workdir(owner)
    assert pool.submit("executable = /usr/bin/id\narguments = -un\noutput = out", owner, folder) == ["1.0"]
    assert wait_for(pool.history, "the job to leave")[0]["ExitCode"] == 0
    assert (folder / "out").read_text() == f"{owner}\n"
    assert pool.job("1.0") is None
    for daemon in ("collector", "negotiator", "schedd", "startd"):
        assert {socket.laddr.ip for socket in psutil.Process(pool.pid(daemon)).net_connections()} == {"127.0.0.1"}
        assert os.getsid(pool.pid(daemon)) != os.getsid(0)


def test_the_queue_survives_a_kill_but_not_a_wipe(box):
    pool, owner = box.pool("site"), box.owners[0]
    assert pool.submit(f"{HELD}queue 2", owner, box.workdir(owner)) == ["1.0", "1.1"]
    with pytest.raises(SandboxError, match="before wiping"):
        pool.wipe_spool()
    pool.kill()
    with pytest.raises(SandboxError, match="condor_q failed"):
        pool.jobs()
    pool.revive()
    assert len(pool.jobs()) == 2
    pool.kill()
    pool.wipe_spool()
    pool.revive()
    assert pool.submit(HELD, owner, box.workdir(owner)) == ["1.0"]


def test_a_revived_collector_lists_everything_again(box):
    pool = box.pool("site")
    names = {pool.name, pool.add_schedd("second").name, box.relay(pool).name}
    pool.kill("collector")
    pool.revive("collector")
    assert set(pool.run("condor_status", "-schedd", "-af", "Name").split()) == names


def test_commands_are_counted_and_configuration_comes_and_goes(box):
    pool, owner = box.pool("site"), box.owners[0]
    rule = "SUBMIT_REQUIREMENT_NAMES = Closed\nSUBMIT_REQUIREMENT_Closed = false"
    pool.jobs()
    assert (pool.commands("query"), pool.commands("write")) == (1, 0)
    pool.configure(rule)
    with pytest.raises(SandboxError, match="Closed"):
        pool.submit(HELD, owner, box.workdir(owner))
    pool.unconfigure(rule)
    [job] = pool.submit(HELD, owner, box.workdir(owner))
    pool.run("condor_rm", job)
    assert (pool.commands("ACT_ON_JOBS"), pool.commands("write")) == (1, 3)


def test_a_daemon_that_cannot_start_says_why(box):
    with pytest.raises(SandboxError, match=r"(?s)schedd of site@localhost died.*MAX_JOBS_SUBMITTED"):
        box.pool("site", extra={"MAX_JOBS_SUBMITTED": "1 +"})


def test_the_relay_cuts_and_trickles(box):
    pool, owner = box.pool("site"), box.owners[0]
    pool.submit(f"{HELD}queue 20", owner, box.workdir(owner))
    relay = box.relay(pool)
    query = ("condor_q", "-allusers", "-name", relay.name, "-long")
    relay.cut(after=10_000)
    with pytest.raises(SandboxError, match="condor_q failed"):
        pool.run(*query)
    assert (relay.cuts, relay.reply_bytes) == (1, 10_000)
    relay.trickle(bytes_per_second=100_000)
    assert pool.run(*query).count("GlobalJobId") == 20
    relay.pass_through()
    assert pool.run(*query).count("GlobalJobId") == 20


def test_a_distant_schedd_takes_round_trips_and_stays_behind_its_relay_when_revived(box):
    pool, owner = box.pool("site"), box.owners[0]
    [job] = pool.submit(HELD, owner, box.workdir(owner))
    relay = box.relay(pool, round_trip=0.3)
    began = time.monotonic()
    assert pool.run("condor_q", "-allusers", "-name", relay.name, "-af", "JobStatus") == "5\n"
    assert time.monotonic() - began >= 3 * 0.3
    relay.round_trip = 0
    pool.kill()
    pool.revive()
    pool.run("condor_qedit", "-name", relay.name, job, "Far", "true", user=owner)
    assert pool.job(job)["Far"]
