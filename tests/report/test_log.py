import json
import os
import resource
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from gridmanager.core.events import Event
from gridmanager.report.log import Log, as_json
from gridmanager.report.log_summary import THICK, SummaryWhenThick
from gridmanager.settings.schema import Settings
from gridmanager_sandbox import wait_for

TIME = "1970-01-01T00:00:00.000Z"
HOSTILE = 'x" job=9.9\n<0>forged\r\x1b[2J\u202e\u2028\udcff\\'


def event(message="Gone.", name="job_missing", **fields):
    return Event(name, message, fields, 0.0)


def messages(path):
    return [line.split(" ", 3)[3] for line in path.read_text().splitlines()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def log(path):
    with closing(Log()) as log:
        log.configure("info", "text", path)
        yield log


def test_text(log, path):
    log.write(event(job="1.0", remote_status=None, word="null", empty="", reason="a b", drained=True, seconds=0.12345))
    fields = 'job=1.0 remote_status=null word="null" empty="" reason="a b" drained=true seconds=0.123'
    assert path.read_text() == f"{TIME} warning job_missing Gone. {fields}\n"


def test_json(log, path):
    log.configure("info", "json", path)
    log.write(event(job="1.0", remote_status=None, seconds=float("nan"), level="forged"))
    head = {"time": TIME, "level": "warning", "event": "job_missing", "message": "Gone."}
    assert json.loads(path.read_text()) == head | {"job": "1.0", "remote_status": None, "seconds": None}


def test_levels(log, path):
    log.write(event("hidden", "poll"))
    log.configure("debug", "text", path)
    log.write(event("shown", "poll"))
    assert messages(path) == ["shown"]


def test_untrusted_text_stays_text(log, path):
    log.write(event(HOSTILE, reason=HOSTILE))
    escaped = r"\n<0>forged\r\x1b[2J\u202e\u2028\xff"
    assert messages(path) == [rf'x" job\=9.9{escaped}\ reason="x\" job=9.9{escaped}\\"']


def test_untrusted_text_stays_valid_json(log, path):
    log.configure("info", "json", path)
    log.write(event(HOSTILE, reason=HOSTILE))
    assert path.read_text()[:-1].isprintable()
    record = msgspec.json.decode(path.read_bytes())
    assert record == as_json(event(HOSTILE, reason=HOSTILE))
    assert record["reason"] == HOSTILE.replace("\udcff", r"\xff")


@pytest.mark.parametrize("create", [True, False])
def test_rotation_by_moving(log, path, create):
    log.write(event("old"))
    moved = path.rename(path.with_suffix(".1"))
    if create:
        path.touch()
    log.write(event("new"))
    assert (messages(moved), messages(path)) == (["old"], ["new"])


def test_rotation_by_truncating(log, path):
    log.write(event("old"))
    os.truncate(path, 0)
    log.write(event("new"))
    assert path.read_text() == f"{TIME} warning job_missing new\n"


def test_a_failed_configure_changes_nothing(log, path):
    with pytest.raises(OSError, match="absent"):
        log.configure("error", "json", path.parent / "absent/log")
    log.write(event("kept"))
    assert messages(path) == ["kept"]


def test_a_burst_and_reloads_lose_no_line_and_leak_no_descriptor(log, path):
    before = len(os.listdir("/proc/self/fd"))
    for number in range(20_000):
        if number % 1000 == 0:
            log.configure("info", "text", path)
        log.write(event(str(number)))
    assert messages(path) == [str(number) for number in range(20_000)]
    assert len(os.listdir("/proc/self/fd")) <= before


def run_script(script, *arguments, **options):
    prelude = (
        "import pathlib, resource, sys\n"
        "from gridmanager.core.events import Event\n"
        "from gridmanager.report.log import Log\n"
        "log, event = Log(), Event('started', 'Hello.', {}, 0.0)\n"
    )
    command = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], timeout=60, text=True, **options)


def test_a_file_that_fills_up_is_reported_once_and_recovers(path):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = (
        "log.configure('info', 'text', pathlib.Path(sys.argv[1]))\n"
        f"for limit in (4, 4, 4, {soft}):\n"
        f"    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, {hard}))\n"
        "    log.write(event)\n"
    )
    result = run_script(script, path, stderr=subprocess.PIPE, check=True)
    assert path.read_text() == f"1970\n{TIME} info started Hello.\n"
    assert result.stderr.count("can't write to") == 1


def test_a_closed_pipe_does_not_raise():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stderr:
        assert run_script("log.write(event)", stderr=stderr).returncode == 0


@pytest.mark.parametrize(("offset", "prefix"), [(0, "<4>"), (1, f"{TIME} ")])
def test_journal_lines_only_when_stderr_is_the_journal(capfd, monkeypatch, log, path, offset, prefix):
    status = os.fstat(2)
    monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino + offset}")
    for file in (None, path):
        log.configure("info", "text", file)
        log.write(event())
    assert capfd.readouterr().err == f"{prefix}warning job_missing Gone.\n"
    assert path.read_text().startswith(TIME)


