"""Finds the events that a log has already, whoever wrote them and in whichever format."""

import os
import re
from collections.abc import Collection, Iterator

from gridmanager.access_point.eventlog.events import RELEASED, SUBMIT
from gridmanager.access_point.eventlog.formats import Job
from gridmanager.core.plans.changes import CLOSES, Kind

CHUNK_BYTES = 1 << 20
REACHES = (2**18, 2**22, 2**26)  # Bytes from the end of a log. The next is searched only while a job is in doubt.

# Every mark begins a line, where quoted text can't be.
_MARK = re.compile(
    rb"""\n(?:
        (?P<number>\d{3})\ \((?P<cluster>\d{1,10})\.(?P<proc>\d{1,10})\.\d+\)
      | \ *(?:<a\ n=)?"(?P<name>EventTypeNumber|Cluster|Proc)"(?:><i>|:\ )(?P<value>\d{1,10})
      | (?:\.\.\.|</c>|\})(?=\n)
    )""",
    re.VERBOSE,
)


def already_logged(descriptor: int, number: Kind, jobs: Collection[Job]) -> set[Job]:
    """Those of `jobs` that have such an event after their last submit event, or for a hold their last release.

    For the end of an outage, they are those that have none open. What lies beyond the last reach is not seen.
    """
    opening, size = CLOSES.get(number), os.fstat(descriptor).st_size
    logged: dict[Job, bool] = {}
    for reach in REACHES:
        for found, job in _whole_events(descriptor, max(size - reach, 0), size):
            if job not in jobs:
                continue
            if found == (opening or SUBMIT) or (found == RELEASED and number == Kind.HELD):
                logged[job] = False
            elif found in (number, SUBMIT):
                logged[job] = True
        if reach >= size or len(logged) == len(jobs):
            break
    return {job for job in jobs if logged.get(job, opening is not None)}


def _whole_events(descriptor: int, start: int, size: int) -> Iterator[tuple[int, Job]]:
    seen: dict[bytes, bytes] = {}
    for chunk in _chunks(descriptor, start, size):
        for number, cluster, proc, name, value in _MARK.findall(chunk):
            if number:
                seen = {b"EventTypeNumber": number, b"Cluster": cluster, b"Proc": proc}
            elif name:
                seen[name] = value
            else:
                if len(seen) == 3:
                    yield int(seen[b"EventTypeNumber"]), (int(seen[b"Cluster"]), int(seen[b"Proc"]))
                seen = {}


def _chunks(descriptor: int, offset: int, size: int) -> Iterator[bytes]:
    """Runs of whole lines, each with a newline at both ends. Of a very long line, only its beginning is sure."""
    rest = b"\n-" if offset else b"\n"  # What begins in the middle of a line must not pass for a mark.
    while offset < size and (data := os.pread(descriptor, CHUNK_BYTES, offset)):
        offset += len(data)
        data = rest + data
        end = data.rfind(b"\n")
        yield data[: end + 1]
        rest = data[end : end + 4096]
