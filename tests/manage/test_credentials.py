"""Jobs reach their site under their own token or proxy."""

import os

import pytest
from cryptography import x509

from gridmanager_sandbox import wait_for
from tests.harness.desk import Desk
from tests.harness.queues import PATIENCE, copy_id, id_of, wait_ad, wait_empty
from tests.harness.services import manager


@pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")
def test_two_owners_with_different_tokens_share_a_site(box):
    pool, site = box.pool("ap"), box.pool("site", slots=2, tokens=True)
    service = manager(box, pool).start()
    first, second, third = box.owners
    jobs = {}
    for owner, subject in ((first, first), (second, third)):
        desk = Desk(box, pool, owner)
        token = box.token(desk.folder / ("token" if owner == first else "cl\udce9"), owner, subject)
        [job] = desk.submit(site, f"include : {desk.write('lines', f'scitokens_file = {token}')}")
        jobs[job] = desk, subject
    for job, (desk, subject) in jobs.items():
        assert site.job(copy_id(pool, job))["Owner"] == subject
        desk.open_gate()
    wait_empty(pool, site)
    for job, (desk, _) in jobs.items():
        assert desk.output(job) == f"done {job}\n"
        assert (desk.folder / f"{job}.out").owner() == desk.owner
    assert not service.events(("resource_denied", "action_failed", "job_missing"))


def test_a_renewed_proxy_is_sent_once(box):
    pool, site = box.pool("ap"), box.pool("site", proxies=True)
    service = manager(box, pool).start()
    desk = Desk(box, pool)
    proxy = box.proxy(desk.write("d\udce9j\udce0/proxy", "", 0o600), desk.owner, lifetime=1800)
    jobs = desk.submit(site, f"include : {desk.write('lines', f'x509userproxy = {proxy}')}", 2)
    before = wait_ad(pool, jobs[1], GridJobStatus="IDLE")["DelegatedProxyExpiration"]

    def at_the_site():
        proxies = [x509.load_pem_x509_certificate(path.read_bytes()) for path in (site.folder / "spool").rglob("proxy")]
        return [each.not_valid_after_utc.timestamp() for each in proxies]

    assert at_the_site() == [before] * 2
    box.proxy(proxy, desk.owner, lifetime=7200)
    service.wait_event("proxy_refreshed", count=2, timeout=PATIENCE)
    assert [expiry > before + 3600 for expiry in at_the_site()] == [True, True]
    service.stop()
    service.start()
    service.wait_event("poll", after=len(service.events()), count=4)
    assert sorted(event["job"] for event in service.events("proxy_refreshed")) == jobs
    wait_for(lambda: all(ad["DelegatedProxyExpiration"] > before + 3600 for ad in pool.jobs()), "the new expiry")
    assert [id_of(ad) for ad in site.jobs("JobStatus == 1")] == [copy_id(pool, job) for job in jobs]
