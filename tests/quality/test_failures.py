"""Why jobs fail, on real pools: `failures`, `tail`, and the causes in `status`, `report` and `diagnose`."""

import os
import stat
import urllib.request
from types import SimpleNamespace

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.arc import ArcPoint
from tests.harness.desk import Desk
from tests.harness.queues import PATIENCE, wait_ad, wait_gone
from tests.harness.services import answer, prose, refused, watch
from tests.harness.terminal import on_terminal, widest

TOKEN = "eyJhbGciOiJFUzI1NiJ9.eyJzdWIiOiJwaWxvdCJ9.q0Zk3Xw9LmN2vB7cTy5RaE8u"
CAUSE = "ERROR: /cvmfs/pilots.example.org is not mounted on <host> (pid #, #)"
# A pilot does as its argument says, with the folder from which it was submitted.
PILOT = f"""#!/bin/sh
case $1 in
fail) echo "$(date -Is) ERROR: /cvmfs/pilots.example.org is not mounted on wn$$.example.org (pid $$, {TOKEN})" >&2 ;;
retry) [ -e "$2/tried" ] && echo "the second try fails" >&2 || echo "the first try fails" >&2; touch "$2/tried" ;;
wait) seq 30000 >&2; printf 'so far \\033[2J {TOKEN}\\n' >&2; echo "on stdout"; touch "$2/$3"
      while [ -e "$2/gate" ]; do sleep 0.3; done; echo "the end" >&2 ;;
esac
exit 3
"""
FEW = 4


@pytest.fixture(scope="module")
def world(module_box):
    box, port = module_box, module_box.port()
    holding = {
        "SYSTEM_PERIODIC_HOLD": "JobStatus == 1 && Unwanted =?= true",
        "SYSTEM_PERIODIC_HOLD_REASON": 'strcat("no room for job ", ClusterId, ".", ProcId)',
        "PERIODIC_EXPR_INTERVAL": 1,
    }
    site = box.pool("site", slots=6, tokens=True, extra=holding)
    ap = ArcPoint(box, quality={"min_jobs": FEW}, metrics={"listen": f"127.0.0.1:{port}"})
    ap.start()
    ap.write("pilot", PILOT, 0o755)
    yield SimpleNamespace(box=box, ap=ap, service=ap.service, site=site, port=port, stranger=box.owners[-1])
    assert ap.service.events("internal_error") == []


def description(desk, site, mode, lines="", count=1):
    return (
        f"universe = grid\ngrid_resource = {site.resource}\nexecutable = pilot\nscitokens_file = token\n"
        f"arguments = {mode} {desk.folder} $(Cluster).started\noutput = $(Cluster).$(Process).out\n"
        f"error = $(Cluster).$(Process).err\n{lines}\nqueue {count}"
    )


def submit(desk, *arguments, **options):
    return desk.pool.submit(description(desk, *arguments, **options), desk.owner, desk.folder)


def wait_cause(service, cause, count, ready=lambda row: True):
    def look():
        rows = answer(service, "failures")
        return next((row for row in rows if (row["cause"], row["count"]) == (cause, count) and ready(row)), None)

    return wait_for(look, f"{count} x {cause}", PATIENCE)


def copies(service):
    return {each["job"]: each["remote_id"] for each in service.events("job_submitted")}


def test_the_cause_reaches_the_owner_and_operators_and_nobody_else(world):
    ap, service, site = world.ap, world.service, world.site
    jobs = submit(ap, site, "fail", count=FEW)
    row = wait_cause(service, CAUSE, FEW)
    (node,) = row["nodes"]
    assert (row["sites"], row["outcome"], node["count"]) == ([site.name], "exit code 3", FEW)
    assert {(each["job"], each["remote_id"], each["node"]) for each in row["jobs"]} == {
        (job, copies(service)[job], node["node"]) for job in jobs
    }
    assert answer(service, "failures", "--resource", "si*", user=ap.owner) == [row]
    assert answer(service, "failures", "--until", row["first"][:16] + "Z", "--since", "2d") == []
    assert widest(on_terminal(service, "failures")) <= 80

    service.wait_event("site_degraded", schedd=site.name)
    assert [each["cause"] for each in service.status()["sites"]] == [CAUSE]
    assert [each["cause"] for each in answer(service, "report")] == [CAUSE]
    for command in ("status", "report"):
        assert CAUSE in prose(service, command)
    ticket = prose(service, "diagnose", site.name, status=1)
    assert ticket.startswith(f"{site.name} is failing: ")
    for part in ("Since:", f"{FEW} attempts", *map(copies(service).get, jobs), node["node"], "is not mounted on wn"):
        assert part in ticket
    assert (str(world.box.folder) in ticket, "\nOK: name, connection, collector, schedd," in ticket) == (False, True)
    *stages, verdict = answer(service, "diagnose", site.name, status=1)
    assert ({each["ok"] for each in stages}, verdict["ok"], verdict["failures"]) == ({True}, False, [row])

    with urllib.request.urlopen(f"http://127.0.0.1:{world.port}/metrics") as reply:
        public = [reply.read().decode(), service.log.read_text(), prose(service, "events")]
    if world.stranger != ap.owner:
        for command in ("failures", "status", "report", "incidents", f"why {jobs[0]}", f"history {jobs[0]}"):
            done = service.cli(*command.split(), "--json", user=world.stranger)
            assert done.returncode == 0, done.stderr
            public.append(done.stdout)
        assert "only root" in refused(service, "failures", "--owner", ap.owner, user=world.stranger)
        assert f"belongs to {ap.owner}" in refused(service, "tail", jobs[0], user=world.stranger)
    assert [text for text in public if "not mounted" in text] == []
    stored = {path: path.read_bytes() for path in service.state_dir.glob("history.db*")}
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored} == {0o600}
    assert [b"not mounted" in (whole := b"".join(stored.values())), TOKEN[-20:].encode() in whole] == [True, False]

    service.kill()
    assert wait_cause(service.start(), CAUSE, FEW) == row


