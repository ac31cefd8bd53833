"""`python -m gridmanager.sandbox.tools FOLDER` puts into FOLDER the checkers that the tests need and PATH lacks."""

import shlex
import shutil
import sys
from pathlib import Path

from gridmanager.sandbox.install import STABLE, SandboxError, unpacked


def _promtool() -> str:
    usr = unpacked("promtool", STABLE, "promtool", [], "Install Prometheus's promtool.")
    # A Go program does not survive patchelf, so name the loader outright.
    loader = next(usr.glob("lib/*-linux-gnu/ld-linux*"))
    return "exec " + shlex.join(map(str, [loader, "--library-path", loader.parent, usr / "bin" / "promtool"]))


def _systemd_analyze() -> str:
    usr = unpacked("systemd", STABLE, "systemd", ["bin/systemd-analyze"], "Install systemd.")
    units = shlex.quote(str(usr / "lib" / "systemd" / "system"))
    return f"SYSTEMD_UNIT_PATH={units}: exec {shlex.quote(str(usr / 'bin' / 'systemd-analyze'))}"


def provide(folder: Path) -> None:
    for name, command in {"promtool": _promtool, "systemd-analyze": _systemd_analyze}.items():
        if not shutil.which(name):
            (folder / name).write_text(f'#!/bin/sh\n{command()} "$@"\n')
            (folder / name).chmod(0o755)


if __name__ == "__main__":
    try:
        provide(Path(sys.argv[1]))
    except SandboxError as error:
        sys.exit(str(error))
