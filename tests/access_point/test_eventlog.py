"""The job event log, as HTCondor's own readers and its own writer see it."""

import fcntl
import os
import pwd
import re
import resource
import shutil
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import classad2
import htcondor2
import pytest

from gridmanager.access_point.eventlog import EventLog, Kind, locks, scan
from gridmanager.access_point.eventlog.events import Event
from gridmanager.access_point.eventlog.fields import literal
from gridmanager.access_point.eventlog.formats import Style, render
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.requests import LogEntry
from gridmanager.core.plans.log_state import CopyAge
from gridmanager_sandbox.install import CURRENT, STABLE, find
from gridmanager_sandbox.pool import Pool, owners, wait_for

RESOURCE = "condor ce.example.org ce.example.org:9619"
FORMATS = pytest.mark.parametrize("markup", [0, 1, 2], ids=["text", "xml", "json"])
FIELDS = {
    Kind.EXECUTE: {"ExecuteHost": RESOURCE},
    Kind.EVICTED: {"Checkpointed": False, "TerminatedAndRequeued": False},
    Kind.TERMINATED: {
        "TerminatedNormally": True,
        "ReturnValue": 3,
        "RunRemoteUsage": "Usr 1 01:01:01, Sys 0 00:00:02",
        "Memory": 256,
        "RequestMemory": 128,
        "MemoryUsage": 7,
        "CpusUsage": 0.25,
        "AssignedGpus": "GPU-1,GPU-2",
    },
    Kind.ABORTED: {"Reason": "via condor_rm"},
    Kind.HELD: {"HoldReason": "no <such> file", "HoldReasonCode": 13, "HoldReasonSubCode": 2},
    Kind.RELEASED: {"Reason": "via condor_release"},
    Kind.RESOURCE_UP: {"GridResource": RESOURCE},
    Kind.RESOURCE_DOWN: {"GridResource": RESOURCE},
    Kind.GRID_SUBMIT: {"GridResource": RESOURCE, "GridJobId": f"{RESOURCE} 7.0"},
    Kind.STATUS_UNKNOWN: {},
    Kind.STATUS_KNOWN: {},
}


@pytest.fixture
def folder():
    """A folder that other accounts can reach."""
    path = Path(tempfile.mkdtemp(prefix="eventlog-"))
    path.chmod(0o777)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def configure():
    before = {}

    def change(**settings):
        for name, setting in settings.items():
            before.setdefault(name, str(htcondor2.param.get(name, "")))
            htcondor2.param[name] = str(setting)

    yield change
    for name, setting in before.items():
        htcondor2.param[name] = setting


def job(folder, proc=0, **changes):
    return classad2.ClassAd(
        {
            "ClusterId": 12,
            "ProcId": proc,
            "Iwd": str(folder),
            "UserLog": "log",
            "GridResource": RESOURCE,
            "GridJobId": f"{RESOURCE} 7.0",
            "RemoveReason": "via condor_rm",
            "ReleaseReason": "via condor_release",
            **FIELDS[Kind.HELD],
            "ExitBySignal": False,
            "ExitCode": 3,
            "RemoteUserCpu": 90061.5,
            "RemoteSysCpu": 2.0,
            "ProvisionedResources": "Cpus Memory Disk Gpus",
            "CpusProvisioned": 1,
            "RequestCpus": 1,
            "CpusUsage": 0.25,
            "MemoryProvisioned": 256,
            "RequestMemory": 128,
            "MemoryUsage": classad2.ExprTree("3 + 4"),
            "GpusProvisioned": 2,
            "RequestGpus": 2,
            "AssignedGpus": "GPU-1,GPU-2",
            **changes,
        }
    )


def write(kind, *ads):
    with closing(EventLog()) as log:
        return log.write(kind, ads)


def catch_up(*ads, expected=(), reach=None):
    entries = [LogEntry(local_job(ad).id, repr(ad), list(expected), local_job(ad)) for ad in ads]
    with closing(EventLog()) as log:
        return log.write_all(entries, reach)


