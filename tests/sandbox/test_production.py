"""The CE and the factory are built as their real counterparts are, on either version."""

import re

import pytest

from gridmanager_sandbox import CURRENT, STABLE, SandboxError, wait_for

BOTH = pytest.mark.parametrize("suite", [CURRENT, STABLE])


def port(sinful):
    return re.split("[:?]", sinful)[1]


@BOTH
def test_a_ce_routes_jobs_lets_anyone_read_and_removes_a_job_that_starts_again(box, suite):
    ce, outside, owner = box.ce("ce", slots=1, suite=suite), box.pool("outside", suite=suite), box.owners[0]
    folder, far = box.workdir(owner), box.relay(ce, round_trip=0.01)
    assert port(ce.sinful()) == port(ce.sinful("collector"))

    [job] = ce.submit("executable = /usr/bin/id\narguments = -un\noutput = out\nleave_in_queue = true", owner, folder)
    wait_for(lambda: ce.job(job)["JobStatus"] == 4, "the job to end")
    assert (folder / "out").read_text() == f"{owner}\n"
    assert wait_for(ce.batch.history, "the routed job to leave")[0]["RoutedFromJobId"] == job

    there = ("-pool", far.address, "-name", far.name)
    assert outside.run("condor_q", *there, "-allusers", "-af", "Owner", user=owner) == f"{owner}\n"
    with pytest.raises(SandboxError, match="condor_qedit failed"):
        outside.run("condor_qedit", *there, job, "Changed", "true", user=owner)

    ce.submit("executable = /bin/true\nrequirements = false\n+NumJobStarts = 1", owner, folder)
    assert "second time" in wait_for(ce.history, "the removal")[0]["RemoveReason"]


@BOTH
def test_a_factory_has_two_queues_behind_one_port_and_one_configuration(box, suite):
    first, second = box.factory("factory", suite=suite, quick=False).schedds
    owner = box.owners[0]
    assert port(first.sinful()) == port(second.sinful()) and first.config == second.config
    assert second.run("condor_config_val", "PERIODIC_EXPR_INTERVAL") == "60\n"
    for schedd, count in ((first, 1), (second, 2)):
        assert schedd.submit(f"executable = /bin/true\nqueue {count}", owner, box.workdir(owner))[0] == "1.0"
    second.kill()
    second.revive()
    assert (len(first.jobs()), len(second.jobs())) == (1, 2)
    second.run("condor_rm", "1.1", user=owner)
    assert len(wait_for(second.history, "the job to leave")) == 1 and not first.history()
