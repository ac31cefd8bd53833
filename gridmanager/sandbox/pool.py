"""One real HTCondor pool on loopback."""

import json
import os
import pwd
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gridmanager.sandbox.install import Installation, SandboxError

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SandboxError(f"gave up after {timeout:g} s waiting for {what}")
        time.sleep(0.1)
    return result


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def owners() -> list[str]:
    """Accounts that can submit. A schedd takes no jobs from root."""
    return ["nobody", "games", "man"] if os.geteuid() == 0 else [pwd.getpwuid(os.geteuid()).pw_name]


class Pool:
    """A collector and a schedd, and with `slots` a negotiator and a startd too."""

    def __init__(
        self, installation: Installation, folder: Path, name: str, slots: int = 0, extra: Mapping[str, str] = {}
    ) -> None:
        self.installation = installation
        self.folder = folder
        self.name = f"{name}@localhost"
        self.address = f"127.0.0.1:{free_port()}"
        self.resource = f"condor {self.name} {self.address}"
        self.config = folder / "condor_config"
        self.env = {**os.environ, "CONDOR_CONFIG": str(self.config)}
        self._master: subprocess.Popen[bytes] | None = None
        account = pwd.getpwnam("daemon") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        for part in ("log", "spool", "lock", "run", "execute"):
            (folder / part).mkdir(parents=True)
            os.chown(folder / part, account.pw_uid, account.pw_gid)
        settings = {
            "RELEASE_DIR": installation.release,
            "LIBEXEC": installation.libexec,
            "LOCAL_DIR": folder,
            **{part.upper(): folder / part for part in ("log", "spool", "lock", "run", "execute")},
            "LOCAL_CONFIG_FILE": "",
            "LOCAL_CONFIG_DIR": "",
            "CONDOR_IDS": f"{account.pw_uid}.{account.pw_gid}",
            "DAEMON_LIST": "MASTER COLLECTOR SCHEDD" + (" NEGOTIATOR STARTD" if slots else ""),
            "SCHEDD_NAME": self.name,
            "CONDOR_HOST": "127.0.0.1",
            "COLLECTOR_HOST": self.address,
            "NETWORK_INTERFACE": "127.0.0.1",
            "BIND_ALL_INTERFACES": "false",
            "NETWORK_HOSTNAME": "localhost",
            "USE_SHARED_PORT": "false",
            "BASE_CGROUP": "",
            "ENABLE_KERNEL_TUNING": "false",
            "SEC_DEFAULT_AUTHENTICATION_METHODS": "FS",
            "SEC_CLIENT_AUTHENTICATION_METHODS": "FS",
            "SEC_FS_ENFORCE_CHANNEL_BINDING": "false",
            "ALLOW_READ": "*",
            "ALLOW_WRITE": "*",
            "ALLOW_DAEMON": "*",
            "ALLOW_NEGOTIATOR": "*",
            "ALLOW_ADMINISTRATOR": "*",
            "NUM_CPUS": slots or 1,
            "MEMORY": 1024 * (slots or 1),
            "RUNBENCHMARKS": "false",
            "NEGOTIATOR_INTERVAL": 1,
            "NEGOTIATOR_CYCLE_DELAY": 1,
            "NEGOTIATOR_MIN_INTERVAL": 1,
            "SCHEDD_MIN_INTERVAL": 1,
            "PERIODIC_EXPR_INTERVAL": 1,
            "GRIDMANAGER_JOB_PROBE_INTERVAL": 2,
            "GRIDMANAGER_CONTACT_SCHEDD_DELAY": 1,
            "C_GAHP_CONTACT_SCHEDD_DELAY": 1,
            **extra,
        }
        self.config.write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))

    def start(self) -> None:
        self._master = subprocess.Popen([self.installation.program("condor_master"), "-f"], env=self.env)
        wait_for(lambda: self.name in self.run("condor_status", "-schedd", "-af", "Name", check=False), self.name)

    def stop(self) -> None:
        if self._master:
            self._master.send_signal(signal.SIGQUIT)
            self._master.wait()

    def run(
        self, tool: str, *arguments: str, user: str | None = None, cwd: Path | None = None, check: bool = True
    ) -> str:
        """Runs one of HTCondor's tools against this pool and returns its output."""
        account = pwd.getpwnam(user) if user and os.geteuid() == 0 else None
        done = subprocess.run(
            [self.installation.program(tool), *arguments],
            env=self.env,
            cwd=cwd or self.folder,
            user=account.pw_uid if account else None,
            group=account.pw_gid if account else None,
            extra_groups=[] if account else None,
            capture_output=True,
            text=True,
            errors="backslashreplace",
            timeout=120,
            check=False,
        )
        if check and done.returncode:
            raise SandboxError(f"{tool} failed: {done.stderr.strip() or done.stdout.strip()}")
        return done.stdout

    def jobs(self, constraint: str = "true", attributes: Sequence[str] = ()) -> list[dict[str, Any]]:
        projection = ["-attributes", ",".join(attributes)] if attributes else []
        return list(json.loads(self.run("condor_q", "-allusers", "-json", "-constraint", constraint, *projection) or "[]"))
