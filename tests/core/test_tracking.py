import pytest
from msgspec.structs import replace

from gridmanager.core.jobs import DISAPPEARED, Intent, LocalJob, RemoteAd, Status
from gridmanager.core.tracking import Job, State, is_orphan, match
from gridmanager.drivers import location_of

LOCAL = LocalJob("1.0", "ap#1.0#7", "ann", Status.IDLE, "condor ce pool", "condor ce pool 5.0")


def local(**changes):
    return replace(LOCAL, **changes)


def ad(status=Status.RUNNING, **changes):
    return replace(RemoteAd("5.0", status, LOCAL.global_id), **changes)


def seen(job):
    return job.state(answering=True), job.remote_status


def suspect():
    job = Job(local(), location_of)
    match([job], [ad()], asked_at=1, wall=0)
    assert match([job], [], asked_at=2, wall=0).suspects == [job]
    return job


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ({}, State.UNKNOWN),
        ({"grid_job_id": None}, State.UNSUBMITTED),
        ({"grid_job_id": None, "status": Status.REMOVED}, State.FINISHED),
        ({"grid_job_id": None, "status": Status.HELD, "hold_reason": f"{DISAPPEARED}: gone"}, State.MISSING),
        ({"grid_job_id": None, "status": Status.HELD, "hold_reason": "by user"}, State.UNSUBMITTED),
        ({"grid_job_id": "condor ce pool"}, State.INVALID),
        ({"grid_resource": "condor ce"}, State.INVALID),
    ],
)
def test_the_state_before_any_poll(changes, state):
    assert Job(local(**changes), location_of).state(answering=True) is state


@pytest.mark.parametrize(("global_id", "found"), [(LOCAL.global_id, True), (None, True), ("ap#2.0#9", False)])
def test_a_reused_remote_id_is_not_the_job(global_id, found):
    job = Job(local(), location_of)
    matching = match([job], [ad(global_id=global_id)], 1, 0)
    assert (seen(job)[0] is State.FOUND, not matching.unowned, not matching.suspects) == (found, found, found)


def test_an_older_answer_never_replaces_a_newer():
    job = Job(local(), location_of)
    match([job], [ad(Status.COMPLETED)], 5, 0)
    assert not match([job], [ad(Status.IDLE)], 4, 0).changed
    assert not match([job], [], 4, 0).suspects
    assert job.read(local(status=Status.RUNNING), 5, 5)
    assert not job.read(local(status=Status.IDLE), 4, 6)
    assert (job.local.status, *seen(job)) == (Status.RUNNING, State.FOUND, Status.COMPLETED)


def test_a_direct_query_counts_although_the_next_poll_is_answered_first():
    job = suspect()
    match([job], [], asked_at=4, wall=0)
    match([job], [ad(Status.REMOVED, never_started=True)], asked_at=3, wall=0)
    assert seen(job) == (State.FOUND, Status.REMOVED)


def test_a_failed_poll_keeps_the_last_status():
    job = Job(local(), location_of)
    match([job], [ad()], 1, 0)
    assert (job.state(answering=False), job.remote_status) == (State.UNKNOWN, Status.RUNNING)


def test_an_absence_needs_a_local_look_that_is_later_than_the_direct_query():
    job = suspect()
    assert seen(job) == (State.UNKNOWN, None)
    job.read(local(), 2.5, 2.5)
    assert not job.confirm(absent_at=3)
    job.read(local(), 4, 4)
    assert job.confirm(absent_at=3)
    assert seen(job) == (State.MISSING, None)
    assert not job.confirm(absent_at=3)


@pytest.mark.parametrize(
    "meanwhile",
    [
        {"status": Status.COMPLETED},
        {"status": Status.REMOVED},
        {"grid_job_id": None},
        {"grid_job_id": "condor ce pool 6.0"},
        {"intent": Intent("move", to="condor other pool")},
        {"intent": Intent("rerun")},
    ],
)
def test_a_job_that_let_go_of_its_copy_is_not_missing(meanwhile):
    job = suspect()
    job.read(local(**meanwhile), 4, 4)
    assert not job.confirm(absent_at=3)
    assert seen(job)[0] is not State.MISSING


def test_a_job_submitted_while_the_poll_ran_is_not_expected():
    job = Job(local(grid_job_id=None), location_of)
    job.read(local(), asked_at=1, now=3)
    assert not match([job], [], asked_at=2, wall=0).suspects


def test_a_missing_job_is_found_again():
    job = suspect()
    job.read(local(), 4, 4)
    assert job.confirm(3)
    assert match([job], [ad()], 5, 0).reappeared == [job]
    assert seen(job) == (State.FOUND, Status.RUNNING)


@pytest.mark.parametrize(
    ("copy", "orphan"),
    [
        (ad(Status.IDLE), True),
        (ad(Status.HELD, hold=(1, 0)), True),
        (ad(Status.HELD, never_started=True, age=5), False),
        (ad(Status.HELD, never_started=True, age=5000), True),
        (ad(Status.REMOVED), False),
        (ad(Status.COMPLETED), False),
        (ad(Status.COMPLETED, kept=True), True),
        (ad(Status.IDLE, routed_from="4.0"), False),
        (ad(Status.IDLE, routed_from="3.0"), True),
    ],
)
def test_orphans(copy, orphan):
    assert is_orphan(copy, {"4.0": ad(id="4.0"), "3.0": ad(id="3.0", global_id="ap#9.0#1")}) is orphan


@pytest.mark.parametrize(
    ("first", "again", "is_news"),
    [
        pytest.param(ad(), ad(), False, id="the same ad"),
        pytest.param(
            ad(site_status="RUNNING"),
            ad(site_status="RUNNING"),
            False,
            id="the same word, from a site that gives no time",
        ),
        pytest.param(ad(site_status="RUNNING"), ad(site_status="FINISHING"), True, id="another word"),
        pytest.param(ad(), ad(entered=9), True, id="the same status, entered again"),
        pytest.param(ad(), ad(output_ready=True), True, id="its output is ready"),
        pytest.param(ad(), ad(global_id="ap#2.0#9"), True, id="another job under its id"),
        pytest.param(*(ad(Status.HELD, never_started=True) for _ in "12"), True, id="still without its input"),
    ],
)
def test_only_a_job_that_is_not_as_it_was_is_news(first, again, is_news):
    job = Job(local(), location_of)
    assert match([job], [first], asked_at=1, wall=10).news == [job]
    matching = match([job], [again], asked_at=2, wall=20)
    assert (matching.news, list(matching.ads), job.answered_at) == ([job] * is_news, ["5.0"], 2)
    assert job.last_seen == (10 if matching.suspects else 20)


def test_a_suspect_that_shows_up_as_it_was_is_news():
    job = suspect()
    assert match([job], [ad()], asked_at=3, wall=0).news == [job]
    assert seen(job) == (State.FOUND, Status.RUNNING)
