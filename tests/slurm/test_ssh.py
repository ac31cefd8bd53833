"""A cluster behind ssh at 50 ms, with a banner, a profile that prints, and nothing installed."""

import os

import pytest

from gridmanager_sandbox import wait_for
from tests.harness.desk import NEVER, Desk, alternatives
from tests.harness.queues import GRID_SUBMIT, PATIENCE, RUNNING, WHOLE_LIFE, copies, wait_ad, wait_gone
from tests.harness.services import answer, mark, prose
from tests.harness.slurm import QUICK, SlurmPoint

LATER = "batch_extra_submit_args = --begin=now+1hour"
AWKWARD = "a $(touch pwned) `id` \\n; %j *"


@pytest.fixture(scope="module")
def slurm(module_box):
    return module_box.slurm("cluster", settings=QUICK)


@pytest.fixture(scope="module")
def login(module_box, slurm):
    return module_box.login_node(slurm, round_trip=0.05)


@pytest.fixture(scope="module")
def point(module_box, login):
    point = SlurmPoint(module_box, module_box.pool("ap"), login)
    point.start()
    yield point
    assert not point.service.events(("internal_error", "orphan"))


def test_a_dag_runs_over_one_connection(point, login):
    for node, codes in (("A", "0"), ("B", "3 0"), ("C", "0")):
        point.write(f"{node}.sub", f"{point.description(login, name=node, codes=codes)}queue\n")
    point.write("dag", "JOB A A.sub\nJOB B B.sub\nJOB C C.sub\nPARENT A CHILD B\nPARENT B CHILD C\nRETRY B 1\n")
    point.pool.configure("DAGMAN_USER_LOG_SCAN_INTERVAL = 1\nDAGMAN_USE_STRICT = 0")
    point.run(
        "condor_submit_dag", "-no_submit", "-dagman", str(point.pool.installation.program("condor_dagman")), "dag"
    )
    point.run("condor_submit", "dag.condor.sub")
    wait_for(lambda: point.pool.history("JobUniverse == 7"), "the DAG to end", PATIENCE)

    report = (point.folder / "dag.dagman.out").read_text()
    assert "EXITING WITH STATUS 0" in report and "BAD EVENT" not in report, report
    assert point.starts() == ["A", "B", "B", "C"]
    assert [point.fetched_run(node) for node in "ABC"] == [1, 2, 1]
    assert login.link.connections <= 2  # The first two calls may begin together.
    wait_for(lambda: not login.sandboxes(), "the last node's folder to go, after its event", PATIENCE)


def test_text_stays_text_and_folders_go_both_ways(point, login):
    script = '#!/bin/sh\nprintf "%s|%s\\n" "$1" "$NOTE"\n'
    script += (
        'mkdir -p out/deep; cp -r tree/. "$1" out/deep; ln -s deep out/link; mkdir flat; echo flat > flat/inside\n'
    )
    point.write("echo", script, 0o755)
    point.write("tree/below/file", "below")
    (point.write("large", "")).write_bytes(large := os.urandom(5_000_000))
    point.write(AWKWARD, "awkward")
    awkward = AWKWARD.replace("$(", "$(DOLLAR)(")
    lines = (
        f"executable = echo\narguments = \"'{awkward}'\"\nenvironment = \"NOTE='{awkward}'\"\n"
        f"transfer_input_files = tree, large, {awkward}\ntransfer_output_files = out, large, flat/\n"
        'transfer_output_remaps = "large = back"'
    )
    (job,) = point.submit(login, lines)
    wait_gone(point.pool, job)

    assert point.output(job) == f"{AWKWARD}|{AWKWARD}\n"
    assert (point.folder / "out/deep/below/file").read_text() == "below"
    assert (point.folder / "out/link" / AWKWARD).read_text() == "awkward"
    assert not (point.folder / "out/link").is_symlink()
    assert (point.folder / "inside").read_text() == "flat\n"
    assert (point.folder / "back").read_bytes() == large
    assert not list(point.box.folder.rglob("pwned"))


