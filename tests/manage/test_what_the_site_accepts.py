"""The site decides which credential is good enough, and its own troubles never hold a job."""

import os
import subprocess
import sys

import pytest

from gridmanager_sandbox import CURRENT, STABLE, wait_for
from gridmanager_sandbox.certificates import Authority
from gridmanager_sandbox.host import daemon_user, write_secret
from tests.harness.desk import AccessPoint, Desk
from tests.harness.queues import EXECUTE, HELD, RUNNING, copy_id, wait_ad
from tests.harness.services import answer, mark

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")


@pytest.fixture(scope="module")
def ce(module_box):
    return module_box.ce("ce", slots=2)


@pytest.fixture(scope="module")
def ap(module_box):
    ap = AccessPoint(module_box, credentials={"hold_after": "1h"})
    ap.start()
    return ap


@pytest.fixture
def desk(ap):
    yield Desk(ap.box, ap.pool)
    assert not ap.service.events(("internal_error", "job_missing"))


def both(desk, token_lifetime=3600, subject=None):
    token = desk.box.token(desk.folder / "token", desk.owner, lifetime=token_lifetime)
    proxy = desk.box.proxy(desk.folder / "proxy", desk.owner, subject=subject)
    return token, proxy, f"scitokens_file = {token}\nx509userproxy = {proxy}"


def resource_of(service, credential):
    return next(row for row in service.status()["resources"] if row["credential"] == str(credential))


def test_an_expired_token_beside_a_good_proxy(ap, ce, desk):
    token, _, lines = both(desk, token_lifetime=-60)
    desk.open_gate()
    desk.assert_done(desk.submit(ce, lines))
    [warning] = ap.service.events("credential_unusable", credential=str(token))
    assert f"the token file {token} expired at" in warning["reason"]
    assert not ap.service.events("resource_denied", credential=str(token))


def test_a_proxy_that_expires_beside_a_good_token(ap, ce, desk):
    token, proxy, lines = both(desk)
    [running] = desk.submit(ce, lines)
    [later] = desk.submit(ce, f"{lines}\nhold = true")
    desk.wait_logged([running], EXECUTE)
    desk.box.proxy(proxy, desk.owner, lifetime=-60)
    assert str(proxy) in ap.service.wait_event("credential_unusable", credential=str(token))["reason"]
    assert resource_of(ap.service, token)["state"] == "up"
    desk.run("condor_release", later)
    desk.open_gate()
    desk.assert_done([running, later])


def test_jobs_are_followed_without_their_token_where_anyone_may_read(ap, ce, desk):
    far = ap.box.relay(ce)  # A site of its own, which has no other credential to be polled with.
    token = ap.box.token(desk.folder / "token", desk.owner)
    [job] = desk.submit(far, f"scitokens_file = {token}\nrequirements = MY.Go =?= true")
    wait_ad(ap.pool, job, GridJobStatus="IDLE")
    token.unlink()
    assert "No such file" in ap.service.wait_event("resource_denied", credential=str(token))["reason"]
    [routed] = wait_for(lambda: ce.batch.jobs("JobStatus == 1 && Requirements =!= true"), "the job to be routed")
    ce.batch.run("condor_qedit", str(routed["ClusterId"]), "Go", "true")
    wait_ad(ap.pool, job, JobStatus=RUNNING)
    assert "Renew the credential" in answer(ap.service, "why", job)[0]["advice"]
    ap.box.token(token, desk.owner)
    desk.open_gate()
    desk.assert_done([job])


@needs_root
def test_a_credential_that_maps_to_another_account_loses_no_job(ap, ce, desk):
    token, _, lines = both(desk, subject=ap.box.owners[1])
    [job] = desk.submit(ce, lines)
    desk.wait_logged([job], EXECUTE)
    ap.box.token(token, desk.owner, lifetime=-60)
    ap.service.wait_event("credential_unusable", credential=str(token))
    desk.open_gate()
    assert "another account" in ap.service.wait_event("action_failed", job=job)["reason"]
    assert ce.job(copy_id(ap.pool, job))["Owner"] == desk.owner
    ap.box.token(token, desk.owner)
    desk.run("condor_release", job, check=False)
    desk.assert_done([job])


@pytest.mark.parametrize("spelling", ["{sinful} {pool}", "{name} {pool} # a remark", "localhost:{port} {pool}"])
def test_every_spelling_of_a_resource(ap, desk, spelling):
    site = next((each for each in ap.box.pools if each.name.startswith("plain")), None) or ap.box.pool("plain", slots=1)
    port = site.sinful().partition(":")[2].partition("?")[0]
    words = spelling.format(sinful=site.sinful(), pool=site.address, name=site.name, port=port)
    desk.open_gate()
    desk.assert_done(desk.submit(site, f"grid_resource = condor {words}"))


def test_an_owners_idtoken_serves_a_job_that_names_no_credential(ap, ce, desk):
    identity = ("-identity", f"{desk.owner}@localhost")
    minted = ce.run("condor_token_create", *identity, "-lifetime", "3600")
    # Test accounts have no home for ~/.condor/tokens.d.
    write_secret((folder := ap.box.workdir(desk.owner)) / "ce", minted.encode(), desk.owner)
    lines = f"SEC_TOKEN_DIRECTORY = {folder}\nSEC_CLIENT_AUTHENTICATION_METHODS = FS,IDTOKENS,SCITOKENS,SSL"
    ap.pool.configure(lines)
    ap.service.reload()
    desk.open_gate()
    [job] = desk.submit(ce)
    desk.assert_done([job])
    assert not ap.service.events("action_failed", job=job)
    ap.pool.unconfigure(lines)
    ap.service.reload()


