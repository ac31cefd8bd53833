"""What goes into a copy, what comes back from one, and which copies share a cluster. No daemon is needed."""

from types import SimpleNamespace

import classad2
import htcondor2
import pytest

from gridmanager.access_point.job_ads import local_job
from gridmanager.core.jobs import RemoteAd, Status
from gridmanager.drivers import files
from gridmanager.drivers.condor import copy, usage
from gridmanager.drivers.condor.driver import CondorDriver
from gridmanager.drivers.interface import Task


def job(attributes="", number=1):
    return classad2.ClassAd(
        f'[ClusterId = {number}; ProcId = 0; GlobalJobId = "ap#{number}.0#1"; Iwd = "/"; Cmd = "/bin/true";'
        f" ExecutableSize = 30; ImageSize = 30; DiskUsage = 30; {attributes}]"
    )


def built(ad, spool=None):
    return copy.build(local_job(ad), ad, spool)


@pytest.fixture
def prefixes():
    htcondor2.param["CHIRP_DELAYED_UPDATE_PREFIX"] = "Chirp*, Pilot*, *Out*"
    yield
    htcondor2.param["CHIRP_DELAYED_UPDATE_PREFIX"] = "Chirp*"


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        pytest.param('Args = "1"', 'Args = "2"', True, id="other arguments"),
        pytest.param("remote_JobUniverse = 9", None, True, id="passed on to a third site"),
        pytest.param('JobAdInformationAttrs = "ClusterId"', None, True, id="an id in mere text"),
        pytest.param('ProjectName = "a"', 'ProjectName = "b"', False, id="two projects"),
        pytest.param('remote_projectname = "a"', 'remote_projectname = "b"', False, id="two projects at the site"),
        pytest.param("Extra = 1", "", False, id="an attribute that one lacks"),
        pytest.param("remote_JobUniverse = 11", None, False, id="parallel universe"),
        pytest.param("remote_JobUniverse = 7", None, False, id="a DAG is known by its cluster"),
        pytest.param("WantParallelScheduling = true", None, False, id="parallel scheduling"),
        pytest.param('CommonInputFiles = "data"', None, False, id="input that a cluster shares"),
        pytest.param('Args = "$$([ClusterId])"', None, False, id="filled in with its own id"),
        pytest.param("Requirements = ProcId == 0", None, False, id="reads its own id"),
    ],
)
def test_which_copies_share_a_cluster(one, other, shared):
    first, second = built(job(one)), built(job(one if other is None else other, 2))
    assert (copy.cluster_key(first) == copy.cluster_key(second)) is shared


@pytest.mark.parametrize(
    ("attributes", "option"),
    [
        ('Out = "$$(OpSys).out"', "output"),
        ('Err = "logs/$$(OpSys)"', "error"),
        ('In = "$$(OpSys)"', "input"),
        ('Cmd = "run.$$(Arch)"', "executable"),
        ('remote_TransferInput = "a, $$(Arch)"', "transfer_input_files"),
        ('TransferOutputRemaps = "a=$$(Name)"', "transfer_output_remaps"),
        ('Cmd = "/opt/$$(Arch)/run"; TransferExecutable = false', None),
        ('TransferInput = "a, https://localhost/$$(Arch)"', None),
        ('Args = "$$(Arch)"', None),
    ],
)
def test_a_name_that_only_the_site_can_fill_in(attributes, option):
    reason = copy.unsupported(job(attributes))
    assert f" in {option} " in reason if option else reason is None


def test_what_a_job_chirps_comes_back_but_never_its_files(prefixes):
    found = usage.usage(classad2.ClassAd('[PilotLoad = 2; chirpx = "a"; Other = 1; Out = "/x"; Timeout = 1 + 2]'))
    assert found == {"PilotLoad": 2, "chirpx": "a", "Timeout": 3}


@pytest.mark.parametrize("written", ["", 'PilotKind = "long"; ChirpSum = 1 + Two; ImageSize = 900'])
def test_a_later_copy_is_the_same_as_the_first(prefixes, written):
    ad = job(written)
    first = built(ad)
    ad.update(usage.to_keep(ad))
    ended = classad2.ClassAd(
        '[NumJobStarts = 1; JobStartDate = 5; ExitCode = 1; ImageSize = 70000; DiskUsage = 9000; PilotKind = "x";'
        ' MemoryUsage = 80; ChirpSum = 4; ChirpNew = 1; BytesSent = 3.0; SpooledOutputFiles = "a"]'
    )
    ad.update({**usage.usage(ended), "ImageSize_RAW": 69000, "NumJobCompletions": 1, "GridManagerMoves": 1})
    ad["GridJobStatus"] = classad2.Value.Undefined
    assert {name: each for name, each in built(ad).items() if not name.startswith(usage.EARLIER)} == first


def test_counters_go_on_over_attempts_though_each_copy_starts_from_nothing():
    ad = job(
        'GridJobStatus = undefined; NumJobStarts = 2; JobRunCount = "x"; JobStartDate = 5; JobCurrentStartDate = 7'
    )
    made = classad2.ClassAd({name: classad2.ExprTree(each) for name, each in built(ad).items()})
    assert (made["NumJobStarts"], usage.usage(made)["NumJobStarts"]) == (0, 2)
    made.update({"NumJobStarts": 1, "JobRunCount": 1, "JobStartDate": 9, "JobCurrentStartDate": 9})
    wanted = {"NumJobStarts": 3, "JobRunCount": 1, "JobStartDate": 5, "JobLastStartDate": 7, "JobCurrentStartDate": 9}
    assert usage.usage(made).items() >= wanted.items()


