"""Sites that demand a credential take the sandbox's good ones, and nothing else."""

import subprocess
import sys

import pytest

from gridmanager_sandbox import wait_for

CLIENT = """
import os, sys, htcondor2
from gridmanager_sandbox.as_user import become
owner, pool, name, kind, path = sys.argv[1:]
become(owner)
if kind == "token":
    htcondor2.param["SCITOKENS_FILE"] = path
if kind == "proxy":
    os.environ["X509_USER_PROXY"] = path
    htcondor2.param["AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR"] = "true"
location = htcondor2.Collector(pool).locate(htcondor2.DaemonType.Schedd, name)
schedd = htcondor2.Schedd(location)
schedd.query()
print("read")
print(htcondor2.ping(location["MyAddress"], "WRITE")["MyRemoteUserName"])
proxy = {"x509userproxy": path} if kind == "proxy" else {}
result = schedd.submit(htcondor2.Submit({"executable": "/bin/true", **proxy}), spool=True)
schedd.spool(result)
if proxy:
    schedd.refreshGSIProxy(result.cluster(), 0, path, 600)
"""


@pytest.fixture(scope="module")
def pools(module_box):
    return {
        "access": module_box.pool("access"),
        "token": module_box.pool("token", slots=1, tokens=True),
        "proxy": module_box.pool("proxy", slots=1, proxies=True),
        "either": module_box.pool("either", tokens=True, proxies=True),
    }


def use(box, pools, site, kind, **flaws):
    owner = box.owners[-1]
    path = box.workdir(owner) / "credential"
    if kind != "none":
        getattr(box, kind)(path, owner, **flaws)
    command = [sys.executable, "-c", CLIENT, owner, pools[site].address, pools[site].name, kind, path]
    return subprocess.run(command, env=pools["access"].env, cwd=path.parent, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("site", ["own", "either"])
@pytest.mark.parametrize("kind", ["token", "proxy"])
def test_a_good_credential_can_read_and_submit(module_box, pools, kind, site):
    done = use(module_box, pools, kind if site == "own" else site, kind)
    assert (done.returncode, done.stdout) == (0, f"read\n{module_box.owners[-1]}@localhost\n"), done.stderr


@pytest.mark.parametrize(
    ("site", "kind", "flaws"),
    [
        ("token", "token", {"lifetime": -60}),
        ("token", "token", {"subject": "stranger"}),
        ("token", "proxy", {}),
        ("proxy", "proxy", {"lifetime": -60}),
        ("proxy", "proxy", {"subject": "stranger"}),
        ("proxy", "token", {}),
        ("either", "none", {}),
    ],
)
def test_anything_else_cannot_even_read(module_box, pools, site, kind, flaws):
    done = use(module_box, pools, site, kind, **flaws)
    assert done.stdout == ""
    assert "AUTHENTICATE:1003" in done.stderr


def test_the_stock_gridmanager_gets_in_with_both(module_box, pools):
    owner = module_box.owners[0]
    folder = module_box.workdir(owner)
    credentials = {
        "token": f"scitokens_file = {module_box.token(folder / 'token', owner)}",
        "proxy": f"x509userproxy = {module_box.proxy(folder / 'proxy', owner)}",
    }
    for kind, line in credentials.items():
        description = f"universe = grid\ngrid_resource = {pools[kind].resource}\nexecutable = /bin/true\n{line}"
        pools["access"].submit(description, owner, folder)
    for kind in credentials:
        [job] = wait_for(lambda site=pools[kind]: site.jobs("SubmitterId =!= undefined"), f"the job with a {kind}")
        assert job["Owner"] == owner
