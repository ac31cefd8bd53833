"""What the service remembers of a job's event log, when a write to it is cut off and taken up again."""

import asyncio
from types import SimpleNamespace

import pytest

from gridmanager.access_point.requests import Written
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.jobs import EXTERNAL, LocalJob, Status
from gridmanager.core.plans.changes import Kind, Plan
from gridmanager.core.plans.log_state import CopyAge
from gridmanager.service.manage.job_logs import JobLogs
from gridmanager.service.state import unlogged
from gridmanager.service.state.facts import Unsaved
from gridmanager.service.state.fleet import Logged


class Job:
    def __init__(self, status, inherited=False):
        self.local = LocalJob("1.0", "ap#1.0#7", "ann", status, "condor ce cm", managed=EXTERNAL, entered=5)
        self.inherited, self.logged = inherited, None


def log(job, kind, replies):
    async def call(*_):
        return replies.pop() if replies else {}

    ignoring = SimpleNamespace(chore_done=lambda *_: None, blame=lambda *_: None)
    runtime = SimpleNamespace(
        announcer=ignoring,
        calls=SimpleNamespace(children=SimpleNamespace(call=call)),
        settings=lambda: SimpleNamespace(poll=SimpleNamespace(timeout=1)),
        store=Unsaved(),
    )
    written = Written(0.0, {"1.0": job.local}, {"1.0"}, {}, {}, {}, 0.0)
    written.ads, written.logs = {"1.0": "[]"}, {"1.0": "log"}
    resource = SimpleNamespace(identity=SimpleNamespace(owner="ann"))
    assert not asyncio.run(JobLogs(runtime, ignoring).log(resource, {job: Plan(events=[kind])}, (), written))


@pytest.mark.parametrize(
    ("inherited", "kind", "replies", "logged"),
    [
        pytest.param(False, Kind.RESOURCE_DOWN, [], None, id="a plain write"),
        pytest.param(
            False, Kind.RESOURCE_DOWN, [Failure(Cause.CRASHED, "killed")], Logged(Status.REMOVED, 5), id="cut off"
        ),
        pytest.param(True, Kind.EXECUTE, [], Logged(Status.REMOVED, 5), id="stock may have logged its start"),
    ],
)
def test_a_removal_that_a_search_has_logged_is_not_logged_again(inherited, kind, replies, logged):
    log(job := Job(Status.REMOVED, inherited), kind, list(replies))
    assert job.logged == logged


@pytest.mark.parametrize(("entered", "age"), [(5, CopyAge.THIS_STATUS), (9, CopyAge.ANY)])
def test_a_copy_is_known_to_be_newer_than_the_last_release_until_the_status_changes(entered, age):
    store, local = Unsaved(), Job(Status.IDLE).local
    unlogged.note(store, local, [Kind.GRID_SUBMIT], new_copy=True)
    assert unlogged.take_new_copy(store, local)
    local.entered = entered
    assert (unlogged.copy_age(store, local), unlogged.expected(store, local)) == (age, [Kind.GRID_SUBMIT])
