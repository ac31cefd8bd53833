"""Events into attempts."""

from gridmanager.core.events import Event
from gridmanager.core.timeline import attempts


def life(now, *steps):
    events = [Event(name, "", fields, time) for time, name, fields in steps]
    return [(each.remote_id, {k: v for k, v in each.seconds.items() if v}) for each in attempts(events, now)]


def copy(remote_id, status=None, **fields):
    return {"resource": "condor a a", "remote_id": remote_id, "remote_status": status, **fields}


def test_the_wait_before_a_retry_belongs_to_the_retry():
    assert life(
        99,
        (0, "job_seen", {}),
        (3, "job_submitted", copy("1.0", seconds=1)),
        (5, "job_status", copy("1.0", "RUNNING")),
        (15, "job_status", copy("1.0", "COMPLETED")),
        (16, "job_retry", {}),
        (17, "job_status", copy("1.0", "COMPLETED")),
        (26, "job_submitted", copy("2.0")),
        (27, "job_status", copy("2.0", "RUNNING")),
        (30, "job_completed", {}),
    ) == [("1.0", {"waiting": 4, "running": 10, "transferring": 2}), ("2.0", {"waiting": 11, "running": 3})]


def test_a_job_under_way_is_counted_until_now():
    assert life(
        20,
        (0, "job_status", copy("1.0", "IDLE")),
        (2, "job_local_status", {"local_status": "HELD"}),
        (7, "job_local_status", {"local_status": "IDLE", "previous": "HELD"}),
        (8, "job_status", copy("2.0", "RUNNING")),
    ) == [("1.0", {"waiting": 3, "held": 5}), ("2.0", {"running": 12})]


def test_a_copy_that_ran_on_under_a_hold_is_running_again_afterwards():
    assert life(
        40,
        (0, "job_status", copy("1.0", "RUNNING")),
        (5, "job_held", {}),
        (13, "job_local_status", {"local_status": "IDLE", "previous": "HELD"}),
        (14, "job_local_status", {"local_status": "RUNNING", "previous": "IDLE"}),
    ) == [("1.0", {"waiting": 1, "running": 31, "held": 8})]
