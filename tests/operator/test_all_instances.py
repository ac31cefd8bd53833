"""`--all`, on a factory host with two schedds."""

import json
import os
import re
import subprocess

import pytest

from gridmanager.cli import instances
from gridmanager.cli.all_instances import Host
from gridmanager.service.api.protocol import RefusalError
from gridmanager_sandbox import wait_for
from gridmanager_sandbox.host import reserve_port
from tests.harness.services import manager
from tests.harness.terminal import COMMAND, terminal

SYSTEM_CASES = {
    "a fresh installation": ({"gridmanager": ""}, [], {"gridmanager": "."}),
    "the plain file was never used": ({"gridmanager": "", "a": "", "b": ""}, [], {"a": "a", "b": "b"}),
    "the plain one has run, and is stopped": (
        {"gridmanager": "", "a": ""},
        ["history.db"],
        {"a": "a", "gridmanager": "."},
    ),
    "a state folder of its own": (
        {"a": "state_dir: ../states/elsewhere"},
        ["elsewhere/control.sock"],
        {"a": "elsewhere"},
    ),
    "settings that have gone bad": ({"a": "mode: [", "b": ""}, [], {"a": "a", "b": "b"}),
    "daemons with no file": (
        {},
        ["control.sock", "c/control.sock", "retired/history.db"],
        {"c": "c", "gridmanager": "."},
    ),
}


@pytest.mark.parametrize(("files", "state", "expected"), SYSTEM_CASES.values(), ids=SYSTEM_CASES)
def test_which_instances_a_host_has(tmp_path, files, state, expected):
    etc, states = tmp_path / "etc", tmp_path / "states"
    etc.mkdir()
    for name, text in files.items():
        (etc / f"{name}.yaml").write_text(text)
    (etc / "old.yaml.rpmnew").touch()
    for each in state:
        (states / each).parent.mkdir(parents=True, exist_ok=True)
        (states / each).touch()
    found = instances.find(None, etc / "gridmanager.yaml", states)
    assert {each.name: os.path.relpath(each.settings.state_dir, states) for each in found} == expected


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(RefusalError, match=r"absent\.yaml does not exist"):
        instances.find(tmp_path / "absent.yaml")


class Factory:
    """Only the first schedd has jobs for `east`, and both have for `west`. They are held, and so stay here."""

    def __init__(self, box, port):
        pool, owner = box.factory("ap"), box.owners[0]
        self.east, self.west = (f"condor {name}@localhost 127.0.0.1:{port}" for name in ("east", "west"))
        self.folder = box.folder / "instances"
        self.folder.mkdir()
        self.services, self.schedds = {}, {}
        for name, schedd, sites in zip(
            ("one", "two"), pool.schedds, ([self.east, self.west], [self.west]), strict=True
        ):
            job = "universe = grid\nexecutable = /bin/true\nhold = true\n"
            for site in sites:
                schedd.submit(f"{job}grid_resource = {site}\nqueue", owner, box.workdir(owner))
            self.services[name], self.schedds[name] = manager(box, schedd), schedd.name
            (self.folder / f"{name}.yaml").symlink_to(self.services[name].config)
        for service in self.services.values():
            service.start()
        wait_for(lambda: self.run("jobs", "--json", status=None).stdout.count('"id"') == 3, "both queues to be read")

    def run(self, *arguments, status=0, **variables):
        command = [*COMMAND, *arguments, "--all"] if arguments else COMMAND
        environment = {**os.environ, "GRIDMANAGER_CONFIG": str(self.folder / "one.yaml"), **variables}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def rows(self, *arguments, status=0):
        rows = json.loads(self.run(*arguments, "--json", status=status).stdout)
        assert all(row["local_schedd"] == self.schedds[row["instance"]] for row in rows)
        return sorted((row["instance"], row.get("resource")) for row in rows)

    def first_columns(self, *arguments):
        lines = [line.split() for line in self.run(*arguments).stdout.splitlines() if line and not line.startswith(" ")]
        return sorted(words[0] for words in lines[[words[0] for words in lines].index("AP") + 1 :])


@pytest.fixture(scope="module")
def factory(module_box):
    with reserve_port() as nobody_listens:
        yield Factory(module_box, nobody_listens.getsockname()[1])


