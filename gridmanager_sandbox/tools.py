"""`python -m gridmanager_sandbox.tools FOLDER` puts into FOLDER the checkers that the tests need and PATH lacks.

It unpacks A-REX too, so that no test has to wait for that.
"""

import shlex
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gridmanager_sandbox import arc_install, slurm
from gridmanager_sandbox.install import OLDSTABLE, STABLE, SandboxError, unpacked


def _of_prometheus(name: str) -> str:
    usr = unpacked(name, STABLE, name, [], "Install Prometheus, with its promtool.")
    # A Go program does not survive patchelf, so name the loader outright.
    loader = next(usr.glob("lib/*-linux-gnu/ld-linux*"))
    return "exec " + shlex.join(map(str, [loader, "--library-path", loader.parent, usr / "bin" / name]))


def _systemd_analyze() -> str:
    usr = unpacked("systemd", STABLE, "systemd", ["bin/systemd-analyze"], "Install systemd.")
    units = shlex.quote(str(usr / "lib" / "systemd" / "system"))
    return f"SYSTEMD_UNIT_PATH={units}: exec {shlex.quote(str(usr / 'bin' / 'systemd-analyze'))}"


def provide(folder: Path) -> None:
    commands: dict[str, Callable[[], str]] = {
        name: partial(_of_prometheus, name) for name in ("promtool", "prometheus")
    }
    for name, command in {**commands, "systemd-analyze": _systemd_analyze}.items():
        if not shutil.which(name):
            (folder / name).write_text(f'#!/bin/sh\n{command()} "$@"\n')
            (folder / name).chmod(0o755)


if __name__ == "__main__":
    try:
        provide(Path(sys.argv[1]))
        arc_install.find()
        arc_install.find(OLDSTABLE)
        slurm.find()
    except SandboxError as error:
        sys.exit(str(error))