def test_why_says_who_held_a_job_and_where_one_failed(ap, ce, desk):
    lines = f"scitokens_file = {ap.box.token(desk.folder / 'token', desk.owner)}\nerror = why.err"
    [job] = desk.submit(ce, lines)
    desk.wait_logged([job], EXECUTE)
    ce.batch.run("condor_hold", "-all", "-reason", "the disk is being replaced")
    wait_ad(ap.pool, job, JobStatus=HELD)
    advice = answer(ap.service, "why", job)[0]["advice"]
    assert "The site held it" in advice and "the disk is being replaced" in advice and "condor_release" not in advice
    desk.run("condor_rm", job)

    desk.open_gate()
    [gone], [kept] = (desk.submit(ce, f"{lines}\nleave_in_queue = {keep}", codes="3") for keep in (False, True))
    desk.assert_done([gone])
    wait_ad(ap.pool, kept, Managed="ScheddDone")
    for each in (gone, kept):
        advice = answer(ap.service, "why", each)[0]["advice"]
        assert ce.name in advice and str(desk.folder / "why.err") in advice


@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_a_bad_certificate_is_the_sites_trouble(box, suite):
    host_file, authority = box.folder / "host.pem", box.security.authority
    write_secret(host_file, Authority().host(), daemon_user())
    own = {"AUTH_SSL_SERVER_CERTFILE": host_file, "AUTH_SSL_SERVER_KEYFILE": host_file}
    ce = box.ce("ce", extra={f"SCHEDD.{name}": path for name, path in own.items()}, suite=suite)
    ap = AccessPoint(box, box.pool("ap", suite=suite), credentials={"hold_after": "1s"})
    service = ap.start()
    [job] = ap.submit(ce, f"scitokens_file = {box.token(ap.folder / 'token', ap.owner)}")

    down = service.wait_event("resource_down")
    assert down["cause"] == "untrusted"
    assert "issuer CN=Authority,O=Sandbox, valid 20" in down["reason"] and len(down["reason"]) < 250
    assert "certificate" in answer(service, "why", job)[0]["advice"]
    for certificate, words in (
        (authority.host(lifetime=-60), "has expired"),
        (authority.host("other"), "another host"),
    ):
        write_secret(host_file, certificate, daemon_user())
        wait_for(lambda words=words: words in service.status()["resources"][0]["reason"], words)
    write_secret(host_file, authority.host(), daemon_user())
    wait_ad(ap.pool, job, GridJobStatus="IDLE")
    assert not service.events(("job_held", "resource_denied"))
    assert len(service.events("resource_down")) == 1


@needs_root
def test_a_collector_that_refuses_us_is_not_taken_for_a_dead_one(ap, desk):
    site, seen = ap.box.pool("strict"), mark(ap.service)
    strict = f"COLLECTOR.SEC_READ_AUTHENTICATION = REQUIRED\nCOLLECTOR.DENY_READ = {desk.owner}@*"
    site.configure(strict)
    [job] = desk.submit(site)
    assert "at its collector, not authorized" in ap.service.wait_event("resource_denied", after=seen)["reason"]
    site.unconfigure(strict)
    wait_ad(ap.pool, job, GridJobStatus="IDLE")
    assert not ap.service.events("resource_down", after=seen, schedd=site.name)


def test_refused_grid_ads_draw_one_warning(ap, desk):
    seen, deny = mark(ap.service), "COLLECTOR.DENY_DAEMON = *"
    ap.pool.configure(deny)
    desk.submit(ap.pool, "hold = true")
    assert "not authorized" in ap.service.wait_event("chore_failed", after=seen, step="publish the Grid ads")["reason"]
    ap.service.wait_event("poll", after=mark(ap.service), count=4, schedd=ap.pool.name)
    ap.pool.unconfigure(deny)
    assert len(ap.service.events("chore_failed")) == 1


AS_AN_ORDINARY_ACCOUNT = """
import sys
from gridmanager.core.credentials import Identity
from gridmanager.core.failures import CallError
from gridmanager.bindings.queue import Queue
from gridmanager_sandbox.as_user import become

account, address, owner, token = sys.argv[1:]
become(account)
try:
    Queue(address, Identity(owner, token or None)).answers()
except CallError as error:
    sys.exit(error.failure.cause)
"""


@needs_root
def test_a_service_that_is_not_root_lends_its_tokens_to_nobody(box):
    site, (account, other) = box.pool("site", tokens=True), box.owners[:2]
    token = str(box.token(box.workdir(account) / "token", account))

    def refusal(owner, named):
        command = [sys.executable, "-c", AS_AN_ORDINARY_ACCOUNT, account, site.sinful(), owner, named]
        env = {**site.env, "_CONDOR_SCITOKENS_FILE": token}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stderr.strip()

    assert [refusal(account, token), refusal(other, token), refusal(other, "")] == ["", "denied", "denied"]