def submit(path, markup, *procs):
    """The schedd's first event."""
    event = Event(0, "SubmitEvent", "Job submitted from host: <127.0.0.1>\n", {"SubmitHost": "<127.0.0.1>"})
    with path.open("a") as file:
        file.writelines(render(event, (12, proc), 0, Style(markup) | Style.ISO_DATE) for proc in procs)


def read(path):
    with htcondor2.JobEventLog(str(path)) as log:
        return list(log.events(stop_after=0))


def numbers(path):
    return [int(event.type) for event in read(path)]


def in_child(action):
    if not (child := os.fork()):
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@FORMATS
def test_every_kind_is_read_back(folder, markup):
    for kind in Kind:
        assert write(kind, job(folder, 4, UserLogUseXML=markup)) == {}
    assert (folder / "log").read_text()[0] == "0<{"[markup]
    for kind, event in zip(Kind, read(folder / "log"), strict=True):
        assert (int(event.type), event.cluster, event.proc) == (kind, 12, 4)
        assert {name: event[name] for name in FIELDS[kind]} == FIELDS[kind]


@FORMATS
@pytest.mark.parametrize(
    ("ending", "signal"),
    [
        ({"ExitBySignal": True, "ExitSignal": 9}, 9),
        ({"ExitCode": classad2.Value.Undefined}, None),
        ({"ExitBySignal": classad2.Value.Undefined}, None),
    ],
)
def test_a_signal_or_an_unknown_end_is_no_success(folder, markup, ending, signal):
    write(Kind.TERMINATED, job(folder, UserLogUseXML=markup, **ending))
    (event,) = read(folder / "log")
    assert (event["TerminatedNormally"], event.get("TerminatedBySignal")) == (False, signal)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ("", r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"),
        ("legacy", r"\d\d/\d\d \d\d:\d\d:\d\d"),
        ("UTC, SUB_SECOND", r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}Z"),
        ("!ISO_DATE UTC nonsense", r"\d\d/\d\d \d\d:\d\d:\d\dZ"),
    ],
)
def test_time_options(folder, configure, options, pattern):
    configure(DEFAULT_USERLOG_FORMAT_OPTIONS=options)
    write(Kind.EXECUTE, job(folder))
    assert re.match(rf"001 \(012\.000\.000\) {pattern} Job", (folder / "log").read_text())
    assert numbers(folder / "log") == [1]


def test_the_node_log_is_masked_and_plain(folder):
    ad = job(
        folder, UserLogUseXML=True, DAGManNodesLog="nodes", DAGManNodesMask="0,5, 27", JobAdInformationAttrs="ExitCode"
    )
    for kind in (Kind.GRID_SUBMIT, Kind.EXECUTE, Kind.TERMINATED):
        write(kind, ad)
    assert numbers(folder / "log") == [27, 28, 1, 28, 5, 28]
    assert numbers(folder / "nodes") == [27, 5]
    assert (folder / "nodes").read_text().startswith("027 ")


@FORMATS
@pytest.mark.parametrize(
    ("hostile", "expected"),
    [
        (r"a\n...\n005 (012.000.000) 01/01 00:00:00 Job", r"a\n. . .\n005 (012.000.000) 01/01 00:00:00 Job"),
        ("wait.... $$(...) ../..", "wait. . . . $$(. . .) ../.."),
        ("." * 9000, ". " * 4000),
        (r"</s></a></c><c> &amp; \"}{ é", '</s></a></c><c> &amp; "}{ é'),
        (r"\033[2J\r", r"\x1b[2J\r"),
        (r"a \\\" b \\", 'a \\" b \\'),
        ("/Expr(1 +)/", "/Expr(1 +)/"),
        ("é" * 100_000, "é" * 4000),
    ],
    ids=["event", "dots", "many dots", "markup", "controls", "backslashes", "expression", "long"],
)
def test_text_from_a_site_stays_text(folder, markup, hostile, expected):
    attributes = ("HoldReason", "RemoveReason", "GridResource", "GridJobId", "AssignedGpus", "Note")
    ad = job(
        folder,
        UserLogUseXML=markup,
        JobAdInformationAttrs="Note, cluster, <c>",
        cluster=99,
        RemoteUserCpu=float("inf"),
        **dict.fromkeys(attributes, classad2.ExprTree(f'"{hostile}"')),
    )
    for kind in Kind:
        assert write(kind, ad) == {}
    events = read(folder / "log")
    assert [(int(event.type), event.cluster) for event in events] == [(n, 12) for kind in Kind for n in (kind, 28)]
    assert (folder / "log").read_text().count("...") == (0 if markup else len(events))
    assert [event["HoldReason"].strip() for event in events if event.type == Kind.HELD] == [expected.strip()]
    assert {event["Note"] for event in events[1::2]} == {expected}


