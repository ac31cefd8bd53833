"""The same jobs leave the same results under us and under the stock gridmanager, and pass from one to the other."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from xml.etree.ElementTree import fromstring

import pytest
from classad2 import ClassAd

from gridmanager.access_point import accounts
from gridmanager_sandbox import wait_for
from tests.harness.arc import BOTH_TYPES, PROXY, TOKEN, ArcPoint, wait_cleaned
from tests.harness.desk import Desk
from tests.harness.processes import STOCK, WRAPPER, children, end
from tests.harness.queues import COMPLETED, EXECUTE, HELD, HOLD, PATIENCE, RUNNING, TERMINATE, WHOLE_LIFE, wait_ad
from tests.harness.services import alarms

SCRIPT = """#!/bin/sh
printf '[%s]' "$@" "$NOTE" "$SANDBOX_RTE" "$(cat)" "$(cat given)"
echo complaint >&2
began=$(date +%s)
while [ -e GATE ]; do sleep 0.3; done
echo first > one; echo second > two; echo $(($(date +%s) - began)) > seconds
[ "$1" = die ] && kill -9 $$
exit "$1"
"""
COMMON = """
universe = grid
executable = script
input = stdin
output = $(name).out
error = $(name).err
log = events.log
transfer_input_files = given
leave_in_queue = true
"""
FULL = """
arguments = "0 'two words' <b>&amp; 'it''s'"
environment = "NOTE='a<b & c' OTHER=1"
transfer_output_files = one, two, seconds
transfer_output_remaps = "one = $(name).one; two = below/$(name).two; seconds = seconds.$(name)"
request_cpus = 2
request_memory = 300
batch_queue = long
arc_rte = ENV/SANDBOX with options
arc_resources = <WallTime>3600</WallTime><SlotRequirement><ExclusiveExecution>0</ExclusiveExecution></SlotRequirement>
arc_application = <Environment><Name>RAW</Name><Value>yes</Value></Environment>
arc_data_staging = <OutputFile><Name>spare</Name></OutputFile>
"""
JOBS = {
    "token": TOKEN + FULL,
    "proxy": PROXY + FULL.replace("SANDBOX with options", "SANDBOX"),
    "both": TOKEN + PROXY + "arguments = 3 old style\nenvironment = NOTE=old;OTHER=2",
    "killed": TOKEN + "arguments = die",
    "unrunnable": TOKEN + "arc_rte = ENV/ABSENT",
    "refused": TOKEN + "batch_queue = absent",
    "bereft": TOKEN + "transfer_input_files = given, gone\nskip_filechecks = true",
    "lacking": TOKEN + FULL + "transfer_output_files = absent",
}
BEGINNINGS = {"lacking": r"[^.]*", "refused": r"[^.]*", "bereft": r"[^:]*: "}  # Our advice follows these.
EQUAL = ("JobStatus", "GridJobStatus", "ExitCode", "ExitBySignal", "NumJobStarts", "JobRunCount", "ShadowBday")
SET = ("JobStartDate", "JobCurrentStartDate", "RemoteWallClockTime", "RemoteUserCpu")


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.arc("arc", slots=13)


@pytest.fixture(scope="module")
def point(module_box):
    point = ArcPoint(module_box)
    point.start()
    return point


@pytest.fixture(scope="module")
def stock(module_box):
    return Desk(module_box, module_box.pool("stock", extra={"GRIDMANAGER_JOB_PROBE_INTERVAL": 2}), gated=False)


def submit_all(desk, site):
    desk.write("script", SCRIPT.replace("GATE", str(desk.write("gate", ""))), 0o755)
    desk.write("stdin", "typed")
    desk.write("given", "read")
    desk.write("below/keep", "")
    desk.box.token(desk.folder / "token", desk.owner)
    desk.box.proxy(desk.folder / "proxy", desk.owner)
    return {name: submit(desk, site, name) for name in JOBS}


def submit(desk, site, name):
    resource = f"arc https://{site.name}/arex/rest/1.0" if name == "proxy" else site.resource
    description = f"name = {name}\ngrid_resource = {resource}\n{COMMON}{JOBS[name]}\nqueue"
    return desk.pool.submit(description, desk.owner, desk.folder)[0]


def started_by_stock(desk, job, submit_again):
    """Now and then a TLS handshake with a busy A-REX fails. Stock then holds the job, which is no use as an oracle."""
    for _ in range(3):

        def hold_reason(job=job):
            return desk.pool.job(job).get("HoldReason") if HOLD in desk.events(job) else None

        wait_for(lambda job=job: hold_reason() or EXECUTE in desk.events(job), f"stock to start {job}", PATIENCE)
        if EXECUTE in desk.events(job):
            return job
        assert "SSL connect error" in hold_reason()
        desk.run("condor_rm", job)
        job = submit_again()
    raise AssertionError("stock's handshakes keep failing")


def over(ad):
    return ad if ad["JobStatus"] == HELD or (ad["JobStatus"] == COMPLETED and "CompletionDate" in ad) else None


def result(desk, name, job):
    wait_for(lambda: {HOLD, TERMINATE} & {*desk.events(job)}, f"the end of {name}", PATIENCE)
    ad = wait_for(lambda: over(desk.pool.job(job)), "the end", PATIENCE)
    if ad["JobStatus"] == HELD:
        return re.match(BEGINNINGS.get(name, ".*"), ad["HoldReason"])[0]
    files = {path.name: path.read_text() for path in desk.folder.rglob(f"{name}.*")}
    if ad["GridJobStatus"] == "None" and not isinstance(desk, ArcPoint):  # Stock polled the copy as it was cleaned.
        ad["GridJobStatus"] = "FAILED" if ad["ExitCode"] else "FINISHED"
    return [ad.get(each) for each in EQUAL], [each in ad for each in SET], files, desk.events(job)


def asked_for(site, copy):
    """What a description holds, less the names that differ from copy to copy."""

    def flat(element, path):
        path = (*path, element.tag.partition("}")[2])
        return [(path, element.text), *(each for child in element for each in flat(child, path))]

    found = flat(fromstring(site.description(copy)), ())
    own = ("ActivityIdentification", "DelegationID")
    return sorted((path, text or "") for path, text in found if not set(own) & set(path))


def test_the_same_jobs_leave_the_same_results(site, point, stock):
    theirs, ours = submit_all(stock, site), submit_all(point, site)

    runnable = [name for name in JOBS if name not in ("unrunnable", "refused", "bereft")]
    for name in runnable:  # Stock records no start unless a poll sees the job run.
        theirs[name] = started_by_stock(stock, theirs[name], partial(submit, stock, site, name))
    stock.open_gate()
    point.wait_logged([ours[name] for name in runnable], EXECUTE)
    point.open_gate()
    results = {name: result(point, name, job) for name, job in ours.items()}
    assert results == {name: result(stock, name, job) for name, job in theirs.items()}
    assert results["token"][2]["token.out"] == "[0][two words][<b>&amp;][it's][a<b & c][yes][typed][read]"
    assert results["both"][0][:3] == [COMPLETED, "FAILED", 3]
    assert results["unrunnable"].startswith("ARC job failed: ")
    assert (point.folder / "killed.err").read_text() == "complaint\n"
    assert not alarms(point.service)
    for desk, jobs in ((point, ours), (stock, theirs)):
        ad = desk.pool.job(jobs["token"])
        usage = accounts._account(ClassAd(ad), None, "").usage
        seconds = int((desk.folder / "seconds.token").read_text())  # The site adds the time of its own wrapper.
        assert usage.cores == 2 and seconds - 3 <= usage.wall < max(2 * seconds, seconds + 10)
    kept = [
        desk.pool.job(jobs["lacking"])["GridJobId"].rpartition(" ") for desk, jobs in ((point, ours), (stock, theirs))
    ]
    assert [resource for resource, _, _ in kept] == [site.resource] * 2
    assert asked_for(site, kept[0][2]) == asked_for(site, kept[1][2])
    point.run("condor_rm", ours["lacking"])
    stock.run("condor_rm", theirs["lacking"])
    wait_cleaned(site)


def test_a_hold_stops_the_copy_and_a_release_runs_the_job_as_it_is_then(module_box, site, point, stock):
    elsewhere = module_box.arc_link(site, round_trip=0)

    def life(desk):
        desk.write("script", SCRIPT.replace("GATE", str(desk.write("gate", ""))), 0o755)
        for name in ("stdin", "given"):
            desk.write(name, "")
        desk.box.token(desk.folder / "token", desk.owner)
        lines = f'name = edited\ngrid_resource = {site.resource}\n{COMMON}{TOKEN}arguments = "1 before"\nqueue'
        start = partial(desk.pool.submit, lines, desk.owner, desk.folder)
        job = started_by_stock(desk, start()[0], lambda: start()[0])
        first = wait_ad(desk.pool, job, JobStatus=RUNNING)["GridJobId"].split()[-1]
        desk.run("condor_hold", job)
        held = wait_ad(desk.pool, job, GridJobId=None, Managed="Schedd")
        wait_for(lambda: first not in site.jobs(), "the copy to be killed and cleaned", PATIENCE)
        desk.run("condor_qedit", job, "Arguments", '"0 after"', "GridResource", f'"{elsewhere.resource}"')
        desk.run("condor_release", job)
        assert wait_ad(desk.pool, job, JobStatus=RUNNING)["GridJobId"].startswith(f"{elsewhere.resource} ")
        desk.open_gate()
        desk.wait_logged([job], TERMINATE)
        names = ("JobStatus", "HoldReasonCode", "NumJobStarts", "NumSystemHolds", "ShadowBday")
        return [held.get(each) for each in names], result(desk, "edited", job)

    with ThreadPoolExecutor() as threads:
        ours, theirs = threads.map(life, (point, stock))
    assert ours == theirs
    assert ours[1][2]["edited.out"].startswith("[0][after]") and not alarms(point.service)
    wait_cleaned(site)


def stock_managers(pool):
    return children(pool.pid(), STOCK, WRAPPER)


def test_jobs_in_flight_pass_from_stock_to_us_and_back(module_box, site):
    point = ArcPoint(module_box, module_box.pool("handing", extra={"GRIDMANAGER_JOB_PROBE_INTERVAL": 2}))
    service, pool = point.service, point.pool
    service.hand_back()
    service.configure({"grid_types": ["condor"]})
    service.take_over()
    point.close_gate()
    [first], [with_proxy] = point.submit(site), point.submit(site, PROXY)
    first = started_by_stock(point, first, lambda: point.submit(site)[0])
    with_proxy = started_by_stock(point, with_proxy, lambda: point.submit(site, PROXY)[0])
    for job in (first, with_proxy):
        wait_ad(pool, job, JobStatus=RUNNING)
    assert service.start().jobs() == [], "without grid_types, ARC jobs stay with the stock gridmanager"
    service.stop()

    service.configure({"grid_types": BOTH_TYPES})
    assert "made for other grid_types" in service.cli("check").stderr
    service.hand_back()
    service.take_over()
    end(stock_managers(pool))
    wait_for(lambda: service.cli("check").returncode == 0, "the stock gridmanager to have gone", PATIENCE)
    service.start()
    [second] = point.submit(site)
    waiting = [point.gate(job) for job in (with_proxy, second)]
    point.open_gate()
    point.assert_done([first])
    wait_ad(pool, second, JobStatus=RUNNING)
    service.wait_event("proxy_refreshed", job=with_proxy)
    assert not alarms(service)

    service.stop()
    service.configure({"grid_types": ["condor"]})
    assert "grid_types lacks arc" in service.cli("check").stderr
    service.hand_back()
    end(stock_managers(pool))
    for gate in waiting:
        gate.unlink()
    point.assert_done([with_proxy, second])
    assert [point.events(job) for job in (first, with_proxy, second)] == [WHOLE_LIFE] * 3
    wait_cleaned(site)
