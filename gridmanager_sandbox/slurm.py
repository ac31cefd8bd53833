"""One real Slurm cluster on loopback: munged, slurmctld, and a slurmd for its one node. It needs root."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from gridmanager_sandbox.host import LOOPBACK, make_folder, tail, wait_for, write_program, write_public, write_secret
from gridmanager_sandbox.install import STABLE, SandboxError, unpacked
from gridmanager_sandbox.keeper import Keeper, Process
from gridmanager_sandbox.slurm_accounting import Accounting

PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge")
PROGRAMS = ["bin/s*", "sbin/slurm*", "sbin/munged"]
TOOLS = ("sacct", "sbatch", "scancel", "scontrol", "sdiag", "sinfo", "squeue")
PARTITIONS = ("main", "long")  # The first is the default.
NODE = "n1"
TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


@cache
def find() -> Path:
    """The `usr` folder of a private copy of Debian's Slurm."""
    return unpacked("slurm", STABLE, PACKAGES[0], PROGRAMS, "Slurm needs a Debian host.", PACKAGES[1:], _link)


def _plugins(usr: Path) -> Path:
    return next(usr.glob("lib/*-linux-gnu/slurm-wlm"))


def _link(usr: Path) -> None:
    """As Debian's alternatives would. A daemon goes by the name that it is started with."""
    for name in ("slurmctld", "slurmd", "slurmstepd"):
        (usr / "sbin" / name).symlink_to(f"{name}-wlm")
    (usr / "lib" / "libslurmfull.so").symlink_to(_plugins(usr) / "libslurmfull.so")