@FORMATS
def test_a_jobs_own_bytes_reach_its_log(folder, markup):
    assert write(Kind.HELD, job(folder, UserLogUseXML=markup, HoldReason=classad2.ExprTree(r'"caf\351"'))) == {}
    assert (rb"caf\351" if markup == 1 else b"caf\xe9") in (folder / "log").read_bytes()  # XML must stay valid.


@FORMATS
def test_a_log_is_searched_only_back_to_the_jobs_submission(folder, monkeypatch, markup):
    log, ad, sizes, pread = folder / "log", job(folder, UserLogUseXML=markup, JobStatus=3), [], os.pread
    with log.open("wb") as file:
        file.seek(2_500_000_000)
        file.write(b"\n...\n")
    submit(log, markup, 0)
    write(Kind.GRID_SUBMIT, ad)
    write(Kind.ABORTED, ad)
    before = log.stat().st_size
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    assert catch_up(ad, reach=2**26) == {}
    assert (log.stat().st_size, sum(sizes)) == (before, scan.CHUNK_BYTES)


def test_an_event_is_found_however_far_back_it_lies(folder):
    log, ad = folder / "log", job(folder, JobStatus=3)
    submit(log, 0, 0)
    write(Kind.GRID_SUBMIT, ad)
    write(Kind.ABORTED, ad)
    os.truncate(log, size := 100_000_000)
    assert catch_up(ad, reach=2**26)["12.0"].unsearched == size
    assert (catch_up(ad), log.stat().st_size) == ({}, size)


@FORMATS
@pytest.mark.parametrize("chunk", [1500, 1777, 2**18])
def test_each_log_gets_only_what_it_lacks(folder, configure, monkeypatch, markup, chunk):
    monkeypatch.setattr(scan, "CHUNK_BYTES", chunk)
    copy = "condor <10.0.0.1:9618?a=b&c=d> cé/pool 7.0"
    ads = [job(folder, proc, UserLogUseXML=markup, JobStatus=4, GridJobId=copy) for proc in range(5)]
    submit(folder / "log", markup, *range(5))
    write(Kind.GRID_SUBMIT, *ads[:3], job(folder, 4, UserLogUseXML=markup))  # The last is an earlier copy's.
    write(Kind.EXECUTE, *ads[:2], ads[4])
    write(Kind.RESOURCE_DOWN, ads[1])
    write(Kind.TERMINATED, ads[0])
    before = len(read(folder / "log"))
    submit(folder / "nodes", markup & 2, 0)
    submit(folder / "global", markup, 0)
    configure(EVENT_LOG=folder / "global", EVENT_LOG_FORMAT_OPTIONS=["", "XML", "JSON"][markup])
    ads[0]["DAGManNodesLog"], ads[0]["DAGManNodesMask"] = "nodes", "0,1,5"
    for _ in range(2):
        assert catch_up(*ads) == {}
        added = read(folder / "log")[before:]
        by_job = [[event.type for event in added if event.proc == proc] for proc in range(5)]
        assert by_job == [[], [25, 5], [1, 5], [27, 1, 5], [27, 1, 5]]
        assert numbers(folder / "nodes") == [0, 1, 5]
        assert numbers(folder / "global") == [0, 27, 1, 5, 5, 5, 5, 5]


