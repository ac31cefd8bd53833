"""What the job queue log says about where to look."""

import pytest

from gridmanager.access_point import queue_log

HEADER = b"107 1 CreationTimestamp 1700000000\n"


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "job_queue.log"
    path.write_bytes(HEADER + b"101 1.0 Job Machine\n")
    return path


def after(log, cursor, added):
    with log.open("ab") as file:
        file.write(added)
    return queue_log.changes(str(log), cursor, ["JobStatus", "GridJobId"])


@pytest.mark.parametrize(
    ("added", "jobs"),
    [
        (b"", set()),
        (b"105\n103 1.0 JobStatus 5\n106\n", {"1.0"}),
        (b"103 1.0 jobstatus 5\n", {"1.0"}),
        (b"104 12.34 GridJobId\n", {"12.34"}),
        (b"102 1.0\n102 01.-1\n", {"1.0"}),
        (b"101 02.-1 Job Machine\n103 02.-1 JobStatus 1\n101 2.0 Job Machine\n101 2.1 Job Machine\n", {"2.0", "2.1"}),
        (b"103 1.0 JobStatusOnRelease 1\n103 01.-1 Other 1\n", set()),
        (b'103 1.0 Note "caf\xe9 102 7.0"\n', set()),
        (b"103 0.0 NextClusterNum 3\n", set()),
    ],
)
def test_entries(log, added, jobs):
    found = after(log, queue_log.end(str(log)), added)
    assert (found.jobs, found.clusters) == (jobs, set())


@pytest.mark.parametrize(
    "added", [b"103 01.-1 JobStatus 5\n", b"104 01.-1 GridJobId\n", b"101 1.-100 JobSet\n103 01.-1 JobStatus 5\n"]
)
def test_an_edit_of_a_cluster(log, added):
    assert after(log, queue_log.end(str(log)), added).clusters == {1}


def test_a_half_written_line_waits_and_nothing_is_read_twice(log):
    jobs, cursor, *_ = after(log, queue_log.end(str(log)), b"102 1.0\n103 2.0 JobSt")
    assert (jobs, cursor) == ({"1.0"}, queue_log.end(str(log)))
    assert after(log, cursor, b"atus 5\n")[0] == {"2.0"}


@pytest.mark.parametrize("how", ["replaced", "new header", "truncated", "deleted", "far behind"])
def test_a_log_that_cannot_be_followed_says_so(log, how):
    cursor, contents = queue_log.end(str(log)), log.read_bytes()
    match how:
        case "replaced":
            log.with_name("new").write_bytes(contents)
            log.with_name("new").replace(log)
        case "new header":
            log.write_bytes(contents.replace(b"107 1", b"107 2"))
        case "truncated":
            log.write_bytes(HEADER)
        case "deleted":
            log.unlink()
            assert queue_log.end(str(log)) is None
        case "far behind":
            with log.open("ab") as file:
                file.truncate(cursor.offset + queue_log.LARGEST_BACKLOG + 1)
    assert queue_log.changes(str(log), cursor, ["JobStatus"]) is None
