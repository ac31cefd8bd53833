"""`report`, `incidents`, `events`, `jobs` and `forget` on a host that ran jobs before the service came.

The tests share one service in observe mode, and each goes on from where the last left off.
"""

import csv
import json
import os
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import Desk
from tests.harness.queues import PATIENCE, wait_ad, wait_gone
from tests.harness.services import answer, mark, prose, refused, take_down, watch
from tests.harness.terminal import on_terminal, widest

OLD_JOBS, DAY = 3000, 86400
FORMULA = "=SUM(A1);@x"
LONG_NAMES = [f"hosted-ce0{number}.grid.physics.example.org" for number in range(3)]


def older_history(pool, port):
    """Copies of a real record, in a rotated file. They ended 30 hours ago, and one in ten failed."""
    path, ended = Path(pool.run("condor_config_val", "HISTORY").strip()), int(time.time()) - 30 * 3600
    real = pool.run("condor_history", "-long", "-limit", "1", "-constraint", "ExitCode == 0").strip()
    with open(f"{path}.20200101T000000", "w") as file:
        for number in range(OLD_JOBS):
            changes = {
                "ClusterId": 1000 + number,
                "GlobalJobId": f'"ap#{1000 + number}.{re.search(r"^ProcId = (.*)", real, re.M)[1]}#{ended - 4200}"',
                "GridResource": f'"condor {LONG_NAMES[number % 3]} 127.0.0.1:{port}"',
                "GridJobId": "undefined",
                "ExitCode": int(number % 10 == 0),
                "QDate": ended - 4200,
                "JobCurrentStartDate": ended - 3600,
                "RemoteWallClockTime": 3600,
                "EnteredCurrentStatus": ended,
                "Entry": f'"{FORMULA}"',
            }
            kept = [line for line in real.splitlines() if line.partition(" ")[0] not in changes]
            file.write("\n".join([*kept, *(f"{name} = {value}" for name, value in changes.items()), "*** \n"]))


@pytest.fixture(scope="module")
def world(module_box):
    box = module_box
    # condor_gridmanager may notice the outage too, and by default would not try the site again for five minutes.
    impatient = {"GRIDMANAGER_RESOURCE_PROBE_INTERVAL": 3, "GRIDMANAGER_CONNECT_FAILURE_RETRY_INTERVAL": 1}
    access, good = box.pool("ap", extra=impatient), box.pool("good", slots=3)
    desk = Desk(box, access, gated=False)
    early = [*desk.submit(good), *desk.submit(good, codes="4")]
    (lingering,) = desk.submit(good, "leave_in_queue = JobStatus == 4")
    stuck = box.pool("stuck")
    wait_gone(access, *early)
    wait_ad(access, lingering, JobStatus=4)
    older_history(access, box.port())
    service = watch(box, access, group_by="Entry", resources=[{"match": "stuck@*", "quality": {"stalled_after": "2s"}}])
    service.start()
    yield SimpleNamespace(box=box, desk=desk, good=good, stuck=stuck, service=service, lingering=lingering)
    assert service.events(("internal_error", "chore_failed")) == []


def stored(service, query):
    with closing(sqlite3.connect(f"file:{service.state_dir}/history.db?mode=ro", uri=True)) as file:
        return file.execute(query).fetchone()[0]


def is_backfilling(service):
    return stored(service, "SELECT count(*) FROM facts WHERE key = 'backfill'")


def restart(service):
    service.kill()
    seen = mark(service)
    service.start().wait_event("poll", after=seen)


def test_the_first_start_counts_the_schedds_history_once_although_it_is_killed(world):
    service = world.service
    wait_for(lambda: stored(service, "SELECT count(*) FROM marks") > 100, "some jobs to be counted", PATIENCE)
    service.kill()
    assert is_backfilling(service)
    # This one ended before the first start too, so both the queue and the history have shown it.
    world.desk.run("condor_qedit", world.lingering, "LeaveJobInQueue", "false")
    wait_gone(world.desk.pool, world.lingering)
    service.start()
    wait_for(lambda: not is_backfilling(service), "the history to be read", PATIENCE)

    rows = {row["site"]: row for row in answer(service, "report", "--since", "7d")}
    assert {site: (row["submitted"], row["succeeded"], row["failed"]) for site, row in rows.items()} == {
        **dict.fromkeys(LONG_NAMES, (1000, 900, 100)),
        world.good.name: (3, 2, 1),
    }
    old = rows[LONG_NAMES[0]]
    assert (old["core_hours"], old["core_share"], old["wait_median_seconds"]) == (1000, 0.3333, None)
    assert old["total_wait_median_seconds"] == pytest.approx(600, rel=0.05)
    assert time.time() - datetime.fromisoformat(old["recorded_since"]).timestamp() == pytest.approx(30 * 3600, abs=900)
    assert {row["schedd"] for row in service.status()["resources"]} <= {world.good.name}


def test_the_report_can_be_sent_on(world):
    service = world.service
    table = on_terminal(service, "report", "--since", "7d")
    assert widest(table) <= 80
    assert all(name in table for name in LONG_NAMES)
    assert re.search(r"Total +3003 +2702 +301 ", table)
    assert re.search(
        "The records are complete only from .* the figures are from condor_history", " ".join(table.split())
    )
    assert re.search(r"from \S+ \d\d:00 to", prose(service, "report", "--since", "1m"))

    (row,) = answer(service, "report", "--compare", "--resource", "hosted-ce01*")
    assert (row["failed"], row["previous"]["failed"], row["previous"]["until"]) == (0, 100, row["since"])
    assert widest(on_terminal(service, "report", "--compare")) <= 80

    by_group = ("report", "--since", "7d", "--by", "group")
    sheet = list(csv.DictReader(prose(service, *by_group, "--csv").splitlines()))
    assert list(sheet[0]) == list(answer(service, *by_group)[0])
    assert {row["group"]: row["failed"] for row in sheet} == {"'=SUM(A1);'@x": "300", "": "1"}
    assert "no site matches 'hoted*'" in refused(service, "report", "--resource", "hoted*", status=2)