@pytest.mark.parametrize(
    ("since", "copy_age", "added"),
    [
        pytest.param([], CopyAge.ANY, [], id="the same copy"),
        pytest.param([], CopyAge.UNLOGGED, [27], id="nobody has tried to log it"),
        pytest.param([12, 13], CopyAge.ANY, [], id="the same copy, held and released"),
        pytest.param([12, 13], CopyAge.THIS_STATUS, [27], id="a crash came before its event"),
        pytest.param([12, 13, 27], CopyAge.THIS_STATUS, [], id="a crash came after its event"),
    ],
)
def test_a_new_copy_is_logged_though_an_earlier_one_had_its_id(folder, since, copy_age, added):
    submit(folder / "log", 0, 0)
    ad = job(folder, JobStatus=1)
    for kind in (27, *since):
        write(Kind(kind), ad)
    with closing(EventLog()) as log:
        log.write_all([LogEntry("12.0", repr(ad), [Kind.GRID_SUBMIT], local_job(ad), copy_age=copy_age)])
    assert numbers(folder / "log") == [0, 27, *since, *added]


LATE = {
    "released since it was read": ([12, 13], {"JobStatus": 5, "NumHolds": 1}, []),
    "held again": ([12, 13], {"JobStatus": 5, "NumHolds": 2}, [12]),
    "removed just after our hold": ([], {"JobStatus": 3, "LastJobStatus": 5, "LastHoldReasonCode": 13}, [12, 9]),
    "removed after a hold that is logged": ([12], {"JobStatus": 3, "LastJobStatus": 5, "LastHoldReasonCode": 13}, [9]),
    "removed while held from the start": ([], {"JobStatus": 3, "LastJobStatus": 5, "LastHoldReasonCode": 15}, [9]),
    "removed just after an attempt": ([1], {"JobStatus": 3, "LastJobStatus": 1}, [4, 9]),
    "removed while it ran": ([1], {"JobStatus": 3, "LastJobStatus": 2}, [9]),
}


@pytest.mark.parametrize(("logged", "values", "added"), LATE.values(), ids=LATE)
def test_a_user_acts_between_our_change_and_its_event(folder, logged, values, added):
    ad = job(folder, Managed="External", **values)
    submit(folder / "log", 0, 0)
    for kind in (Kind.GRID_SUBMIT, *logged):
        write(Kind(kind), ad)
    with closing(EventLog()) as log:
        is_held = values["JobStatus"] == 5
        log.write_all([LogEntry("12.0", repr(ad), [Kind.HELD] * is_held, local_job(ad), recent=is_held)])
    assert numbers(folder / "log") == [0, 27, *logged, *added]


def test_a_log_that_its_user_has_emptied_gets_no_old_event_again(folder):
    running = job(folder, JobStatus=2, CurrentStatusUnknown=True)
    for _ in range(2):
        assert catch_up(running, expected=[Kind.STATUS_UNKNOWN]) == {}
        assert numbers(folder / "log") == [29]


def test_an_event_that_a_crash_cut_short_is_written_again(folder):
    write(Kind.TERMINATED, job(folder))
    whole = (folder / "log").read_text()
    os.truncate(folder / "log", 70)
    catch_up(job(folder, JobStatus=4))
    _, again, _ = (folder / "log").read_text().split("\n...\n")
    assert again.splitlines()[1:] == whole.splitlines()[1:-1]


def test_a_bad_log_fails_only_its_own_jobs(folder):
    os.mkfifo(folder / "fifo")
    paths = ["log", "/dev/null", classad2.ExprTree(r'"caf\351"'), "fifo", "absent/log", ".", "/dev/full"]
    ads = [job(folder, proc, UserLog=path) for proc, path in enumerate(paths)]
    ads.append(job(folder, 7, DAGManNodesLog="absent/nodes"))
    for ad in ads:
        ad["JobStatus"] = 2
    for failures in (write(Kind.EXECUTE, *ads), catch_up(*ads, expected=[Kind.EXECUTE])):
        assert sorted(failures) == ["12.3", "12.4", "12.5", "12.6", "12.7"]
        assert failures["12.4"].reason.endswith("absent/log: No such file or directory")
        assert failures["12.4"].hopeless
    assert [event.proc for event in read(folder / "log")] == [0, 7]
    assert (folder / os.fsdecode(b"caf\xe9")).read_text().startswith("001 (012.002.000)")


