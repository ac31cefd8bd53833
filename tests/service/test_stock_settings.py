"""What the administrator has set for the stock gridmanager applies, unless our own file gives the setting."""

import os
from operator import attrgetter

import pytest

from gridmanager.access_point import stock_configuration
from gridmanager.drivers import parse_resource, stock_settings
from gridmanager.drivers.stock_settings import Calls
from gridmanager.settings.loader import SettingsError, load

TYPES = ("condor", "arc")
CAP, PROBE, TIMEOUT = (
    f"GRIDMANAGER_{each}" for each in ("MAX_SUBMITTED_JOBS_PER_RESOURCE", "JOB_PROBE_INTERVAL", "GAHP_CALL_TIMEOUT")
)
SCHEDD, ARC = parse_resource("condor ce1.example.org cm.example.org"), parse_resource("arc arc2.example.org")


def given(configuration):
    return stock_configuration.read({"LOCALNAME": "schedd2", **configuration}, TYPES, unused_too=True)


@pytest.fixture
def in_force(tmp_path):
    def in_force(configuration, ours=""):
        (path := tmp_path / "settings.yaml").write_text(ours)
        return load(path).inheriting(given(configuration))

    return in_force


MAX_JOBS = {
    "HTCondor's default is no rule": ({CAP: "1000"}, "", 10_000, 10_000),
    "one for all": ({CAP: "3"}, "", 3, 3),
    "in any letter case": ({CAP.lower(): "3"}, "", 3, 3),
    "one for a grid type": ({CAP: "3", f"{CAP}_ARC": "1000"}, "", 3, 1000),
    "a list": ({CAP: "200, ce1.example, 50, other.org, 7"}, "", 50, 200),
    "a list with a URL, whose last match wins": ({CAP: "9 example.org 5 https://arc2 4"}, "", 5, 4),
    "a list that begins with the default": ({CAP: "1000, arc2, 4"}, "", 1000, 4),
    "no number is stock's default": ({f"{CAP}_CONDOR": "0", f"{CAP}_ARC": "many"}, "", 1000, 1000),
    "the subsystem's": ({CAP: "3", f"GRIDMANAGER.{CAP}": "1000"}, "", 1000, 1000),
    "this schedd's": ({f"GRIDMANAGER.{CAP}": "3", f"Schedd2.{CAP}": "4"}, "", 4, 4),
    "not another schedd's": ({f"SCHEDD3.{CAP}": "4"}, "", 10_000, 10_000),
    "ours wins": ({CAP: "3"}, "submit: {max_jobs: 6}", 6, 6),
    "even with its default value": ({CAP: "3"}, "submit: {max_jobs: 10000}", 10_000, 10_000),
    "or for one site": ({CAP: "3"}, "resources: [{match: 'arc2*', submit: {max_jobs: 6}}]", 3, 6),
    "other keys leave it": ({CAP: "3"}, "resources: [{match: '*', submit: {max_idle: 6}}]", 3, 3),
}


@pytest.mark.parametrize(("configuration", "ours", "at_schedd", "at_arc"), MAX_JOBS.values(), ids=MAX_JOBS)
def test_the_limit_on_jobs(in_force, configuration, ours, at_schedd, at_arc):
    settings = in_force(configuration, ours)
    assert [settings.for_site(each).submit.max_jobs for each in (SCHEDD, ARC)] == [at_schedd, at_arc]


@pytest.mark.parametrize(
    ("place", "line", "limit"),
    [
        pytest.param("root", f"{CAP} = 1000", 1000, id="in the first file"),
        pytest.param("local", f"  {CAP.lower()}=1000", 1000, id="in a local file"),
        pytest.param("folder/50-grid", f"# caf\udce9\n{CAP} = 1000", 1000, id="in the local folder"),
        pytest.param("root", f"# {CAP} = 1000", 10_000, id="in a comment"),
        pytest.param("root", f"{CAP}_EC2 = 1000", 10_000, id="for another grid type"),
    ],
)
def test_a_default_that_is_written_out_is_a_rule(in_force, tmp_path, monkeypatch, place, line, limit):
    (tmp_path / "folder").mkdir()
    (tmp_path / place).write_bytes(os.fsencode(f"{line}\n"))
    monkeypatch.setenv("CONDOR_CONFIG", str(tmp_path / "root"))
    places = {"LOCAL_CONFIG_FILE": f"{tmp_path}/absent, {tmp_path}/local", "LOCAL_CONFIG_DIR": f"{tmp_path}/folder"}
    assert in_force({CAP: "1000", **places}).for_site(SCHEDD).submit.max_jobs == limit