def test_the_spooled_executable_is_that_of_the_jobs_own_schedd(tmp_path):
    (spooled := tmp_path / "1" / "cluster1.ickpt.subproc0").parent.mkdir()
    spooled.touch()
    assert built(job(), str(tmp_path))["Cmd"] == f'"{spooled}"'
    assert built(job(), str(tmp_path / "other"))["Cmd"] == '"/bin/true"'


@pytest.mark.parametrize(("names", "words"), [("absent/", "No such file"), ("odd/", "can't name 'odd/a,b'")])
def test_a_folder_whose_contents_cant_be_sent(tmp_path, names, words):
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd" / "a,b").touch()
    assert words in files.input_problem(job(f'Iwd = "{tmp_path}"; remote_TransferInput = "{names}"'), None)


def test_a_folder_is_sent_without_the_output_that_is_arriving_in_it(tmp_path):
    (tmp_path / "data").touch()
    (tmp_path / ".gridmanager-1-2.").mkdir()
    assert files.inputs(job(f'Iwd = "{tmp_path}"; TransferInput = "./"')) == ["./data"]


def test_an_owner_adds_nothing_to_a_copy_by_editing_the_values_that_we_kept():
    kept = r'''GridManagerSubmittedValues = "{\"ImageSize\": \"7\", \"AcctGroup\": \"1\"}"'''
    attributes = built(job(f'GridJobStatus = undefined; AcctGroup = "own"; {kept}'))
    assert (attributes["ImageSize"], attributes["AcctGroup"]) == ("7", '"own"')


def test_a_site_names_no_file_of_this_host_while_its_copy_runs():
    assert usage.usage(classad2.ClassAd({"SpooledOutputFiles": "/home/ann/.ssh/key", "ImageSize": 7})) == {
        "ImageSize": 7
    }


@pytest.mark.parametrize(
    ("attributes", "wanted"),
    [
        pytest.param("JobStatus = 4; ExitBySignal = true", (True, 15), id="it ended with the signal"),
        pytest.param("JobStatus = 5; ExitBySignal = true", (False, None), id="a hold stopped its run"),
        pytest.param("JobStatus = 4; ExitBySignal = false", (False, None), id="it then ran to its end"),
    ],
)
def test_only_the_signal_that_ended_a_job_comes_back(attributes, wanted):
    found = usage.usage(classad2.ClassAd(f'[{attributes}; ExitSignal = 15; ExitReason = "died on signal 15"]'))
    assert ("ExitReason" in found) is wanted[0]
    assert (found["ExitBySignal"], found.get("ExitSignal")) == wanted


@pytest.mark.parametrize(
    ("attributes", "wanted"),
    [
        pytest.param("JobStatus = 2", True, id="it has no shadow yet"),
        pytest.param("JobStatus = 2; JobCurrentStartExecutingDate = 5", True, id="nor for its second run"),
        pytest.param("JobStatus = 2; ShadowBday = 9; JobCurrentStartExecutingDate = 5", True, id="input is on its way"),
        pytest.param("JobStatus = 2; ShadowBday = 9; JobCurrentStartExecutingDate = 9", False, id="it executes"),
        pytest.param("JobStatus = 2; ShadowBday = 9; JobCurrentStartExecutingDate = 59", True, id="only just"),
        pytest.param("JobStatus = 1", False, id="it waits"),
    ],
)
def test_a_start_that_the_site_has_yet_to_count(attributes, wanted):
    assert usage.is_starting(classad2.ClassAd(f"[{attributes}; ServerTime = 60]")) is wanted


@pytest.mark.parametrize(("status", "wanted"), [(2, None), (6, None), (4, 42), (5, 42)])
def test_an_exit_code_comes_back_only_with_the_end_of_its_run(status, wanted):
    assert usage.usage(classad2.ClassAd({"JobStatus": status, "ExitCode": 42})).get("ExitCode") == wanted


@pytest.mark.parametrize(
    ("seen", "now", "is_held"),
    [
        pytest.param(Status.IDLE, Status.IDLE, True, id="it waits"),
        pytest.param(Status.RUNNING, Status.RUNNING, True, id="it runs"),
        pytest.param(Status.RUNNING, Status.IDLE, True, id="it was evicted meanwhile"),
        pytest.param(Status.IDLE, Status.RUNNING, False, id="it started meanwhile, perhaps after a release"),
    ],
)
def test_a_hold_that_is_late_stops_no_new_run(seen, now, is_held):
    def act(action, jobs, reason, where, subcode):
        held.extend(jobs if classad2.ExprTree(where).eval(job(f"JobStatus = {int(now)}")) else ())
        return 0

    held, task = [], Task(local_job(job()), "7.0", copy=RemoteAd("7.0", seen))
    site = SimpleNamespace(queue=SimpleNamespace(act=act), _copies=lambda tasks: [(task, task.copy)])
    list(CondorDriver.hold(site, [task]))
    assert held == ["7.0"] * is_held
