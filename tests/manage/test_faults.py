"""What can mend itself means waiting. What needs a person holds that job alone, and says what to do."""

from gridmanager_sandbox import wait_for
from tests.harness.desk import AccessPoint
from tests.harness.queues import COMPLETED, DOWN, PATIENCE, RUNNING, UP, copies, wait_count
from tests.harness.tripwire import Tripwire


def test_output_that_cannot_be_written_waits_at_the_site(box):
    point, site = AccessPoint(box), box.pool("site", slots=3)
    folder = box.workdir(point.owner)
    (blocked,) = point.submit(site, f"error = {folder}/errors")
    others = point.submit(site, count=2)
    (folder / "errors").unlink(missing_ok=True)
    folder.chmod(0o555)
    point.service.start()

    reason = point.wait_held(blocked)
    assert reason.startswith(f"Error receiving files from schedd {site.name}: ")
    assert f"{folder} is not writable" in reason
    assert "release the job" in reason
    point.assert_done(others)
    assert copies(site, f"JobStatus == {COMPLETED}") == [blocked]

    folder.chmod(0o755)
    point.run("condor_release", blocked)
    point.assert_done([blocked])
    assert (folder / "errors").exists()
    assert point.holds() == {blocked: 1}
    point.assert_clean(site)


def test_a_token_that_is_caught_mid_rewrite_holds_nothing_but_one_refused_for_long_does(box):
    point, site = AccessPoint(box), box.pool("site", slots=3, tokens=True)
    tripwire = Tripwire(point, "after")
    token = box.token(point.folder / "token", point.owner)
    jobs = point.submit(site, f"scitokens_file = {token}", 3)
    point.service.start()
    caught = []

    def rewrite_between_calls():
        for pause in tripwire.paused():
            if pause.point.endswith((" submit", " spool", " retrieve", "GridJobId set")):
                caught.append(pause.point)
                seen = len(point.service.events())
                token.write_text("")
                pause.resume()
                point.service.wait_event("resource_denied", after=seen)
                seen = len(point.service.events())
                box.token(token, point.owner)
                point.service.wait_event("resource_up", after=seen)
            else:
                pause.resume()
        return not point.pool.jobs()

    wait_for(rewrite_between_calls, "the queue to empty", PATIENCE)
    assert len(caught) == 4
    point.assert_done(jobs)
    point.assert_clean(site)
    assert not point.holds()

    point.service.reload({"credentials": {"hold_after": "6s"}})
    stranger = box.token(point.folder / "stranger", point.owner, subject="stranger")
    (refused,) = point.submit(site, f"scitokens_file = {stranger}")
    (welcome,) = point.submit(site, f"scitokens_file = {token}")
    wait_for(lambda: tripwire.resume_all() or point.holds(), "a hold")
    reason = point.wait_held(refused)
    assert reason.startswith(f"Error connecting to schedd {site.name}")
    assert "Renew the credential" in reason

    # Renewed and released in one breath, before the service can have seen the new token.
    box.token(stranger, point.owner)
    point.run("condor_release", refused)
    wait_for(lambda: tripwire.resume_all() or not point.pool.jobs(), "the jobs to end")
    point.assert_done([refused, welcome])
    assert point.holds() == {refused: 1}


def test_a_slow_transfer_outlasts_the_poll_timeout_and_delays_nothing(box):
    point = AccessPoint(box, poll={"interval": "500ms", "timeout": "5s"})
    site = box.pool("site", slots=2)
    relay, service = box.relay(site), point.service
    relay.trickle(20_000, after=100_000)
    (point.folder / "large").write_text("#!/bin/sh\nhead -c 30000000 /dev/zero\n")
    (slow,) = point.submit(relay, "executable = large")
    service.start()

    output = point.folder / f"{slow}.out"
    wait_for(lambda: relay.reply_bytes > 150_000 and list(point.folder.glob(".gridmanager-*")), "the fetch", PATIENCE)
    seen = len(service.events())
    point.assert_done(point.submit(relay))
    service.wait_event("poll", after=seen, count=14)  # Half a second apart, and so longer than the time-out.
    assert not output.exists()

    relay.pass_through()
    service.wait_event("job_completed", job=slow)
    assert output.stat().st_size == 30_000_000
    assert site.commands("TRANSFER_DATA_WITH_PERMS") == 2
    assert not service.events(("action_failed", "job_held"))


def test_both_schedds_die_while_jobs_run_and_wait(box):
    point, site = AccessPoint(box), box.pool("site", slots=2)
    service, jobs = point.service, point.submit(site, count=4)
    point.close_gate()
    service.start()
    wait_count(point.pool, f"JobStatus == {RUNNING}", 2)

    site.kill()
    service.wait_event("resource_down")
    jobs += point.submit(site, count=2)
    point.pool.kill()
    service.wait_event("local_down")
    site.revive()
    point.open_gate()
    service.wait_event("resource_up")
    point.pool.revive()

    point.assert_done(jobs)
    point.assert_clean(site)
    assert not service.events(("job_held", "job_missing"))
    for job in jobs:
        outages = [event for event in point.events(job) if event in (DOWN, UP)]
        assert outages == [DOWN, UP] * outages.count(DOWN), job
