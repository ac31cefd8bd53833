"""Each job has exactly one manager, and can change it in flight."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import psutil
import pytest

from gridmanager_sandbox import STABLE, wait_for
from tests.harness.desk import Desk
from tests.harness.processes import STOCK, children
from tests.harness.queues import (
    ABORT,
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
    PATIENCE,
    RELEASE,
    RUNNING,
    SUBMIT,
    TERMINATE,
    WHOLE_LIFE,
    copy_id,
    wait_ad,
    wait_empty,
)
from tests.harness.services import manager

MANUAL = Path(__file__).parents[2] / "docs" / "manage.md"


def stock_gridmanagers(pool):
    return children(pool.pid(), STOCK)


def stop_stock(pool):
    for process in stock_gridmanagers(pool):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait(PATIENCE)


def refusal(service):
    done = service.cli("run")
    assert "manage mode is refused" in done.stderr
    return done.returncode, done.stderr


def test_jobs_in_flight_are_taken_over_and_handed_back(box):
    pool, site = box.pool("ap"), box.pool("site", slots=3)
    early, late, fresh, parked = (Desk(box, pool) for _ in range(4))
    [ends_with_us], [goes_back] = early.submit(site), late.submit(site)
    [held] = parked.submit(site, "requirements = false")
    for job in (ends_with_us, goes_back):
        wait_ad(pool, job, JobStatus=RUNNING)
    parked.wait_logged([held], GRID_SUBMIT)

    service = manager(box, pool)
    [rival] = stock_gridmanagers(pool)
    status, said = refusal(service)
    assert status == 1
    assert f"kill {rival.pid}" in said
    stop_stock(pool)
    parked.run("condor_hold", held)  # While it has no manager at all.
    # As if stock had been stopped after it logged this start, and before it told the schedd.
    pool.run("condor_qedit", goes_back, "JobStatus", "1", "GridJobStatus", '"IDLE"')
    service.start()
    wait_ad(pool, goes_back, JobStatus=RUNNING)
    wait_ad(site, copy_id(pool, held), JobStatus=HELD)
    early.open_gate()
    early.wait_logged([ends_with_us], TERMINATE)
    assert service.wait_event("job_completed")["job"] == ends_with_us
    [ours] = fresh.submit(site)
    fresh.wait_logged([ours], EXECUTE)
    [held_later] = parked.submit(site, "requirements = false")
    service.wait_event("job_submitted", job=held_later)
    assert [event["job"] for event in service.events("job_submitted")] == [ours, held_later]

    assert service.stop() == 0
    pool.run(*shlex.split(re.search(r"condor_qedit .* Managed .*", MANUAL.read_text())[0]))
    service.hand_back()
    stop_stock(pool)
    wait_ad(pool, ours, Managed="External", JobStatus=RUNNING)
    wait_for(lambda: stock_gridmanagers(pool), "the stock gridmanager")
    parked.run("condor_hold", held_later)
    wait_ad(site, copy_id(pool, held_later), JobStatus=HELD)
    wait_ad(pool, held_later, Managed="Schedd")
    parked.run("condor_rm", held_later)
    site.run("condor_qedit", copy_id(pool, held), "Requirements", "true")
    parked.run("condor_release", held)
    parked.wait_logged([held], EXECUTE)  # The stock gridmanager logs no start that falls between two of its polls.
    for desk in (late, fresh, parked):
        desk.open_gate()
    wait_empty(pool, site)

    assert len(site.history()) == 5
    for desk, job in ((early, ends_with_us), (late, goes_back), (fresh, ours)):
        assert desk.events(job) == WHOLE_LIFE
        assert desk.starts().count(job) == 1
        assert desk.output(job) == f"done {job}\n"
    assert parked.events(held) == [SUBMIT, GRID_SUBMIT, HOLD, RELEASE, EXECUTE, TERMINATE]
    assert parked.events(held_later)[:4] == [SUBMIT, GRID_SUBMIT, HOLD, ABORT]


def test_a_trial_on_one_site_leaves_the_rest_to_the_stock_gridmanager(box):
    pool, trial = box.pool("ap"), box.pool("trial")
    other = trial.add_schedd("other")
    service = manager(box, pool, local={"constraint": f'split(GridResource)[1] == "{trial.name}"'}).start()
    desk = Desk(box, pool)
    [ours], [theirs] = desk.submit(trial), desk.submit(other)
    wait_ad(pool, ours, GridJobStatus="IDLE", Managed="External")
    wait_ad(pool, theirs, GridJobStatus="IDLE", Managed="External")
    assert [job["id"] for job in service.jobs()] == [ours]
    assert (len(trial.jobs()), len(other.jobs())) == (1, 1)
    desk.run("condor_rm", ours, theirs)
    wait_empty(pool, trial, other)
    assert {event["job"] for event in service.events() if event.get("job")} == {ours}
    assert not service.events("manage_paused")


def test_manage_mode_is_refused_with_the_cure(box):
    pool = box.pool("ap")
    service = box.service(pool, {"mode": "manage", "poll": {"timeout": "30s"}})
    status, said = refusal(service)
    assert status == 2
    assert "gridmanager condor-config" in said

    service.take_over()
    service.configure({"local": {"constraint": 'Owner == "alice"'}})
    assert "another local.constraint" in refusal(service)[1]
    service.configure({"local": {"constraint": "true"}})

    service.start()
    second = box.service(pool, {"mode": "manage", "poll": {"timeout": "30s"}})
    assert "another gridmanager is managing this schedd" in refusal(second)[1]


def test_a_schedd_without_channel_binding_is_diagnosed(box):
    pool = box.pool("ap", stock=False, suite=STABLE, extra={"SEC_FS_ENFORCE_CHANNEL_BINDING": "true"})
    if pool.installation.binds_channels:
        pytest.skip("the installed HTCondor has FS channel binding")
    checked = box.service(pool, {"mode": "manage", "poll": {"timeout": "30s"}}).cli("check")
    assert checked.returncode == 2
    assert "SEC_FS_ENFORCE_CHANNEL_BINDING = false" in checked.stderr

    [job] = Desk(box, pool).submit(box.pool("site", suite=STABLE, extra={"SEC_READ_AUTHENTICATION": "REQUIRED"}))
    service = box.service(pool, {"poll": {"timeout": "30s"}, "ping": {"interval": "1h", "max_interval": "1h"}})
    assert "SEC_FS_ENFORCE_CHANNEL_BINDING = false" in service.cli("check").stdout
    service.start().wait_event("resource_denied")
    advice = json.loads(service.cli("why", job, "--json").stdout)[0]["advice"]
    assert "add `SEC_FS_ENFORCE_CHANNEL_BINDING = false` to its configuration and reload" in advice
    pool.configure("SEC_FS_ENFORCE_CHANNEL_BINDING = false")
    service.reload()
    service.wait_event("poll")
    assert "CHANNEL_BINDING" not in service.cli("check").stdout


def test_manage_mode_pauses_while_the_configuration_is_gone(box):
    pool, site = box.pool("ap"), box.pool("site")
    service = manager(box, pool).start()
    service.hand_back()
    assert "condor-config" in service.wait_event("manage_paused")["reason"]
    desk = Desk(box, pool)
    [job] = desk.submit(site)
    wait_ad(pool, job, GridJobStatus="IDLE", Managed="External")

    service.take_over()
    wait_for(lambda: stock_gridmanagers(pool), "the stock gridmanager")
    assert not service.events("manage_resumed")
    stop_stock(pool)
    service.wait_event("manage_resumed")
    assert len(site.jobs()) == 1
    desk.run("condor_rm", job)
    service.wait_event("job_removed", job=job)
    wait_empty(pool, site)
    assert not service.events("job_submitted")
