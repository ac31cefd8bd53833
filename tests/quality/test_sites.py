"""Good and bad sites in manage mode. The tests share one service, and each goes on from where the last left off."""

import json
import os
import shutil
import sys
import time
import urllib.parse
import urllib.request
from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from gridmanager_sandbox import wait_for
from gridmanager_sandbox.keeper import Keeper
from tests.harness.desk import NEVER, AccessPoint, Desk, alternatives
from tests.harness.queues import PATIENCE, wait_gone
from tests.harness.services import answer, mark, polls, prose, refused
from tests.harness.terminal import on_terminal, widest

CONFIG = Path(__file__).parents[2] / "config"
HOSTILE = "[bold]x[/bold] job=9.9 *"
FEW = 4

pytestmark = pytest.mark.in_sequence


@pytest.fixture(scope="module")
def world(module_box):
    box = module_box
    broken, wrapper = box.folder / "broken", box.folder / "wrapper"
    wrapper.write_text(f'#!/bin/sh\n[ -e {broken} ] && exit 7\nexec "$@"\n')
    wrapper.chmod(0o755)
    broken.touch()
    holding = {
        "SYSTEM_PERIODIC_HOLD": 'JobStatus == 1 && Entry =?= "full"',
        "SYSTEM_PERIODIC_HOLD_REASON": '"no room for you"',
        "PERIODIC_EXPR_INTERVAL": 1,
    }
    good, hole = box.pool("good", slots=4), box.pool("hole", slots=4, extra={"USER_JOB_WRAPPER": wrapper})
    holder, stuck = box.pool("holder", extra=holding), box.pool("stuck")
    port = box.port()
    ap = AccessPoint(
        box,
        group_by="Entry",
        quality={"min_jobs": FEW, "bad_share": 1},
        resources=[{"match": "stuck@*", "quality": {"stalled_after": "3s"}}],
        metrics={"listen": f"127.0.0.1:{port}"},
    )
    ap.start()
    sites = {"good": good, "hole": hole, "holder": holder, "stuck": stuck}
    other = Desk(box, ap.pool, box.owners[-1], gated=False)
    yield SimpleNamespace(box=box, ap=ap, other=other, service=ap.service, broken=broken, port=port, **sites)
    assert ap.service.events("internal_error") == []


def row(world, site, desk=None):
    wanted = (site.name, (desk or world.ap).owner)
    return next((each for each in world.service.status()["resources"] if (each["schedd"], each["owner"]) == wanted), {})


def wait_row(world, site, desk=None, **fields):
    wait_for(lambda: fields.items() <= row(world, site, desk).items(), f"{site.name} to have {fields}", PATIENCE)
    return row(world, site, desk)


def sent(world, jobs):
    return [job for job in jobs if world.service.events("job_submitted", job=job)]


def wait_sent(world, jobs, count):
    """And sees that no more follow."""
    wait_for(lambda: len(sent(world, jobs)) >= count, f"{count} jobs to be sent", PATIENCE)
    polls(world.service, world.stuck, 3)
    found = sent(world, jobs)
    assert len(found) == count
    return found


def restart(world):
    world.service.kill()
    seen = mark(world.service)
    world.service.start().wait_event("poll", after=seen, schedd=world.stuck.name)
    wait_for(lambda: world.service.cli("poll").returncode == 0, "every site to be up")


def entry(name):
    return f'+Entry = "{name}"\n'


