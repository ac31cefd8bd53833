"""One host's life with the .deb. The tests are its stages, and run in order."""

import json
import re
import subprocess
import sys

import pytest
from container import CHECKOUT, booted, documented

from gridmanager import __version__
from gridmanager.cli.main import gridmanager

PAGE = "docs/operating.md"
WRAPPER = "/opt/gridmanager/bin/gridmanager-stock"
SCHEDD = """
{0} = $(SCHEDD)
{0}_ARGS = -local-name {0}
DAEMON_LIST = $(DAEMON_LIST) {0}
{0}.SCHEDD_NAME = {1}
{0}.SPOOL = /var/spool/condor/{1}
{0}.JOB_QUEUE_LOG = /var/spool/condor/{1}/job_queue.log
{0}.HISTORY = /var/spool/condor/{1}/history
{0}.SCHEDD_LOG = $(LOG)/SchedLog.{1}
{0}.SCHEDD_ADDRESS_FILE = /var/spool/condor/{1}/.schedd_address
{0}.SCHEDD_DAEMON_AD_FILE = /var/spool/condor/{1}/.schedd_classad
"""
ADDED = f"""
{SCHEDD.format("SITE", "site")}
{SCHEDD.format("JOBS2", "jobs2")}
DC_DAEMON_LIST = + SITE JOBS2
# HTCondor's own default. minicondor's 5 s would hide a job that waits for a manager.
SCHEDD_INTERVAL = 300
SITE.SCHEDD_INTERVAL = 5
# The stock gridmanager would take a minute to see each change.
CONDOR_JOB_POLL_INTERVAL = 2
GRIDMANAGER_CONTACT_SCHEDD_DELAY = 1
C_GAHP_CONTACT_SCHEDD_DELAY = 1
"""
PAYLOAD = """#!/bin/sh
echo ran >> /tmp/$1.runs
until [ -e /tmp/$1.go ]; do sleep 1; done
echo "$1 is done"
"""
FILES = {
    "/etc/hostname": "ap.example.org\n",
    "/etc/hosts": "127.0.0.1 ap.example.org ap localhost\n",
    "/etc/condor/config.d/50-schedds.conf": ADDED,
    "/etc/tmpfiles.d/s.conf": "".join(f"d /var/spool/condor/{each} 755 condor\n" for each in ("site", "jobs2")),
    "/usr/local/bin/payload": PAYLOAD,
}
HTCONDOR = "find /etc/condor -type f | sort | xargs sha256sum; pgrep -P 1 -x condor_master"
EVIDENCE = """set +e; journalctl --no-pager --lines 30 --unit 'gridmanager*'; condor_q -global -allusers -nobatch
tail -n 20 /home/alice/*.log /var/log/condor/{GridmanagerLog.alice,SchedLog,SchedLog.site}"""
ALL_UP = "condor_q && [ $(condor_status -schedd -af Name | wc -l) = 3 ]"


@pytest.fixture(scope="module")
def host(tmp_path_factory, deb):
    with booted(tmp_path_factory.mktemp("debian"), FILES) as host:
        host.run("useradd --create-home alice; chmod 755 /usr/local/bin/payload")
        host.wait(ALL_UP)
        host.copy(deb)
        yield host
        print(host.run(EVIDENCE, check=False).stdout)


def queue(host, *lines, schedd="ap.example.org"):
    description = "\n".join(["universe = grid", *lines, "queue"])
    host.run(f"echo '{description}' | condor_submit -name {schedd}", "alice")


def submit(host, name, *lines, **where):
    """A job that runs at the site until `finish`."""
    site = ["grid_resource = condor site@ap.example.org 127.0.0.1", "remote_universe = local"]
    job = ["executable = /usr/local/bin/payload", f"arguments = {name}", f"output = {name}.out", f"log = {name}.log"]
    queue(host, *site, *job, *lines, f'+Part = "{name}"', **where)
    host.wait(f"grep -q 'Job executing' {name}.log", "alice")


def finish(host, name):
    host.run(f"touch /tmp/{name}.go")
    host.wait(f"grep -q 'Normal termination (return value 0)' {name}.log", "alice")
    assert host.out(f"cat {name}.out", "alice") == f"{name} is done"
    assert host.out(f"cat /tmp/{name}.runs") == "ran"


def obey_check(host, options=""):
    if kill := re.search(r"`(kill [^`]+)`", host.run(f"gridmanager check {options}", check=False).stderr):
        host.run(kill[1])
    host.wait(f"gridmanager check {options}")


def main_pid(host, unit):
    return int(host.out(f"systemctl show --value --property MainPID {unit}"))