class Slurm:
    """Without a port for `accounting`, `sacct` fails. The tools in `bin` need no environment, and note their `calls`.

    `extra` goes into slurm.conf.
    """

    resource = "batch slurm"

    def __init__(
        self,
        folder: Path,
        ports: tuple[int, int],
        keeper: Keeper,
        cpus: int,
        accounting: int | None = None,
        extra: Mapping[str, object] = {},
    ) -> None:
        if os.geteuid() != 0:
            raise SandboxError("a Slurm cluster needs root")
        self._usr, self._keeper = find(), keeper
        self.folder, self.bin = make_folder(folder), make_folder(folder / "bin")
        self._daemons: dict[str, Process] = {}
        self._environment = {"PATH": "/usr/bin:/bin", "SLURM_CONF": f"{folder}/slurm.conf"}
        for part in ("state", "spool", "log", "munge"):
            make_folder(folder / part)
        write_secret(folder / "munge" / "key", os.urandom(128), "root")
        self._accounting = Accounting(folder, accounting) if accounting else None
        usual = [*self._settings(ports, cpus), *(self._accounting.settings if self._accounting else ())]
        settings = [*(each for each in usual if each[0] not in extra), *extra.items()]
        write_public(folder / "slurm.conf", "".join(f"{name}={to}\n" for name, to in settings))
        write_public(folder / "cgroup.conf", "CgroupPlugin=disabled\n")
        write_public(folder / "calls", "")
        (folder / "calls").chmod(0o666)
        for tool in TOOLS:
            call = f'{self._usr}/bin/{tool} "$@"'
            lose = f'[ -e "{folder}/lose replies" ] && {call} >/dev/null && echo "{TIMED_OUT}" >&2 && exit 1\n'
            first = f'echo "{tool} $*" >> {folder}/calls\nexport SLURM_CONF={folder}/slurm.conf\n'
            write_program(self.bin / tool, f"{first}{lose * (tool == 'sbatch')}exec {call}")

    def _settings(self, ports: tuple[int, int], cpus: int) -> list[tuple[str, object]]:
        folder = self.folder
        return [
            ("ClusterName", "sandbox"),
            ("SlurmUser", "root"),
            ("SlurmctldHost", f"{_host_name().partition('.')[0]}({LOOPBACK})"),
            ("SlurmctldPort", ports[0]),
            ("SlurmdPort", ports[1]),
            ("CommunicationParameters", "NoInAddrAny,NoCtldInAddrAny"),
            ("AuthInfo", f"socket={folder}/munge/socket"),
            ("PluginDir", _plugins(self._usr)),
            ("StateSaveLocation", folder / "state"),
            ("SlurmdSpoolDir", folder / "spool"),
            ("SlurmctldPidFile", folder / "slurmctld.pid"),
            ("SlurmdPidFile", folder / "slurmd.pid"),
            ("SlurmctldLogFile", folder / "log" / "slurmctld.log"),
            ("SlurmdLogFile", folder / "log" / "slurmd.log"),
            ("MailProg", "/bin/true"),
            ("ProctrackType", "proctrack/linuxproc"),
            ("SelectType", "select/cons_tres"),
            ("SelectTypeParameters", "CR_CPU"),
            ("SlurmdParameters", "config_overrides"),
            ("ReturnToService", 2),
            ("KillWait", 2),
            ("SchedulerParameters", "batch_sched_delay=0,sched_interval=1"),
            ("NodeName", f"{NODE} NodeAddr={LOOPBACK} CPUs={cpus} RealMemory=64000"),
            *(
                ("PartitionName", f"{name} Nodes={NODE}{' Default=YES' * (name == PARTITIONS[0])}")
                for name in PARTITIONS
            ),
        ]

    def run(self, tool: str, *arguments: str, user: str | None = None, cwd: Path | None = None) -> str:
        """What the tool prints."""
        command = [str(self.bin / tool), *arguments]
        done = subprocess.run(command, user=user, cwd=cwd or self.folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SandboxError(f"{tool} failed: {done.stderr.strip()}")
        return done.stdout

    def jobs(self) -> dict[str, str]:
        """Each job's state, such as PENDING, RUNNING or TIMEOUT. One that has ended stays for five minutes."""
        lines = self.run("squeue", "-a", "-h", "-t", "all", "-o", "%i %T").splitlines()
        return dict(line.split() for line in lines)

    def calls(self) -> list[str]:
        """Each call of a tool so far, with its arguments."""
        return (self.folder / "calls").read_text().splitlines()

    def kill(self) -> None:
        """kill -9 of the controller, until `revive`. Running jobs live on."""
        self._daemons["slurmctld"].kill()

    def stop(self) -> None:
        """The controller saves its state and ends. A kill would lose up to five seconds of that."""
        self._daemons["slurmctld"].send_signal(signal.SIGTERM)
        self._daemons.pop("slurmctld").wait()

    def freeze(self) -> None:
        """The controller, until `thaw`."""
        self._daemons["slurmctld"].send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._daemons["slurmctld"].send_signal(signal.SIGCONT)

    def lose_replies(self, lose: bool = True) -> None:
        """While this lasts, sbatch times out after Slurm has taken the job."""
        flag = self.folder / "lose replies"
        flag.touch() if lose else flag.unlink()

    def forget(self) -> None:
        """The controller starts afresh, with no memory of any job but its id. So it kills those that run."""
        self.kill()
        self._start("slurmctld", "-D", "-c")
        self.revive()

    def requests(self, user: str) -> int:
        """How many the controller has had from that account."""
        found = re.search(rf"^\s*{user}\s*\(\s*\d+\) count:(\d+)", self.run("sdiag"), re.MULTILINE)
        return int(found[1]) if found else 0

    def revive(self) -> None:
        """Starts the dead daemons, and waits until the node takes jobs."""
        munge = self.folder / "munge"
        self._start(
            "munged",
            "-F",
            *(f"--{each}-file={munge}/{each}" for each in ("key", "pid", "seed")),
            f"--socket={munge}/socket",
        )
        wait_for(lambda: self._are_alive() and (munge / "socket").exists(), "munged to listen")
        for name, (program, *arguments) in self._accounting.daemons.items() if self._accounting else ():
            self._start(name, *arguments, program=program)
            wait_for(partial(self._listens, name), f"{name} to listen")
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D", "-N", NODE, "-d", f"{self._usr}/sbin/slurmstepd")
        wait_for(lambda: self._are_alive() and self._takes_jobs(), "Slurm's node to take jobs")

    def _listens(self, name: str) -> bool:
        return self._are_alive() and bool(self._accounting and self._accounting.listens(name))

    def _start(self, name: str, *arguments: str, program: str = "") -> None:
        if name in self._daemons and self._daemons[name].poll() is None:
            return
        command, output = [program or f"{self._usr}/sbin/{name}", *arguments], self.folder / "log" / f"{name}.out"
        if _host_name() != socket.gethostname():
            command = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', _host_name(), *command]
        self._daemons[name] = self._keeper.spawn(command, self._environment, self.folder, output, output)

    def _are_alive(self) -> bool:
        for name, daemon in self._daemons.items():
            if daemon.poll() not in (None, -signal.SIGKILL):
                raise SandboxError(f"{name} died:\n{tail(daemon.stderr)}")
        return True

    def _takes_jobs(self) -> bool:
        with contextlib.suppress(SandboxError):
            return self.run("sinfo", "-h", "-n", NODE, "-o", "%T").split()[:1] in (["idle"], ["mixed"], ["allocated"])
        return False


@cache
def _host_name() -> str:
    """Slurm's daemons listen at the address of their host's name, so that has to be a name for loopback."""
    with contextlib.suppress(OSError):
        if socket.gethostbyname(socket.gethostname()) == LOOPBACK:
            return socket.gethostname()
    return "localhost"
