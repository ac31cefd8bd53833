import asyncio
import functools
import json
import random
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from gridmanager.core.events import Event
from gridmanager.core.outcomes import Evidence, Outcome
from gridmanager.core.totals import Scope
from gridmanager.report import database, periods, stored_events
from gridmanager.report import history as history_module
from gridmanager.report.history import History, NewerDatabase

EAST = Scope("condor east cm", "ann")
HOUR = 3600


def on_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 60))

    return run


def event(job="1.0", time=100.0, message="It runs."):
    return Event("job_status", message, {"job": job}, time)


def start(folder):
    """A history wired as in the daemon, and the list of what it emits."""
    emitted = []

    def emit(announcement):
        emitted.append(announcement)
        history.record(announcement)

    history = History(folder, emit)
    return history, emitted


def names(events):
    return [each.name for each in events]


async def report(history, since, until, by="site"):
    rows = await history.report(since, until, by, lambda _: True)
    return [{by: row.name, **periods.figures(row, row)} for row in rows]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def fill(folder, count=2000):
    history, _ = start(folder)
    history.set_fact("drain", "site", "root")
    for number in range(count):
        history.record(event(f"1.{number}"))
    await history.close()


def child(folder, body):
    """The command for a process that runs `body` on a loop, with this module's names."""
    program = (
        f"import os, resource, runpy\nglobals().update(runpy.run_path({__file__!r}))\n"
        f"async def main(folder):\n{textwrap.indent(textwrap.dedent(body), ' ')}\n"
        f"on_loop(main)(Path({str(folder)!r}))"
    )
    return [sys.executable, "-c", program]


@on_loop
async def test_events_and_facts_outlive_a_restart(tmp_path):
    history, emitted = start(tmp_path)
    view = history.facts("drain")
    strange = "a\n\x00\udcff'"
    history.record(event(message=strange))
    history.set_fact("drain", strange, strange)
    history.set_fact("drain", "gone", "x")
    assert await history.flush()
    history.drop_fact("drain", "gone")
    assert view == {strange: strange}
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert (tmp_path / "history.db-wal").exists()
    await history.close()

    history, _ = start(tmp_path)
    assert history.facts("drain") == {strange: strange}
    assert await history.of_job("1.0") == [event(message=strange)]
    [(seq, line)] = await history.after(0, 10)
    assert seq == history.last_seq == json.loads(line)["seq"] == 1
    assert json.loads(line)["event"] == "job_status"
    assert b"\n" not in line
    assert emitted == []
    await history.close()


@pytest.mark.parametrize("committed", [0, 3, 6])
@on_loop
async def test_a_job_or_cluster_is_found_whether_committed_or_not(tmp_path, committed):
    history, _ = start(tmp_path)
    events = [event(job) for job in ("12.30", "12.3", "120.3", "1.2", "12.0", "12.3")]
    for each in events[:committed]:
        history.record(each)
    assert await history.flush()
    for each in events[committed:]:
        history.record(each)
    assert await history.of_job("12.3") == [events[1], events[5]]
    assert await history.of_job("12") == [events[0], events[1], events[4], events[5]]
    assert await history.of_job("2") == []
    await history.close()


@on_loop
async def test_a_burst_is_seen_once_and_can_be_followed(tmp_path):
    history, emitted = start(tmp_path)
    follower = asyncio.create_task(history.wait_after(0))
    for number in range(100_000):
        history.record(event(f"{number}.0"))
        history.set_fact("announced", str(number), "yes")
    while not follower.done():
        assert await history.of_job("99999") == [event("99999.0")]
    assert [seq for seq, _ in await history.after(99_990, 3)] == [99_991, 99_992, 99_993]
    assert (history.last_seq, emitted) == (100_000, [])
    await history.close()


@on_loop
async def test_pruning_takes_turns_with_recording_and_frees_no_seq(tmp_path, monkeypatch):
    monkeypatch.setattr(history_module, "PRUNE_CHUNK", 10)
    await fill(tmp_path, 100)
    history, _ = start(tmp_path)
    history.prune(200)
    for _ in range(2):
        history.record(event("2.0", time=300))
        assert await history.flush()
    assert 0 < len(await history.of_job("1")) < 100
    while await history.of_job("1"):
        await asyncio.sleep(0.01)
    assert len(await history.of_job("2")) == 2
    history.prune(400)
    while await history.after(0, 1):
        await asyncio.sleep(0.01)
    follower = asyncio.create_task(history.wait_after(0))
    assert await history.flush()
    assert not follower.done()
    follower.cancel()
    await history.close()

    history, _ = start(tmp_path)
    history.record(event())
    await history.wait_after(102)
    assert [seq for seq, _ in await history.after(0, 9)] == [103]
    await history.close()


