"""The driver under this host's bash, with tools that print what the test gives them."""

import os
import pwd
from pathlib import Path

import pytest

from gridmanager.core.credentials import Identity
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.jobs import LocalJob, Status
from gridmanager.drivers import parse_resource
from gridmanager.drivers.interface import Effort, Known, Target, Task
from gridmanager.drivers.slurm import marks, sandboxes, ssh
from gridmanager.drivers.slurm.driver import SlurmDriver
from gridmanager.drivers.slurm.names import Login
from gridmanager.drivers.transfers import File
from gridmanager.service.observe.reconciler import status_in_words
from gridmanager_sandbox.host import write_program
from gridmanager_sandbox.security import Security

ME, GLOBAL_ID = pwd.getpwuid(os.geteuid()).pw_name, "ap#1.0#7"
OURS, STOCKS, ANOTHERS = f"/tmp/{marks.script_name(ME, GLOBAL_ID)}", "/tmp/bl_aB3xYz", "/home/thesis.sh"
TOOL = """echo "${0##*/} $*" >> FOLDER/calls
separator=$(echo "$*" | grep -o '@[0-9a-f]*@' | head -n 1)
sed "s/|/$separator/g" "$0.out" 2>/dev/null; :"""
SBATCH = """for script; do :; done
grep -q -e '-A spent' "$script" && echo "sbatch: error: AssocMaxSubmitJobLimit" >&2 && exit 1
echo $$"""


class Tools:
    def __init__(self, folder):
        self.folder, self.driver = folder, SlurmDriver(Target(Identity(ME), parse_resource("batch slurm")))
        for name in ("squeue", "sacct", "scancel", "scontrol"):
            write_program(folder / name, TOOL.replace("FOLDER", str(folder)))
        write_program(folder / "sbatch", SBATCH)
        (folder / "blah.config").write_text(f"slurm_binpath={folder}\n")
        (folder / "scontrol.out").write_text("Slurmctld(primary) at here is UP\n")

    def queue(self, state, command, name="thesis", reason="None", status="0:0"):
        (self.folder / "squeue.out").write_text(f"17|{state}|{status}|n1|1|2|1|{name}|{reason}|0|{command}|/home|\n")

    def record(self, name, folder):
        (self.folder / "sacct.out").write_text(f"17|COMPLETED|0:0|n1|1|2|1|{name}|00:01|00:01|{folder}|\n")

    def look(self, folder):
        """The statuses, of our copy that ran in that folder or else of the stock gridmanager's."""
        known = Known({"17": "RUNNING"}, exit_files={"17": marks.exit_file(folder, GLOBAL_ID, "17")} if folder else {})
        return [ad.status for ad in self.driver.look(["17"], known).ads]

    def called(self, tool):
        return [each for each in (self.folder / "calls").read_text().splitlines() if each.startswith(tool)]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Security(tmp_path_factory.mktemp("security")).authority


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("BLAHPD_CONFIG_LOCATION", str(tmp_path / "blah.config"))
    return Tools(tmp_path)


@pytest.mark.parametrize(
    ("state", "command", "is_cancelled"),
    [("RUNNING", OURS, True), ("COMPLETING", OURS, True), ("RUNNING", STOCKS, True), ("RUNNING", ANOTHERS, False)],
    ids=["ours", "ours, being requeued", "stock's", "another job with its id"],
)
def test_only_our_copy_is_cancelled(tools, state, command, is_cancelled):
    tools.queue(state, command)
    tools.driver.discard([], {"17": GLOBAL_ID}, "")
    assert tools.called("scancel") == ["scancel 17"] * is_cancelled


def test_another_job_with_the_same_id_gives_no_end(tools):
    here = str(tools.folder)
    for name, folder, expected in (
        ("thesis", "/home", []),
        ("bl_aB3xYz", here, []),
        ("hook", here, [Status.COMPLETED]),
    ):
        tools.record(name, folder)
        assert tools.look(here) == expected
    tools.queue("COMPLETED", ANOTHERS)
    assert tools.look(here) == tools.look(None) == []


def test_an_exit_file_whose_file_system_is_away_is_not_absent(tools):
    (tools.folder / "mount").mkdir()
    assert tools.look(f"{tools.folder}/mount/job") == [None]
    assert tools.look(f"{tools.folder}/mount") == tools.look(f"{tools.folder}/deleted/job") == []


def test_a_poll_remembers_an_end_and_asks_accounting_nothing_needless(tools):
    tools.queue("TIMEOUT", STOCKS)
    first = tools.driver.poll([], 10, Known({"17": "RUNNING"}))
    (tools.folder / "squeue.out").unlink()
    known = Known({"17": "COMPLETED", "16": "COMPLETED"}, driver_state=first.driver_state, over={"16"})
    assert tools.driver.poll([], 10, known).ads == first.ads
    assert "TIMEOUT" in first.ads[0].end
    assert tools.called("sacct") == []


def test_a_wait_that_will_not_end_has_its_reason(tools):
    for reason, is_told in (("PartitionTimeLimit", True), ("Priority", False)):
        tools.queue("PENDING", OURS, reason=reason)
        (ad,) = tools.driver.look(["17"], Known({"17": "IDLE"})).ads
        assert (ad.status, reason in (ad.hold_reason or "")) == (Status.IDLE, is_told)


