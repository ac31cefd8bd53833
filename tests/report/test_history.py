import asyncio
import functools
import json
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from gridmanager.core.events import Event
from gridmanager.report import history as history_module
from gridmanager.report.history import History, NewerDatabase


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
async def test_kill_keeps_what_was_flushed_and_facts_in_step_with_events(tmp_path):
    body = """
        history, _ = start(folder)
        while True:
            count = int(history.facts("count").get("events", 0)) + 50
            for _ in range(50):
                history.record(event())
            history.set_fact("count", "events", str(count))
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
    body = f"connection = sqlite3.connect(folder / 'history.db')\nconnection.execute('PRAGMA user_version=2')\n{ending}"
    subprocess.run(child(tmp_path, body), check=True)

    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if not path.name.endswith("-shm")}

    before = contents()
    with pytest.raises(NewerDatabase, match="format 2"):
        start(tmp_path)
    assert contents() == before


@on_loop
async def test_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        connection.executescript(Path(__file__).with_name("history_format_1.sql").read_text(encoding="utf-8"))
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
