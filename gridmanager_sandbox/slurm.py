"""One real Slurm cluster on loopback: munged, slurmctld, and a slurmd for its one node. It needs root."""

import contextlib
import os
import signal
import socket
import subprocess
from functools import cache
from pathlib import Path

from gridmanager_sandbox.host import LOOPBACK, make_folder, tail, wait_for, write_public, write_secret
from gridmanager_sandbox.install import STABLE, SandboxError, unpacked
from gridmanager_sandbox.keeper import Keeper, Process

PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge")
PROGRAMS = ["bin/s*", "sbin/slurm*", "sbin/munged"]
TOOLS = ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue")
PARTITIONS = ("main", "long")  # The first is the default.
NODE = "n1"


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
    """It keeps no accounting, so `sacct` fails. The tools in `bin` need no environment, and note their `calls`."""

    def __init__(self, folder: Path, ports: tuple[int, int], keeper: Keeper, cpus: int) -> None:
        if os.geteuid() != 0:
            raise SandboxError("a Slurm cluster needs root")
        self._usr, self._keeper = find(), keeper
        self.folder, self.bin = make_folder(folder), make_folder(folder / "bin")
        self._daemons: dict[str, Process] = {}
        self._environment = {"PATH": "/usr/bin:/bin", "SLURM_CONF": f"{folder}/slurm.conf"}
        for part in ("state", "spool", "log", "munge"):
            make_folder(folder / part)
        write_secret(folder / "munge" / "key", os.urandom(128), "root")
        write_public(folder / "slurm.conf", "".join(f"{name}={to}\n" for name, to in self._settings(ports, cpus)))
        write_public(folder / "cgroup.conf", "CgroupPlugin=disabled\n")
        write_public(folder / "calls", "")
        (folder / "calls").chmod(0o666)
        for tool in TOOLS:
            start = f"SLURM_CONF={folder}/slurm.conf exec {self._usr}/bin/{tool}"
            write_public(self.bin / tool, f'#!/bin/sh\necho "{tool} $*" >> {folder}/calls\n{start} "$@"\n')
            (self.bin / tool).chmod(0o755)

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
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D", "-N", NODE, "-d", f"{self._usr}/sbin/slurmstepd")
        wait_for(lambda: self._are_alive() and self._takes_jobs(), "Slurm's node to take jobs")

    def _start(self, name: str, *arguments: str) -> None:
        if name in self._daemons and self._daemons[name].poll() is None:
            return
        command, output = [f"{self._usr}/sbin/{name}", *arguments], self.folder / "log" / f"{name}.out"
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