def test_the_limit_of_one_jobs_account_keeps_no_other_job_back(tools):
    def submit(*projects):
        ads = [f'[Cmd = "/bin/true"; Iwd = "{tools.folder}"; BatchProject = "{each}"]' for each in projects]
        jobs = [LocalJob(each, f"ap#1.{n}#7", ME, Status.IDLE, "batch slurm") for n, each in enumerate(projects)]
        assert not list(tools.driver.prepare([Task(job, ad=ad) for job, ad in zip(jobs, ads, strict=True)], None))
        return dict(tools.driver.create(10, Effort()))

    results = submit("spent", "good")
    assert (results["spent"].blameless, results["spent"].unfit, bool(results["good"].remote_id)) == (True, None, True)
    with pytest.raises(CallError) as raised:
        submit("spent")
    assert raised.value.failure.cause is Cause.FULL


@pytest.mark.parametrize(
    ("lifetime", "length", "trouble"),
    [
        pytest.param(3600, 0, "is empty", id="emptied"),
        pytest.param(3600, 200, "does not hold a proxy", id="half written"),
        pytest.param(-60, None, "expired at", id="expired"),
    ],
)
def test_a_proxy_that_is_caught_in_a_renewal_holds_no_job_and_replaces_no_good_one(
    tools, authority, lifetime, length, trouble
):
    (proxy := tools.folder / "proxy").write_bytes(authority.proxy(ME, lifetime)[:length])
    job = LocalJob("1.0", GLOBAL_ID, ME, Status.IDLE, "batch slurm")
    task = Task(job, ad=f'[Cmd = "/bin/true"; Iwd = "{tools.folder}"; x509userproxy = "{proxy}"]')
    waiting = [(result.unfit, trouble in result.trouble) for _, result in tools.driver.prepare([task], None)]
    assert waiting == ([] if lifetime < 0 else [(None, True)])  # The stock gridmanager submits an expired one too.
    assert trouble in sandboxes.replace(None, "folder", File("proxy", str(proxy)))
    proxy.write_bytes(authority.proxy(ME, 3600))
    assert not list(tools.driver.prepare([task], None))


def test_a_release_goes_in_lots_and_stops_at_one_that_fails(tools):
    write_program(tools.folder / "scontrol", f'echo "scontrol $*" >> {tools.folder}/calls; [ "${{2%%,*}}" != 9 ]')
    with tools.driver.cluster() as cluster:
        assert cluster.release(["1", "2"]) == (["1", "2"], None)
        assert cluster.release([str(each) for each in range(1, 30)])[1]
    assert [each.count(",") + 1 for each in tools.called("scontrol")] == [2, 8, 8]


def test_a_key_is_unlocked_although_another_account_has_taken_our_folders_name(tmp_path, monkeypatch):
    monkeypatch.setattr(ssh, "PRIVATE_FOLDER", str(taken := tmp_path / "taken"))
    taken.symlink_to(tmp_path)
    write_program(program := tmp_path / "ssh", "echo; echo controlpersist no")
    login = Login("hpc", key=str(program), passphrase=str(program))
    (words, environment), (again, _) = (ssh.command(login, "true", {"PATH": str(tmp_path)}) for _ in range(2))
    assert os.access(environment["SSH_ASKPASS"], os.X_OK)
    assert environment["SSH_ASKPASS"].startswith(f"{taken}-")
    assert words == again
    assert any(each.startswith(f"-oControlPath={taken}-") for each in words)


def test_a_job_that_another_cluster_of_a_federation_has_taken_is_followed_there(tools):
    tools.queue("REVOKED", OURS)
    assert tools.look(str(tools.folder)) == [None]
    assert tools.driver.poll(["ap"], 10, Known()).ads == []
    (exit_file := Path(marks.exit_file(str(tools.folder), GLOBAL_ID, "17"))).write_text("gridmanager: exit 0 9\n")
    assert tools.look(str(tools.folder)) == [Status.COMPLETED]

    exit_file.unlink()
    origin = (tools.folder / "squeue.out").read_text()
    (tools.folder / "sibling.out").write_text(origin.replace("REVOKED", "RUNNING") + origin)
    write_program(tools.folder / "sibling", TOOL.replace("FOLDER", str(tools.folder)))
    either = f'case $* in *--sibling) exec {tools.folder}/sibling "$@";; esac\n{TOOL}'
    write_program(tools.folder / "squeue", either.replace("FOLDER", str(tools.folder)))
    assert tools.look(str(tools.folder)) == [Status.RUNNING]


@pytest.mark.parametrize(("state", "said"), [("CANCELLED", ": it was cancelled"), ("FAILED", ""), ("COMPLETED", "")])
def test_the_log_calls_no_end_a_completion(tools, state, said):
    tools.queue(state, OURS, status="3:0")
    (ad,) = tools.driver.look(["17"], Known({"17": "RUNNING"})).ads
    assert status_in_words(ad) == f"The job has ended at its site{said}."


def test_accounting_that_is_down_keeps_back_only_the_ends_that_the_controller_lacks(tools):
    tools.queue("TIMEOUT", STOCKS)
    write_program(tools.folder / "sacct", "echo Connection refused >&2; exit 1")
    found = [(each.id, each.status) for each in tools.driver.endings([], ["16", "17"])]
    assert found == [("16", None), ("17", Status.REMOVED)]
