"""Counts how often any process lists a folder."""

import ctypes
import os
import struct
from itertools import pairwise

import pytest

_libc = ctypes.CDLL(None)
_ACCESS, _OPEN = 0x01, 0x20  # Of inotify.
_EVENT = struct.Struct("iIII")
_LANDLOCK_VERSION = (444, None, 0, 1)

needs_landlock = pytest.mark.skipif(_libc.syscall(*_LANDLOCK_VERSION) < 1, reason="the kernel has no Landlock")


class Listings:
    def __init__(self, folder):
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        assert _libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _ACCESS | _OPEN) >= 0

    def stop(self):
        """Returns how many times the folder itself was opened and then read."""
        with open(self._descriptor, "rb", buffering=0) as events:
            data = events.read() or b""
        masks = []
        while data:
            _, mask, _, name_length = _EVENT.unpack_from(data)
            data = data[_EVENT.size + name_length :]
            masks += [] if name_length else [mask]
        return sum(bool(first & _OPEN and second & _ACCESS) for first, second in pairwise(masks))
