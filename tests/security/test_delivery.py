"""Where fetched files go, and where a site can't make them go. No daemon is needed."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import classad2
import pytest

from gridmanager.core.plans.facts import Result
from gridmanager.drivers.condor.destinations import Destinations
from gridmanager.drivers.output import delivery, staging
from gridmanager_sandbox import wait_for

OWN = {"run.sh": "own", "token": "own", "proxy": "own", "events.log": "own", "input": "own"}


@pytest.fixture
def iwd(tmp_path):
    for name, content in OWN.items():
        write(tmp_path / "iwd" / name, content)
    write(tmp_path / "elsewhere" / "precious", "own")
    return tmp_path / "iwd"


def write(path, content, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(mode)


def job(iwd, attributes=""):
    own = 'Cmd = "run.sh"; ScitokensFile = "token"; x509userproxy = "proxy"; UserLog = "events.log"'
    return classad2.ClassAd(f'[Iwd = "{iwd}"; {own}; {attributes.replace("IWD", str(iwd))}]')


def deliver(iwd, attributes, names, copy="", mode=0o644):
    """The site sends these files, each of which holds `sent`."""
    ad, results = job(iwd, attributes), []
    locate = Destinations(ad, classad2.ClassAd(f"[{copy}]")).locate

    def fetch(folder, jobs):
        folder.empty_for(["7.0"])
        for name in names:
            write(Path(folder.folder_of("7.0"), name), "sent", mode)
        results.extend(delivery.deliver(folder, [("7.0", ad, locate)], sites_modes=True))
        yield "1.0", Result()

    assert not dict(staging.fetch_staged("test", {"1.0": str(iwd)}, fetch))["1.0"].trouble
    assert not list(iwd.parent.rglob(".gridmanager-*"))
    return results[0]


def changed(iwd):
    files = (path for path in iwd.parent.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(os.path.relpath(path, iwd) for path in files if path.read_text() != "own")


ROWS = {
    "what it lists": ('TransferOutput = "a, deep/b"', "a b c", "a b", 1),
    "an empty list": ('TransferOutput = ""; Out = "out"', "out run.sh new", "out", 2),
    "no list": ("", "a .hidden input", ".hidden a input", 0),
    "no list, and its own files": ("", "a run.sh token proxy events.log", "a", 4),
    "no list, and a folder": ("", "a .ssh/authorized_keys", "a", 1),
    "its own files by name": ('TransferOutput = "a, run.sh"', "a run.sh", "a", 1),
    "its own files by a remap": ('TransferOutputRemaps = "a=./token"', "a b", "b", 1),
    "a node log": ('DAGManNodesLog = "IWD/nodes.log"', "nodes.log", "", 1),
    "a program that is at the site": ('Cmd = "made"; TransferExecutable = false', "made", "made", 0),
    "a folder": ('TransferOutput = "d"', "d/a d/e/b f/c", "d/a d/e/b", 1),
    "what a folder holds": ('TransferOutput = "d/"', "a e/b run.sh", "a e/b", 1),
    "relative paths": ('TransferOutput = "d/e/a"; PreserveRelativePaths = true', "d/e/a d/b d/f/c", "d/e/a", 2),
    "streams in a folder": ('Out = "logs/o"; Err = "IWD/e"', "_condor_stdout _condor_stderr", "e logs/o", 0),
    "a stream that stays there": ('TransferOutput = ""; Out = "o"; TransferOut = false', "o", "", 1),
    "a stream that is a folder": ('TransferOutput = ""; Out = "o"', "o/a", "", 1),
    "remaps": ('TransferOutput = "a,d"; TransferOutputRemaps = "a=../x y;d=e"', "a d/b", "../x y e/b", 0),
    "a remap of a remap": ('TransferOutput = "a"; TransferOutputRemaps = "a=b;b=c"', "a", "c", 0),
    "a remap into itself": ('TransferOutput = "a"; TransferOutputRemaps = "a=a/b"', "a", "a/b", 0),
    "a remap within a folder": ('TransferOutput = "d"; TransferOutputRemaps = "d/a=b"', "d/a d/c", "b d/c", 0),
    "a remap to nowhere": ('TransferOutput = "a,d"; TransferOutputRemaps = "a=/dev/null;d=/dev/null"', "a d/b", "", 0),
    "a remap of what it does not list": ('TransferOutput = ""; TransferOutputRemaps = "a=b"', "a", "", 1),
    "two remaps of one name": ('TransferOutputRemaps = "a=b;a=c"', "a", "b", 0),
    "a name that the site fills in": ('TransferOutput = "d/r[1].$$(OpSys)"', "r[1].LINUX r1.LINUX", "r[1].LINUX", 1),
    "or computes": ('TransferOutput = "$$([min({1,2})]).d"', "1.d/a 2", "1.d/a", 1),
    "in a relative path": ('TransferOutput = "$$(A)/r"; PreserveRelativePaths = true', "x/r x/s y", "x/r", 2),
    "but never its own files": ('TransferOutput = "$$(A)"', "a token", "a", 1),
    "a manifest": ("ManifestDesired = true", "7_0_manifest/in other/in", "7_0_manifest/in", 1),
    "a manifest in its own folder": ('TransferOutput = ""; ManifestDir = "m"', "m/in 7_0_manifest/in", "m/in", 1),
    "a visa": ('TransferOutput = ""; WantStarterExecutionVisa = true', "jobad.7.0 jobad", "jobad.7.0", 1),
    "spooled": ('SUBMIT_Iwd = "/u"; ScitokensFile = "/u/t"; SUBMIT_Cmd = "/u/./c"', "a c t", "a", 2),
    "spooled with remaps": (
        'SUBMIT_Iwd = "/u"; UserLog = "/k/t"; TransferOutput = "a,d"; SUBMIT_TransferOutputRemaps = "a=/k/t;d=/k"',
        "a d/b d/t",
        "d/b",
        2,
    ),
    "the name of a staging folder": ("", ".gridmanager-x", "", 1),
}


@pytest.mark.parametrize(("attributes", "sent", "placed", "refused"), ROWS.values(), ids=ROWS)
def test_only_what_the_job_asked_for_is_placed(iwd, attributes, sent, placed, refused):
    result = deliver(iwd, attributes, sent.split())
    assert (" ".join(changed(iwd)), len(result.refused)) == (placed, refused)
    assert not result.trouble and not result.obstacle


@pytest.mark.parametrize(("copy", "placed"), [("JobCoreDumped = true", ["core.7.0"]), ("", [])])
def test_a_core_file_comes_back_unasked(iwd, copy, placed):
    deliver(iwd, 'TransferOutput = ""', ["core.7.0"], copy)
    assert changed(iwd) == placed


def test_a_stream_follows_an_edit_of_the_job(iwd):
    deliver(iwd, 'TransferOutput = ""; Out = "new"', ["old"], 'Out = "old"')
    assert changed(iwd) == ["new"]


LINKS = {
    "a name from the site replaces a link": ("a", "../elsewhere/precious", "", "a", ["a"]),
    "and never leads through one": ("d", "../elsewhere", "", "d/precious", []),
    "nor replaces a link to a folder": ("d", "../elsewhere", "", "d", []),
    "nor a link to the executable": ("a", "run.sh", 'Cmd = "a"', "a run.sh", []),
    "a link that the job names is followed": ("a", "../elsewhere/b", 'TransferOutput = "a"', "a", ["../elsewhere/b"]),
    "so is one to a folder": ("d", "../elsewhere", 'TransferOutput = "d"', "d/b", ["../elsewhere/b"]),
    "but not to the job's token": ("a", "token", 'TransferOutput = "a"', "a", []),
}


@pytest.mark.parametrize(("link", "target", "attributes", "sent", "placed"), LINKS.values(), ids=LINKS)
def test_links(iwd, link, target, attributes, sent, placed):
    (iwd / link).parent.mkdir(exist_ok=True)
    (iwd / link).symlink_to(target)
    result = deliver(iwd, attributes, sent.split())
    assert (changed(iwd), bool(result.refused)) == (placed, not placed)


def test_a_link_in_a_folder_that_the_job_asked_for_takes_a_person(iwd):
    (iwd / "e").symlink_to("../elsewhere")
    assert "e: it is a link" in deliver(iwd, 'TransferOutput = "d/"', ["a", "e/precious"]).obstacle
    assert changed(iwd) == ["a"]


def test_a_site_chooses_no_hidden_name_that_would_go_home_from_the_spool(iwd, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    deliver(iwd, 'SUBMIT_Iwd = "/home/ann"', [".bashrc", "a"])
    assert changed(iwd) == ["a"]


def test_a_site_chooses_no_hidden_name_in_a_home_folder_and_no_pipe(iwd, monkeypatch):
    monkeypatch.setenv("HOME", str(iwd))
    os.mkfifo(iwd / "pipe")
    assert len(deliver(iwd, "", [".bashrc", "pipe", "a"]).refused) == 2
    deliver(iwd, 'TransferOutput = ".asked"', [".asked"])
    assert changed(iwd) == [".asked", "a"]


@pytest.mark.parametrize(("sent", "placed"), [(0o6755, 0o755), (0o640, 0o640), (0, 0)])
def test_a_file_keeps_its_mode_but_never_runs_as_its_owner(iwd, sent, placed):
    deliver(iwd, "", ["a"], mode=sent)
    assert (iwd / "a").stat().st_mode & 0o7777 == placed


def test_what_is_in_the_way_takes_a_person_and_costs_the_rest_nothing(iwd):
    (iwd / "a").mkdir()
    assert f"can't write {iwd}/a: Is a directory" == deliver(iwd, "", ["a", "b"]).obstacle
    assert changed(iwd) == ["b"]


def test_a_file_for_another_folder_gets_that_folders_group(iwd):
    shared = iwd.parent / "elsewhere"
    group = 12 if os.geteuid() == 0 else os.getegid()
    os.chown(shared, -1, group)
    shared.chmod(0o2775)
    deliver(iwd, 'TransferOutputRemaps = "a=../elsewhere/a"', ["a"])
    assert ((shared / "a").read_text(), (shared / "a").stat().st_gid) == ("sent", group)


@pytest.mark.parametrize("broken", ["a file", "", "made", "made/for", "d"])
def test_output_that_cant_be_flushed_is_trouble(iwd, monkeypatch, broken):
    def fsync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path == iwd / broken or (broken == "a file" and path.is_file()):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fsync)
    result = deliver(iwd, 'TransferOutput = "input,a,d"; TransferOutputRemaps = "a=made/for/a"', ["input", "a", "d/b"])
    assert "Input/output error" in result.trouble
    assert (changed(iwd) == []) is (broken == "a file")


def test_a_copy_that_fills_the_disk_leaves_the_old_file_whole(iwd, monkeypatch):
    def half(source, target):
        target.write(source.read(2))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (iwd.parent / "elsewhere").chmod(0o1777)  # So that no rename will do.
    monkeypatch.setattr(staging.shutil, "copyfileobj", half)
    assert "No space left" in deliver(iwd, 'TransferOutputRemaps = "a=../elsewhere/precious"', ["a"]).trouble
    assert changed(iwd) == []


KILLED_WHILE_FETCHING = """
import os, sys
from gridmanager.drivers.output import staging

