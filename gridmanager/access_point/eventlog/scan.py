"""Finds the events that a log has already, whoever wrote them and in whichever format."""

import html
import os
import re
from collections.abc import Collection, Iterator, Mapping

from gridmanager.access_point.eventlog.formats import Job
from gridmanager.core.plans.changes import Kind
from gridmanager.core.plans.log_state import Logged, bare

CHUNK_BYTES = 1 << 18  # Far more than any event that matters here.

_END = re.compile(rb"\n(?:\.\.\.|</c>|\})(?=\n)")
_ESCAPE = re.compile(r"\\(?:[0-7]{3}|.)")  # In XML. None stands for a letter or a digit.
# Every mark begins a line, where quoted text can't be.
_MARK = re.compile(
    rb"""\n(?:
        (?P<number>\d{3})\ \((?P<cluster>\d{1,10})\.(?P<proc>\d{1,10})\.\d+\)
      | \ *(?:<a\ n=)?"(?P<name>EventTypeNumber|Cluster|Proc)"(?:><i>|:\ )(?P<value>\d{1,10})
      | \ +(?:GridJobId:|"GridJobId":|<a\ n="GridJobId"><s>)(?P<copy>[^\n]+)
      | (?:\.\.\.|</c>|\})(?=\n)
    )""",
    re.VERBOSE,
)


class TooFarError(Exception):
    """The search would have to go further back than it may, in a log of this size."""

    def __init__(self, size: int) -> None:
        self.size = size


def events_since(descriptor: int, firsts: Mapping[Job, Collection[int]], reach: int | None) -> dict[Job, list[Logged]]:
    """Each job's events, oldest first, from the latest that has one of its numbers in `firsts`.

    The log is read from its end, and no further than that takes.
    """
    size = os.fstat(descriptor).st_size
    found: dict[Job, list[Logged]] = {job: [] for job in firsts}
    left = set(firsts)
    for start, chunk in _chunks_from_the_end(descriptor, size):
        for job, event in reversed(list(_whole_events(chunk, left))):
            if job in left:
                found[job].append(event)
                if event.number in firsts[job]:
                    left.remove(job)
        if not left:
            break
        if start and reach is not None and size - start > reach:
            raise TooFarError(size)
    return {job: events[::-1] for job, events in found.items()}


def _whole_events(chunk: bytes, jobs: Collection[Job]) -> Iterator[tuple[Job, Logged]]:
    seen: dict[bytes, bytes] = {}
    named = b""
    for number, cluster, proc, name, value, copy in _MARK.findall(chunk):
        if number:
            seen = {b"EventTypeNumber": number, b"Cluster": cluster, b"Proc": proc}
        elif name:
            seen[name] = value
        elif copy:
            named = copy
        else:
            if len(seen) == 3 and (job := (int(seen[b"Cluster"]), int(seen[b"Proc"]))) in jobs:
                kind = int(seen[b"EventTypeNumber"])
                yield job, Logged(kind, _copy(named) if kind == Kind.GRID_SUBMIT else "")
            seen, named = {}, b""


def _copy(written: bytes) -> str:
    text = written.decode("latin-1")
    if text.endswith("</s></a>"):
        text = _ESCAPE.sub("", html.unescape(text.removesuffix("</s></a>")))
    return bare(text)


def _chunks_from_the_end(descriptor: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Runs of whole events, each with its offset and with a newline in front."""
    while end:
        start = max(end - CHUNK_BYTES, 0)
        data = os.pread(descriptor, end - start, start)
        if not start:
            yield 0, b"\n" + data
        elif (first := _END.search(data)) and start + first.end() + 1 < end:
            yield start, data[first.end() :]
            start += first.end() + 1
        else:
            yield start, b""
        end = start