def test_a_running_job_meets_dropped_connections_a_new_proxy_and_tail(point, login):
    proxy = point.box.proxy(point.folder / "proxy", point.owner, lifetime=3600)
    point.write("talks", (point.folder / "payload").read_text().replace("shift 2", "shift 2; echo so far >&2"), 0o755)
    point.close_gate()
    seen, (job,) = mark(point.service), point.submit(login, "executable = talks\nerror = err\nx509userproxy = proxy")
    wait_ad(point.pool, job, JobStatus=RUNNING)
    login.drop_connections()
    assert "so far" in prose(point.service, "tail", job)
    point.box.proxy(proxy, point.owner, lifetime=7200)
    point.service.wait_event("proxy_refreshed", job=job)
    assert (login.sandboxes()[0] / "proxy").read_text().strip() == proxy.read_text().strip()
    assert (login.sandboxes()[0] / "proxy").stat().st_mode & 0o077 == 0
    point.open_gate()
    point.assert_done([job])
    assert point.events(job) == WHOLE_LIFE
    assert not point.service.events(("resource_down", "job_missing"), after=seen)


def test_jobs_move_between_a_cluster_and_a_schedd(point, login, slurm):
    site = point.box.pool("site", slots=1)
    point.open_gate()
    (leaving,), (coming,) = point.submit(login, LATER), point.submit(site, NEVER)
    point.wait_logged([leaving, coming], GRID_SUBMIT)
    copy = point.copy(leaving)
    answer(point.service, "move", leaving, "--to", site.resource)
    answer(point.service, "move", coming, "--to", login.resource)
    point.copy(coming)
    answer(point.service, "drain", login.resource.split()[2], "--reason", "a test")
    (diverted,) = point.submit(login, alternatives(site))
    point.assert_done([leaving, coming, diverted])
    answer(point.service, "resume", login.resource.split()[2])

    assert slurm.jobs()[copy] == "CANCELLED"
    assert point.ended(diverted)["GridResource"] == site.resource
    assert (copies(site), login.sandboxes()) == ([], [])


def test_an_unknown_host_key_or_a_refused_key_stops_only_its_owner(point, login):
    stranger = Desk(point.box, point.pool, point.box.owners[1], gated=False)
    client = login.client(stranger.owner)
    known = (client / "known_hosts").read_text()
    (client / "known_hosts").write_text("")
    (client / "config").write_text(f"{(client / 'config').read_text()}StrictHostKeyChecking no\n")
    (job,), (own,) = stranger.submit(login, "transfer_output_files = $(Cluster).0.result"), point.submit(login)
    assert "host key" in point.service.wait_event("poll_failed", owner=stranger.owner)["reason"]
    wait_for(lambda: "known_hosts" in prose(point.service, "why", job), "a ping to confirm it", PATIENCE)
    point.assert_done([own])
    assert stranger.starts() == []

    (client / "key").rename(client / "away")
    (client / "known_hosts").write_text(known)
    assert "Permission denied" in point.service.wait_event("resource_denied", owner=stranger.owner)["reason"]
    (client / "away").rename(client / "key")
    stranger.assert_done([job])


def test_diagnose_goes_through_a_key_with_a_passphrase(point, login):
    key = login.client(point.owner) / "locked"
    with (login.folder / "authorized_keys").open("a") as authorized:
        authorized.write(login.new_key(key, point.owner, "a passphrase"))
    (login.client(point.owner) / "key").rename(key.with_name("away"))
    resource = f"{login.resource} --rgahp-key {key} --rgahp-pass {point.write('pass', 'a passphrase')}"
    try:
        said = str(answer(point.service, "diagnose", resource, "--owner", point.owner))
    finally:
        key.with_name("away").rename(key.with_name("key"))
    assert f"we are {login.account} on" in said
    assert "no blah.config" in said
    assert "would be taken" in said


def test_a_jump_hosts_key_is_checked_whatever_the_owner_has_set(point, login):
    """The login node is its own jump host, twice over, under other names."""
    client, port = login.client(point.owner), login.link.port
    config, known = ((client / each).read_text() for each in ("config", "known_hosts"))
    hosts = (
        f"StrictHostKeyChecking no\nUser {login.account}\nHost far\nProxyJump {login.account}@inner:{port}\n"
        f"ControlPath {client}/%n\nControlPersist 1\nHost inner\nProxyJump outer\nHost outer\nHostKeyAlias outer\n"
    )
    (client / "config").write_text(f"{config}{hosts}Host *\nHostName 127.0.0.1\nPort {port}\n")
    arguments = ("diagnose", "batch slurm far", "--owner", point.owner)
    try:
        assert "jump host" in answer(point.service, *arguments, status=1)[0]["detail"]
        assert (client / "known_hosts").read_text() == known
        (client / "known_hosts").write_text(f"{known}outer {known.partition(' ')[2]}")
        assert f"we are {login.account} on" in str(answer(point.service, *arguments))
    finally:
        (client / "config").write_text(config)
