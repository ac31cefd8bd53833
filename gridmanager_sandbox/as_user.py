"""`python -m gridmanager_sandbox.as_user ACCOUNT ARGUMENT...` runs our command line as another account.

That account may be unable to read this Python, so what the commands import late is imported before root is given up.
"""

import contextlib
import importlib
import os
import pkgutil
import pwd
import sys

LATE_IMPORTS = (
    *(f"encodings.{each}" for each in ("ascii", "idna", "unicode_escape", "utf_8_sig")),
    "_strptime",
    "difflib",
)
PACKAGES = ("gridmanager", "click", "rich")


def become(name: str) -> None:
    account = pwd.getpwnam(name)
    if os.geteuid() != account.pw_uid:
        os.setgroups([])
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
    os.environ.update(HOME=account.pw_dir, USER=name, LOGNAME=name)


def _import_everything() -> None:
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    for package in PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if not any(part in module.name for part in ("__main__", "._win", "as_user")):
                with contextlib.suppress(ImportError):  # It shows later, if the command does need that module.
                    importlib.import_module(module.name)


if __name__ == "__main__":
    _import_everything()
    become(sys.argv[1])
    sys.argv[:2] = ["gridmanager"]
    sys.exit(importlib.import_module("gridmanager.cli.main").main())
