"""Fixtures for all tests. Those that need HTCondor fail when it can't be had: a skip would hide that."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from gridmanager_sandbox import Sandbox
from gridmanager_sandbox.keeper import Keeper

# These start daemons of their own, or take longest. They go first, so that the workers finish together.
OWN_DAEMONS = ("chaos/test_runs", "product/")
LONGEST_FIRST = (*OWN_DAEMONS, "arc/", "manage/", "security/", "quality/", "isolation/", "recovery/")

pytest.register_assert_rewrite("tests.harness")
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=10_000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
# A shell's background jobs ignore Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _preloaded():
    from tests.harness.preloaded import start_reaper

    Keeper.start_reaper = staticmethod(start_reaper)


@pytest.fixture
def box():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def module_box():
    """One sandbox for the tests of a file, so that they can share pools."""
    with Sandbox() as sandbox:
        yield sandbox


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that need daemons, and puts their files first."""
    ranks = {}
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name.startswith(OWN_DAEMONS) or {"box", "module_box"} & set(item.fixturenames):
            item.add_marker(pytest.mark.daemons)
            ranks[item.path] = [not name.startswith(start) for start in LONGEST_FIRST]
    items.sort(key=lambda item: (item.path not in ranks, ranks.get(item.path)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for sandbox in getattr(item, "funcargs", {}).values():
            for service in sandbox.services if isinstance(sandbox, Sandbox) else ():
                report.sections.append((f"end of the log of {service.folder.name}", service.tail()))
    return report
