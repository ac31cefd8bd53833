"""`move`: the old copy is gone before there is a new one, unless someone has said --force."""

import getpass
import json

from gridmanager_sandbox import wait_for
from tests.harness.queues import COMPLETED, EVICT, EXECUTE, GRID_SUBMIT, HELD, SUBMIT, TERMINATE, copies, settle
from tests.harness.services import answer, recorded, refused
from tests.harness.terminal import on_terminal


def test_waiting_jobs_move_and_bad_targets_change_nothing(box, grid):
    old, new, guarded = box.pool("old"), box.pool("new"), box.pool("guarded", tokens=True)
    service = grid.start()
    one, held, *rest = jobs = grid.submit(old, count=5)
    grid.seen(jobs, old)
    grid.pool.run("condor_hold", held)
    before = grid.pool.jobs(attributes=["GridResource", "GridJobId", "GridManagerIntent"])

    assert "condor <schedd> <pool>" in refused(service, "move", one, "--to", "new", status=2)
    assert "not in its collector" in refused(service, "move", one, "--to", f"condor typo@localhost {new.address}")
    assert f"can't take jobs of {grid.owner}" in refused(service, "move", one, "--to", guarded.resource)
    assert "at that site already" in refused(service, "move", one, "--to", old.resource.upper())
    assert "job 99.0 is not among" in refused(service, "move", one, "99.0", "--to", new.resource, status=2)
    rows = answer(service, "move", "--from", old.name, "--to", new.resource, "--dry-run")
    assert [row["id"] for row in rows if row["done"]] == [one, *rest]
    assert grid.pool.jobs(attributes=["GridResource", "GridJobId", "GridManagerIntent"]) == before
    assert not service.events("move_requested")

    done = service.cli("move", one, held, "--to", new.resource, "--reason", "slow\nsite")
    assert (done.returncode, done.stdout.split(" to ")[0]) == (0, "Moved 2 jobs")
    (asked,) = recorded(service, one, "move_requested")
    assert (asked["by"], asked["reason"], asked["to"]) == (getpass.getuser(), "slow\nsite", new.resource)
    shown = on_terminal(service, "move", "--from", old.name, "--to", new.resource)
    assert "Moving" in shown and "3/3" in shown and "Moved 3 jobs" in shown
    settle(new, [one, *rest])
    settle(old, [])
    assert grid.pool.job(held)["JobStatus"] == HELD
    grid.pool.run("condor_release", held)
    settle(new, jobs)
    assert not service.events("orphan")


def test_a_running_job_needs_force_and_is_stopped_first(box, grid):
    old, new = box.pool("old", slots=1), box.pool("new", slots=1)
    service = grid.start()
    grid.gate("job")
    (job,) = grid.submit(old, name="job")
    grid.seen([job], old, "RUNNING")
    wait_for(lambda: grid.runs("job"), "the job to start")
    assert "it is running; --force" in refused(service, "move", job, "--to", new.resource)

    # The same race as a job that starts just after the request was accepted.
    intent = json.dumps({"kind": "move", "to": new.resource})
    grid.pool.run("condor_qedit", job, "GridManagerIntent", json.dumps(intent))
    service.wait_event("job_move_dropped", job=job)
    assert (copies(old), copies(new)) == ([job], [])

    answer(service, "move", job, "--to", new.resource, "--force")
    assert not old.jobs("JobStatus != 3")
    service.wait_event("job_completed", job=job, resource=new.resource)
    assert (grid.runs("job"), grid.fetched_run("job")) == (2, 2)
    assert [each for each in grid.events(job) if each not in (SUBMIT, GRID_SUBMIT, EXECUTE)] == [EVICT, TERMINATE]
    settle(old, [])


def test_output_is_never_fetched_from_a_copy_that_a_forced_move_left_behind(box, grid):
    old, new = box.pool("old", slots=1), box.pool("new", slots=1)
    service = grid.start()
    first, second = grid.gate("job", 1), grid.gate("job", 2)
    (job,) = grid.submit(old, name="job")
    grid.seen([job], old, "RUNNING")
    service.stop()
    first.unlink()
    wait_for(lambda: old.jobs(f"JobStatus == {COMPLETED} && JobFinishedHookDone > 0"), "the first copy to finish")
    old.kill()
    service.start().wait_event("resource_down", schedd=old.name)

    assert "might be running there; --force" in refused(service, "move", job, "--to", new.resource)
    answer(service, "move", job, "--to", new.resource, "--force")
    grid.seen([job], new, "RUNNING")
    service.kill()
    old.revive()
    service.start().wait_event("copy_removed", job=job, schedd=old.name)
    settle(old, [])
    assert old.commands("TRANSFER_DATA_WITH_PERMS") == 0 and grid.fetched_run("job") is None

    second.unlink()
    service.wait_event("job_completed", job=job, resource=new.resource)
    assert grid.fetched_run("job") == 2 and grid.final_events(job) == [TERMINATE]
    assert not service.events("orphan")