def test_each_kind_of_bad_site_is_named_once(world):
    ap, service = world.ap, world.service
    fine, eaten = ap.submit(world.good, entry(HOSTILE), FEW), ap.submit(world.hole, count=FEW)
    held, waiting = ap.submit(world.holder, entry("full"), FEW), ap.submit(world.stuck, count=2)
    own = ap.submit(world.good, NEVER, FEW + 1)
    ap.seen(own, world.good)
    ap.run("condor_hold", *own)
    for job in own:
        service.wait_event("job_status", job=job, remote_status="HELD")
    ap.run("condor_rm", *own)
    wait_gone(ap.pool, *fine, *eaten, *own)

    assert "exit code 7" in wait_row(world, world.hole, verdict="failing", failed=FEW, state="up")["verdict_reason"]
    assert "no room for you" in wait_row(world, world.holder, verdict="holding", held=FEW)["verdict_reason"]
    assert not wait_row(world, world.stuck, verdict="stalled")["throttled"]
    good = wait_row(world, world.good, verdict="good", succeeded=FEW, failed=0)
    assert [(each["group"], each["verdict"]) for each in good["groups"]] == [(HOSTILE, "good")]
    assert [each["id"] for each in service.jobs("--status", "held", "--group", "full")] == held
    assert [each["id"] for each in service.jobs("--status", "IDLE")] == waiting
    assert "The site is stalled: jobs have waited" in prose(service, "why", waiting[0])

    restart(world)
    status = on_terminal(service, "status", NO_COLOR="1")
    assert widest(status) <= 80
    assert "1 failing, 1 holding, 1 stalled, 1 up" in " ".join(status.split())
    assert [line.split("@")[0] for line in status.splitlines() if "@" in line][1:] == [
        "hole",
        "holder",
        "stuck",
        "good",
    ]
    assert prose(service, "jobs").splitlines()[1].split()[0] == held[0]
    announced = service.events(("resource_degraded", "resource_recovered"), group=None)
    assert Counter((each["schedd"], each["verdict"]) for each in announced) == {
        (world.hole.name, "failing"): 1,
        (world.holder.name, "holding"): 1,
        (world.stuck.name, "stalled"): 1,
    }
    found = prose(service, "events", "--since", "1h", "--event", "resource_degraded", "--resource", "hole@*")
    assert [json.loads(line)["verdict"] for line in found.splitlines()] == ["failing"]
    assert prose(service, "events", "--since", "0", "--event", "started") == ""

    verdict = answer(service, "diagnose", world.holder.name, status=1)[-1]
    assert (verdict["stage"], verdict["ok"]) == ("verdict", False)
    assert " at the site (ours " in verdict["detail"]


def test_jobs_that_fail_everywhere_are_not_the_sites_fault(world):
    if world.other.owner == world.ap.owner:
        pytest.skip("a second owner needs root")
    jobs = [job for site in (world.good, world.hole) for job in world.other.submit(site, "hold = true", FEW, codes="3")]
    world.other.run("condor_release", *jobs)
    for site in (world.good, world.hole):
        wait_row(world, site, world.other, verdict="bad_jobs")
        world.service.wait_event("jobs_failing", schedd=site.name, owner=world.other.owner)
    assert (row(world, world.good)["verdict"], row(world, world.hole)["verdict"]) == ("good", "failing")


def test_failover_prefers_any_site_to_a_degraded_one(world):
    ap, service = world.ap, world.service
    answer(service, "drain", world.holder.name)
    (job,) = ap.submit(world.holder, alternatives(world.stuck, world.hole, world.good))
    assert service.wait_event("job_moved", job=job)["to"] == world.good.resource
    answer(service, "resume", world.holder.name)
    wait_gone(ap.pool, job)