def test_installing_starts_nothing_and_changes_nothing_in_htcondor(host):
    assert host.out("ls /sys/class/net") == "lo"
    before = host.out(HTCONDOR)
    host.run(documented(PAGE, "Debian 12 and 13"))

    assert host.out("gridmanager --version", "alice") == f"gridmanager {__version__}"
    assert host.out(HTCONDOR) == before
    assert not host.succeeds("systemctl is-active gridmanager || systemctl is-enabled gridmanager")
    assert host.out(r"find /opt/gridmanager ! -type l \( ! -user root -o -perm /022 -o ! -perm -004 \)") == ""
    assert host.out("dpkg --verify gridmanager") == ""


def test_every_command_has_a_man_page(host):
    first = host.out("man gridmanager")
    for name in gridmanager.commands:
        page = host.run(f"man --warnings gridmanager-{name}")
        assert (f"gridmanager-{name}(1)" in first, "--config FILE" in page.stdout, page.stderr) == (True, True, "")


def test_observing_a_job_of_the_stock_gridmanager(host):
    host.run(documented(PAGE, "With an older HTCondor"))
    host.run(documented(PAGE, "Start"))
    submit(host, "adopted")
    host.wait("gridmanager jobs | grep 'site@ap.example.org.*RUNNING.*found'", "alice")


@pytest.mark.parametrize(
    "completing",
    [
        ". /usr/share/bash-completion/bash_completion; _comp_load gridmanager\n"
        "COMP_WORDS=(gridmanager drain si) COMP_CWORD=2; _gridmanager_completion gridmanager; echo ${COMPREPLY[*]}",
        "fish -c 'complete --do-complete \"gridmanager jobs --resource si\"'",
    ],
    ids=["bash", "fish"],
)
def test_completion_offers_the_site(host, completing):
    assert host.out(f"set +e\n{completing}", "alice") == "site@ap.example.org"


def test_zsh_finds_its_completion(host):
    assert host.out("zsh -c 'autoload compinit; compinit -D; echo $_comps[gridmanager]'") == "_gridmanager"


def test_taking_over_with_a_job_in_flight(host):
    changes = """s/^mode: observe/mode: manage/; s/constraint: "true"/constraint: Part =!= "stocks"/"""
    host.run(f"sed -i '{changes}' /etc/gridmanager/gridmanager.yaml; systemctl stop gridmanager")
    host.run(documented("docs/manage.md", "Taking over"))
    obey_check(host)
    host.run("systemctl start gridmanager")

    assert host.out("condor_config_val -schedd GRIDMANAGER") == WRAPPER
    finish(host, "adopted")


def test_mail_gets_out_of_the_unit_and_through_postfix(host):
    host.run("postconf myhostname=ap.example.org mydestination=ap.example.org; systemctl restart postfix")
    host.run("touch /tmp/mailed.go")
    submit(host, "mailed", "notification = complete")
    host.wait("grep '^exited normally with status 0' /var/mail/alice")
    assert "(Postfix, from userid " + host.out("id -u condor") in host.out("cat /var/mail/alice")
    failures = host.run("journalctl --unit gridmanager | grep chore_failed", check=False).stdout
    assert "mail" not in failures, failures


def test_a_second_schedd_is_observed(host):
    host.run(documented(PAGE, "Observe every schedd"))
    status = json.loads(host.out("gridmanager status --json --config /etc/gridmanager/jobs2.yaml"))
    assert status["local"]["schedd"] == "jobs2@ap.example.org"
    submit(host, "second", schedd="jobs2@ap.example.org")  # The first takeover has left it its stock gridmanager.
    host.wait("gridmanager jobs --all | grep '^jobs2@ap.example.org .*found'", "alice")
    assert "jobs2@ap.example.org" in host.out(documented(PAGE, "One command for all"))
    drain = host.run("gridmanager drain --all site@ap.example.org --dry-run", check=False)
    assert (drain.returncode, "instance jobs2" in drain.stderr, "would be drained" in drain.stdout) == (1, True, True)


def test_the_second_schedd_is_taken_over(host):
    host.run(documented(PAGE, "Take over one schedd at a time"))
    obey_check(host, "--config /etc/gridmanager/jobs2.yaml")
    host.run(documented(PAGE, "Take over one schedd at a time", 1))
    finish(host, "second")
    assert [each["mode"] for each in json.loads(host.out("gridmanager status --all --json"))] == ["manage"] * 2


def test_an_upgrade_restarts_what_runs_and_keeps_the_settings_and_the_jobs(host, deb, tmp_path):
    tree, newer = tmp_path / "tree", tmp_path / "newer.deb"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, tree], check=True)
    for file in (tree / "DEBIAN/control", *tree.glob("opt/**/python3.11/site-packages/gridmanager/__init__.py")):
        file.write_text(file.read_text().replace(__version__, "9.9.9"))
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, newer], check=True)
    host.copy(newer)
    host.run("touch /etc/gridmanager/idle.yaml; systemctl enable gridmanager@idle")
    submit(host, "upgraded")
    running = {unit: main_pid(host, unit) for unit in ("gridmanager", "gridmanager@jobs2")}

    host.run("apt install --yes ./newer.deb")

    assert host.out("gridmanager --version") == "gridmanager 9.9.9"
    assert [unit for unit, pid in running.items() if main_pid(host, unit) in (0, pid)] == []
    assert main_pid(host, "gridmanager@idle") == 0
    assert json.loads(host.out("gridmanager status --json"))["mode"] == "manage"
    assert "instance idle" in host.run("gridmanager status --all", check=False).stderr
    finish(host, "upgraded")


