"""A folder that hangs, like one whose NFS server has gone."""

import contextlib
import ctypes
import os
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gridmanager_sandbox.install import SandboxError

# It waits for a line, or for our death. Forcing ends the calls that hang, and the rest keeps `umount` from hanging too.
UNMOUNT = 'read -r _; exec umount --force --lazy --no-canonicalize --internal-only "$0"'


@contextlib.contextmanager
def hung_mount(folder: Path) -> Iterator[None]:
    """Mounts a FUSE file system that nobody serves over `folder`. It needs root.

    Any process that touches a path in the folder, this one included, waits until the block ends, when its call fails.
    The first can be killed meanwhile. The others wait behind it in the kernel, and a kill takes effect only as their
    turn comes. However this process ends, the mount goes, and the folder's own files are back.
    """
    target = folder.resolve(strict=True)
    with contextlib.ExitStack() as stack:
        try:
            device = stack.enter_context(open("/dev/fuse", "r+b", buffering=0))
            options = f"fd={device.fileno()},rootmode={stat.S_IFDIR:o},user_id=0,group_id=0,allow_other"
            if ctypes.CDLL(None, use_errno=True).mount(b"hung", bytes(target), b"fuse", 0, options.encode()):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError as error:
            raise SandboxError(f"a hung mount needs root and /dev/fuse: {error.strerror}") from None
        unmounter = subprocess.Popen(["sh", "-c", UNMOUNT, target], stdin=subprocess.PIPE, start_new_session=True)
        try:
            yield
        finally:
            unmounter.communicate(b"\n")
    if unmounter.returncode:
        raise SandboxError(f"{target} could not be unmounted")