def fetch(folder, jobs):
    folder.empty_for(["7.0"])
    open(staged := folder.folder_of("7.0") + "/a", "w").close()
    folder.copy_to(sys.argv[2], staged)
    os.chmod(folder.folder_of("7.0"), 0)
    print(flush=True)
    sys.stdin.read()

list(staging.fetch_staged("name", {"1.0": sys.argv[1]}, fetch))
"""


@pytest.mark.parametrize("power_cut", [False, True])
def test_a_fetch_that_is_killed_leaves_nothing(iwd, power_cut):
    command = [sys.executable, "-c", KILLED_WHILE_FETCHING, iwd, iwd.parent / "elsewhere"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        assert len(list(iwd.parent.glob("*/.gridmanager-*"))) == 2
        if power_cut:
            os.killpg(process.pid, signal.SIGSTOP)
            os.killpg(process.pid, signal.SIGKILL)
            assert staging.remove_left("name", [str(iwd)])
        process.kill()
    wait_for(lambda: not list(iwd.parent.glob("*/.gridmanager-*")), "the staging folder to go")
    assert changed(iwd) == []


def test_a_folder_that_only_the_unit_makes_read_only_names_its_setting(tmp_path, monkeypatch):
    assert delivery.write_problem([f"{tmp_path}/no/such/out"]) is None
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "not writable by the job's owner" in delivery.write_problem([f"{tmp_path}/out"])
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((0,) * 8 + (os.ST_RDONLY, 0)))
    assert "ReadWritePaths" in delivery.write_problem([f"{tmp_path}/out"])
