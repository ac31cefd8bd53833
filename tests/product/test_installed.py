"""The package as a user gets it."""

import os
import re
import subprocess
import sys
import sysconfig
from importlib.metadata import PathDistribution
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def test_the_wheel_runs_the_demo_outside_the_checkout_and_leaves_nothing(box):
    """The box only lends a folder that every account can enter."""
    folder = box.workdir(box.owners[0])
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", folder, CHECKOUT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    python = folder / "venv" / "bin" / "python"
    subprocess.run([*pip, "--python", python, "install", *offline, *folder.glob("*.whl")], check=True)
    site_packages = next((folder / "venv").glob("lib/*/site-packages"))
    needs = PathDistribution(next(site_packages.glob("gridmanager-*.dist-info"))).requires
    assert {re.match(r"\w+", each)[0] for each in needs if each.endswith("extra == 'demo'")} == {"patchelf", "pyjwt"}
    assert [each for each in needs if re.match("patchelf|pyjwt", each) and "extra ==" not in each] == []
    # A path in a .pth file lends the dependencies, but not the editable install, whose own .pth is not followed.
    lent = folder / "lent"
    lent.mkdir()
    (site_packages / "lent.pth").write_text(str(lent))
    libraries = {each.name: each for each in Path(sysconfig.get_path("purelib")).iterdir()}
    for name in libraries.keys() - {"jwt"}:
        (lent / name).symlink_to(libraries[name])
    scratch = box.folder / "t"
    scratch.mkdir(mode=0o755)
    environment = {**os.environ, "TMPDIR": str(scratch), "PYTHONPATH": ""}

    def run(*command):
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)

    assert run(python, "-c", "import gridmanager; print(gridmanager.__file__)").stdout.startswith(str(folder))
    refused = run(python.with_name("gridmanager"), "demo")
    assert (refused.returncode, 'pip install ".[demo]"' in refused.stderr) == (2, True)
    (lent / "jwt").symlink_to(libraries["jwt"])
    demo = run(python.with_name("gridmanager"), "demo")

    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.rindex("$ gridmanager") == demo.stdout.index("$ gridmanager diagnose east")
    ticket = " ".join(demo.stdout.rpartition("$ gridmanager")[2].split())
    assert ("east@localhost is failing" in ticket, "/cvmfs/pilots.example.org is not mounted" in ticket) == (True, True)
    outage = ("resource_down west", "resource_up west", "job_missing", "started in manage mode", "Hello from")
    for shown in (*outage, "resource_degraded east", "and throttled: of"):
        assert shown in " ".join(demo.stdout.split())
    assert "node retired" in demo.stdout.rpartition("$ gridmanager why 1.1")[2]
    assert "internal_error" not in demo.stdout
    assert list(scratch.iterdir()) == []
