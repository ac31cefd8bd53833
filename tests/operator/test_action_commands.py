"""What the commands that change things do when the host or the site isn't as they assumed."""

import resource

from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, AccessPoint
from tests.harness.queues import RUNNING, copy_id, wait_ad
from tests.harness.services import answer, refused


def test_condor_config_refuses_a_schedd_that_the_host_lacks(box):
    host = box.factory("ap")
    service = box.service(host)

    def lines(name):
        service.configure({"local": {"schedd": name}})
        return service.cli("condor-config")

    default = lines(host.name).stdout
    assert "$(SUBSYSTEM)" in default
    for wrong in ("typo@localhost", "ap2@elsewhere.example.org"):
        done = lines(wrong)
        assert (done.returncode, done.stdout) == (2, "")
        assert f"no schedd named {wrong}" in done.stderr
        assert "ap2@localhost, ap@localhost" in done.stderr
    host.kill()
    host.kill("collector")
    assert lines(host.name).stdout == default


def test_a_job_that_starts_just_before_its_move_stays(box):
    point, old, new = AccessPoint(box), box.pool("old", slots=1), box.pool("new")
    point.close_gate()
    [job] = point.submit(old, NEVER)
    service = point.start(poll={"interval": "1h"})
    wait_for(lambda: service.cli("poll") and point.pool.job(job).get("GridJobStatus") == "IDLE", "the copy to wait")
    old.run("condor_qedit", copy := copy_id(point.pool, job), "Requirements", "true")
    wait_ad(old, copy, JobStatus=RUNNING)

    said = refused(service, "move", job, "--to", new.resource)
    assert said == f"gridmanager: {job} not moved: it started or ended at its site before it could be withdrawn"
    assert new.jobs() == []


def test_a_drain_outlives_the_history_and_a_full_disk_is_reported(box):
    point, site = AccessPoint(box, box.pool("ap", stock=False)), box.pool("site")
    service, resumed = point.start(log={"file": None}), "condor other 127.0.0.1:1"
    wait_for(lambda: service.cli("jobs").returncode == 0, "the queue to be read")
    answer(service, "drain", resumed)
    limits = resource.prlimit(service.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    assert "can't be saved and won't survive a restart" in refused(service, "drain", site.resource)
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, limits)
    wait_for(lambda: service.cli("resume", resumed).returncode == 0, "the disk to be used again")
    service.kill()
    for file in service.state_dir.glob("history.db*"):
        file.write_bytes(b"not a database" * 500)

    [job] = point.submit(site)
    service.start()
    assert [row["resource"] for row in answer(service, "downtimes")] == [site.resource]
    wait_for(lambda: "drained" in service.cli("why", job).stdout, "the job to wait for the drain")
    assert site.jobs() == []
