"""A login node of a Slurm cluster: an unprivileged sshd on loopback, behind a link. It admits keys to one account."""

import pwd
import socket
import subprocess
from collections.abc import Sequence
from functools import cache
from glob import glob
from pathlib import Path

import psutil

from gridmanager_sandbox.blahp import Blahp
from gridmanager_sandbox.host import LOOPBACK, make_folder, tail, wait_for, write_program, write_public, write_secret
from gridmanager_sandbox.install import STABLE, Installation, SandboxError, unpacked
from gridmanager_sandbox.keeper import Keeper, Process
from gridmanager_sandbox.link import Link
from gridmanager_sandbox.service import Service

PACKAGES = ("openssh-server", "openssh-client", "libnss-wrapper")
PROGRAMS = ["sbin/sshd", "lib/openssh/sshd-*", "bin/ssh", "bin/ssh-keygen"]
# Stock draws its tunnel's port from the ephemeral range, and holds its jobs if that is taken. Here the busy access
# point is the login node too, so that would happen often. Its copy of remote_gahp draws from below that range.
TUNNEL_PORTS = ("${RANDOM}+32768", "${RANDOM}%16384+16384")


@cache
def find() -> Path:
    return unpacked("openssh", STABLE, PACKAGES[0], PROGRAMS, "An sshd needs a Debian host.", PACKAGES[1:])


class LoginNode:
    """The host's accounts have no home and no shell, so sshd is shown an `account` that has.

    The ssh in `bin` reads each owner's configuration from `client(owner)`. The stock gridmanager needs the `settings`.

    A login prints a banner, and its profile has the cluster's tools. Nothing else is installed for the account.
    """

    def __init__(
        self, folder: Path, port: int, keeper: Keeper, owners: Sequence[str], tools: Path, condor: Installation
    ) -> None:
        self._usr, self._keeper, self._port = find(), keeper, port
        self.folder, self.account = make_folder(folder), owners[-1]
        self.home, self.bin = make_folder(folder / "home", self.account), make_folder(folder / "bin")
        self.link = Link(LOOPBACK, 0, port, 0)
        self.resource = f"batch slurm {self.account}@{LOOPBACK}:{self.link.port}"
        self._sshd: Process | None = None
        self._configure_server(tools)
        host_key = self.new_key(folder / "host_key", self.account)
        keys = [self._configure_client(owner, host_key) for owner in owners]
        write_public(folder / "authorized_keys", "".join(keys))
        write_program(self.bin / "ssh", f'exec {self._usr}/bin/ssh -F "{folder}/client-$(id -un)/config" "$@"')
        remote_gahp = folder / "remote_gahp"
        if TUNNEL_PORTS[0] not in (script := condor.program("remote_gahp").read_text()):
            raise SandboxError("this HTCondor's remote_gahp chooses its tunnel's port in a new way")
        write_public(remote_gahp, script.replace(*TUNNEL_PORTS))
        write_program(self.bin / "remote_gahp", f'PATH={self.bin}:$PATH exec bash {remote_gahp} "$@"')
        self.settings: dict[str, object] = {"REMOTE_GAHP": self.bin / "remote_gahp"}

    def client(self, owner: str) -> Path:
        """The folder with the owner's `config`, `known_hosts` and `key`."""
        return self.folder / f"client-{owner}"

    def serve(self, service: Service) -> None:
        """Gives it this node's ssh, from its next start."""
        service.env["PATH"] = f"{self.bin}:{service.env['PATH']}"

    def with_blahp(self, blahp: Blahp) -> str:
        """The GridResource for the stock gridmanager too, which needs that there, and takes a greeting for a reply."""
        (self.home / ".hushlogin").touch()
        return f"{self.resource} --rgahp-glite {blahp.folder} --rgahp-nokey"

    def sandboxes(self) -> list[Path]:
        """The folders that jobs have there."""
        return [Path(each) for each in glob(f"{self.home}/bosco/sandbox/*/*/*")]

    def new_key(self, path: Path, owner: str, passphrase: str = "") -> str:
        """Returns the public half."""
        subprocess.run([self._usr / "bin/ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
        write_secret(path, path.read_bytes(), owner)
        return path.with_name(f"{path.name}.pub").read_text()

    def _configure_client(self, owner: str, host_key: str) -> str:
        client = make_folder(self.client(owner), owner)
        write_public(client / "known_hosts", f"[{LOOPBACK}]:{self.link.port} {host_key}")
        write_public(client / "config", f"IdentityFile {client}/key\nUserKnownHostsFile {client}/known_hosts\n")
        return self.new_key(client / "key", owner)

    def _configure_server(self, tools: Path) -> None:
        folder, account = self.folder, pwd.getpwnam(self.account)
        write_public(folder / "passwd", f"{self.account}:x:{account.pw_uid}:{account.pw_gid}::{self.home}:/bin/bash\n")
        write_public(folder / "banner", "Authorized use only.\n")
        write_public(self.home / ".bash_profile", f"PATH={tools}:$PATH\n[ -e ~/.hushlogin ] || echo Welcome. 7 jobs.\n")
        settings = {
            "ListenAddress": f"{LOOPBACK}:{self._port}",
            "HostKey": folder / "host_key",
            "AuthorizedKeysFile": folder / "authorized_keys",
            "Banner": folder / "banner",
            "SshdSessionPath": self._usr / "lib/openssh/sshd-session",
            "SshdAuthPath": self._usr / "lib/openssh/sshd-auth",
            "PidFile": "none",
            **dict.fromkeys(("StrictModes", "PerSourcePenalties", "KbdInteractiveAuthentication"), "no"),
        }
        write_public(folder / "sshd_config", "".join(f"{name} {to}\n" for name, to in settings.items()))

    def revive(self) -> None:
        if self._sshd and self._sshd.poll() is None:
            return
        account, log = pwd.getpwnam(self.account), self.folder / "sshd.out"
        wrapper = next(self._usr.glob("lib/*-linux-gnu/libnss_wrapper.so"))
        command = [
            *("setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups", "env"),
            *(f"LD_PRELOAD={wrapper}", f"NSS_WRAPPER_PASSWD={self.folder}/passwd", "NSS_WRAPPER_GROUP=/etc/group"),
            *(f"{self._usr}/sbin/sshd", "-D", "-e", "-f", f"{self.folder}/sshd_config"),
        ]
        sshd = self._sshd = self._keeper.spawn(command, {"PATH": "/usr/bin:/bin"}, self.folder, log, log)
        wait_for(lambda: sshd.poll() is not None or self._listens(), "sshd to listen")
        if sshd.poll() is not None:
            raise SandboxError(f"sshd died:\n{tail(log)}")

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self._port)) == 0

    def drop_connections(self) -> None:
        """What they had started sees its input end, as when a network fails."""
        for each in psutil.Process(self._sshd.pid).children(recursive=True) if self._sshd else ():
            try:
                if each.name().startswith("sshd"):
                    each.kill()
            except psutil.NoSuchProcess:
                continue

    def kill(self) -> None:
        """Until `revive`."""
        if self._sshd and self._sshd.poll() is None:
            self.drop_connections()
            self._sshd.kill()
