"""Drains are kept apart from the history, and those that earlier releases kept in it are taken over once."""

import asyncio
import shutil
import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from gridmanager.core.downtimes import Drain
from gridmanager.report.drain_file import DrainFile, UnreadableDrains
from gridmanager.report.history import History
from gridmanager.service.announcer import Announcer
from gridmanager.service.clock import Clock
from gridmanager.service.quality.downtimes import Downtimes
from gridmanager.service.runtime import Runtime
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Settings

SITE = "condor ce.example.org cm"
EARLIER = {
    1: (("drained", SITE, SITE), Drain(SITE)),
    2: (
        (
            "drain_ordered",
            '["ce*","ann",null,5.5]',
            '{"match":"ce*","owner":"ann","start":5.5,"by":"root","reason":"é"}',
        ),
        Drain("ce*", "ann", start=5.5, by="root", reason="é"),
    ),
}


@pytest.fixture(params=EARLIER)
def earlier(request, tmp_path):
    """The drain that is in a history of that format."""
    fact, drain = EARLIER[request.param]
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection, connection:
        connection.executescript((Path(__file__).parent / f"history_format_{request.param}.sql").read_text())
        connection.execute("INSERT INTO facts VALUES (?, ?, ?)", fact)
    return drain


@asynccontextmanager
async def service(folder):
    """Ends after one round."""
    problems, history = [], History(folder, lambda event: None)
    fleet = SimpleNamespace(drains=[], known=True, feeds={}, real_sites=list)
    file, announcer = DrainFile(folder, problems.append), Announcer(lambda event: None, Clock())
    downtimes = Downtimes(
        Runtime(Clock(), Tasks(print), None, Settings, history, announcer, None), fleet, file, lambda: None
    )
    yield SimpleNamespace(downtimes=downtimes, in_force=list(fleet.drains), problems=problems)
    await downtimes._round()
    await history.close()


def run(folder, resume=None):
    async def main():
        async with service(folder) as running:
            if resume:
                running.downtimes.remove(resume, "root", None)
        return running

    return asyncio.run(main())


def test_an_earlier_releases_drain_is_in_force_at_once_and_then_outlives_the_history(tmp_path, earlier):
    assert run(tmp_path).in_force == [earlier]
    with closing(sqlite3.connect(tmp_path / "history.db")) as connection:
        assert connection.execute("SELECT count(*) FROM events").fetchone()[0] > 0
        assert not connection.execute("SELECT * FROM facts WHERE kind IN ('drained', 'drain_ordered')").fetchall()
    (tmp_path / "history.db").unlink()
    assert run(tmp_path).in_force == [earlier]


def test_one_that_was_resumed_does_not_come_back_with_an_older_history(tmp_path, earlier):
    shutil.copy(tmp_path / "history.db", tmp_path / "copy")
    run(tmp_path, resume=earlier)
    assert run(tmp_path).in_force == []
    shutil.copy(tmp_path / "copy", tmp_path / "history.db")
    assert run(tmp_path).in_force == []


def test_it_stays_in_the_history_until_there_is_room_for_the_file(tmp_path, earlier):
    (tmp_path / "drains.json.new").symlink_to("/dev/full")
    assert run(tmp_path).problems == [f"{tmp_path}/drains.json: No space left on device"]
    (tmp_path / "drains.json.new").unlink()
    again = run(tmp_path)
    assert (again.in_force, again.problems) == ([earlier], [None])


def test_format_1_of_the_file_is_read(tmp_path):
    (tmp_path / "drains.json").write_text(
        '{"format": 1, "drains": {"ordered": {"[\\"ce*\\",null,null,5.5]": {"match": "ce*", "start": 5.5}}}}'
    )
    assert run(tmp_path, resume=Drain("ce*", start=5.5)).in_force == [Drain("ce*", start=5.5)]
    assert run(tmp_path).in_force == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"", "the drains aren't known"),
        (b'{"format": 1, "drains": {"ordered": {"\xff": {}}}}', "the drains aren't known"),
        (b'{"format": 2, "drains": {}}', "upgrade gridmanager"),
    ],
)
def test_a_file_that_cant_be_read_is_not_taken_for_no_drains(tmp_path, text, complaint):
    (tmp_path / "drains.json").write_bytes(text)
    with pytest.raises(UnreadableDrains, match=complaint):
        DrainFile(tmp_path, print)
