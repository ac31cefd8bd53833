"""Our scripts under this host's bash, with no Slurm: the job's own, and the shell that carries calls and files."""

import io
import os
import signal
import subprocess
import tarfile

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gridmanager.core.failures import CallError, Cause
from gridmanager.drivers.slurm import blah, ends, marks, sandboxes, script
from gridmanager.drivers.slurm.job import Job
from gridmanager.drivers.slurm.process import Process
from gridmanager.drivers.slurm.shell import Shell
from gridmanager.drivers.transfers import File
from gridmanager_sandbox import wait_for

GLOBAL_ID = "ap#1.0#7"
TEXT = st.text(st.sampled_from("a $`\\\"'\n;&*#~(){}!=-%\udcff"), max_size=12)


def start(folder, command, config=blah.Config(), number="7", **more):  # noqa: B008
    streams = {"In": os.devnull, "Out": f"{folder}/out", "Err": f"{folder}/err"}
    given = {"environment": {}, "streams": streams, "proxy": None, "inputs": [], "outputs": {}, "tasks": None, **more}
    job = Job(str(folder), command[0], command[1:], **given)
    text = os.fsencode(script.header(GLOBAL_ID, [], "", [], True) + script.body(job, GLOBAL_ID, "box", config))
    return subprocess.Popen(["bash", "-c", text], env={"PATH": os.defpath, "SLURM_JOB_ID": number}, cwd="/")


def end(folder, process):
    status = process.wait(60)
    with open(marks.exit_file(str(folder), GLOBAL_ID, "7")) as file:
        return status, ends.end_of(None, file.read())


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(argument=TEXT, note=TEXT, name=st.sampled_from(["NOTE", "IFS", "gm_pid", "odd.name"]))
def test_a_jobs_text_stays_text(tmp_path, argument, note, name):
    (folder := tmp_path / "a $(b) 'c'").mkdir(exist_ok=True)
    command = ["awk", 'BEGIN { printf "%s|%s", ARGV[1], ENVIRON[ARGV[2]] }', argument, name]
    assert end(folder, start(folder, command, environment={name: note}))[1].code == 0
    assert (folder / "out").read_bytes() == os.fsencode(f"{argument}|{note}")


@pytest.mark.parametrize(
    ("commands", "status", "expected"),
    [
        ("exit 0", 0, (0, None)),
        ("exit 137", 137, (137, None)),
        ("kill -KILL $$", 137, (None, 9)),
        ("kill -TERM $$", 143, (None, 15)),
    ],
)
def test_the_exit_file_tells_a_signal_from_an_exit_code(tmp_path, commands, status, expected):
    found, ended = end(tmp_path, start(tmp_path, ["sh", "-c", commands]))
    assert (found, (ended.code, ended.signal)) == (status, expected)


def test_odd_variables_reach_a_command_whose_path_looks_like_one(tmp_path):
    (program := tmp_path / "run=3").write_text("#!/bin/sh\nexit 3\n")
    program.chmod(0o755)
    odd = {"BASH_FUNC_module%%": "() { :; }", "OPTIND": f"a[$(touch {tmp_path}/evaluated)]"}
    assert end(tmp_path, start(tmp_path, ["printenv", "OPTIND"], environment=odd))[0] == 0
    assert end(tmp_path, start(tmp_path, [str(program)], environment={"odd.name": ""}))[0] == 3
    assert not (tmp_path / "evaluated").exists()


def test_a_job_that_slurm_stops_is_no_success_however_it_exits(tmp_path):
    process = start(
        tmp_path, ["sh", "-c", "trap 'sleep 0.2; echo left; exit 0' TERM; : >ready; while :; do sleep 0.05; done"]
    )
    wait_for((tmp_path / "ready").exists, "the job to start")
    process.terminate()
    status, ended = end(tmp_path, process)
    assert (status, ended.code, ended.failure) == (255, None, "Slurm stopped it with SIGTERM")
    assert (tmp_path / "out").read_text() == "left\n"


def test_an_output_that_cannot_be_moved_is_kept_and_an_input_that_is_missing_is_named(tmp_path):
    apart = blah.Config(in_workdir=False)
    outputs = {"a": f"{tmp_path}/moved", "b": f"{tmp_path}/absent/b"}
    _, ended = end(tmp_path, start(tmp_path, ["touch", "a", "b"], apart, outputs=outputs))
    assert (tmp_path / "moved").exists()
    assert os.listdir(ended.unmoved) == ["b"]
    _, ended = end(tmp_path, start(tmp_path, ["true"], apart, inputs=["/absent"]))
    assert ended.failure == "its node could not copy /absent"


