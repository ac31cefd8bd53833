"""Whole lives at the ARC CEs that sites also run: ARC 6, and ARC with Slurm behind it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from gridmanager_sandbox import OLDSTABLE, wait_for
from tests.harness.arc import PROXY, ArcPoint, wait_cleaned
from tests.harness.queues import ABORT, COMPLETED, RUNNING, wait_ad, wait_gone
from tests.harness.services import alarms, answer

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="Slurm, and ARC 6's tokens, need root")

FOUR_SLOTS = "<SlotRequirement><NumberOfSlots>4</NumberOfSlots></SlotRequirement>"


def gated(point, site, lines, codes="0"):
    """Its first run waits at its gate."""
    [job] = point.submit(site, lines, codes=codes)
    point.gate(job)
    return job


def lives(point, site, credential):
    """One job succeeds on four cores, one fails, one is held and released, and one is removed."""
    kept = f"{credential}leave_in_queue = true\n"
    plain = gated(point, site, f"{kept}request_cpus = 8\narc_resources = {FOUR_SLOTS}")
    failing, held, removed = gated(point, site, kept, codes="3"), gated(point, site, PROXY), gated(point, site, PROXY)
    point.wait_started(plain, failing, held, removed)
    for job in (plain, held):
        wait_ad(point.pool, job, JobStatus=RUNNING)
    point.run("condor_hold", held)
    point.run("condor_rm", removed)
    for job in (plain, failing):
        point.gate(job).unlink()
    wait_ad(point.pool, held, GridJobId=None)
    point.run("condor_release", held)
    point.assert_done([held], runs=2)
    wait_gone(point.pool, removed)
    assert point.final_events(removed) == [ABORT] and point.fetched_run(removed) is None
    wait_ad(point.pool, failing, JobStatus=COMPLETED, ExitCode=3)
    ad = wait_ad(point.pool, plain, JobStatus=COMPLETED, ExitCode=0, CpusProvisioned=4)
    assert 0 < ad["RemoteWallClockTime"] <= ad["CompletionDate"] - ad["QDate"]
    assert [point.output(job) for job in (plain, failing)] == [f"done {plain}\n", f"done {failing}\n"]
    return 4 * ad["RemoteWallClockTime"]


def at_its_wall_time(point, site):
    job = gated(point, site, "arc_resources = <WallTime>600</WallTime>")
    wait_ad(point.pool, job, JobStatus=RUNNING)
    in_slurm = re.search(r"^localid=(\d+)", site.record(point.copy(job), "local"), re.MULTILINE)[1]
    assert "TimeLimit=00:10:00" in site.slurm.run("scontrol", "show", "job", in_slurm)
    site.slurm.run("scontrol", "update", f"JobId={in_slurm}", "EndTime=now+1")
    assert re.fullmatch(r"ARC job failed: LRMS error: \(\d+\) Job timeout", point.wait_held(job))
    assert site.slurm.jobs()[in_slurm] == "TIMEOUT"


def test_jobs_run_fail_are_held_and_are_removed(box):
    with ThreadPoolExecutor() as threads:
        old, with_slurm = box.arc("six", slots=9, suite=OLDSTABLE), box.arc("seven", slots=9, batch="slurm")
        point = ArcPoint(box)
        box.token(point.folder / "for-six", point.owner, site=old)
        point.start()
        timed_out = threads.submit(at_its_wall_time, point, with_slurm)
        used = list(threads.map(lives, [point] * 2, (old, with_slurm), ("scitokens_file = for-six\n", "")))
        timed_out.result()
    for site in (old, with_slurm):
        wait_cleaned(site)
    assert "RUNNING" not in with_slurm.slurm.jobs().values()
    assert {name for name, _ in alarms(point.service)} <= {"job_held"}

    def counted():
        rows = {row["site"]: row for row in answer(point.service, "report")}
        rows = [rows[site.name] for site in (old, with_slurm)]
        return [(row["succeeded"], row["failed"]) for row in rows] == [(2, 1), (2, 2)] and rows

    rows = wait_for(counted, "all attempts to be counted", 30)
    assert rows[0]["bad_share"] > rows[1]["bad_share"], "a job that has had its time speaks for its site"
    assert all(row["core_hours"] * 3600 >= seconds - 1 for row, seconds in zip(rows, used, strict=True))