def test_removal_gives_the_jobs_in_flight_to_the_stock_gridmanager(host):
    submit(host, "left")
    submit(host, "alone", schedd="jobs2@ap.example.org")  # Here the wrapper is only standing by.
    # A stock gridmanager that leaves our jobs alone, and stays for a job of its own.
    submit(host, "stocks")
    host.wait("pgrep -f '^condor_gridmanager.*&& !'")
    host.run("printf 'state_dir: /tmp/by-hand' > /tmp/by-hand.yaml")
    host.run("setsid -f gridmanager run --config /tmp/by-hand.yaml >/dev/null 2>&1", "alice")
    host.wait("gridmanager status --config /tmp/by-hand.yaml")
    before = host.out(HTCONDOR)

    said = host.out("apt remove --yes gridmanager 2>&1")

    assert "gives every job to condor_gridmanager" in said
    assert host.out("find /opt/gridmanager ! -type d") == WRAPPER
    assert host.out("find /etc/systemd/system -name 'gridmanager*'") == ""
    assert not host.succeeds("pgrep -f '^/opt/gridmanager/runtime'")
    assert host.out(HTCONDOR) == before
    assert host.out("""condor_q -allusers -constraint 'Part == "left"' -af:r Managed""") == '"External"'
    host.run("touch /tmp/{stocks,alone}.go")
    for name in ("left", "stocks", "alone"):
        finish(host, name)


def test_installing_again_warns_that_the_lines_count_again(host):
    assert "they count again" in host.out("apt install --yes ./gridmanager_*.deb 2>&1")
    assert host.out(f"readlink -f {WRAPPER}") == "/opt/gridmanager/libexec/gridmanager-stock"


def purge_and_install_again(host):
    host.run(f"apt purge --yes gridmanager; test -x {WRAPPER}; apt install --yes ./gridmanager_*.deb")


def test_the_wrapper_stays_for_a_schedd_that_is_stopped(host):
    host.run("systemctl stop condor")
    purge_and_install_again(host)


def test_the_wrapper_stays_for_a_schedd_that_has_not_read_its_new_configuration(host):
    host.run("systemctl start condor")
    host.wait(ALL_UP)
    host.run("mv /etc/condor/config.d/90-gridmanager* /tmp")
    host.run("apt remove --yes gridmanager")
    host.run(f"test -x {WRAPPER}")


def test_after_handing_back_nothing_is_left_but_the_history(host):
    host.run("apt install --yes ./gridmanager_*.deb; condor_reconfig")
    host.wait("condor_config_val -schedd GRIDMANAGER | grep condor_gridmanager")
    before = host.out(HTCONDOR)
    host.run("rm /etc/gridmanager/{jobs2,idle}.yaml; apt purge --yes gridmanager")

    assert host.out("find /etc /usr -name '*gridmanager*' ! -name 'condor_gridmanager*'") == ""
    assert not host.succeeds("test -e /opt/gridmanager")
    assert host.out(HTCONDOR) == before
    host.run("test -s /var/lib/gridmanager/history.db")


def test_installing_with_pip_and_moving_to_the_package(host, tmp_path):
    (wheel,) = (CHECKOUT / "dist").glob("*.whl")
    wanted = ["--python-version=3.13", "--only-binary=:all:", "--constraint", CHECKOUT / "requirements.lock", wheel]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", tmp_path, *wanted], check=True)
    host.copy(*tmp_path.iterdir())
    host.run(r"printf '[global]\nno-index = yes\nfind-links = /root\n' > /etc/pip.conf")
    host.run(documented(PAGE, "With pip"))
    host.run(documented(PAGE, "Start"))
    host.run("man gridmanager-status")
    before = main_pid(host, "gridmanager")

    host.run(documented(PAGE, "Debian 12 and 13"))
    host.run(documented(PAGE, "From pip to a system package"))

    assert main_pid(host, "gridmanager") not in (0, before)
    assert host.out("readlink /etc/systemd/system/multi-user.target.wants/gridmanager.service").startswith("/usr/lib/")
    assert host.out("ls /opt/gridmanager; dpkg --verify gridmanager").split() == ["bin", "libexec", "runtime"]
    host.run(f"gridmanager status; gridmanager condor-config | grep {WRAPPER}")