def test_a_stalled_site_is_the_worst_and_both_waits_are_given(world):
    service, desk = world.service, world.desk
    world.waiting = desk.submit(world.stuck, count=2)
    (late,) = desk.submit(world.good, "hold = true")
    service.wait_event("site_degraded", schedd=world.stuck.name, verdict="stalled")
    held_for = time.time() - desk.pool.job(late)["QDate"]
    rows = answer(service, "report", "--since", "7d")
    assert (rows[0]["site"], rows[0]["verdict"], rows[0]["bad_share"]) == (world.stuck.name, "stalled", None)
    assert "stalled; 2 jobs sent, and none started" in prose(service, "report")

    held = prose(service, "jobs", "--reason", "SUBMITTED ON HOLD", "--resource", "g*", "--ids")
    assert held == f"{late}\n"
    assert prose(service, "jobs", "--reason", "no such cause", "--ids") == ""
    assert "no site matches 'nosuch'" in refused(service, "jobs", "--resource", "nosuch", status=2)
    desk.run("condor_qedit", late, "Entry", '"late"')
    desk.run("condor_release", *held.split())
    wait_gone(desk.pool, late)

    def group():
        return next((row for row in answer(service, "report", "--by", "group") if row["group"] == "late"), {})

    wait_for(lambda: group().get("succeeded"), "the job to be counted", PATIENCE)
    assert group()["total_wait_median_seconds"] >= 0.9 * held_for


def test_an_outage_is_one_incident_across_a_restart_and_outlives_its_events(world):
    service, site, before = world.service, world.stuck, time.time()
    answer(service, "drain", site.name, "--reason", "new disks")
    take_down(service, site)
    world.waiting += world.desk.submit(site, "hold = true")
    wait_for(lambda: service.job(world.waiting[-1]), "the third job")
    answer(service, "incidents")
    service.kill()
    world.waiting += world.desk.submit(site, "hold = true")
    service.start()
    wait_for(lambda: [row["jobs"] for row in answer(service, "incidents") if row["kind"] == "down"] == [4], "4 jobs")
    during, seen = time.time(), mark(service)
    site.revive()
    service.wait_event("resource_up", after=seen, schedd=site.name)
    answer(service, "resume", site.name)
    after = time.time()

    told = prose(service, "events", "--since", f"{before}", "--until", f"{during}", "--resource", "stuck*")
    names = Counter(json.loads(line)["event"] for line in told.splitlines())
    assert (names["resource_down"], names["resource_up"], names["site_degraded"]) == (1, 0, 0)
    sentences = on_terminal(service, "events", "--since", f"{before}", "--resource", site.name)
    assert re.search(rf"\n\d\d:\d\d:\d\d  Warning: {site.name} is down", sentences)
    assert widest(sentences) <= 80

    service.reload({"history": {"keep": "1s"}})
    wait_for(lambda: service.reload() and not prose(service, "events", "--event", "resource_down"), "the pruning")
    restart(service)
    rows = answer(service, "incidents", "--since", f"{during}", "--until", f"{during + 0.001}", "--resource", "stuck*")
    assert [(row["kind"], row["jobs"], row["end"] is None) for row in rows] == [
        ("stalled", 2, True),
        ("drained", 4, False),
        ("down", 4, False),
    ]
    assert "new disks" in rows[1]["reason"]
    assert all(row["reason"] for row in rows)
    start, end = (datetime.fromisoformat(rows[2][name]).timestamp() for name in ("start", "end"))
    assert before < start < during < end < after
    assert [row["kind"] for row in answer(service, "incidents", "--since", f"{after + 0.1}")] == ["stalled"]
    assert answer(service, "incidents", "--owner", "somebody-else") == []
    assert widest(on_terminal(service, "incidents")) <= 80


def test_a_site_with_no_jobs_is_retired_and_its_totals_stay(world):
    service, site = world.service, world.stuck
    assert f"{site.name} has 4 jobs" in refused(service, "forget", "*")
    world.desk.run("condor_rm", *world.waiting)
    wait_gone(world.desk.pool, *world.waiting)
    if os.geteuid() == 0:
        assert "only root" in refused(service, "forget", site.name, user=world.desk.owner)
        assert answer(service, "incidents", user=world.desk.owner)

    def listed():
        return site.name in {row["schedd"] for row in service.status()["resources"]}

    assert "would be forgotten" in prose(service, "forget", site.name, "--dry-run")
    assert listed()
    assert [row["changed"] for row in answer(service, "forget", site.name, "--reason", "closed")] == [True]
    assert not listed()
    restart(service)
    assert not listed()
    assert service.jobs("--resource", site.name) == []
    assert service.events("site_forgotten", reason="closed")
    assert [row["removed"] for row in answer(service, "report", "--resource", site.name)] == [4]
    assert all(row["end"] for row in answer(service, "incidents", "--resource", site.name))
    assert "is already forgotten" in prose(service, "forget", site.name)
    assert "no site matches" in refused(service, "forget", "nosuch", status=2)
