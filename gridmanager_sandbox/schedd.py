"""One real schedd, with the tools to use it and the means to break it."""

import contextlib
import itertools
import json
import os
import pwd
import re
import shutil
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from gridmanager_sandbox.condor_config import DAEMON_FOLDERS
from gridmanager_sandbox.host import (
    LogReader,
    current_user,
    daemon_user,
    make_folder,
    reserve_port,
    tail,
    wait_for,
    write_public,
)
from gridmanager_sandbox.install import Installation, SandboxError
from gridmanager_sandbox.keeper import Keeper, Process

Ad = dict[str, Any]
Login = Callable[[str], Mapping[str, str]]
"""Gives the environment variables with which a tool authenticates as an account."""

COMMAND_GROUPS = {
    "query": ("QUERY_JOB_ADS", "QUERY_JOB_ADS_WITH_AUTH"),
    "write": (
        "QMGMT_WRITE_CMD",
        "ACT_ON_JOBS",
        "SPOOL_JOB_FILES",
        "SPOOL_JOB_FILES_WITH_PERMS",
        "TRANSFER_DATA",
        "TRANSFER_DATA_WITH_PERMS",
        "UPDATE_GSI_CRED",
        "DELEGATE_GSI_CRED_SCHEDD",
    ),
}
COMMAND_RECEIVED = re.compile(r"Calling HandleReq <.*> \(\d+\) for command \d+ \((\w+)\)")
HOST_VARIABLES = (
    *("_CONDOR_", "CONDOR_", "BEARER_TOKEN", "X509_", "SSL_CERT_"),
    *("GRIDMANAGER_CONFIG", "NOTIFY_SOCKET", "WATCHDOG_"),
)
ENDPOINT = re.compile(r"<[\d.:]+|sock=\w+")
LOGS = {"schedd": "SchedLog", "startd": "StartLog"}
_numbers = itertools.count(1)


