"""Small batches share their scans of a real local queue, and each still gets its own answer."""

import asyncio
from functools import partial

import htcondor2
import pytest

from gridmanager.access_point.shared_queue import SharedQueue
from gridmanager.bindings.ads import source
from gridmanager.bindings.queue import Queue
from gridmanager.service.calls import Calls
from gridmanager.service.manage.scans import Scans
from gridmanager.service.state.fleet import Fleet
from gridmanager.service.tasks import Tasks
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children
from gridmanager.workers.messages import ReadAds, SetWhere

IDLE = "JobStatus == 1"


@pytest.fixture(scope="module")
def pool(module_box):
    return module_box.pool("ap", stock=False)


@pytest.fixture
def owner(module_box):
    return module_box.owners[0]


@pytest.fixture
def jobs(module_box, pool, owner):
    awkward = '+Text = "caf\u00e9 \\" \\\\ x"\n+Sum = 0.1 + Other\n+Nested = [list = {1, "a"}]'
    return pool.submit(f"executable = /bin/true\n{awkward}\nqueue 4", owner, module_box.workdir(owner))


@pytest.fixture
def configured(pool, monkeypatch):
    """Makes this process, and its children, a client of the pool."""
    monkeypatch.setenv("CONDOR_CONFIG", str(pool.config))
    htcondor2.reload_config()
    yield
    monkeypatch.undo()
    htcondor2.reload_config()


@pytest.fixture
def serve(pool, configured):
    """Runs a coroutine function, which is given `Scans.answer` and the calls."""

    async def running(work):
        bugs = []
        calls, tasks = Calls(Children(), Settings), Tasks(bugs.append)
        calls.children.local_address = pool.sinful()
        scans = Scans(Fleet(), Settings, calls, tasks)
        try:
            return await work(lambda owner, scan: scans.answer(owner, lambda: None, scan), calls)
        finally:
            await tasks.stop()
            calls.children.close()
            assert not bugs

    return lambda work: asyncio.run(running(work))


def together(serve, requests):
    return serve(lambda answer, _: asyncio.gather(*(answer(*request) for request in requests)))


def marks(pool, jobs, name="Mark"):
    return [pool.job(job).get(name) for job in jobs]


def test_the_reads_of_all_owners_are_one_query(serve, pool, jobs, module_box):
    before = pool.commands("query")
    asked = [jobs[:2], jobs[1:3], ["9999.0"]]
    answers = together(serve, zip(module_box.owners * 3, map(ReadAds, asked), strict=False))
    assert [list(answer) for answer in answers] == [jobs[:2], jobs[1:3], []]
    assert pool.commands("query") - before == 1


def test_only_like_writes_are_joined(serve, pool, jobs, owner):
    before = pool.commands("write")
    writes = [SetWhere([job], "Mark", mark, IDLE) for job, mark in zip(jobs, (1, 1, True, 1.0), strict=True)]
    assert together(serve, [(owner, write) for write in writes]) == ["all"] * 4
    assert pool.commands("write") - before == 3
    assert [type(mark) for mark in marks(pool, jobs)] == [int, int, bool, float]


def test_a_write_whose_batch_is_cut_off_has_landed_or_never_will(serve, pool, jobs, owner):
    async def cut_off(answer, calls):
        write = partial(SetWhere, name="Mark", value=1, where=IDLE)
        async with calls.lanes.scans.place():
            early, late = (asyncio.create_task(answer(owner, write([job]))) for job in jobs[:2])
            await asyncio.sleep(0)
            early.cancel()
            await asyncio.wait([early])
        for _ in range(5):  # Enough turns of the loop for the scan to begin, and too few for a child to start.
            await asyncio.sleep(0)
        late.cancel()
        await asyncio.wait([late])
        return early.cancelled(), late.cancelled(), marks(pool, jobs[:2])

    assert serve(cut_off) == (True, True, [None, 1])


def test_a_scan_that_fails_is_no_answer(serve, jobs, owner):
    assert together(serve, [(owner, SetWhere(jobs, "Mark", 1, "((")), (owner, ReadAds(["x.y"]))]) == [None, None]


def test_a_batch_sees_what_it_would_have_seen_alone(serve, pool, jobs, owner):
    def beside_another(scan):
        if isinstance(scan, ReadAds):
            return together(serve, [(owner, scan)])[0]
        return together(serve, [(owner, scan), (owner, SetWhere([jobs[3]], scan.name, scan.value, scan.where))])[0]

    def seen(queue):
        return {job: source(ad) | {"ServerTime": None} for job, ad in queue.fetch(jobs).items()}

    shared = SharedQueue(pool.sinful(), beside_another)
    assert seen(shared) == seen(Queue(pool.sinful())) == seen(SharedQueue(pool.sinful(), lambda _: None))
    pool.run("condor_hold", jobs[0], user=owner)
    assert [shared.set(some, "Managed", "Schedd", IDLE) for some in (jobs[:1], jobs[:2], jobs[1:3])] == [0, 1, 2]
    assert marks(pool, jobs, "Managed") == [None, "Schedd", "Schedd", "Schedd"]
    assert shared.set(jobs, "Managed", "External", "false") == 0
    assert shared.set(jobs[:1], "JobStatus", 5, IDLE) == 0  # The user's hold is not taken for ours.


def test_a_joint_write_whose_reply_is_lost_still_counts(serve, pool, jobs, owner):
    def losing_the_reply(scan):
        together(serve, [(owner, scan)])

    shared = SharedQueue(pool.sinful(), losing_the_reply)
    assert shared.set(jobs, "Managed", "External", "Managed =?= undefined") == 4