def test_a_write_that_runs_out_of_room_is_taken_back(folder):
    write(Kind.EXECUTE, job(folder))
    before = (folder / "log").read_bytes()

    def write_past_the_limit():
        log = EventLog()
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50,) * 2)
        assert "size limit" in log.write(Kind.TERMINATED, [job(folder)])["12.0"].reason

    in_child(write_past_the_limit)
    assert (folder / "log").read_bytes() == before


def test_the_owner_writes_the_global_log_and_imports_nothing(folder, configure):
    (folder / "global").touch(0o600)
    configure(EVENT_LOG=folder / "global", ENABLE_USERLOG_LOCKING=True, LOCAL_DISK_LOCK_DIR=folder / "locks")
    owner = pwd.getpwnam(owners()[0])

    def write_as_the_owner():
        log = EventLog()
        os.setuid(owner.pw_uid)
        os.umask(0o002)
        sys.meta_path.clear()
        ads = [job(folder, markup, UserLog=f"log{markup}", UserLogUseXML=markup) for markup in range(3)]
        assert [log.write(kind, ads) for kind in Kind] == [{}] * len(Kind)
        assert log.write_all([LogEntry(local_job(ad).id, repr(ad), [], local_job(ad)) for ad in ads]) == {}

    in_child(write_as_the_owner)
    assert numbers(folder / "global") == [kind for kind in Kind for _ in range(3) if kind is not Kind.ABORTED]
    status = (folder / "log0").stat()
    assert (status.st_uid, status.st_mode & 0o777) == (owner.pw_uid, 0o664)


def test_the_global_log_is_followed_through_a_rotation(folder, configure):
    current, rotated = folder / "global", folder / "global.old"
    current.touch()
    configure(EVENT_LOG=current)
    log = EventLog()
    current.rename(rotated)
    log.write(Kind.EXECUTE, [job(folder)])
    current.touch()
    log.write_all([LogEntry("12.0", repr(job(folder)), [Kind.HELD])])
    log.close()
    assert (numbers(rotated), numbers(current)) == ([1], [12])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_global_log_is_made_as_htcondors_and_never_reached_through_a_link(folder, configure, link):
    account = pwd.getpwnam(owners()[0])
    configure(EVENT_LOG=folder / "global", CONDOR_IDS=f"{account.pw_uid}.{account.pw_gid}")
    assert write(Kind.EXECUTE, job(folder)) == {}
    assert (numbers(folder / "global"), (folder / "global").owner()) == ([1], account.pw_name)
    (folder / "global").unlink()
    (folder / "other").touch()
    link(folder / "other", folder / "global")
    assert write(Kind.EXECUTE, job(folder)) == {}
    assert (folder / "other").read_text() == ""


@pytest.mark.parametrize("lock_files", [True, False])
def test_the_lock_keeps_other_writers_out(folder, lock_files):
    log, lock_folder = str(folder / "log"), str(folder / "locks") if lock_files else None

    def find_it_locked():
        with (
            open(locks.lock_path(lock_folder, log) if lock_files else log, "r+") as file,
            pytest.raises(BlockingIOError),
        ):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with open(log, "a") as file, locks.locked(file.fileno(), log, lock_folder):
        in_child(find_it_locked)


@pytest.mark.parametrize("amount", [0.00959317282744336, 0.0, 75.0, -3.0, 0.1, 2.5e-9, 1e22])
def test_reals_have_htcondors_digits(amount):
    assert f"Amount = {literal(amount)}\n" == classad2.ClassAd({"Amount": amount}).printOld()


def without_times(path, skipped=()):
    """A log's events as sorted lines, because HTCondor writes an ad's attributes in no fixed order."""
    content = re.sub(r"(\d{4}-\d\d-\d\d[T ]|\d\d/\d\d )\d\d:\d\d:\d\d(\.\d{3})?", "TIME", path.read_text())
    events = re.split(r"^(?:\.\.\.|</c>|\})\n", content, flags=re.MULTILINE)[:-1]
    return [
        sorted(line.removesuffix(",") for line in event.splitlines())
        for event in events
        if not any(word in event for word in skipped)
    ]