class Schedd:
    """`name` is the schedd's, `address` its collector's, and `resource` the `GridResource` that leads to it."""

    def __init__(
        self,
        installation: Installation,
        folder: Path,
        name: str,
        address: str,
        keeper: Keeper,
        login: Login | None,
        shared_port: bool,
    ) -> None:
        self.installation = installation
        self.folder = folder
        self.name = f"{name}@localhost"
        self.address = address
        self.resource = f"condor {self.name} {address}"
        self.config = folder / "condor_config"
        self.env = {key: value for key, value in os.environ.items() if not key.upper().startswith(HOST_VARIABLES)}
        self.env["CONDOR_CONFIG"] = str(self.config)
        self.settings: dict[str, Any] = {}  # What a service needs to be told, to serve this schedd.
        self._tool_env: dict[str, str] = {}
        self._shared_port = shared_port
        self._keeper = keeper
        self._login = login
        self._daemons: dict[str, Process] = {}
        self._frozen: set[str] = set()
        self._listening: list[str] = []
        self._keeps_address = False
        self._ports = contextlib.ExitStack()
        self._log = LogReader(folder / "log" / "SchedLog")
        self._commands: Counter[str] = Counter()
        self._counting = threading.Lock()
        make_folder(folder)
        make_folder(folder / "tmp", mode=0o1777)
        for part in DAEMON_FOLDERS:
            make_folder(folder / part, daemon_user())

    def run(
        self,
        tool: str,
        *arguments: str,
        user: str | None = None,
        cwd: Path | None = None,
        check: bool = True,
        stdin: str = "",
    ) -> str:
        """Runs one of HTCondor's tools against this schedd, with any credential it demands, and returns the output."""
        account = pwd.getpwnam(user) if user and os.geteuid() == 0 else None
        done = subprocess.run(
            [self.installation.program(tool), *arguments],
            env={**self.env, **self._tool_env, **(self._login(user or current_user()) if self._login else {})},
            cwd=cwd or self.folder,
            user=account.pw_uid if account else None,
            group=account.pw_gid if account else None,
            extra_groups=[] if account else None,
            input=stdin,
            capture_output=True,
            text=True,
            errors="backslashreplace",
            timeout=120,
            check=False,
        )
        if check and done.returncode:
            raise SandboxError(f"{tool} failed: {done.stderr.strip() or done.stdout.strip()}")
        return done.stdout

    def submit(self, description: str, owner: str, cwd: Path) -> list[str]:
        """Runs condor_submit and returns the ids. A description with no `queue` statement makes one job."""
        queue = "" if re.search(r"^\s*queue\b", description, re.MULTILINE | re.IGNORECASE) else "queue\n"
        output = self.run("condor_submit", "-terse", "-", user=owner, cwd=cwd, stdin=f"{description}\n{queue}")
        ranges = re.findall(r"^(\d+)\.(\d+) - \d+\.(\d+)", output, re.MULTILINE)
        return [f"{cluster}.{proc}" for cluster, first, last in ranges for proc in range(int(first), int(last) + 1)]

    def jobs(self, constraint: str = "true", attributes: Sequence[str] = ()) -> list[Ad]:
        return self._ads("condor_q", "-allusers", constraint=constraint, attributes=attributes)

    def job(self, job_id: str) -> Ad | None:
        """The job's ad, or None if it is not in the queue."""
        cluster, proc = job_id.split(".")
        return next(iter(self.jobs(f"ClusterId == {int(cluster)} && ProcId == {int(proc)}")), None)

    def history(self, constraint: str = "true", attributes: Sequence[str] = ()) -> list[Ad]:
        """The jobs that have left the queue, newest first."""
        if not (self.folder / "spool" / "history").exists():
            return []
        return self._ads("condor_history", constraint=constraint, attributes=attributes)

    def _ads(self, *command: str, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        projection = ["-attributes", ",".join(attributes)] if attributes else []
        printed = self.run(*command, "-json", "-constraint", constraint, *projection) or "[]"
        ads = list(json.loads(re.sub(r"(\\\\)|\\x", lambda found: found[1] or "\\udc", printed)))  # Bytes, not UTF-8.
        for ad in ads:
            if usual := re.search(r',"(\w+)"\)\)/$', str(ad.get("Managed"))):  # The service writes it as an expression.
                ad["Managed"] = usual[1]
        return ads

    def commands(self, name: str) -> int:
        """How often the schedd has received a command, from anyone: `jobs` and shadows count too.

        `name` is HTCondor's, such as ACT_ON_JOBS, or one of the groups "query" and "write".
        """
        with self._counting:
            self._commands.update(COMMAND_RECEIVED.findall("\n".join(self._log.new_lines())))
            return sum(self._commands[member] for member in COMMAND_GROUPS.get(name, (name,)))

    def configure(self, text: str) -> None:
        """Appends to the configuration, and waits until the daemons that can answer have taken it in."""
        self._reconfigure(f"{self.config.read_text(errors='surrogateescape')}{text}\n")

    def unconfigure(self, text: str) -> None:
        """Takes back what `configure` appended."""
        before, found, after = self.config.read_text(errors="surrogateescape").rpartition(f"{text}\n")
        if not found:
            raise SandboxError(f"the configuration of {self.name} does not hold {text!r}")
        self._reconfigure(before + after)

    def _reconfigure(self, text: str) -> None:
        generation = next(_numbers)
        write_public(self.config, f"{text}SANDBOX_GENERATION = {generation}\n")
        for schedd in self._configured_alike():
            for daemon in filter(schedd.alive, schedd._daemons):
                schedd._daemons[daemon].send_signal(signal.SIGHUP)
                if daemon not in (*schedd._frozen, "shared_port", "job_router"):
                    schedd._wait_for_generation(daemon, generation)

    def _configured_alike(self) -> list["Schedd"]:
        """The schedds that read this one's configuration file."""
        return [self]

    def _wait_for_generation(self, daemon: str, generation: int) -> None:
        question = ("condor_config_val", "-address", self.sinful(daemon), "SANDBOX_GENERATION")
        self._wait(daemon, lambda: self.run(*question, check=False).strip() == str(generation), "reconfigure")

    def sinful(self, daemon: str = "schedd") -> str:
        """The address at which the daemon last listened. A revived schedd has a new one."""
        return (self.folder / "run" / daemon).read_text().partition("\n")[0]

    def keep_address(self) -> None:
        """From now on a revived schedd listens where it did before."""
        self._keeps_address = True

    def pid(self, daemon: str = "schedd") -> int:
        return self._process(daemon).pid

    def alive(self, daemon: str = "schedd") -> bool:
        return daemon in self._daemons and self._daemons[daemon].poll() is None

    def kill(self, daemon: str = "schedd") -> None:
        """kill -9, until `revive`. Its children go too, as they do under condor_master. Running jobs live on."""
        if not self.alive(daemon):
            return
        self.freeze(daemon)  # So that it starts no child between the listing and its death.
        children = psutil.Process(self.pid(daemon)).children(recursive=True)
        self._process(daemon).kill()
        self._frozen.discard(daemon)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    def revive(self, daemon: str = "schedd") -> None:
        """Starts a dead daemon. Waits until it answers and, unless the collector is out, is listed there."""
        if self.alive(daemon):
            self.thaw(daemon)
        else:
            self._launch(daemon)
        self._wait(daemon, (self.folder / "run" / daemon).exists, "listen")
        if daemon == "schedd" and self._collector_answers():
            self._wait(daemon, self._listed, "appear in its collector")

    def freeze(self, daemon: str = "schedd") -> None:
        """SIGSTOP, until `thaw`: connections are accepted and never answered."""
        self._process(daemon).send_signal(signal.SIGSTOP)
        self._frozen.add(daemon)

    def thaw(self, daemon: str = "schedd") -> None:
        self._process(daemon).send_signal(signal.SIGCONT)
        self._frozen.discard(daemon)

    def answers(self, daemon: str = "schedd") -> bool:
        """Neither dead nor frozen."""
        return self.alive(daemon) and daemon not in self._frozen

    def wipe_spool(self) -> None:
        """Loses the queue, the history and the spooled files. Job ids start again at 1.0."""
        if self.alive():
            raise SandboxError(f"kill {self.name} before wiping its spool")
        shutil.rmtree(self.folder / "spool")
        make_folder(self.folder / "spool", daemon_user())

    def _process(self, daemon: str) -> Process:
        if daemon not in self._daemons:
            raise SandboxError(f"{self.name} has no {daemon}, only: {', '.join(self._daemons)}")
        return self._daemons[daemon]

    def _launch(self, daemon: str) -> None:
        (self.folder / "run" / daemon).unlink(missing_ok=True)
        output = self.folder / "log" / f"{daemon}.out"
        command = [str(self.installation.program(f"condor_{daemon}")), "-f", *self._arguments(daemon)]
        self._daemons[daemon] = self._keeper.spawn(command, self.env, self.folder, output, output)

    def _arguments(self, daemon: str) -> list[str]:
        if daemon == ("shared_port" if self._shared_port else "collector"):
            return ["-p", self.address.partition(":")[2]]
        if daemon != "schedd":
            return ["-sock", daemon] if self._shared_port else []
        if not (self._listening and self._keeps_address):
            self._listening = self._new_address()
        return self._listening

    def _new_address(self) -> list[str]:
        if self._shared_port:
            return ["-sock", f"schedd_{next(_numbers)}"]
        return ["-p", str(self._ports.enter_context(reserve_port()).getsockname()[1])]

    def _wait(self, daemon: str, condition: Callable[[], bool], what: str) -> None:
        wait_for(lambda: condition() or not self.alive(daemon), f"the {daemon} of {self.name} to {what}")
        if not self.alive(daemon):
            log = self.folder / "log" / LOGS.get(daemon, f"{daemon.title().replace('_', '')}Log")
            raise SandboxError(f"the {daemon} of {self.name} died:\n{tail(self._daemons[daemon].stderr)}\n{tail(log)}")

    def _listed(self) -> bool:
        query = ("condor_status", "-schedd", "-constraint", f'Name == "{self.name}"', "-af", "MyAddress")
        return ENDPOINT.findall(self.run(*query, check=False)) == ENDPOINT.findall(self.sinful())

    def _collector_answers(self) -> bool:
        return self.answers("collector")