def test_a_summary_has_one_line_for_each_site_and_kind_of_change(log, path):
    log.configure("info", "json", path, "summary")
    for number in range(100):
        about = {"job": f"1.{number}", "resource": "east" if number < 90 else "west", "remote_id": f"7.{number}"}
        log.write(event(name="job_seen", **about))
        log.write(event(name="job_status", **about, remote_status="IDLE"))
        log.write(event(name="job_status", **about, remote_status="RUNNING"))
        log.write(event(name="job_completed", **about, exit_code=int(number >= 93)))
    log.write(event(name="resource_down", resource="west"))
    assert len(path.read_text().splitlines()) == 1
    log.write(event(name="stopped"))
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(each["event"], each.get("remote_status"), each["count"], each.get("failed")) for each in lines[1:-1]] == [
        ("job_status", "IDLE", 90, None),
        ("job_status", "RUNNING", 90, None),
        ("job_completed", None, 90, None),
        ("job_status", "IDLE", 10, None),
        ("job_status", "RUNNING", 10, None),
        ("job_completed", None, 10, 7),
    ]
    assert (lines[-2]["resource"], lines[-2]["jobs"]) == ("west", "1.90,1.91,1.92")


def test_a_summary_comes_without_a_later_event(log, path, monkeypatch):
    monkeypatch.setattr("gridmanager.report.log.SUMMARY_INTERVAL", 0.01)
    log.configure("info", "text", path, "summary")
    for lines in (1, 2):
        log.write(event(name="job_held", job="1.0", resource="east", reason="no room"))
        wait_for(lambda lines=lines: len(messages(path)) == lines, "the summary")
    assert messages(path) == ['1 job. resource=east count=1 jobs=1.0 reason="no room"'] * 2


def factory_burst(log):
    """6,000 routine changes at 200 sites, with 300 lines of trouble among them. Returns how many events that is."""
    for number in range(3000):
        about = {"job": f"1.{number}", "owner": "ann", "resource": f"ce{min(number // 10, 199)}"}
        log.write(event(name="job_status", **about, remote_status="RUNNING"))
        log.write(event(name="job_completed", **about, exit_code=0))
        if number % 30 == 0:
            log.write(event(name="job_completed", **about, exit_code=1))
            log.write(event(name="job_held", **about, reason="no room"))
            log.write(event(name="resource_down", resource=about["resource"]))
    return 6300


@pytest.fixture
def one_interval(monkeypatch):
    monkeypatch.setattr("gridmanager.report.log.SUMMARY_INTERVAL", 3600)


def test_by_default_trouble_is_in_full_and_thick_routine_is_summed_up(log, path, one_interval):
    log.configure("info", "text", path, Settings().log.jobs)
    factory_burst(log)
    log.close()
    lines = path.read_text().splitlines()
    for trouble in ("exit_code=1", "job_held Gone.", "resource_down Gone."):
        assert sum(trouble in line for line in lines) == 100
    assert len(lines) == 300 + THICK + 2
    assert messages(path)[-2] == (
        '2,985 jobs. remote_status=RUNNING sites=199 busiest="ce199 (1010), ce2 (10), ce3 (10)" count=2985 '
        "jobs=1.15,1.16,1.17"
    )


@pytest.mark.parametrize(
    ("level", "format", "jobs"), [("info", "text", "each"), ("info", "json", "auto"), ("debug", "text", "auto")]
)
def test_every_event_has_its_line(log, path, level, format, jobs):
    log.configure(level, format, path, jobs)
    assert factory_burst(log) == len(path.read_text().splitlines())


@pytest.mark.parametrize(
    ("name", "whose"), [("job_set_aside", "owner"), ("resource_down", "named_by"), ("resource_denied", "owner")]
)
def test_one_owners_thousands_are_summed_up_and_hide_nobody_else(log, path, one_interval, name, whose):
    log.configure("info", "text", path, "auto")
    for number in range(2000):
        log.write(event("More.", name, resource=f"ce{number}", reason="why", **{whose: "ann"}))
    log.write(event("Bob's.", name, resource="east", **{whose: "bob"}))
    log.close()
    assert messages(path)[THICK:] == [
        f"Bob's. resource=east {whose}=bob",
        f'1,970 events like: More. {whose}=ann sites=1970 busiest="ce30 (1), ce31 (1), ce32 (1)" count=1970 reason=why',
    ]


def test_lines_are_in_full_again_after_a_thin_interval():
    summary, routine = SummaryWhenThick(), event(name="job_submitted", job="1.0", resource="east")

    def interval(events):
        """How many were written at once, and the counts in the lines at its end."""
        at_once = sum(not summary.offer(routine) for _ in range(events))
        return at_once, [each.fields.get("count") for each in summary.take(0)]

    seen = [interval(events) for events in (THICK, 100, 100, 1, 5)]
    assert seen == [(THICK, []), (THICK, [100 - THICK]), (0, [100]), (0, [None]), (5, [])]
    assert summary.is_idle
