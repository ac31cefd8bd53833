"""Finds out which jobs changed by following the schedd's job queue log, which costs the schedd nothing.

The log says where to look. It is no copy of the queue: a schedd also changes ads without a word in it.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from gridmanager.access_point.requests import Cursor

LARGEST_BACKLOG = 2**26  # Bytes. Beyond this, reading the whole queue is as cheap.
# 101 makes an ad, 102 destroys one, 103 sets an attribute and 104 deletes one. Proc -1 is a cluster's shared ad.
_ENTRY = re.compile(rb"^10([1-4]) 0*([1-9]\d*)\.(-1|\d+)\b(?: (\w*))?", re.MULTILINE)
_WITH_VALUE = re.compile(_ENTRY.pattern + rb" ?(.*)", re.MULTILINE)
SET = b"3"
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


def _since(path: str, cursor: Cursor) -> bytes | None:
    """The whole lines that have been added. None if the log can't tell."""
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
    return data[: data.rfind(b"\n") + 1]


class Entry(NamedTuple):
    operation: bytes
    cluster: bytes
    proc: bytes
    name: bytes
    value: bytes


def entries(path: str, cursor: Cursor) -> tuple[Iterator[Entry], Cursor] | None:
    """Those about jobs and clusters, in order, and where they end."""
    if (data := _since(path, cursor)) is None:
        return None
    found = (Entry._make(each.groups(b"")) for each in _WITH_VALUE.finditer(data))
    return found, Cursor(cursor.header, cursor.inode, cursor.offset + len(data))


class Changes(NamedTuple):
    jobs: set[str]
    cursor: Cursor
    edited: set[str]
    clusters: set[int]


def changes(path: str, cursor: Cursor, names: Iterable[str], suspects: Iterable[str] = ()) -> Changes | None:
    """The jobs that came or went, and those and the clusters with one of these attributes written. None if unknown.

    Of the `suspects`, those are `edited` that had any attribute written, other than as a matter of routine.
    """
    if (data := _since(path, cursor)) is None:
        return None
    watched = {name.lower().encode() for name in names}
    jobs, clusters, new_clusters = set(), set(), set()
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
            clusters.add(int(cluster))
    accounts = {} if _OF_A_USER.search(data) else dict(cursor.accounts)
    cursor = Cursor(cursor.header, cursor.inode, cursor.offset + len(data), accounts)
    return Changes({job.decode() for job in jobs}, cursor, edited, clusters)