@on_loop
async def test_kill_keeps_what_was_flushed_and_all_in_step_with_events(tmp_path):
    body = """
        history, _ = start(folder)
        while True:
            count = int(history.facts("count").get("events", 0)) + 50
            for _ in range(50):
                history.record(event())
            history.set_fact("count", "events", str(count))
            history.set_tally(1, count)
            history.totals(EAST, 0).submitted += 50
            assert await history.flush()
            print(count, flush=True)
    """
    for rounds in (1, 7):
        with subprocess.Popen(child(tmp_path, body), stdout=subprocess.PIPE) as process:
            try:
                flushed = [int(process.stdout.readline()) for _ in range(rounds)][-1]
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        history, emitted = start(tmp_path)
        assert len(await history.of_job("1.0")) == int(history.facts("count")["events"]) == history.last_seq >= flushed
        assert (await report(history, 0, 0))[0]["submitted"] == history.tallies[1] == history.last_seq
        await history.close()
        assert emitted == []


@pytest.mark.parametrize("damage", [lambda _: b"rubbish" * 999, lambda _: b"", lambda whole: whole[:9000]])
@on_loop
async def test_damage_at_start_is_set_aside(tmp_path, damage):
    await fill(tmp_path)
    path = tmp_path / "history.db"
    last_seq = 2000
    for _ in range(2):
        path.write_bytes(damaged := damage(path.read_bytes()))
        history, emitted = start(tmp_path)
        history.record(event())
        assert await history.flush()
        assert (await history.after(0, 1))[0][0] > last_seq
        await history.close()
        last_seq = history.last_seq
        assert names(emitted) == ["history_failed", "history_recovered"]
        assert max(tmp_path.glob("history.db.damaged-*[0-9]")).read_bytes() == damaged
    assert len(list(tmp_path.glob("history.db.damaged-*[0-9]"))) == 2


@pytest.mark.parametrize("deleted", [False, True])
@on_loop
async def test_later_damage_keeps_the_facts(tmp_path, deleted):
    await fill(tmp_path)
    history, emitted = start(tmp_path)
    path = tmp_path / "history.db"
    if deleted:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))
    history.record(event())
    assert await history.of_job("1") == [event()]
    assert await history.flush()
    await history.close()
    assert names(emitted) == ["history_failed", "history_recovered"]
    assert bool(list(tmp_path.glob("history.db.damaged-*[0-9]"))) != deleted

    history, _ = start(tmp_path)
    assert history.facts("drain") == {"site": "root"}
    assert await history.of_job("1") == [event()]
    assert (await history.after(0, 1))[0][0] > 2000
    await history.close()


@pytest.mark.parametrize("when", ["first start", "restart", "crash", "running"])
def test_a_full_disk_is_reported_once_and_outlasted(tmp_path, when):
    if when == "crash":
        crash = "history, _ = start(folder); history.set_fact('drain', 'site', 'root'); await history.flush()"
        subprocess.run(child(tmp_path, f"{crash}; os._exit(0)"), check=True)
    body = f"""
        when = {when!r}
        def room(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        if when in ("restart", "running"):
            await fill(folder, 5)
        history_module.BACKLOG, history_module.RETRY_DELAY = 100, 0.01
        room(resource.RLIM_INFINITY if when == "running" else 0)
        history, emitted = start(folder)
        room(0)
        assert when == "first start" or history.facts("drain") == dict(site="root")
        history.set_fact("copy", "7.0", "site")
        history.record(event("2.0"))
        history.totals(EAST, 0).failed += 1
        assert not await history.flush()
        for number in range(150):
            history.record(event(f"3.{{number}}"))
            await asyncio.sleep(0.001)
        assert not await history.flush()
        assert len(await history.of_job("3")) == 100
        room(resource.RLIM_INFINITY)
        await until(lambda: len(emitted) == 2)
        assert await history.flush()
        await history.close()
        assert names(emitted) == ["history_failed", "history_recovered"]
        assert emitted[1].fields["dropped"] == 52
        history, _ = start(folder)
        assert when == "first start" or history.facts("drain") == dict(site="root")
        assert (await report(history, 0, 0))[0]["failed"] == 1
        assert history.facts("copy") == {{"7.0": "site"}}
        assert await history.of_job("3") == [event(f"3.{{number}}") for number in range(50, 150)]
        await history.close()
    """
    result = subprocess.run(child(tmp_path, body), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(tmp_path.glob("*damaged*"))


@pytest.mark.parametrize("ending", ["connection.close()", "os._exit(0)"])
@on_loop
async def test_a_newer_format_is_refused_untouched(tmp_path, ending):
    await fill(tmp_path, 5)
    body = f"connection = sqlite3.connect(folder / 'history.db')\nconnection.execute('PRAGMA user_version=4')\n{ending}"
    subprocess.run(child(tmp_path, body), check=True)

    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if not path.name.endswith("-shm")}

    before = contents()
    with pytest.raises(NewerDatabase, match="format 4"):
        start(tmp_path)
    assert contents() == before


