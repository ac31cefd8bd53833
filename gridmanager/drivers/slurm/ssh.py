"""The command line of OpenSSH's client, as the job's owner, and what its complaints mean."""

import contextlib
import glob
import os
import re
import shlex
import stat
import tempfile
import zlib
from collections.abc import Mapping
from functools import cache

from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.slurm.names import Login
from gridmanager.drivers.slurm.process import Process

KEPT_FOR = 600  # Seconds for which a connection outlasts its last use.
MOST_JUMPS = 5
PRIVATE_FOLDER = "/tmp/gridmanager-ssh-{uid}"  # A socket's path must be short, and homes may be on NFS.

# An option on the command line wins over the owner's configuration.
_ALWAYS = (
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "PasswordAuthentication=no",
    "NumberOfPasswordPrompts=1",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
)
# ssh runs it in place of a prompt. It answers no question but the one that ssh itself asks about a key.
_ASKPASS = '#!/bin/sh\ncase $1 in "Enter passphrase for key"*) exec cat -- "$GRIDMANAGER_PASSPHRASE";; esac\nexit 1\n'
_COMPLAINTS = (
    (r"Host key verification failed|HOST IDENTIFICATION HAS CHANGED", Cause.UNTRUSTED),
    (r"Permission denied \(|Too many authentication failures|account is currently not available", Cause.DENIED),
    (r"Bad owner or permissions|[Bb]ad configuration option", Cause.DENIED),
    (r"ssh: connect to host.*timed out|timed out during banner exchange", Cause.TIMED_OUT),
    (r"ssh: connect to host|Could not resolve hostname", Cause.REFUSED),
)
_HOST_KEY = "its host key is not the one in the owner's known_hosts, or is not there. Check the key, and add it"
_NO_WAY_THROUGH = (  # With a kept connection, ssh discards what its proxy says.
    "its jump host gave no way through: that is down, can't reach the cluster, refuses the login,"
    " or has a host key that is not in the owner's known_hosts"
)
_HOP = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?P<host>\[.+\]|[^:@]+)(?::(?P<port>[0-9]+))?")


def command(login: Login, program: str, environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that have bash run the program there. It must have no single quote."""
    key, passphrase, folder = _if_there(login.key), _if_there(login.passphrase), _private_folder()
    unlocks = bool(key and passphrase)
    options = [*_ALWAYS, f"BatchMode={'yes' if login.batch_mode and not unlocks else 'no'}"]
    options += ["KbdInteractiveAuthentication=no"] * login.batch_mode
    place = _place(login.user, login.host, login.port)
    theirs = _configuration(place, environment["PATH"])
    jumps, their_path = theirs.get("proxyjump", ""), theirs.get("controlpath")
    options += _through(jumps, options, environment["PATH"])
    options += ["ControlMaster=auto", *[f"ControlPersist={KEPT_FOR}"] * (theirs.get("controlpersist") == "no")]
    if their_path and jumps:  # Its name may depend on the ProxyJump that we replace.
        options.append(f'ControlPath="{their_path.replace("%", "%%")}"')
    elif folder and not their_path:  # A person may have opened theirs with a second factor.
        options.append(f"ControlPath={folder}/%C-{zlib.crc32(os.fsencode(key + jumps)):x}")
    asking = {"SSH_ASKPASS": "/bin/false", "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": "none"}
    if unlocks:
        asking |= {"SSH_ASKPASS": _askpass(folder, os.path.dirname(passphrase)), "GRIDMANAGER_PASSPHRASE": passphrase}
    words = ["ssh", *(f"-o{each}" for each in options), *(("-i", key) * bool(key)), *place]
    return [*words, f"/bin/bash {'-l ' * login.login_shell}-c {shlex.quote(program)}"], {**environment, **asking}


def _place(user: str | None, host: str, port: int | str | None) -> tuple[str, ...]:
    return (*(("-p", str(port)) if port else ()), *(("-l", user) if user else ()), "--", host)


def _through(jumps: str, options: list[str], path: str, room: int = MOST_JUMPS) -> list[str]:
    """The option that stands for a ProxyJump. ssh gives the ssh that it starts for one none of its own options."""
    if not jumps:
        return []
    earlier, _, last = jumps.rpartition(",")
    if not (hop := _HOP.fullmatch(last)) or not room:
        raise CallError(Failure(Cause.DENIED, clipped(f"the owner's ProxyJump loops, or can't be read: {jumps}")))
    place = _place(hop["user"], hop["host"].strip("[]"), hop["port"])
    further = _through(earlier or _configuration(place, path).get("proxyjump", ""), options, path, room - 1)
    given = (f"-o{each.replace('%', '%%')}" for each in (*options, *further))
    return [f"ProxyCommand={shlex.join(['ssh', *given, '-W', '[%h]:%p', *place])}"]


def explain(said: str) -> Failure | None:
    """Of what ssh wrote before it ended, banners included."""
    for pattern, cause in _COMPLAINTS:
        if found := re.search(rf"^.*(?:{pattern}).*", said, re.MULTILINE):
            return Failure(cause, _HOST_KEY if cause is Cause.UNTRUSTED else clipped(found[0]))
    return Failure(Cause.REFUSED, _NO_WAY_THROUGH) if re.search(r"\bUNKNOWN port 65535", said) else None


def _if_there(path: str) -> str:
    path = os.path.expanduser(path)
    return path if os.path.isfile(path) else ""


def _private_folder() -> str:
    """Anyone can take a name in /tmp, so it is the first of the owner's own."""
    usual = PRIVATE_FOLDER.format(uid=os.geteuid())
    with contextlib.suppress(OSError):
        os.mkdir(usual, 0o700)
    if _is_private(usual):
        return usual
    found = min(filter(_is_private, glob.iglob(f"{glob.escape(usual)}-*")), default=None)
    with contextlib.suppress(OSError):
        return found or tempfile.mkdtemp(prefix=f"{usual}-")
    return ""


def _is_private(folder: str) -> bool:
    with contextlib.suppress(OSError):
        status = os.lstat(folder)
        return status.st_uid == os.geteuid() and status.st_mode & 0o170077 == stat.S_IFDIR
    return False


def _askpass(*folders: str) -> str:
    """In the first where a program can be run, which many a /tmp forbids."""
    for path in (f"{folder}/gridmanager-askpass" for folder in folders if folder):
        with contextlib.suppress(OSError):
            if not os.path.exists(path):
                with open(draft := f"{path}.{os.getpid()}", "w") as file:
                    file.write(_ASKPASS)
                os.chmod(draft, 0o700)
                os.rename(draft, path)
        if os.access(path, os.X_OK) and os.lstat(path).st_uid == os.geteuid():
            return path
    return "/bin/false"


@cache
def _configuration(place: tuple[str, ...], path: str) -> dict[str, str]:
    """The owner's for that host."""
    with Process(["ssh", "-G", *place], {"PATH": path}, guarded=True) as ssh:
        lines = os.fsdecode(b"".join(iter(ssh.receive, b""))).splitlines()
    return {name: value for name, _, value in (line.partition(" ") for line in lines)}
