"""`diagnose` against a CE, with no daemon."""

import json
from types import SimpleNamespace

import pytest

from gridmanager_sandbox import tokens
from gridmanager_sandbox.certificates import Authority
from tests.harness.seeding import grid_jobs
from tests.harness.services import PATIENT, prose, refused
from tests.harness.terminal import on_terminal, widest


@pytest.fixture(scope="module")
def world(module_box):
    box = module_box
    access, owner = box.pool("ap", stock=False), box.owners[0]
    folder = box.workdir(owner)
    token = box.token(folder / "token", owner)
    service = box.service(access, PATIENT)
    return SimpleNamespace(
        box=box, access=access, ce=box.ce("ce"), service=service, owner=owner, folder=folder, token=token
    )


def diagnose(world, credential, resource=None, options=()):
    """The stages that fail, and the details of all."""
    arguments = ["diagnose", resource or world.ce.resource, "--json", "--credential", str(credential)]
    done = world.service.cli(*arguments, *options)
    print(done.stdout, done.stderr)
    stages = json.loads(done.stdout)
    failed = [each["stage"] for each in stages if each["ok"] is False]
    assert done.returncode == bool(failed)
    assert credential.read_text().strip()[-40:] not in done.stdout
    return failed, {each["stage"]: each["detail"] for each in stages}


def test_a_good_token_and_a_good_proxy(world):
    failed, details = diagnose(world, world.token)
    assert failed == []
    assert f"issuer {tokens.ISSUER}, subject {world.owner}, audience {tokens.AUDIENCE}" in details["credential"]
    assert "issued by" in details["certificate"]
    assert f"as {world.owner}@" in details["write"]
    assert "no daemon" in details["verdict"]
    failed, details = diagnose(world, world.box.proxy(world.folder / "proxy", world.owner))
    assert (failed, details["write"].endswith("by SSL")) == ([], True)
    assert f"subject CN={world.owner}" in details["credential"]


def test_a_name_is_enough_where_a_job_uses_the_site(world):
    assert "give the whole GridResource" in refused(world.service, "diagnose", world.ce.name, status=2)
    grid_jobs(world.box, world.access, world.ce.resource, 1, f"scitokens_file = {world.token}")
    text = on_terminal(world.service, "diagnose", world.ce.name)
    assert widest(text) <= 80
    assert ("fails" in text, "by SCITOKENS" in " ".join(text.split())) == (False, True)


def test_a_wrong_audience_is_told_from_an_unmapped_subject(world, monkeypatch):
    failed, details = diagnose(world, world.box.token(world.folder / "unmapped", world.owner, subject="stranger"))
    assert failed == ["write"]
    assert "takes the token's audience, so the subject stranger" in details["write"]
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "AUDIENCE", "elsewhere:9619")
        misdirected = world.box.token(world.folder / "misdirected", world.owner)
    failed, details = diagnose(world, misdirected)
    assert failed == ["write"]
    assert f"wrong audience: the token is for elsewhere:9619, and the site takes {tokens.AUDIENCE}" in details["write"]


def test_a_credential_that_is_expired_or_not_the_owners(world):
    failed, details = diagnose(world, world.box.token(world.folder / "expired", world.owner, lifetime=-60))
    assert (failed, "expired at" in details["credential"]) == (["credential"], True)
    ticket = prose(
        world.service, "diagnose", world.ce.resource, "--credential", str(world.folder / "expired"), status=1
    )
    assert ticket.startswith(f"We can't use {world.ce.name}. The credential check fails: the token file expired at ")
    assert str(world.folder) not in ticket
    if (stranger := world.box.owners[-1]) != world.owner:
        failed, details = diagnose(world, world.token, options=["--owner", stranger])
        assert (failed, "Permission denied" in details["credential"]) == (["credential"], True)
        assert "subject" not in details["credential"]


def test_each_step_of_the_way_is_named(world):
    assert diagnose(world, world.token, f"condor ce 127.0.0.1:{world.box.port()}")[0] == ["connection"]
    assert diagnose(world, world.token, f"condor typo@localhost {world.ce.address}")[0] == ["collector"]
    assert diagnose(world, world.token, "condor ce a..b")[0] == ["name"]
    strange = world.box.folder / "strange-ca.pem"
    strange.write_bytes(Authority().certificate)
    strange.chmod(0o644)
    world.access.configure(f"AUTH_SSL_CLIENT_CAFILE = {strange}")
    failed, details = diagnose(world, world.token)
    assert (failed, "can't be verified" in details["certificate"]) == (["certificate"], True)
