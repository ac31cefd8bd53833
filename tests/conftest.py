"""Fixtures for all tests. Those that need HTCondor fail when it can't be had: a skip would hide that."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from gridmanager.sandbox import Sandbox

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


@pytest.fixture
def box():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def module_box():
    """One sandbox for the tests of a file, so that they can share pools."""
    with Sandbox() as sandbox:
        yield sandbox


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for sandbox in getattr(item, "funcargs", {}).values():
            for service in sandbox.services if isinstance(sandbox, Sandbox) else ():
                report.sections.append((f"end of the log of {service.folder.name}", service.tail()))
    return report
