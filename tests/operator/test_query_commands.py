"""`status`, `jobs`, `poll`, `why` and the socket, beside a site that is up, one that is down and hostile text."""

import json
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from gridmanager.service.api.protocol import LARGEST_REQUEST
from gridmanager_sandbox import wait_for
from tests.harness.queues import cluster
from tests.harness.seeding import grid_jobs, placed_jobs
from tests.harness.services import PATIENT, answer, connect, prose
from tests.harness.terminal import COMMAND, ESCAPE, on_terminal, terminal, widest

HOSTILE = "\x1b[2J\x9b31m\u202e[bold]x[/bold] job=9.9"
TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z")
RESOURCE_NAMES = "resource schedd pool owner credential state reason since last_poll drained jobs missing orphans"
JOB_NAMES = "id owner resource grid_type group site_status remote_id local_status remote_status state reason last_seen"


@pytest.fixture(scope="module")
def world(module_box):
    box = module_box
    access_point, site, dead = box.pool("ap", stock=False), box.pool("a-site"), box.pool("dead")
    (fine, held, lost), copies = placed_jobs(box, access_point, site, 3)
    behind, _ = placed_jobs(box, access_point, dead, 25)
    (unsubmitted,) = grid_jobs(box, access_point, site.resource)
    (invalid,) = grid_jobs(box, access_point, site.resource)
    access_point.run("condor_qedit", invalid, "GridResource", f'"condor {HOSTILE}\\nforged"')
    service = box.service(access_point, {"poll": {"timeout": "60s", "interval": "1000d"}, "log": {"format": "text"}})
    service.start().wait_event("poll", count=2)
    dead.kill()
    site.run("condor_hold", "-reason", f"disk quota {HOSTILE}", copies[1])
    site.run("condor_rm", "-reason", f"node on fire {HOSTILE}", copies[2])
    wait_for(lambda: site.history(), "the job to leave the site")
    assert service.cli("poll").returncode == 1
    service.wait_event("job_fate")
    jobs = {"fine": fine, "held": held, "lost": lost, "behind": behind, "unsubmitted": unsubmitted, "invalid": invalid}
    yield SimpleNamespace(box=box, access_point=access_point, site=site, dead=dead, service=service, **jobs)
    assert service.events("internal_error") == []


def test_status_json(world):
    report = answer(world.service, "status")
    assert (report["mode"], report["local"]) == ("observe", {"schedd": "ap@localhost", "state": "up", "reason": None})
    up, down = report["resources"]
    assert set(RESOURCE_NAMES.split()) <= up.keys()
    assert (up["resource"], up["state"], up["reason"], up["credential"]) == (world.site.resource, "up", None, None)
    assert (up["jobs"], up["missing"], up["orphans"], up["drained"]) == (4, 1, 0, False)
    assert (down["state"], down["jobs"], down["missing"]) == ("down", 25, 0)
    assert TIME.fullmatch(up["last_poll"])
    assert TIME.fullmatch(down["since"])


def test_jobs_that_grid_types_leaves_out_are_counted(world):
    grid_jobs(world.box, world.access_point, "arc localhost:1", 2, "hold = true")
    wait_for(lambda: answer(world.service, "status")["other_grid_types"] == {"arc": 2}, "the count")
    for command in ("status", "check"):
        said = " ".join(prose(world.service, command).split())
        assert "2 jobs of grid type arc. To include them, add it to grid_types." in said


def test_jobs_json_and_filters(world):
    rows = {row["id"]: row for row in answer(world.service, "jobs")}
    assert {tuple(row) for row in rows.values()} == {tuple(JOB_NAMES.split())}
    assert list(rows) == [world.fine, world.held, world.lost, *world.behind, world.unsubmitted, world.invalid]
    for job, expected in {
        world.fine: ("found", "IDLE"),
        world.held: ("found", "HELD"),
        world.lost: ("missing", None),
        world.behind[0]: ("unknown", "IDLE"),
        world.unsubmitted: ("unsubmitted", None),
        world.invalid: ("invalid", None),
    }.items():
        assert (rows[job]["state"], rows[job]["remote_status"]) == expected
    assert "removed: node on fire" in rows[world.lost]["reason"]
    for filters, expected in (
        (["--state", "missing", "--state", "INVALID"], [world.lost, world.invalid]),
        (["--resource", world.dead.name.upper(), "--owner", world.box.owners[0]], world.behind),
        (["--resource", world.site.resource, "--state", "found"], [world.fine, world.held]),
        (["--owner", "somebody-else"], []),
    ):
        assert [row["id"] for row in world.service.jobs(*filters)] == expected


def test_tables_fit_and_put_trouble_first(world):
    status, jobs = on_terminal(world.service, "status"), on_terminal(world.service, "jobs", NO_COLOR="1")
    assert max(widest(status), widest(jobs)) <= 80
    assert status.index("dead@") < status.index("a-site@")
    assert "\x1b[31mdown" in status
    assert "\x1b" not in jobs + prose(world.service, "status")
    assert jobs.splitlines()[1].split()[0] == world.lost
    assert " ".join(jobs.split()).count("connection refused") == 1


