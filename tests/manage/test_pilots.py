"""Pilots go from a factory's second schedd, with its shipped timers, to a CE across an ocean."""

import pytest
from cryptography import x509

from gridmanager_sandbox import CURRENT, OLD_PEERS, STABLE, wait_for
from tests.harness.desk import NEVER, AccessPoint
from tests.harness.queues import (
    EXECUTE,
    GRID_SUBMIT,
    HELD,
    HOLD,
    INFORMATION,
    PATIENCE,
    SUBMIT,
    TERMINATE,
    WHOLE_LIFE,
    copies_ever,
    wait_ad,
)
from tests.harness.services import alarms

# Says what it was given, and how many certificates its proxy holds. Each delegation adds one to the first two.
PILOT = """#!/bin/sh
echo "$2|$PILOT_NOTE|$(cat "${X509_USER_PROXY:-/dev/null}" | grep -c 'BEGIN CERT')"
exit "$1"
"""
COMMON = 'executable = pilot\narguments = "0 \'first entry\'"\ntransfer_output_files = ""\n'
FACTORY = """
copy_to_spool = true
environment = "PILOT_NOTE='number $(Process)'"
scitokens_file = token
+Owner = undefined
+maxWallTime = 600
+GlideinEntryName = "First"
job_ad_information_attrs = GlideinEntryName
periodic_remove = JobStatus == 1 && time() - QDate > 7200
"""
WORKER = """
x509userproxy = proxy
+remote_JobUniverse = 5
+remote_queue = "long"
+remote_PeriodicRemove = JobStatus == 5 && time() - EnteredCurrentStatus > 7200
leave_in_queue = JobStatus == 4
"""
FAILING = """
scitokens_file = token
x509userproxy = proxy
arguments = 9 failing
on_exit_hold = ExitCode =!= 0
on_exit_hold_subcode = 55
"""


@pytest.mark.parametrize(
    ("here", "there", "extra"),
    [
        pytest.param(CURRENT, CURRENT, {}, id="current"),
        pytest.param(STABLE, CURRENT, {"DELEGATE_JOB_GSI_CREDENTIALS": "true"}, id="old access point"),
        pytest.param(CURRENT, STABLE, OLD_PEERS, id="old site"),
    ],
)
def test_pilots_run_with_tokens_and_proxies(box, here, there, extra):
    ce = box.ce("ce", slots=4, suite=there)
    far = box.relay(ce, round_trip=0.15)
    point = AccessPoint(box, box.factory("factory", extra, here, quick=False).schedds[1])
    point.write("pilot", PILOT, 0o755)
    box.token(point.folder / "token", point.owner)
    box.proxy(point.folder / "proxy", point.owner)
    service = point.start()

    pilots = point.submit(far, COMMON + FACTORY, 2)
    [worker], [failing] = point.submit(far, COMMON + WORKER), point.submit(far, COMMON + FAILING)
    point.wait_logged([*pilots, worker], TERMINATE)
    point.wait_logged([failing], HOLD)

    assert [point.output(job) for job in pilots] == ["first entry|number 0|0\n", "first entry|number 1|0\n"]
    assert (int(point.output(worker).split("|")[2]) > 2) == (extra is not OLD_PEERS)
    for job in (*pilots, worker):
        assert [event for event in point.events(job) if event != INFORMATION] == WHOLE_LIFE
    wait_ad(point.pool, failing, JobStatus=HELD, HoldReasonCode=3, HoldReasonSubCode=55)
    assert point.events(failing) == [SUBMIT, GRID_SUBMIT, EXECUTE, HOLD]
    point.assert_clean(ce)
    assert copies_ever(ce) == sorted([*pilots, worker, failing])
    assert len(ce.batch.jobs() + ce.batch.history()) >= 4
    assert alarms(service) == [] and not service.events("action_failed")


def test_a_delegated_proxy_that_is_shorter_lived_than_its_file_is_sent_again_in_time(box):
    ce = box.ce("ce", quick=False)
    far = box.relay(ce, round_trip=0.15)
    point = AccessPoint(box, box.factory("factory", quick=False), poll={"interval": "5s"}, local={"interval": "2s"})
    proxy = box.proxy(point.folder / "proxy", point.owner)
    point.pool.configure("DELEGATE_JOB_GSI_CREDENTIALS_LIFETIME = 300\nDELEGATE_JOB_GSI_CREDENTIALS_REFRESH = 0.95")
    [job] = point.submit(far, f"{NEVER}x509userproxy = {proxy}")
    service = point.start()

    def expiry():
        [path] = (ce.folder / "spool").rglob("proxy")
        return x509.load_pem_x509_certificate(path.read_bytes()).not_valid_after_utc.timestamp()

    submitted = wait_ad(point.pool, job, GridJobStatus="IDLE")
    first = expiry()
    assert first < submitted["QDate"] + 600
    service.wait_event("proxy_refreshed", job=job, timeout=PATIENCE)
    assert first + 30 < expiry() < first + 300
    wait_for(lambda: point.pool.job(job)["DelegatedProxyExpiration"] > first + 30, "the new expiry to be recorded")
    assert len(service.events("proxy_refreshed")) == 1 and alarms(service) == []