def restore(folder, version):
    with closing(sqlite3.connect(folder / "history.db")) as connection:
        connection.executescript(Path(__file__).with_name(f"history_format_{version}.sql").read_text(encoding="utf-8"))


@on_loop
async def test_format_1_opens_whole(tmp_path):
    restore(tmp_path, 1)
    history, emitted = start(tmp_path)
    assert history.facts("drain") == {"ce.example.org": "root"}
    assert await history.of_job("12") == [
        Event("job_status", "Job 12.3 runs.", {"job": "12.3", "remote_status": "RUNNING"}, 1700000001.5),
        Event("job_missing", "Job 12.4 is missing at Zürich.", {"job": "12.4", "remote_status": None}, 1700000002.5),
    ]
    history.record(event())
    assert await history.flush()
    assert [seq for seq, _ in await history.after(0, 9)] == [41, 42, 43, 51]
    await history.close()
    assert emitted == []


def layout(folder):
    with closing(sqlite3.connect(folder / "history.db")) as connection:
        names = connection.execute("SELECT type, name FROM sqlite_schema ORDER BY name").fetchall()
        parts = {name: connection.execute(f"PRAGMA {kind}_info({name})").fetchall() for kind, name in names}
        return connection.execute("PRAGMA user_version").fetchone()[0], parts


@pytest.mark.parametrize("version", [1, 2])
@on_loop
async def test_a_migrated_file_has_the_tables_of_a_new_one(tmp_path, version):
    restore(tmp_path, version)
    for folder in (tmp_path, tmp_path / "new"):
        await start(folder)[0].close()
    assert layout(tmp_path) == layout(tmp_path / "new")
    assert layout(tmp_path)[0] == 3


@on_loop
async def test_a_statement_is_committed_whatever_its_text(tmp_path):
    history, emitted = start(tmp_path)
    history.execute("INSERT INTO facts VALUES ('a', 'b', ?)", "Zürich \udcff")
    assert await history.read(lambda file: file.execute("SELECT value FROM facts").fetchall()) == [("Zürich ?",)]
    await history.close()
    assert emitted == []


@pytest.mark.parametrize(("version", "events"), [(1, 2), (2, 1)])
@on_loop
async def test_a_migration_that_is_cut_off_leaves_the_old_format(tmp_path, version, events):
    restore(tmp_path, version)
    before = layout(tmp_path)
    body = """
        connect = database.connect
        def doomed(*arguments):
            connection = connect(*arguments)
            connection.set_trace_callback(lambda statement: "COMMIT" in statement and os._exit(9))
            return connection
        database.connect = doomed
        start(folder)
    """
    assert subprocess.run(child(tmp_path, body)).returncode == 9
    assert layout(tmp_path) == before
    history, emitted = start(tmp_path)
    history.totals(EAST, 0).held += 1
    assert (await report(history, 0, 0))[0]["held"] == 1
    assert len(await history.of_job("12")) == events
    await history.close()
    assert emitted == []


@on_loop
async def test_format_2_opens_whole(tmp_path):
    restore(tmp_path, 2)
    history, emitted = start(tmp_path)
    fields = {"job": "12.3", "owner": "ann", "remote_id": "7.0", "exit_code": 1, "seconds": 0.5}
    assert await history.of_job("12") == [Event("job_completed", "Done.", fields, 1700000001.5)]
    assert history.tallies == {-5: 77}
    [row] = await report(history, 1700000000, 1700000000, "group")
    assert (row["group"], row["failed"], row["core_hours"], row["wait_median_seconds"]) == ("gpu", 1, 2, 63)
    assert (row["availability"], row["reasons"]) == (0.75, [{"reason": "exit code 1", "count": 1}])
    await history.close()
    assert emitted == []