def test_a_move_survives_kills_while_either_site_is_being_asked(box, grid):
    old, new = box.pool("old"), box.pool("new", slots=1)
    service = grid.start()
    (job,) = grid.submit(old)
    grid.seen([job], old)
    old.freeze()
    command = service.spawn("move", job, "--to", new.resource)
    service.wait_event("move_requested", job=job)
    assert answer(service, "why", job)[0]["reason"] == f"moving to {new.resource}"
    service.kill()
    assert copies(new) == []

    new.freeze()
    old.thaw()
    service.start().wait_event("job_moved", job=job)
    assert not old.jobs("JobStatus != 3")
    assert command.wait(60) == 0
    service.kill()

    new.thaw()
    service.start().wait_event("job_completed", job=job)
    assert grid.runs(job) == 1
    settle(old, [])
    settle(new, [])


def test_stored_intents_are_finished_from_between_any_two_writes(box, grid):
    """The JSON is literal because jobs carry it across upgrades."""
    old, new = box.pool("old"), box.pool("new")
    service = grid.start()
    writes = [
        ("GridManagerIntent", json.dumps(f'{{"kind":"move","to":"{new.resource}"}}')),
        None,  # The removal at the old site.
        ("GridJobStatus", "undefined"),
        ("GridJobId", "undefined"),
        ("GridManagerOrigin", f'"{old.resource}"'),
        ("GridManagerMoves", "1"),
        ("GridResource", f'"{new.resource}"'),
    ]
    jobs = grid.submit(old, count=len(writes) + 4)
    *cut_off, forced, rerun, held, lost = jobs
    grid.seen(jobs, old)
    service.stop()

    def take_away(these):
        ids = [grid.pool.job(job)["GridJobId"].split()[-1] for job in these]
        old.run("condor_qedit", *ids, "LeaveJobInQueue", "false")
        old.run("condor_rm", *ids)

    for done, write in enumerate(writes):
        grid.pool.run("condor_qedit", *cut_off[done:], *write) if write else take_away(cut_off[done:])
    take_away([rerun, held, lost])
    grid.truly_lost.add(lost)
    grid.pool.run("condor_qedit", held, lost, "HoldReason", '"as prepared"')
    for job, intent in {
        forced: f'{{"kind":"move","to":"{new.resource}","force":true}}',
        rerun: '{"kind":"rerun"}',
        held: '{"kind":"rerun","hold":true}',
        lost: '{"kind":"lost","hold":true}',
    }.items():
        grid.pool.run("condor_qedit", job, "GridManagerIntent", json.dumps(intent))

    service.start()
    settle(new, [*cut_off, forced])
    service.wait_event("job_submitted", job=rerun, count=2)
    settle(old, [rerun])
    wait_for(lambda: not grid.pool.jobs("GridManagerIntent =!= undefined"), "the intents to be cleared")
    assert len(grid.pool.jobs(f'JobStatus == {HELD} && HoldReason == "as prepared" && GridJobId =?= undefined')) == 2
    assert len(grid.pool.jobs(f'GridManagerOrigin == "{old.resource}"')) == len(cut_off) + 1
    assert not service.events("orphan")


def test_a_job_that_names_no_site_is_refused_at_once(box, grid):
    new = box.pool("new")
    service = grid.start()
    (job,) = grid.submit(new, "hold = true")
    grid.pool.run("condor_qedit", job, "GridResource", '"condor nowhere"')
    service.wait_event("job_invalid", job=job)
    wait_for(lambda: service.cli("move", job, "--to", new.resource).returncode != 3, "the service to take over")
    assert "condor_qedit" in refused(service, "move", job, "--to", new.resource)
    assert "GridManagerIntent" not in grid.pool.job(job)
