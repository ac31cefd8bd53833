"""Names, Slurm's output, ends, and what a job asks for. None of this needs Slurm."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.bindings.ads import parse_ad
from gridmanager.cli.tables import schedd_of
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import CallError, Cause
from gridmanager.core.ids import MalformedError
from gridmanager.core.jobs import Ending, LocalJob, Status
from gridmanager.core.outcomes import is_time_limit
from gridmanager.drivers import GRID_TYPES, grid_type_of, identity_at, location_of, parse_job_id, parse_resource
from gridmanager.drivers.slurm import commands, ends, job, marks, output, requirements, ssh, submission
from gridmanager.drivers.slurm.commands import Row
from gridmanager.drivers.slurm.names import login_of
from gridmanager.drivers.slurm.shell import Ran
from gridmanager.drivers.transfers import UnfitError
from gridmanager.service.quality.misreports import disagreement


def local(resource="batch slurm", grid_job_id=None, **more):
    return LocalJob("1.0", "ap#1.0#7", "ann", Status.IDLE, resource, grid_job_id, **more)


def test_other_batch_systems_are_not_ours():
    assert [grid_type_of(each) for each in ("batch pbs", "batch slurmy", "slurm", "batch")] == [None] * 4
    assert parse_resource("Batch  SLURM") == parse_resource("batch slurm")


def test_a_resource_with_more_words_is_behind_ssh():
    login = login_of("batch slurm --rgahp-nokey ann@hpc.example.org:2222 --rgahp-glite ~/b --rgahp-nologin")
    assert (login.user, login.host, login.port) == ("ann", "hpc.example.org", 2222)
    assert (login.key, login.glite, login.login_shell) == ("", "~/b", False)
    assert parse_resource("batch slurm hpc --rgahp-user ann") == parse_resource("batch slurm ann@hpc")
    assert parse_resource("batch slurm hpc --rgahp-key a") != parse_resource("batch slurm hpc --rgahp-key b")


@pytest.mark.parametrize(
    "words",
    [
        "-oProxyCommand=x",
        "a;b",
        "a b",
        "a:99999",
        "a --rgahp-key",
        "a --rgahp-user -x",
        "--rgahp-nokey",
        "a --rvgahp-socket s",
    ],
)
def test_a_resource_cannot_give_ssh_an_option(words):
    with pytest.raises(MalformedError):
        parse_resource(f"batch slurm {words}")


def test_a_job_id_leaves_the_cluster_to_the_resource():
    far = "batch slurm hpc"
    assert location_of(local(far, "batch slurm box slurm/20260101/12@east"))[:2] == (parse_resource(far), "12@east")
    assert location_of(local(far, "batch slurm box")) == (parse_resource(far), None, None)
    edited = local("condor a b", "batch slurm box slurm/20260101/12", sent_to=far)
    assert location_of(edited) == (parse_resource(far), "12", None)
    assert location_of(local(far, "batch slurm box", sent_to="batch slurm forbidden")).site == parse_resource(far)
    assert location_of(local("condor a b", "batch slurm box slurm/20260101/12")).problem


@pytest.mark.parametrize("words", ["", "../x slurm/20260101/1", ".. slurm/20260101/1", "b slurm/20260101/1;x", "b 1"])
def test_malformed_job_ids(words):
    with pytest.raises(MalformedError):
        parse_job_id(f"batch slurm {words}")


def test_a_table_names_the_cluster():
    assert [schedd_of(f"batch slurm{each}") for each in ("", " --rgahp-nokey ann@hpc", " a;b")] == [
        "slurm",
        "ann@hpc",
        "slurm",
    ]


def test_a_cluster_knows_only_accounts():
    both = local(token="/t", proxy="/p")
    assert identity_at(parse_resource("batch slurm"), both) == Identity("ann")
    assert identity_at(parse_resource("batch slurm hpc"), both) == Identity("ann")
    assert identity_at(parse_resource("condor a b"), both) == Identity("ann", "/t", "/p")


@given(st.text(max_size=130).filter(lambda name: "#" not in name))
def test_any_global_id_comes_back_from_its_scripts_name(schedd):
    name = marks.script_name("ann", global_id := f"{schedd}#1.0#7")
    assert marks.job_behind(f"/tmp/x/{name}") == ("ann", global_id)
    assert all(0 < len(step) < 256 and step.strip(".") for step in name.split("/"))
    assert parse_job_id(f"batch slurm {marks.sandbox_of('cm:9618', global_id)}") == (None, None)


def test_a_sandbox_is_named_as_by_stock():
    assert marks.sandbox_of("cm.org:9618?sock=c, b", "s@ap.org#12.0#7") == "cm.org_9618_s_ap.org_12.0_7"


def listing(*records):
    return Ran(0, "".join(f"{'|@|'.join(each)}|@|\n" for each in records), "")


@pytest.mark.parametrize("status", [pytest.param("768", id="22.05"), pytest.param("3:0", id="24.11")])
def test_squeue_is_read_whatever_a_jobs_name_holds(status):
    name = "x\n99 RUNNING |"
    ran = listing(
        ["CLUSTER: east\n7", "FAILED", status, "n1", "100", "160", "2", name, "NonZeroExitCode", "1", "/s", "/w"]
    )
    assert commands.parse_squeue(ran, "east", "|@|") == {
        "7@east": Row("7@east", "FAILED", 3, 0, "n1", 100, 160, 2, name, "NonZeroExitCode", 1, "/s", "/w")
    }


@pytest.mark.parametrize(
    "ran",
    [
        pytest.param(
            Ran(1, "", "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"), id="down"
        ),
        pytest.param(Ran(1, "", "slurm_load_jobs error: Socket timed out on send/recv operation"), id="slow"),
        pytest.param(Ran(0, "", "squeue: error: Invalid user: 1234"), id="no such user"),
        pytest.param(Ran(127, "", "squeue: not found"), id="no squeue"),
        pytest.param(Ran(0, "7|@|RUNNING|@|", ""), id="cut off"),
        pytest.param(Ran(0, "   7   RUNNING  0:0", ""), id="another format"),
        pytest.param(Ran(0, "   7 main name ann R 0:01 1 n1", ""), id="the default format"),
    ],
)
def test_could_not_ask_is_no_empty_queue(ran):
    with pytest.raises(CallError) as raised:
        commands.parse_squeue(ran, "", "|@|")
    assert raised.value.failure.cause is not Cause.REJECTED


def test_sacct_is_read_without_the_steps():
    whole = ["7", "CANCELLED by 0", "0:15", "n1", "100", "160", "2", "bl_x", "1-02:03:04", "00:01.500", "/w"]
    rows = commands.parse_sacct(listing(whole, ["7.batch", *whole[1:]]), "", "|@|")
    assert rows == {"7": Row("7", "CANCELLED", 0, 15, "n1", 100, 160, 2, "bl_x", "by 0", folder="/w", cpu=(93784, 1.5))}
    assert commands.parse_sacct(Ran(1, "", "Slurm accounting storage is disabled"), "", "|@|") is None
    with pytest.raises(CallError):
        commands.parse_sacct(Ran(1, "", "sacct: error: Problem talking to the database: Connection refused"), "", "|@|")


@pytest.mark.parametrize(
    ("out", "remote_id"),
    [("12", "12"), ("12;east", "12@east"), ("Hello\nSubmitted batch job 12\nBye", "12"), ("", None), ("1\n2", None)],
)
def test_sbatchs_reply(out, remote_id):
    assert commands.submitted(Ran(0, out, "")) == remote_id


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Batch job submission failed: Socket timed out on send/recv operation", Cause.TIMED_OUT),
        ("Batch job submission failed: Unable to contact slurm controller (connect failure)", Cause.REFUSED),
        ("Slurm temporarily unable to accept job, sleeping and retrying", Cause.FULL),
        ("QOSMaxSubmitJobPerUserLimit\nsbatch: error: Job violates accounting/QOS policy", Cause.FULL),
        ("QOSMaxWallDurationPerJobLimit\nsbatch: error: Job violates accounting/QOS policy", None),
        ("invalid partition specified: munge", None),
    ],
)
def test_only_the_jobs_own_fault_holds_it(said, cause):
    ran = Ran(1, "", f"sbatch: error: {said}")
    assert (commands.failure_of("sbatch", ran).cause if commands.is_passing(ran) else None) is cause


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Authorized use only.\nann@hpc: Permission denied (publickey).", Cause.DENIED),
        ("No ED25519 host key is known for hpc\nHost key verification failed.", Cause.UNTRUSTED),
        ("ssh: connect to host hpc port 22: Connection refused", Cause.REFUSED),
        ("Misuse means Permission denied for good.", None),
    ],
)
def test_what_ssh_complains_of(said, cause):
    assert getattr(ssh.explain(said), "cause", None) is cause


START = "gridmanager: start 100 2 n1\n"
KILLED = f"{START}[1]+  Killed                  gm_job\ngridmanager: exit 137 160\n"
STOPPED = START + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 {}***\n"
GRACEFUL = "gridmanager: got TERM\ngridmanager: exit 255 160\n"
ENDS = {
    "an exit code": (Row("7", "FAILED", 3), "", 3),
    "a success": (Row("7", "COMPLETED"), "", 0),
    "a high exit code": (Row("7", "FAILED", 137), KILLED.replace("Killed  ", "Exit 137"), 137),
    "a signal": (Row("7", "FAILED", 137), KILLED, -9),
    "a signal, by sacct": (Row("7", "FAILED", 9), KILLED, -9),
    "a high exit code, by sacct": (Row("7", "FAILED", 9), KILLED.replace("Killed  ", "Exit 137"), 137),
    "exit code 128, by sacct": (Row("7", "FAILED", 0), f"{START}gridmanager: exit 128 160\n", 128),
    "a signal, forgotten": (None, KILLED, -9),
    "the script was killed": (Row("7", "FAILED", 0, 9), START, -9),
    "an earlier run's file": (Row("7", "COMPLETED"), KILLED, 0),
    "a time limit that reads 0:0": (Row("7", "TIMEOUT"), "", ends.TIME_LIMIT),
    "a time limit, forgotten": (None, STOPPED.format("DUE TO TIME LIMIT ") + GRACEFUL, ends.TIME_LIMIT),
    "a time limit and exit 0": (
        None,
        STOPPED.format("DUE TO TIME LIMIT ") + "gridmanager: exit 0 9\n",
        ends.TIME_LIMIT,
    ),
    "pre-empted": (Row("7", "PREEMPTED"), "", ends.PREEMPTED),
    "pre-empted, forgotten": (None, STOPPED.format("DUE TO PREEMPTION "), ends.PREEMPTED),
    "a failed node": (Row("7", "NODE_FAIL"), START, ends.NODE_FAILED),
    "no memory": (Row("7", "OUT_OF_MEMORY", 0, 125), "", ends.NO_MEMORY),
    "no memory, forgotten": (None, f"{KILLED}error: Detected 1 oom_kill event in StepId=7.batch.", ends.NO_MEMORY),
    "cancelled by root": (Row("7", "CANCELLED", reason="by 0"), "", "it was cancelled by uid 0"),
    "stopped with no word": (None, START + GRACEFUL, "Slurm stopped it with SIGTERM"),
    "could not start": (Row("7", "FAILED", 1), "gridmanager: failed no folder\ngridmanager: exit 1 9\n", "no folder"),
    "stopped before its limit": (Row("7", "FAILED", 255), START + GRACEFUL, "Slurm stopped it with SIGTERM"),
    "began and vanished": (None, START, None),
    "accounting is behind": (Row("7", "RUNNING"), START, None),
    "a state of a later release": (Row("7", "NOVEL"), "", None),
}


@pytest.mark.parametrize(("row", "exit_file", "expected"), ENDS.values(), ids=ENDS)
def test_how_a_job_ended(row, exit_file, expected):
    end = ends.end_of(row, exit_file)
    found = end and [each for each in (end.code, end.signal and -end.signal, end.failure) if each is not None]
    assert found == (None if expected is None else [expected])


def test_a_failure_with_no_status_is_no_success_and_a_time_limit_is_routine():
    assert ends.end_of(Row("7", "FAILED")).failure
    assert is_time_limit(ends.TIME_LIMIT)


def test_a_run_is_added_to_the_jobs_time_once():
    end = ends.End(code=0, started=100, ended=160)
    first = output.usage(parse_ad("[RemoteWallClockTime = 40.0; ShadowBday = 105]"), end, Status.RUNNING, 200)
    again = output.usage(parse_ad("[RemoteWallClockTime = 100.0]"), end, Status.RUNNING, 300)
    assert (first["RemoteWallClockTime"], first["ShadowBday"], again.get("RemoteWallClockTime")) == (100, None, None)


OPTIONS = {
    "nothing": ("RequestCpus = 8", ""),
    "under a minute": ("BatchRuntime = 30", "-t 1"),
    "another cluster": ('BatchQueue = "gpu@east"', "-p gpu -M east"),
    "an empty queue": ('BatchQueue = ""', ""),
    "GPUs": ('RequestGpus = 2; GPUNumber = 1; GPUModel = "a100"', "--gres=gpu:a100:2"),
    "a model alone": ('GPUModel = "a100"', "--gres=gpu:a100:1"),
    "no GPU": ("RequestGpus = 0", ""),
    "whole nodes with no size": ("WholeNodes = true; NodeNumber = 4", ""),
    "a whole node": ("WholeNodes = true; SMPGranularity = 8", "-N 1 --ntasks-per-node 8 --exclusive"),
    "an expression": ("A = 1000; RequestMemory = 2 * A", "--mem=2000"),
}


@pytest.mark.parametrize(("attributes", "expected"), OPTIONS.values(), ids=OPTIONS)
def test_what_a_job_asks_for(attributes, expected):
    assert " ".join(job.options(parse_ad(f"[{attributes}]"))) == expected


@pytest.mark.parametrize("name", ["BatchQueue", "BatchProject", "GPUModel"])
@pytest.mark.parametrize("given", ["a --exclusive", r"a\nrm x", "$(x)", r"a\""])
def test_a_name_cannot_become_an_option(name, given):
    with pytest.raises(UnfitError, match="not one name"):
        job.options(parse_ad(f'[{name} = "{given}"]'))


def test_extra_arguments_are_only_ever_directives():
    lines = job.extra_lines(parse_ad(r'[BatchExtraSubmitArgs = "-C a\\n#SBATCH -x b\\ntouch c\n-w d"]'))
    assert lines == ["#SBATCH -C a", "#SBATCH -x b", "#SBATCH touch c -w d"]
    job.check_header("\n".join([*lines, "#SBATCH --wait-all-nodes=1 --account=a --comment='use -all'"]))
    for option in ("--array=1-9", "-a 1-9", "--wait", "--arr=1-3", "-Ha1-3", "-HW", "--test", "hetjob"):
        with pytest.raises(UnfitError, match="one Slurm job"):
            job.check_header(f"#SBATCH -p a {option}")


REQUIREMENTS = {
    "names": ('A = 1; B = "b"; C = 1.5; CERequirements = "A, B C,D"', {"A": "1", "B": '"b"'}),
    "bounds": ("CERequirements = other.A >= 1 && (9 > A) && B != 2 && C + 1 == 2", {"A_Min": "1", "A_Max": "9"}),
    "members": ('CERequirements = member("a", L) && member("b", L)', {"L[0]": '"a"', "L[1]": '"b"'}),
    "Pegasus": (r'remote_cerequirements = "JOBNAME==\"j\" && CORES==4"', {"JOBNAME": '"j"', "CORES": "4"}),
    "a line break": (r'A = "a\nb"; CERequirements = "A"', {"A": r'"a\nb"'}),
    "the shell's own": ('PATH = "/x"; BASH_ENV = "x"; CERequirements = "PATH,BASH_ENV,a;b"', {}),
}


@pytest.mark.parametrize(("attributes", "expected"), REQUIREMENTS.values(), ids=REQUIREMENTS)
def test_what_the_hook_is_told(attributes, expected):
    assert requirements.variables(parse_ad(f"[{attributes}]")) == expected


@pytest.mark.parametrize(
    ("at_site", "said"),
    [
        (Ending("7", None, Status.COMPLETED, 0), None),
        (Ending("7", None, Status.COMPLETED, 3), "it completed with exit code 3"),
        (Ending("7", None, Status.COMPLETED, None, 9), "it was killed by signal 9"),
        (Ending("7", None, Status.REMOVED, remove_reason=ends.TIME_LIMIT), ends.TIME_LIMIT),
        (Ending("7", None, Status.IDLE), "it is still IDLE"),
    ],
)
def test_where_stock_is_wrong_about_a_success(at_site, said):
    assert disagreement(Ending("1.0", None, Status.COMPLETED, 0), at_site) == said
    assert disagreement(Ending("1.0", None, Status.REMOVED), at_site) is None


SBATCH_SAYS = "sbatch: error: invalid partition specified: absent"
REFUSALS = {
    "sbatch": ("slurm", submission._refusal(Ran(1, "", SBATCH_SAYS)).unfit, SBATCH_SAYS),
    "sbatch, under stock": (
        "slurm",
        f"submission command failed (exit code = 1) (stdout:) (stderr:{SBATCH_SAYS})",
        SBATCH_SAYS,
    ),
    "a schedd, under stock": ("condor", "ERROR: Failed to submit job.  Submit:-1:no", "Submit:-1:no"),
    "an ARC CE, under stock": ("arc", "Requested queue x does not match", "Requested queue x does not match"),
    "the job's own missing file": ("slurm", "File stage-in failed: can't read /absent", None),
    "a copy that ran": ("slurm", "Slurm job failed: it was cancelled", None),
}


@pytest.mark.parametrize(("kind", "hold_reason", "said"), REFUSALS.values(), ids=REFUSALS)
def test_what_a_site_said_as_it_refused_a_job(kind, hold_reason, said):
    assert GRID_TYPES[kind].refusal_in(hold_reason) == said


SPOOL, BEGUN = "/spool/1/0/cluster1.proc0.subproc0", "batch slurm sandbox"
LEFT_BY_STOCK = {
    "a folder of its own tells its copy": (SPOOL, {"grid_job_id": BEGUN}, ("17", False)),
    "a shared folder doesn't": ("/dag", {"grid_job_id": BEGUN}, ("", True)),
    "a person has looked": (
        "/dag",
        {"grid_job_id": BEGUN, "release_reason": "via condor_release (by user ann)"},
        ("", False),
    ),
    "stock has no job there": ("/other", {"grid_job_id": BEGUN}, ("", False)),
    "stock had not begun": ("/dag", {}, ("", False)),
}


@pytest.mark.parametrize("name", LEFT_BY_STOCK)
def test_a_job_whose_id_stock_had_not_stored_is_not_sent_twice(name):
    folder, attributes, wanted = LEFT_BY_STOCK[name]
    rows = [Row(id, "RUNNING", name="bl_aB3xYz", folder=place) for id, place in (("17", SPOOL), ("18", "/dag"))]
    cluster = SimpleNamespace(queue=lambda clusters: {row.id: row for row in rows} if clusters else {})
    draft = SimpleNamespace(
        local=local(**attributes), job=SimpleNamespace(folder=folder), in_sandbox=False, remote_id=""
    )
    unsure = submission.adopt(cluster, [draft])
    assert (draft.remote_id, unsure == [draft]) == wanted