def life(number):
    """The events of a job in manage mode."""
    site = f"htcondor-ce{number % 20}.physics.university.example.org"
    about = {"job": f"{4_000_000 + number // 10}.{number % 10}", "owner": f"frontend{number % 3}"}
    about |= {"resource": f"condor {site} {site}:9619", "remote_id": f"{9_000_000 + number}.0"}
    steps = [
        ("job_seen", {"local_status": "IDLE"}),
        ("job_submitted", {"seconds": number / 1000}),
        ("job_status", {"previous": None, "remote_status": "IDLE"}),
        ("job_status", {"previous": "IDLE", "remote_status": "RUNNING"}),
        ("job_local_status", {"previous": "IDLE", "local_status": "RUNNING"}),
        ("job_status", {"previous": "RUNNING", "remote_status": "COMPLETED"}),
        ("job_completed", {"exit_code": 0, "exit_signal": None, "seconds": number / 1000}),
        ("job_local_status", {"previous": "RUNNING", "local_status": "COMPLETED", "exit_code": 0}),
        ("job_left", {"local_status": "COMPLETED", "exit_code": 0, "exit_signal": None}),
    ]
    message = "Fetched the output. The job completed with exit code 0."
    return [Event(name, message, about | fields, 1.8e9 + number + 0.123) for name, fields in steps]


async def record_lives(history, numbers):
    for number in numbers:
        for each in life(number):
            history.record(each)
    assert await history.flush()


@on_loop
async def test_a_job_costs_under_a_kilobyte_and_comes_back_whole(tmp_path):
    history, _ = start(tmp_path)
    await record_lives(history, range(5000))
    found = await history.of_job("4000123.4")
    assert found == life(1234)
    assert [list(each.fields) for each in found] == [list(each.fields) for each in life(1234)]
    await history.close()
    assert (tmp_path / "history.db").stat().st_size / 5000 < 1000


@pytest.mark.parametrize("format_1", [False, True])
@on_loop
async def test_the_oldest_events_make_way_at_the_largest_size(tmp_path, monkeypatch, format_1):
    monkeypatch.setattr(stored_events, "GENERATION", 1000)
    monkeypatch.setattr(history_module, "BATCH_DELAY", 0)
    if format_1:
        restore(tmp_path, 1)
    history, emitted = start(tmp_path)
    history.totals(EAST, 0).succeeded += 1
    await record_lives(history, range(1500))
    await history.close()
    path = tmp_path / "history.db"
    assert path.stat().st_size > 2_000_000

    history, emitted = start(tmp_path)
    history.prune(0, max_size=600_000)
    await until(lambda: path.stat().st_size <= 600_000)
    await record_lives(history, [1500])
    kept = [json.loads(line) for _, line in await history.after(0, 20_000)]
    assert 1000 < len(kept) < 5000
    assert kept[-1]["seq"] - kept[0]["seq"] == len(kept) - 1
    assert await history.of_job("4000150") == life(1500)
    assert (await report(history, 0, 0))[0]["succeeded"] == 1
    await history.close()
    assert names(emitted) == ["history_trimmed"]


@on_loop
async def test_a_filter_searches_in_bounded_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "MOST_SCANNED", 50)
    history, _ = start(tmp_path)
    await record_lives(history, range(100))

    def wanted(shape):
        return shape.name == "job_left" and "ce7." in shape.fields["resource"]

    seq, found = 0, []
    while seq < history.last_seq:
        rows = await history.after(seq, 10, 1.8e9 + 30, wanted)
        seq = rows[-1][0]
        found += [json.loads(line)["remote_id"] for _, line in rows if line]
    assert found == ["9000047.0", "9000067.0", "9000087.0"]
    await history.close()


@on_loop
async def test_any_period_adds_up_to_its_hours_and_outlives_the_events(tmp_path):
    history, _ = start(tmp_path)
    chance = random.Random(1)
    hours = [chance.randrange(9000) for _ in range(1500)]
    for hour in hours:
        history.totals(
            EAST._replace(resource=chance.choice(["condor east cm", "condor EAST cm:9618"])), hour * HOUR
        ).count(Outcome(0, "failed", Evidence.FAILED, "exit code 1"))
    history.prune(1e10, totals_before=1000 * HOUR)
    assert await history.flush()
    for _ in range(60):
        first = chance.randrange(1000, 9000)
        last = first + chance.choice([0, 5, 24, 60, 168, 720, 3100, 8000])
        rows = await report(history, first * HOUR + 5, last * HOUR + 5)
        count = sum(first <= hour <= last for hour in hours)
        assert [(row["failed"], row["reasons"][0]["count"]) for row in rows] == [(count, count)] * (count > 0)
        assert all(1 <= len(row["trend"]) <= 12 and 1.0 in row["trend"] for row in rows)
    assert await report(history, 0, 700 * HOUR) == []
    await history.close()
