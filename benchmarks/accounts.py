"""Real accounts by the hundred, which only this process and its children see."""

import ctypes
import itertools
import os
import pwd
import subprocess
import tempfile
from pathlib import Path

from gridmanager_sandbox import SandboxError

CLONE_NEWNS = 0x20000
FIRST_UID = 200_000


def private_accounts(count: int) -> list[str]:
    """Moves this thread for good into a mount namespace whose /etc/passwd has that many more. It needs root.

    The host's file is not changed, and the namespace ends with its last process.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS):
        raise SandboxError(f"accounts of its own need root and a mount namespace: {os.strerror(ctypes.get_errno())}")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)  # Or the next mount could reach the host.
    taken, group = {account.pw_uid for account in pwd.getpwall()}, pwd.getpwnam("nobody").pw_gid
    uids = itertools.islice((uid for uid in itertools.count(FIRST_UID) if uid not in taken), count)
    accounts = {f"owner{uid}": uid for uid in uids}
    added = [f"{name}:x:{uid}:{group}::/nonexistent:/usr/sbin/nologin" for name, uid in accounts.items()]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*Path("/etc/passwd").read_text().splitlines(), *added, sep="\n", file=file, flush=True)
        os.chmod(file.name, 0o644)
        subprocess.run(["mount", "--no-mtab", "--bind", file.name, "/etc/passwd"], check=True)
    return list(accounts)
