"""Fixtures for all tests. Those that need HTCondor fail when it can't be had: a skip would hide that."""

import math
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from gridmanager_sandbox import Sandbox
from gridmanager_sandbox.keeper import Keeper

OWN_DAEMONS = ("chaos/test_runs", "product/")  # These take no sandbox from a fixture.
# Each of these keeps a core busy. Side by side they would starve one another, so other files go between them.
HEAVY = ("chaos/test_runs", "arc/test_faults", "arc/test_operating", "arc/", "product/test_installed", "differential/")
LIGHT_PER_HEAVY = 5
LONGEST_FIRST = ("manage/", "security/", "quality/", "isolation/", "recovery/")  # So that the workers finish together.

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
    files = {}
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name.startswith(OWN_DAEMONS) or {"box", "module_box"} & set(item.fixturenames):
            item.add_marker(pytest.mark.daemons)
            files[item.path] = name

    def in_order(starts, paths):
        return sorted(paths, key=lambda path: [not files[path].startswith(start) for start in starts])

    heavy = in_order(HEAVY, [path for path in files if files[path].startswith(HEAVY)])
    light = in_order(LONGEST_FIRST, [path for path in files if path not in heavy])
    places = {path: place for place, path in enumerate(light)}
    places |= {path: (place - 1) * LIGHT_PER_HEAVY - 0.5 for place, path in enumerate(heavy)}
    items.sort(key=lambda item: places.get(item.path, math.inf))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        if item.get_closest_marker("in_sequence"):
            item.parent.add_marker(pytest.mark.skip(reason=f"it goes on from {item.name}, which failed"))
        for sandbox in getattr(item, "funcargs", {}).values():
            for service in sandbox.services if isinstance(sandbox, Sandbox) else ():
                report.sections.append((f"end of the log of {service.folder.name}", service.tail()))
    return report