def test_the_last_job_in_a_folder_removes_the_copies_of_inputs_and_nothing_else(tmp_path):
    far, folder = tmp_path / "far", tmp_path / "job"
    names = ("a $(b) *", "changed", "output", "owners", "tree/leaf", "grown/leaf", "flat/.inside")
    for path in (*(far / name for name in names), folder / "owners"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("input")
    inputs = [f"{far}/{name}" for name in (*names[:4], "tree", "grown", "flat/")]
    files = {"inputs": inputs, "outputs": {"output": f"{folder}/output"}}

    waits = f": >{tmp_path}/ready; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    slow = start(folder, ["sh", "-c", f"{waits}; cat a* .inside >changed && : >grown/result"], **files)
    wait_for((tmp_path / "ready").exists, "the first job to start")
    quick = start(folder, ["true"], number="8", **files).wait(60)
    (tmp_path / "go").touch()
    assert (quick, end(folder, slow)[0]) == (0, 0)
    left = {each.name for each in folder.iterdir() if not each.name.startswith(".gridmanager-bl_")}
    assert left == {"out", "err", "changed", "output", "owners", "grown"}
    assert all((far / name).read_text() == "input" for name in names)


def test_blah_config_is_read_as_a_script_and_a_profiles_filters_are_dropped(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "site").write_text("# A remark.\nexport A=1\n")
    lines = f"set -C; echo noise; export SQUEUE_STATES=R; place={tmp_path}\nblah_job_env_confs=$place/site,/absent\n"
    (tmp_path / "etc/blah.config").write_text(
        f"{lines}blah_pass_submit_attributes[0]=A\nblah_pass_submit_attributes[1]=B"
    )
    with Shell(None, blah.setup(None, str(tmp_path))) as shell:
        config = blah.read(shell)
        assert shell.run("printenv SQUEUE_STATES").status == 1
        assert shell.run("echo second").out == "second"
    assert (config.environment, config.passed, config.in_workdir) == ("export A=1\n", ("A", "B"), False)


def test_a_reply_that_is_cut_off_is_a_failure():
    with Shell(None) as shell, pytest.raises(CallError) as raised:
        shell.send("echo half; echo the reason >&2; exit")
        shell.part()
    assert (raised.value.failure.cause, raised.value.failure.reason) == (Cause.CUT_SHORT, "the shell ended: the reason")


@pytest.mark.parametrize("guarded", [pytest.param(False, id="a shell"), pytest.param(True, id="ssh")])
def test_all_that_a_call_has_started_ends_when_its_child_is_killed(tmp_path, guarded):
    hang = f"sh -c 'sleep 600 & echo $! >{tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/pid; wait'"
    if (child := os.fork()) == 0:
        try:
            Process(["sh", "-c", hang], {"PATH": os.defpath}, True).receive() if guarded else Shell(None).run(hang)
        finally:
            os._exit(1)
    wait_for((tmp_path / "pid").exists, "the call to hang")
    sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    wait_for(lambda: not psutil.pid_exists(sleeper.pid) or sleeper.status() == psutil.STATUS_ZOMBIE, "its end", 20)


def test_one_jobs_trouble_with_its_files_is_not_the_next_ones(tmp_path):
    (tmp_path / "large").write_bytes(large := os.urandom(300_000))
    (tmp_path / "shrinks").write_bytes(bytes(100_000))
    uploads = {
        "blocked": sandboxes.Upload("/dev/null/x", [File("large", f"{tmp_path}/large")]),
        "changed": sandboxes.Upload(f"{tmp_path}/a", [File("shrinks", f"{tmp_path}/shrinks")]),
        "good": sandboxes.Upload(f"{tmp_path}/b", [File("in/-large", f"{tmp_path}/large")]),
    }
    (tmp_path / "shrinks").write_text("")
    with Shell(None) as shell:
        troubles = sandboxes.upload(shell, uploads)
        sandboxes.ask_for(shell, [("/absent", ["in"]), (f"{tmp_path}/b", ["in", "never"])])
        lost = sandboxes.Download(shell, {"in": f"{tmp_path}/lost"})
        found = sandboxes.Download(shell, {"in": f"{tmp_path}/back", "never": f"{tmp_path}/never"})
    assert ("Not a directory" in troubles["blocked"], "changed while" in troubles["changed"]) == (True, True)
    assert (troubles["good"], found.trouble, found.lacking, lost.has_folder) == (None, None, ["never"], False)
    assert (tmp_path / "back/-large").read_bytes() == large


def test_only_what_the_job_asked_for_is_taken_from_a_cluster(tmp_path):
    sent = {"./out": tarfile.DIRTYPE, "./out/good": tarfile.REGTYPE, "./out/link": tarfile.SYMTYPE}
    sent |= dict.fromkeys(("./out/../../up", f"{tmp_path}/absolute", "./other"), tarfile.REGTYPE)
    with tarfile.open(tmp_path / "reply.tar", "w") as archive:
        for name, kind in sent.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, "..", 0o4777
            archive.addfile(member, io.BytesIO())
    (tmp_path / "staging").mkdir()
    with Shell(None) as shell:
        shell.send(f"gm_part; cat {tmp_path}/reply.tar; gm_part; gm_run true")
        download = sandboxes.Download(shell, {"out": f"{tmp_path}/staging/0"})
    assert len(download.refused) == 4
    assert sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*")) == [
        "reply.tar",
        "staging",
        "staging/0",
        "staging/0/good",
    ]
    assert (tmp_path / "staging/0/good").stat().st_mode & 0o7777 == 0o755