def test_why_says_each_thing_once(world):
    def why(job):
        text = on_terminal(world.service, "why", job)
        assert widest(text) <= 80
        return " ".join(text.split())

    lost, behind = why(world.lost), why(world.behind[0])
    assert (lost.count("node on fire"), lost.count("no longer has it")) == (1, 1)
    assert f"condor_release {world.lost}" in lost
    assert behind.count("connection refused") == 1
    assert re.search(r"It was IDLE there, as of \w+ ago\. The site has been down for", behind)
    assert "The site's hold reason: disk quota" in why(world.held)
    assert "has not been submitted" in why(world.unsubmitted)
    assert "condor_qedit" in why(world.invalid)


def test_why_of_a_cluster_and_of_bad_ids(world):
    service = world.service
    many = service.cli("why", cluster(world.behind))
    assert (many.stdout.count("What to do"), "5 more jobs" in many.stderr) == (20, True)
    assert [each["id"] for each in answer(service, "why", cluster(world.behind))] == world.behind
    owner = world.box.owners[0]
    (vanilla,) = world.access_point.submit("executable = /bin/true", owner, world.box.workdir(owner))
    for command, job, cause in (
        ("why", "4711.0", "there is no job 4711.0"),
        ("history", "4711", "there is no job 4711"),
        ("wait", "4711.0", "there is no job 4711.0"),
        ("wait", "twelve", "not a job id"),
        ("wait", vanilla, "not a job of grid_types"),
    ):
        done = service.cli(command, job)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr


def test_hostile_text_stays_text(world):
    service = world.service
    commands = (["jobs"], ["jobs", "--json"], ["why", "1"], ["history", world.lost], ["events"], ["wait", world.lost])
    for text in (service.log.read_text(), *(service.cli(*each).stdout for each in commands)):
        assert "[bold]x[/bold]" in text
        assert all(line.isprintable() and not line.startswith("forged") for line in text.split("\n"))
    assert all(TIME.match(line) for line in service.log.read_text().splitlines())


def test_poll_returns_when_that_poll_is_done(world):
    service, site = world.service, world.site
    for tool, status in (("condor_hold", "HELD"), ("condor_release", "IDLE")):
        site.run(tool, "1.0")
        assert [row["schedd"] for row in answer(service, "poll", site.name)] == [site.name]
        assert service.job(world.fine)["remote_status"] == status
    assert "connection refused" in prose(service, "poll", world.dead.resource, status=1)
    assert service.cli("poll", "no-such-schedd").returncode == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second account")
def test_anyone_may_read_but_not_act(world):
    service, user = world.service, world.box.owners[-1]
    assert "node on fire" in service.cli("why", world.lost, user=user).stdout
    polls = len(service.events("poll"))
    refused = service.cli("poll", user=user)
    assert (refused.returncode, len(service.events("poll"))) == (1, polls)
    assert f"not {user}" in refused.stderr


@pytest.mark.parametrize(
    ("request_text", "cause"),
    [
        (b"status\n", "malformed"),
        (b'{"command": "reboot"}\n', "malformed"),
        (b'{"command": "poll", "uid": 0}\n', "malformed"),
        (b'{"command": "why", "job": "\xff"}\n', "malformed"),
        (b" " * (LARGEST_REQUEST + 1), "larger than"),
    ],
    ids=["not JSON", "unknown command", "unknown field", "not UTF-8", "oversized"],
)
def test_bad_requests_are_refused(world, request_text, cause):
    with connect(world.service) as connection, connection.makefile("rb") as replies:
        connection.sendall(request_text)
        reply = json.loads(replies.readline())
    assert reply["status"] == 2
    assert cause in reply["error"]


def test_a_closed_pipe_ends_a_command_quietly(world):
    reading, writing = os.pipe()
    os.close(reading)
    for command in ("status", "events"):
        done = subprocess.run([*COMMAND, command], env=world.service.env, stdout=writing, stderr=subprocess.PIPE)
        assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")
    os.close(writing)


def test_200_sites_stay_usable_and_watch_rides_out_a_restart(box):
    access_point, owner = box.pool("ap", stock=False), box.owners[0]
    # A token that isn't there keeps the service from asking for any of these sites.
    resource = f"condor htcondor-ce-$(Process).physics.university.example.org 127.0.0.1:{box.port()}"
    grid_jobs(box, access_point, resource, 200, f'+ScitokensFile = "{box.workdir(owner)}/token"')
    service = box.service(access_point, PATIENT).start()
    service.wait_event("resource_denied", count=200)
    table = on_terminal(service, "status")
    assert widest(table) <= 80
    assert len({line.split()[0] for line in table.splitlines() if line.startswith("htcondor-ce")}) == 200
    assert len(table.splitlines()) < 250
    with terminal(service, "status", "--watch") as screen:
        screen.wait_for("more lines")
        service.stop()
        screen.wait_for("no daemon answers")
        service.start()
        wait_for(lambda: "200 denied" in screen.read().rpartition("no daemon answers")[2], "the table to return")
        screen.process.send_signal(signal.SIGINT)
        frames = screen.finish().split("\x1b[H")
    print(ESCAPE.sub("", frames[1]))
    assert max(frame.count("\n") for frame in frames[:-1]) < 24
    assert (screen.process.returncode, "Traceback" in frames[-1]) == (130, False)