@pytest.mark.parametrize("command", ["status --by resource", "jobs"])
def test_a_table_has_every_schedds_rows(factory, command):
    one, two = factory.schedds.values()
    assert factory.first_columns(*command.split()) == sorted([one, one, two])


def test_a_site_is_one_row_of_the_report_and_its_outage_one_incident(factory):
    wait_for(lambda: len(factory.rows("report")) == len(factory.rows("incidents")) == 3, "the outages to be counted")
    for table in (factory.run("report").stdout, factory.run("report", "--csv").stdout, factory.run("incidents").stdout):
        assert sorted(re.findall(r"^(\w+)@localhost", table, re.MULTILINE)) == ["east", "west"]
    assert re.search(r"^west@localhost +down .* 2$", table, re.MULTILINE)
    merged = json.loads(factory.run("report", "--json", "--merge", "--resource", "w*").stdout)
    assert [(row["instance"], row["availability"]) for row in merged] == [("one two", 0)]
    assert "no site matches" in factory.run("report", "--resource", "north*", status=2).stderr


def test_events_come_in_order_of_time(factory):
    events = [json.loads(line) for line in factory.run("events").stdout.splitlines()]
    assert {each["instance"] for each in events} == {"one", "two"}
    assert [each["time"] for each in events] == sorted(each["time"] for each in events)
    with terminal(
        factory.services["one"], "events", "--all", "--follow", "--config", factory.folder / "one.yaml"
    ) as screen:
        screen.wait_for("has started")
        factory.services["two"].reload()
        screen.wait_for("The settings are reloaded")


def test_status_has_one_row_for_a_site_that_several_schedds_use(factory):
    rows = [line.split() for line in factory.run("status").stdout.splitlines() if line.startswith(("east", "west"))]
    assert sorted((row[0], row[2]) for row in rows) == [("east@localhost", "1"), ("west@localhost", "2")]
    assert "west" not in factory.run("status", "--resource", "ea*").stdout


def test_json_names_the_instance_and_filters_apply_to_each(factory):
    assert factory.rows("status") == [("one", None), ("two", None)]
    assert factory.rows("jobs", "--resource", "east@localhost") == [("one", factory.east)]


def test_a_drain_also_reaches_a_schedd_that_has_no_jobs_at_the_site(factory):
    both = [("one", factory.east), ("two", factory.east)]
    assert factory.rows("drain", "east@localhost", "--dry-run") == both
    assert factory.rows("downtimes") == []
    said = factory.run("drain", "east@localhost", "--until", "4h").stdout.splitlines()
    assert [line.partition(": ")[0] for line in said] == list(factory.schedds.values())
    assert factory.rows("downtimes") == both
    assert factory.first_columns("downtimes") == sorted(factory.schedds.values())
    assert factory.rows("resume", "east@localhost") == both
    assert factory.rows("downtimes") == []
    assert "nowhere" in factory.run("drain", "nowhere", status=2).stderr


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("drain ", ["east", "west"]),
        ("jobs --resource E", ["east"]),
        ("drain --config {two} ", ["west"]),
        ("drain --all --config {two} ", ["east", "west"]),
    ],
)
def test_completion_offers_the_sites(factory, words, offered):
    words = f"gridmanager {words.format(two=factory.folder / 'two.yaml')}"
    done = factory.run(_GRIDMANAGER_COMPLETE="bash_complete", COMP_WORDS=words, COMP_CWORD=str(words.count(" ")))
    assert done.stdout.split() == [f"plain,{name}@localhost" for name in offered]


def test_a_frozen_instance_does_not_hide_the_other(factory):
    host = Host(instances.find(factory.folder / "one.yaml"), patience=5)
    factory.services["one"].freeze()
    try:
        assert [each["instance"] for each in host.statuses()] == ["two"]
    finally:
        factory.services["one"].thaw()
    assert (host.status(), host.problems()) == (3, ["instance one: the daemon gave no answer in 5 s"])


def test_a_stopped_instance_is_named_and_the_other_still_acts(factory):
    factory.services["one"].stop()
    for command in (["status"], ["jobs"], ["report"], ["drain", "west@localhost"], ["downtimes"]):
        done = factory.run(*command, status=3)
        assert done.stderr.startswith("gridmanager: instance one: no daemon answers")
        assert factory.schedds["two"] in done.stdout
    assert factory.rows("resume", "west@localhost", status=3) == [("two", factory.west)]
    assert factory.run("downtimes", status=3).stdout == ""