TIMES = {
    "an expression": ({PROBE: "5 * 60"}, "poll.interval", 300, 300),
    "by grid type": ({PROBE: "7", f"{PROBE}_CONDOR": "9"}, "poll.interval", 9, 7),
    "none that isn't positive": ({PROBE: "7", f"{PROBE}_CONDOR": "-1", f"{PROBE}_ARC": "("}, "poll.interval", 7, 7),
    "an old name": ({"CONDOR_JOB_POLL_INTERVAL": "7"}, "poll.interval", 7, 60),
    "pings": ({"GRIDMANAGER_RESOURCE_PROBE_INTERVAL": "900"}, "ping.max_interval", 900, 900),
    "a schedd has its own time-out": ({TIMEOUT: "600"}, "submit.transfer_timeout", 28800, 600),
    "which can be set": ({f"{TIMEOUT}_CONDOR": "60"}, "submit.transfer_timeout", 60, 28800),
}


@pytest.mark.parametrize(("configuration", "key", "at_schedd", "at_arc"), TIMES.values(), ids=TIMES)
def test_times(in_force, configuration, key, at_schedd, at_arc):
    settings = in_force(configuration)
    assert [attrgetter(key)(settings.for_site(each)) for each in (SCHEDD, ARC)] == [at_schedd, at_arc]


def test_settings_that_are_for_all_sites(in_force):
    settings = in_force({"GRIDMANAGER_MINIMUM_PROXY_TIME": "3600", "GRIDMANAGER_CONTACT_SCHEDD_DELAY": "15"})
    assert (settings.credentials.warn_before, settings.local.interval) == (3600, 15)


def test_the_file_can_not_pass_for_htcondor(in_force):
    with pytest.raises(SettingsError, match="stock: unknown setting"):
        in_force({}, "stock: {}")


def test_security_settings_go_to_the_calls_that_their_subsystem_makes():
    found = given(
        {
            "GRIDMANAGER.SEC_CLIENT_AUTHENTICATION_METHODS": "FS",
            "C_GAHP.SEC_DEFAULT_ENCRYPTION": "OPTIONAL",
            "C_GAHP_WORKER_THREAD.SEC_DEFAULT_ENCRYPTION": "REQUIRED",
            "C_GAHP_WORKER_THREAD.AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR": "true",
            "SCHEDD2.SEC_DEFAULT_INTEGRITY": "NEVER",
        }
    )
    assert stock_settings.passed_on(found, Calls.LOCAL, TYPES) == {"SEC_CLIENT_AUTHENTICATION_METHODS": "FS"}
    assert stock_settings.passed_on(found, Calls.SITES, TYPES) == {"SEC_DEFAULT_ENCRYPTION": "REQUIRED"}


def test_each_setting_is_explained():
    found = given(
        {
            CAP: "3",
            f"{CAP}_ARC": "4",
            PROBE: "7",
            "GRIDMANAGER_EMPTY_RESOURCE_DELAY": "soon",
            "GRIDMANAGER_MAX_PENDING_REQUESTS": "500",
            "GRIDMANAGER_GAHP_RESPONSE_TIMEOUT": "20",
            "GRIDMANAGER_DEBUG": "Not defined",
            "GRIDMANAGER.SYSTEM_PERIODIC_HOLD": "true",
        }
    )
    assert list(stock_settings.effects(found, {"poll.interval"}, TYPES)) == [
        ("GRIDMANAGER.SYSTEM_PERIODIC_HOLD", True, "to calls on this host"),
        (CAP, True, "as submit.max_jobs for condor jobs"),
        (f"{CAP}_ARC", True, "as submit.max_jobs for arc jobs"),
        (PROBE, False, "poll.interval is given in the settings file"),
        ("GRIDMANAGER_EMPTY_RESOURCE_DELAY", False, "it is no positive number of seconds"),
        ("GRIDMANAGER_MAX_PENDING_REQUESTS", False, "calls are sized by the time that they take"),
    ]
