"""Finds out which jobs changed by following the schedd's job queue log, which costs the schedd nothing.

The log only says where to look. What a job holds is always asked of the schedd.
"""

import os
import re
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from gridmanager.access_point.requests import Cursor

LARGEST_BACKLOG = 2**26  # Bytes. Beyond this, reading the whole queue is as cheap.
# 101 makes an ad, 102 destroys one, 103 sets an attribute and 104 deletes one. Proc -1 is a cluster's shared ad.
_ENTRY = re.compile(rb"^10([1-4]) 0*([1-9]\d*)\.(-1|\d+)\b(?: (\w*))?", re.MULTILINE)
_ROUTINE = (b"JobLeaseExpiration", b"LastRemoteStatusUpdate")
_OF_A_USER = re.compile(rb"^10[1-4] 0+\.[1-9]", re.MULTILINE)  # The records of users are in cluster 0.


def _place(file: BinaryIO) -> Cursor:
    status = os.fstat(file.fileno())
    return Cursor(file.readline(200), status.st_ino, status.st_size)


def end(path: str) -> Cursor | None:
    """The start of the last line, since the schedd may be half way through it."""
    try:
        with open(path, "rb") as file:
            place = _place(file)
            start = file.seek(max(place.offset - 4096, 0))
            return Cursor(place.header, place.inode, start + file.read(place.offset - start).rfind(b"\n") + 1)
    except OSError:
        return None


class Changes(NamedTuple):
    jobs: set[str]
    cursor: Cursor
    edited: set[str]


def changes(path: str, cursor: Cursor, names: Iterable[str], suspects: Iterable[str] = ()) -> Changes | None:
    """The jobs that came, went, or had one of these attributes written. None if the log can't tell.

    Of the `suspects`, those are `edited` that had any attribute written, other than as a matter of routine.
    """
    try:
        with open(path, "rb") as file:
            place = _place(file)
            backlog = place.offset - cursor.offset
            if (place.header, place.inode) != (cursor.header, cursor.inode) or not 0 <= backlog <= LARGEST_BACKLOG:
                return None
            file.seek(cursor.offset)
            data = file.read(backlog)
    except OSError:
        return None
    data = data[: data.rfind(b"\n") + 1]
    watched = {name.lower().encode() for name in names}
    jobs, new_clusters = set(), set()
    wanted, edited = {job.encode() for job in suspects}, set()
    for operation, cluster, proc, name in _ENTRY.findall(data):
        if wanted and cluster + b"." + proc in wanted and name not in _ROUTINE:
            edited.add(f"{int(cluster)}.{int(proc)}")
        if operation in b"34" and name.lower() not in watched:
            continue
        if proc != b"-1":
            jobs.add(cluster + b"." + proc)
        elif operation == b"1":
            new_clusters.add(cluster)
        elif operation != b"2" and cluster not in new_clusters:
            return None
    accounts = {} if _OF_A_USER.search(data) else dict(cursor.accounts)
    cursor = Cursor(cursor.header, cursor.inode, cursor.offset + len(data), accounts)
    return Changes({job.decode() for job in jobs}, cursor, edited)
