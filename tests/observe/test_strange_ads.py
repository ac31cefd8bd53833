"""One strange ad, on either side, costs no other job anything."""

import os

from gridmanager_sandbox import OLD_PEERS, STABLE
from tests.harness.queues import drop
from tests.harness.seeding import local_jobs, seed
from tests.harness.services import alarms, polls, states, watch

NOT_UTF8 = os.fsdecode(b'"caf\xe9 \x1b[31m"')


def test_strange_ads_break_nothing(box):
    # A current schedd would give a status to the job that has none.
    access, site = box.pool("access", stock=False, extra=OLD_PEERS), box.pool("site", suite=STABLE)
    no_status, bad_text, odd_types, plain = seed(box, access, site, 4)
    short, bad_id, number, bad_bytes = local_jobs(box, access, site.resource, 4)
    access.run("condor_qedit", short, "GridResource", '"condor only-a-schedd"')
    access.run("condor_qedit", bad_id, "GridJobId", f'"{site.resource} one.two"')
    access.run("condor_qedit", number, "GridJobId", "17")
    access.run("condor_qedit", bad_bytes, "GridJobId", NOT_UTF8)
    site.run("condor_hold", bad_text.remote_id)
    site.run("condor_qedit", bad_text.remote_id, "HoldReason", NOT_UTF8)
    odd = {
        "EnteredCurrentStatus": 'real("NaN")',
        "StageInFinish": "absTime(999999999999999)",
        "JobFinishedHookDone": "[a = {1, 2}]",
        "HoldReasonCode": "1 / 0",
        "JobLeaseDuration": "1e300",
    }
    for schedd, job in ((site, odd_types.remote_id), (access, odd_types.id)):
        schedd.run("condor_qedit", job, *(word for pair in odd.items() for word in pair))
    site.kill()  # A schedd takes this from nobody, but it does read it back.
    with (site.folder / "spool" / "job_queue.log").open("a") as log:
        log.write(f"105 \n103 {no_status.remote_id} JobStatus undefined\n106 \n")
    site.revive()

    service = watch(box, access).start()
    polls(service, site)

    invalid = (short, bad_id, number, bad_bytes)
    assert states(service.jobs()) == {
        no_status.id: ("found", None),
        bad_text.id: ("found", "HELD"),
        odd_types.id: ("found", "IDLE"),
        plain.id: ("found", "IDLE"),
        **dict.fromkeys(invalid, ("invalid", None)),
    }
    assert "GridResource" in service.job(short)["reason"]
    assert "GridJobId" in service.job(bad_id)["reason"]
    assert "caf" in service.job(bad_text.id)["reason"]
    drop(site, plain.remote_id)
    service.wait_event("job_missing")
    assert sorted(alarms(service)) == [*(("job_invalid", job) for job in invalid), ("job_missing", plain.id)]
    assert b"\x1b" not in service.log.read_bytes()
