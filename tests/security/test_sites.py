"""A site that means harm, on real daemons: it decides nothing about this host's files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gridmanager_sandbox import CURRENT, STABLE, wait_for
from gridmanager_sandbox.condor_config import OLD_PEERS
from gridmanager_sandbox.host import make_folder
from tests.harness import no_landlock
from tests.harness.desk import PAYLOAD, AccessPoint, Desk
from tests.harness.queues import COMPLETED, EXECUTE, PATIENCE, copy_id, wait_ad, wait_gone
from tests.harness.tripwire import Tripwire

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
LARGE = PAYLOAD.replace("exit ", "head -c 2000000 /dev/zero > large; exit ")


@pytest.fixture(scope="module", params=["Landlock, 25.14", pytest.param("chroot, 23.9.6", marks=needs_root)])
def grid(request, module_box):
    box, name = module_box, request.param.partition(",")[0]
    site = box.pool(f"site-{name}", slots=3, suite=STABLE if name == "chroot" else CURRENT)
    point = AccessPoint(box, box.pool(f"ap-{name}", extra=OLD_PEERS))
    if name == "chroot":
        shutil.copy(no_landlock.__file__, (folder := box.workdir(point.owner)) / "sitecustomize.py")
        point.service.env["PYTHONPATH"] += f"{os.pathsep}{folder}"
    point.start()
    yield point, site
    assert not point.service.events("internal_error")
    point.service.stop()


def ended_unseen(point, site, desk, *descriptions):
    """The copies of these jobs have ended while the service was stopped. Returns each job with its copy's ad."""
    jobs = [desk.submit(site, lines)[0] for lines in descriptions]
    desk.wait_logged(jobs, EXECUTE)
    point.service.stop()
    desk.open_gate()
    return [(job, wait_ad(site, copy_id(desk.pool, job), JobStatus=COMPLETED)) for job in jobs]


def edit(site, copy, **expressions):
    for name, expression in expressions.items():
        site.run("condor_qedit", f"{copy['ClusterId']}.{copy['ProcId']}", name, expression)


def staging_folders(desk):
    return list(desk.folder.glob(".gridmanager-*"))


def test_a_site_replaces_no_file_of_the_owners_and_each_job_has_its_output(grid):
    point, site = grid
    desk, named = Desk(point.box, point.pool), "transfer_output_files = $(Cluster).$(Process).result"
    precious = Desk(point.box, point.pool).write("precious", "own")
    found = ended_unseen(point, site, desk, named, "", named)
    for job, copy in found[:2]:
        for name in ("payload", "events.log"):
            Path(copy["Iwd"], name).write_text("the site's")
        absent = ",/no/such/file" if job == found[0][0] else ""
        edit(site, copy, SpooledOutputFiles=f'"{copy["SpooledOutputFiles"]},payload,events.log{absent}"')
    job, copy = found[2]
    remap = f'ifThenElse(StageOutStart > 0, "{job}.out={precious}", "")'
    edit(site, copy, SUBMIT_TransferOutputRemaps=remap, SUBMIT_UserLog=f'"{precious.parent}/{job}.result"')
    point.start()

    desk.assert_done([job for job, _ in found])
    assert (desk.folder / "payload").read_text() == PAYLOAD and precious.read_text() == "own"
    assert not list(precious.parent.glob("*.result")) and not staging_folders(desk)
    for (job, _), count in zip(found[:2], (3, 2), strict=True):
        [refused] = point.service.events("output_refused", job=job)
        assert refused["files"] == count and "payload" in refused["reason"]
        assert "payload" not in point.pool.history(f"ClusterId == {job.split('.')[0]}")[0]["SpooledOutputFiles"]


@pytest.mark.parametrize("attribute", ["SUBMIT_TransferOutputRemaps", "SUBMIT_Iwd"])
def test_a_site_that_ignores_our_edits_can_write_nowhere(grid, attribute):
    point, site = grid
    desk, other = Desk(point.box, point.pool), Desk(point.box, point.pool)
    [(job, copy)] = ended_unseen(point, site, desk, "")
    precious = other.write(f"{job}.out", "own")
    edit(site, copy, **{attribute: f'"{other.folder}"' if "Iwd" in attribute else f'"{job}.out={precious}"'})
    site.configure(ignoring := f"SECURE_JOB_ATTRS = {attribute}")
    point.start()
    point.service.wait_event("action_failed", job=job)
    assert precious.read_text() == "own" and not list(other.folder.glob("*.result"))
    site.unconfigure(ignoring)
    desk.run("condor_release", job, check=False)
    desk.assert_done([job])