@pytest.mark.daemons
@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_real_jobs_get_the_events_that_the_stock_gridmanager_gives_them(folder, configure, suite):
    settings = {
        "DEFAULT_USERLOG_FORMAT_OPTIONS": "UTC JSON",
        "EVENT_LOG_JOB_AD_INFORMATION_ATTRS": "Owner",
        "ENABLE_USERLOG_LOCKING": "true",
        "LOCAL_DISK_LOCK_DIR": str(folder / "locks"),
    }
    stock, ours = folder / "stock", folder / "ours"
    for path in (stock, ours):
        path.mkdir()
        path.chmod(0o777)
    local = Pool(find(suite), folder / "local", "local", extra={**settings, "EVENT_LOG": str(stock / "global")})
    site = Pool(find(suite), folder / "site", "site", slots=3)
    (stock / "submit").write_text(
        f"universe = grid\ngrid_resource = {site.resource}\nexecutable = /bin/sleep\narguments = 6\n"
        "log = log$(Process)\nMY.UserLogUseXML = $(Process)\njob_ad_information_attrs = Owner, JobUniverse, Absent\n"
        'dagman_log = nodes$(Process)\nMY.DAGManNodesMask = "0,5,27"\nleave_in_queue = true\nqueue 3\n'
    )
    (stock / "log0").touch()
    (stock / "log0").chmod(0o666)
    lock_file = Path(locks.lock_path(str(folder / "locks"), str(stock / "log0")))
    lock_file.parent.mkdir(parents=True)
    lock_file.touch()
    for path in (lock_file, *lock_file.parents[:3]):
        path.chmod(0o777)
    try:
        local.start()
        site.start()
        local.run("condor_submit", "submit", user=owners()[0], cwd=stock)
        wait_for(lambda: len(local.jobs('Managed == "ScheddDone"', ["ProcId"])) == 3, "the jobs to end", timeout=120)
        # HTCondor deletes a lock file after use, so this shows that it names the same one.
        wait_for(lambda: not lock_file.exists(), "HTCondor to use the lock file", timeout=10)
        ads = list(classad2.parseAds(local.run("condor_q", "-allusers", "-long")))
        (ours / "global").touch()
        for ad in ads:
            configure(**settings, EVENT_LOG=stock / "global")
            proc = ad["ProcId"]
            name, nodes = f"log{proc}", f"nodes{proc}"
            events = read(stock / name)
            # The stock gridmanager has cleared it by now.
            ad["GridJobId"] = next(event["GridJobId"] for event in events if event.type == Kind.GRID_SUBMIT)
            ad["Managed"], before = "External", (stock / name).read_bytes()
            assert catch_up(ad) == {}
            assert (stock / name).read_bytes() == before
            ad["UserLog"], ad["DAGManNodesLog"] = str(ours / name), str(ours / nodes)
            configure(EVENT_LOG=ours / "global")
            for event in events:
                if int(event.type) in list(Kind):
                    write(Kind(int(event.type)), ad)
            for log in (name, nodes):
                assert without_times(ours / log) == without_times(stock / log, ["SubmitHost", "submitted from"])
            configure(EVENT_LOG="")
            check_resubmission(local, ad, stock / name, ours / f"again{proc}")
        skipped = ["SubmitHost", "submitted from", "Global JobLog"]
        assert sorted(without_times(ours / "global")) == sorted(without_times(stock / "global", skipped))
    finally:
        local.stop()
        site.stop()


def check_resubmission(pool, ad, original, log):
    """The same id is submitted again: a search must not take the old end for the new one, which condor_wait awaits."""
    content = original.read_text()
    log.write_text(content + re.match(r".*?\n(\.\.\.|</c>|\})\n", content, re.DOTALL).group())
    ad["UserLog"] = str(log)
    catch_up(ad)
    assert numbers(log)[-7:] == [0, 27, 28, 1, 28, 5, 28]
    # The condor_wait of 23.9 gets no further than the first event of a JSON log, whoever wrote it.
    if not content.startswith("{"):
        assert "All jobs done" in pool.run("condor_wait", "-wait", "5", str(log))
