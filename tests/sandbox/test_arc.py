"""The ARC CE works with the stock gridmanager, and takes the sandbox's good credentials and nothing else."""

import ssl
import urllib.request

import psutil
import pytest

from gridmanager_sandbox import wait_for
from tests.harness.queues import COMPLETED, wait_ad

JOB = """
universe = grid
executable = job.sh
output = out.$(Cluster)
arc_rte = ENV/SANDBOX
batch_queue = long
leave_in_queue = true
"""


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.arc("arc", slots=2)


def test_the_stock_gridmanager_runs_a_job_with_a_token_and_with_a_proxy(module_box, site):
    access, owner = module_box.pool("access"), module_box.owners[0]
    folder, link = module_box.workdir(owner), module_box.arc_link(site, round_trip=0.01)
    (folder / "job.sh").write_text("#!/bin/sh\necho $(id -un) $SANDBOX_RTE\nuntil [ -e go ]; do sleep 0.2; done\n")
    credentials = (
        f"scitokens_file = {module_box.token(folder / 'token', owner)}",
        f"x509userproxy = {module_box.proxy(folder / 'proxy', owner)}",
    )
    jobs = [access.submit(f"{JOB}grid_resource = {link.resource}\n{line}", owner, folder)[0] for line in credentials]
    wait_for(lambda: list(site.jobs().values()) == ["INLRMS"] * 2, "both jobs to run")
    assert all("long" in site.description(copy) for copy in site.jobs())
    [delegated] = [pem for pem in site.delegations().values() if "CERTIFICATE" in pem]
    assert delegated.count("BEGIN CERTIFICATE") == 3
    for copy in site.jobs():
        (site.session(copy) / "go").touch()
    for job in jobs:
        wait_ad(access, job, JobStatus=COMPLETED, ExitCode=0)
    assert [path.read_text() for path in folder.glob("out.*")] == [f"{owner} yes\n"] * 2
    wait_for(lambda: not site.jobs(), "the jobs to be cleaned")
    assert link.connections > 2


def admits(box, site, kind, **flaws):
    owner = box.owners[0]
    path = getattr(box, kind)(box.workdir(owner) / kind, owner, **flaws)
    tls = ssl.create_default_context(capath=site.ca_dir)
    request = urllib.request.Request(f"{site.url}/rest/1.0/jobs")
    if kind == "proxy":
        tls.load_cert_chain(path)
    else:
        request.add_header("Authorization", f"Bearer {path.read_text().strip()}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    try:
        direct.open(request, timeout=60).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("kind", ["token", "proxy"])
def test_only_a_good_credential_gets_in_after_a_wipe_too(module_box, site, kind):
    site.wipe()
    assert not site.processes and not admits(module_box, site, kind)
    site.revive()
    assert admits(module_box, site, kind)
    assert not admits(module_box, site, kind, lifetime=-60)
    assert not admits(module_box, site, kind, subject="stranger")


def test_it_listens_on_loopback_only(site):
    pids = {process.pid for process in site.processes}
    sockets = [each for each in psutil.net_connections() if each.pid in pids]
    assert {tuple(each.laddr) for each in sockets if each.status == "LISTEN"} == {("127.0.0.1", site.port)}