def test_the_dashboard_and_alerts_work_in_a_real_prometheus(world):
    program = shutil.which("prometheus", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    assert program, "prometheus is needed: `make test` provides it"
    box, port = world.box, world.box.port()
    settings = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(CONFIG / "alerts.yml")],
        "scrape_configs": [{"job_name": "gridmanager", "static_configs": [{"targets": [f"127.0.0.1:{world.port}"]}]}],
    }
    (box.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    command = [program, "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    keeper, output = Keeper(box.folder), box.folder / "prometheus.out"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        for name, value in (("$instance", ".*"), ("$schedd", world.holder.name), ("$__rate_interval", "1m")):
            expression = expression.replace(name, value)
        try:
            with direct.open(f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}") as reply:
                return json.load(reply)["data"]["result"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, (expression, error.read())
            return []

    try:
        keeper.spawn([*command, f"--web.listen-address=127.0.0.1:{port}"], dict(os.environ), box.folder, output, output)
        token = box.token(world.ap.folder / "token", world.ap.owner)
        (with_token,) = world.ap.submit(world.holder, f"scitokens_file = {token}\nhold = true")
        wait_for(lambda: world.service.job(with_token) and world.service.cli("poll").returncode == 0, "the token")
        world.holder.kill()
        wait_for(lambda: query('gridmanager_resources{state="down"} > 0'), "the outage to be scraped")
        report = (world.service, "report", "--resource", world.holder.name)
        wait_for(lambda: answer(*report)[0]["availability"] < 1, "the outage to count")
        world.holder.revive()
        dashboard = json.loads((CONFIG / "dashboard.json").read_text())
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
        assert len(queries) > 20
        for expression in queries:
            wait_for(lambda each=expression: query(each), f"data for {expression}", PATIENCE)
        for variable in dashboard["templating"]["list"][1:]:
            series, _, label = variable["query"].removeprefix("label_values(").removesuffix(")").rpartition(", ")
            assert label in query(series)[0]["metric"]
        assert query(f'gridmanager_site_verdict{{schedd="{world.stuck.name}", verdict="stalled"}}')
        alerts = 'ALERTS{alertname="GridmanagerSiteDegraded"}'
        wait_for(lambda: len(query(alerts)) == 3, "an alert for each bad site")
        assert {each["metric"]["verdict"] for each in query(alerts)} == {"failing", "holding", "stalled"}
        answer(world.service, "drain", world.stuck.name)
        wait_for(lambda: len(query(alerts)) == 2, "the drained site's alert to end")
        assert f"credential {token}" in prose(world.service, "status", "--by", "resource")
    finally:
        keeper.close()
    answer(world.service, "resume", world.stuck.name)
    world.ap.run("condor_rm", with_token)


def test_a_throttled_site_gets_trial_jobs_and_recovers_by_itself(world):
    ap, service = world.ap, world.service
    service.reload({"quality": {"throttle": True}})
    ap.close_gate()
    world.broken.unlink()
    jobs = ap.submit(world.hole, count=12)
    trials = wait_sent(world, jobs, 3)
    restart(world)
    assert wait_sent(world, jobs, 3) == trials
    assert row(world, world.hole)["throttled"]
    assert "its site is throttled: it is failing" in prose(service, "why", jobs[-1])
    assert ap.pool.job(jobs[-1])["JobStatus"] == 1

    seen = mark(service)
    ap.open_gate()
    assert service.wait_event("resource_recovered", after=seen, schedd=world.hole.name)["verdict"] == "good"
    ap.assert_done(jobs)
    assert not row(world, world.hole)["throttled"]
    assert not set(jobs) & set(ap.holds())
    service.reload({"quality": {"throttle": False}})


def test_max_idle_and_max_held_stop_one_group_and_not_the_next(world):
    ap, service = world.ap, world.service
    service.reload({"submit": {"max_idle": 2, "max_held": FEW}})
    blocked = ap.submit(world.holder, entry("full"), 2)
    first, second = ap.submit(world.holder, entry("a"), 5), ap.submit(world.holder, entry("b"), 3)
    assert wait_sent(world, blocked + first + second, 4) == first[:2] + second[:2]
    assert "group full has 4 jobs held (submit.max_held)" in service.job(blocked[0])["reason"]
    assert "group a has 2 jobs waiting (submit.max_idle)" in prose(service, "why", first[-1])
    ap.run("condor_rm", first[0])
    assert wait_sent(world, first, 3) == first[:3]
    ap.run("condor_rm", *blocked, *first[1:], *second)
    service.reload({"submit": {"max_idle": None, "max_held": None}})


def test_a_full_site_is_shared_among_its_owners(world):
    if world.other.owner == world.ap.owner:
        pytest.skip("a second owner needs root")
    ap, service = world.ap, world.service
    service.reload({"submit": {"site_max_jobs": 4}})
    early = ap.submit(world.good, NEVER, 10)
    wait_sent(world, early, 4)
    late = world.other.submit(world.good, NEVER, 10)
    wait_for(lambda: "submit.site_max_jobs" in str(service.job(late[0])), "the second to wait")
    ap.run("condor_rm", *early[:3])
    assert wait_sent(world, early + late, 7) == early[:5] + late[:2]
    ap.pool.run("condor_rm", *early[3:], *late)
    wait_gone(ap.pool, *early, *late)
    service.reload({"submit": {"site_max_jobs": None}})


def test_a_downtime_begins_and_ends_across_restarts(world):
    ap, service, seen = world.ap, world.service, mark(world.service)
    assert "is in the past" in refused(service, "drain", "good@*", "--until", "2001-01-01", status=2)
    assert "later than --start" in refused(service, "drain", "good@*", "--start", "2h", "--until", "1h", status=2)
    assert f"{datetime.now().year + 1}-03-02 08:00:00" in prose(
        service, "drain", "good@*", "--start", f"{datetime.now().year + 1}-03-02 08:00", "--dry-run"
    )
    (planned,) = answer(service, "drain", "good@*", "--start", "4s", "--until", "45s", "--reason", "new disks")
    assert [(each["resource"], each["sites"]) for each in answer(service, "downtimes")] == [
        ("good@*", [world.good.resource])
    ]
    restart(world)
    service.wait_event("resource_drained", after=seen, schedd=world.good.name, reason="new disks")
    (job,) = ap.submit(world.good)
    assert row(world, world.good)["drain"] == {name: planned[name] for name in ("id", "by", "reason", "start", "until")}
    assert f"drained by {planned['by']} until" in prose(service, "why", job)
    restart(world)
    submitted = service.wait_event("job_submitted", job=job)
    assert submitted["time"] >= planned["until"]
    events = service.events(("resource_drained", "resource_resumed"), after=seen)
    assert [each["event"] for each in events] == ["resource_drained", "resource_resumed"]
    assert answer(service, "downtimes") == []
    (incident,) = answer(service, "incidents", "--since", planned["start"], "--resource", "good@*")
    assert (incident["kind"], incident["jobs"]) == ("drained", 1)
    assert (incident["start"], incident["end"]) == (planned["start"], planned["until"])
    wait_gone(ap.pool, job)


def test_a_drain_of_a_group_and_a_recurring_one(world):
    ap, service = world.ap, world.service
    by_group, *_ = answer(service, "drain", "--group", "a")
    drained, free = ap.submit(world.stuck, entry("a")), ap.submit(world.stuck, entry("b"))
    assert wait_sent(world, drained + free, 1) == free
    assert f"gridmanager resume --id {by_group['id']}" in prose(service, "why", drained[0])
    began = datetime.now() - timedelta(minutes=5)
    weekly = {"match": "stuck@*", "cron": f"{began:%M %H * * %w}", "duration": "1h", "reason": "weekly"}
    service.reload({"downtimes": [weekly]})
    rows = answer(service, "resume", "--group", "a", status=1)  # A wider drain still holds at one site.
    assert [(each["resource"], each["reason"]) for each in rows if each["drained"]] == [
        (world.stuck.resource, "weekly")
    ]
    assert wait_sent(world, drained, 0) == []
    assert row(world, world.stuck)["drain"]["reason"] == "weekly"
    assert widest(on_terminal(service, "downtimes")) <= 80
    assert "Change `downtimes` there" in refused(service, "resume", world.stuck.name)
    service.reload({"downtimes": []})
    wait_sent(world, drained, 1)


def test_the_report_agrees_with_the_schedds_history(world):
    ap, service = world.ap, world.service
    (retried,) = ap.submit(world.good, "max_retries = 2", codes="5 0")
    wait_gone(ap.pool, retried)
    expected = Counter({(world.good.resource, "failed"): 1})
    for ad in ap.pool.history():
        ending = "removed" if ad["JobStatus"] == 3 else "failed" if ad["ExitCode"] else "succeeded"
        expected[ad["GridResource"], ending] += 1
    expected[world.holder.resource, "held"] = FEW

    def counted():
        kinds = ("succeeded", "failed", "removed", "held", "missing")
        return +Counter({(each["resource"], kind): each[kind] for each in answer(service, "report") for kind in kinds})

    deadline = time.monotonic() + 20
    wait_for(lambda: counted() == expected or time.monotonic() > deadline, "the totals")
    assert counted() == expected
    rows = answer(service, "report")
    assert [each["site"] for each in rows[:2]] == [world.stuck.name, world.holder.name]
    del rows[0]
    (hole,) = answer(service, "report", "--resource", world.hole.name)
    assert rows[0]["reasons"] == [{"reason": "no room for you", "count": FEW}]
    assert 0 < rows[0]["availability"] < hole["availability"] == 1
    assert hole["core_hours"] > 0
    assert hole["wait_median_seconds"] < 60
    assert hole["submitted"] == len(service.events("job_submitted", resource=world.hole.resource))
    groups = {each["group"]: each["succeeded"] for each in answer(service, "report", "--by", "group")}
    assert groups[HOSTILE] == FEW
    (own,) = answer(service, "report", "--by", "owner", "--owner", ap.owner, "--resource", world.good.name)
    assert {"reason": "exit code 5", "count": 1} in own["reasons"]
    table = on_terminal(service, "report", "--since", "1h")
    assert widest(table) <= 80
    assert "Total" in table
