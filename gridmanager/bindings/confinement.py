"""Runs a transfer from a site in a thread that can reach one folder, and no other file.

HTCondor's library writes wherever the site's ad says, and reads and runs what that names. Landlock confines the thread.
On a kernel without it, a child of a root service keeps the one capability that it needs to chroot the thread instead.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from concurrent.futures.thread import ThreadPoolExecutor

from gridmanager.bindings.configuration import override
from gridmanager.core.failures import CallError, Cause, Failure

# From linux/landlock.h, and the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_RIGHTS = {1: 2**13 - 1, 2: 2**14 - 1, 3: 2**15 - 1}  # All that each version of Landlock knows, up to truncation.
_WRITE_FILE, _READ_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE, _TRUNCATE = (1 << bit for bit in (1, 3, 5, 7, 8, 14))
_ALLOWED = _WRITE_FILE | _READ_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _TRUNCATE

_PR_SET_KEEPCAPS, _PR_SET_NO_NEW_PRIVS = 8, 38
_CAPABILITIES_VERSION, _CAP_SYS_CHROOT = 0x20080522, 1 << 18
_CLONE_FS = 0x200
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def keeping_chroot() -> Iterator[None]:
    """Goes around giving up root. The capability is only permitted, and no program that the child starts gets it."""
    if os.geteuid() != 0 or _has_landlock():
        yield
        return
    _libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    try:
        yield
    finally:
        _libc.prctl(_PR_SET_KEEPCAPS, 0, 0, 0, 0)
    try:
        _set_capabilities(0, _CAP_SYS_CHROOT)
    except PermissionError:  # The service doesn't have it.
        _set_capabilities(0, 0)


def _has_landlock() -> bool:
    try:
        os.close(_ruleset("/"))
    except OSError:
        return False
    return True


def run_in(folder: str, transfer: Callable[[], object]) -> None:
    """The folder is its working directory. It can't read a credential, so it must resume a session with the site."""
    # A site could otherwise have us run a plug-in, or sign a URL with any file as the key.
    for setting in ("ENABLE_URL_TRANSFERS", "SIGN_S3_URLS"):
        override(setting, "false")

    def confined() -> None:
        _confine_thread()
        transfer()

    with contextlib.chdir(folder), ThreadPoolExecutor(1) as thread:
        thread.submit(confined).result()


def obstacle() -> str | None:
    """Why this process, as it is now, can't confine a transfer."""
    try:
        run_in("/", lambda: None)
    except CallError as error:
        return error.failure.reason
    return None


def _confine_thread() -> None:
    try:
        _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        if _has_landlock():
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, ruleset := _ruleset("."))
                _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
        else:
            _checked(_libc.unshare(_CLONE_FS))
            _set_capabilities(_CAP_SYS_CHROOT, _CAP_SYS_CHROOT)
            os.chroot(".")
            _set_capabilities(0, 0)
    except OSError as error:
        reason = (
            f"a transfer from a site can't be confined: Landlock is not available, nor is chroot ({error.strerror})."
            " Run the service as root, or on a kernel with Landlock, and under this release's systemd units"
        )
        raise CallError(Failure(Cause.CRASHED, reason, local=True)) from None


def _ruleset(folder: str) -> int:
    rights = _RIGHTS[min(_checked(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)), 3)]
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0))
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        on_failure.callback(os.close, ruleset)
        always.callback(os.close, beneath := os.open(folder, os.O_PATH))
        _checked(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", _ALLOWED & rights, beneath), 0))
        on_failure.pop_all()
    return ruleset


def _set_capabilities(effective: int, permitted: int) -> None:
    """Of this thread alone."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_VERSION, 0))
    _checked(_libc.capset(header, struct.pack("=6I", effective, permitted, 0, 0, 0, 0)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