def test_each_attempt_of_a_retried_job_and_a_held_job_have_their_own_cause(world):
    ap, service = world.ap, world.service
    (job,) = submit(ap, world.site, "retry", "max_retries = 1")
    held = submit(ap, world.site, "fail", "+Unwanted = true\nrequirements = false", count=2)
    tries = [wait_cause(service, f"the {which} try fails", 1)["jobs"][0] for which in ("first", "second")]
    assert [each["remote_id"] for each in tries] == [
        each["remote_id"] for each in service.events("job_submitted", job=job)
    ]
    row = wait_cause(service, "no room for job #", 2)
    assert (row["source"], sorted(each["job"] for each in row["jobs"])) == ("site", held)
    assert "held there, and not running" in refused(service, "tail", held[0])


def test_tail_reads_a_running_job_at_a_schedd_and_at_an_arc_ce(world):
    ap, service, box = world.ap, world.service, world.box
    ap.close_gate()
    *jobs, routed = [
        submit(ap, site, "wait")[0] for site in (world.site, box.arc("arc", slots=1), box.ce("ce", slots=1))
    ]
    for job in jobs:
        wait_for((ap.folder / f"{job.partition('.')[0]}.started").exists, "the job to start", PATIENCE)
        wait_for(lambda job=job: service.cli("tail", job).returncode == 0, "the site to show it running", PATIENCE)
        assert service.cli("tail", job, "-n", "2", user=ap.owner).stdout == "30000\nso far \\x1b[2J [blanked]\n"
        assert prose(service, "tail", job, "--stdout") == "on stdout\n"
    wait_ad(ap.pool, routed, JobStatus=2)
    assert "gives no way to its worker nodes" in refused(service, "tail", routed)
    ap.open_gate()
    wait_gone(ap.pool, *jobs, routed)
    assert [prose(service, "tail", job, "-n", "1") for job in jobs] == ["the end\n"] * 2
    assert {each["job"] for each in wait_cause(service, "the end", 3)["jobs"] if each["node"]} == {*jobs}

    (ap.folder / f"{jobs[0]}.err").unlink()
    os.mkfifo(ap.folder / f"{jobs[0]}.err", 0o666)
    assert "is not a regular file" in refused(service, "tail", jobs[0])
    assert "name one job" in refused(service, "tail", "1", status=2)
    assert "there is no job 99.0" in refused(service, "tail", "99.0", status=2)


def test_beside_the_stock_gridmanager(world):
    box = world.box
    desk = Desk(box, box.pool("observed"), gated=False)
    desk.write("pilot", PILOT, 0o755)
    box.token(desk.folder / "token", desk.owner)
    service = watch(box, desk.pool).start()
    (plain,) = submit(desk, world.site, "fail")
    desk.write("spooled", description(desk, world.site, "fail"))
    spooled = desk.run("condor_submit", "-spool", "-terse", "spooled").split()[0]
    wait_ad(desk.pool, spooled, JobStatus=4)
    row = wait_cause(service, CAUSE, 2, lambda row: all(each["node"] for each in row["jobs"]))
    at_site = {each["job"]: each["remote_id"] for each in service.events("job_status")}
    assert {each["job"]: each["remote_id"] for each in row["jobs"]} == {job: at_site[job] for job in (plain, spooled)}
    assert "is not mounted" in prose(service, "tail", spooled)
    assert service.events("internal_error") == []
