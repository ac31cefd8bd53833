"""The bindings ask the schedd for each of its settings only when that one is read."""

import subprocess
import sys

from gridmanager_sandbox import Sandbox

READER = """
from gridmanager.access_point.reader import location, running_settings
from gridmanager.core.failures import CallError

settings = running_settings(location(None))
print(settings["SCHEDD_NAME"], flush=True)
input()
try:
    settings.get("SPOOL")
except CallError as error:
    print(error.failure.cause.name, error.failure.local)
"""


def test_a_schedd_that_dies_between_two_settings_is_an_outage():
    with Sandbox() as box:
        pool = box.pool("access")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", READER], env=pool.env, **pipes) as reader:
            assert reader.stdout.readline().strip() == pool.name
            pool.kill()
            assert reader.communicate("\n", timeout=60)[0].split() == ["CUT_SHORT", "True"]