def test_a_name_that_the_site_fills_in_and_a_manifest_come_back(grid):
    point, site = grid
    desk = Desk(point.box, point.pool, gated=False)
    desk.write("payload", PAYLOAD.replace("exit ", "touch made.2; exit "), 0o755)
    lines = "transfer_output_files = $(Cluster).$(Process).result, made.$$([1 + 1])\nmanifest = true"
    desk.assert_done(jobs := desk.submit(site, lines))
    assert (desk.folder / "made.2").exists() and list(desk.folder.glob("*_manifest/*"))
    assert not point.service.events("output_refused", job=jobs[0])


@needs_root
def test_a_full_disk_loses_nothing_and_leaves_nothing(grid):
    point, site = grid
    desk = Desk(point.box, point.pool, gated=False)
    desk.write("payload", LARGE, 0o755)
    small = make_folder(desk.folder / "small")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=777", "tmpfs", small], check=True)
    try:
        (small / "large").write_text("the last run's")
        (small / "large").chmod(0o666)
        lines = f"initialdir = {small}\ntransfer_input_files = ../input\nlog = {desk.folder}/events.log"
        [job] = desk.submit(site, lines)
        assert "No space left" in point.service.wait_event("action_failed", job=job)["reason"]
        assert (small / "large").read_text() == "the last run's"
        subprocess.run(["mount", "-o", "remount,size=4m", small], check=True)
        desk.run("condor_release", job, check=False)
        wait_gone(point.pool, job)
        assert (small / "large").stat().st_size == 2_000_000 and desk.runs(job) == 1
        assert not list(small.glob(".*"))
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_the_stock_gridmanager_fetches_what_we_were_fetching_when_we_were_killed(box, suite):
    point, site = AccessPoint(box, box.pool("ap", suite=suite)), box.pool("site", slots=1, suite=suite)
    link, elsewhere = box.relay(site), box.workdir(point.owner)
    point.write("payload", LARGE, 0o755)
    link.trickle(20_000, after=200_000)
    point.start()
    [job] = point.submit(link, f'transfer_output_remaps = "large={elsewhere}/remapped"')
    wait_for(lambda: list(point.folder.glob(".gridmanager-*/*/*/large")), "the fetch to be under way", PATIENCE)
    point.service.kill()
    link.pass_through()
    point.service.hand_back()
    point.pool.configure("")
    point.assert_done([job])
    assert (elsewhere / "remapped").stat().st_size == 2_000_000 and not staging_folders(point)


def test_a_fetch_that_is_killed_with_its_cleaner_and_tried_again_leaves_nothing(box):
    point, site = AccessPoint(box), box.pool("site", slots=1)
    tripwire = Tripwire(point, "before")
    point.start()
    [job] = point.submit(site)

    def kill_the_fetch():
        for pause in tripwire.paused():
            if pause.point.endswith("retrieve"):
                assert staging_folders(point)
                pause.kill(with_its_children=True)
            pause.resume()
        return not point.pool.jobs()

    wait_for(kill_the_fetch, "the job to end", PATIENCE)
    point.assert_done([job])
    wait_for(lambda: not staging_folders(point), "the staging folder to go", 20)


def test_a_staging_folder_that_a_power_cut_left_is_removed_at_the_next_start(box):
    point, site = AccessPoint(box), box.pool("site", slots=1)
    link = box.relay(site)
    point.write("payload", LARGE, 0o755)
    link.trickle(20_000, after=200_000)
    point.start()
    point.submit(link)
    [folder] = wait_for(lambda: staging_folders(point), "the fetch to be under way", PATIENCE)
    point.service.kill()
    wait_for(lambda: not folder.exists(), "the staging folder to go")
    point.write(f"{folder.name}/as it was", "")
    point.start(mode="observe")
    wait_for(lambda: not folder.exists(), "the staging folder to go")


def test_condor_transfer_data_gets_hundreds_of_files_with_long_names(box):
    point, site = AccessPoint(box), box.pool("site", slots=1)
    many = 'for n in $(seq 400); do touch "$(printf %0200d $n)"; done; exit '
    point.write("payload", PAYLOAD.replace("exit ", many), 0o755)
    point.write("job.sub", f"{point.description(site)}queue")
    point.start()
    point.run("condor_submit", "-spool", "job.sub")
    wait_ad(point.pool, "1.0", Managed="ScheddDone")
    point.run("condor_transfer_data", "1.0")
    assert len(list(point.folder.glob("0" * 190 + "*"))) == 400


@needs_root
def test_an_account_that_cant_confine_a_transfer_makes_none(tmp_path):
    shutil.copy(no_landlock.__file__, tmp_path / "sitecustomize.py")
    script = "import os; from gridmanager.bindings import confinement as c; os.setuid(65534); print(c.obstacle())"
    env = {**os.environ, "CONDOR_CONFIG": "ONLY_ENV", "PYTHONPATH": str(tmp_path)}
    said = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True).stdout
    assert "Landlock is not available, nor is chroot" in said
