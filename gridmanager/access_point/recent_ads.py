"""The ads that the writer has lately read, kept for as long as the job queue log shows that nobody else wrote to them.

A job's steps follow one another within seconds, and each read of it makes the schedd fork and walk its whole queue.
Whatever a user does to a job is in that log before the user is told that it is done.
"""

import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from gridmanager.access_point import queue_log
from gridmanager.access_point.requests import Cursor
from gridmanager.bindings.ads import Ad, parsed, print_ad
from gridmanager.core.jobs import ABORT_IS_OURS, CLAIM, DONE_UNLESS_REMOVED

KEPT_FOR = 20.0  # Seconds. A schedd leaves some of its own changes out of the log, or logs them late.
MOST_ADS = 3000
LARGEST_AD = 16_000  # Characters.
# Values that refer to nothing, and mean the same in the log's syntax as in ours.
_PLAIN = re.compile(rb'"[ !#-\[\]-~]{0,1000}"|-?\d{1,18}(\.\d{1,30})?([eE][-+]?\d{1,3})?|true|false|undefined')
_OURS = {each.encode() for each in (CLAIM, DONE_UNLESS_REMOVED, ABORT_IS_OURS)}  # They refer to what every read takes.


@dataclass(slots=True)
class _Kept:
    """`names` are those that were asked for, or None for all. The log has yet to show the writes in `written`."""

    ad: Ad
    names: frozenset[str] | None
    read_at: float
    written: list[str] = field(default_factory=list)

    def take(self, entry: queue_log.Entry) -> bool:
        """False unless it is one of our writes, or one that the schedd adds to such a write."""
        name = entry.name.decode()
        if entry.operation != queue_log.SET or not (_PLAIN.fullmatch(entry.value) or entry.value in _OURS):
            return False
        if (lower := name.lower()) in self.written:
            self.written.remove(lower)
        elif ("jobstatus" if lower == "lastjobstatus" else lower.removesuffix("_raw")) not in self.written:
            return False
        self.ad[name] = parsed(entry.value.decode())
        return True


class RecentAds:
    """One child's. It may forget any ad at any time, and the schedd is then asked."""

    def __init__(self) -> None:
        self._source: tuple[str, str] | None = None
        self._cursor: Cursor | None = None
        self._kept: dict[str, _Kept] = {}

    def follow(self, address: str, journal: str | None) -> None:
        source = (address, journal) if journal else None
        if source != self._source:
            self._source, self._cursor, self._kept = source, None, {}

    def find(self, jobs: Collection[str], names: Collection[str]) -> dict[str, Ad]:
        """Those that are known with these attributes, or with none named, whole. Call it before asking for the rest."""
        self._catch_up()
        wanted = _lower(names)
        found = ((job, kept) for job in jobs if (kept := self._kept.get(job)))
        return {job: kept.ad for job, kept in found if kept.names is None or (wanted and wanted <= kept.names)}

    def keep(self, ads: Iterable[tuple[str, Ad]], names: Collection[str]) -> Iterable[tuple[str, Ad]]:
        """Passes on the ads that the schedd has just given."""
        asked_for, now = _lower(names) or None, time.monotonic()
        for job, ad in ads:
            self._kept.pop(job, None)
            if self._cursor and len(self._kept) < MOST_ADS and len(print_ad(ad)) <= LARGEST_AD:
                self._kept[job] = _Kept(ad, asked_for, now)
            yield job, ad

    def writing(self, jobs: Iterable[str], name: str) -> None:
        for kept in filter(None, map(self._kept.get, jobs)):
            kept.written.append(name.lower())

    def forget(self, jobs: Iterable[str]) -> None:
        for job in jobs:
            self._kept.pop(job, None)

    def _catch_up(self) -> None:
        if not self._source:
            return
        journal, oldest = self._source[1], time.monotonic() - KEPT_FOR
        kept = {job: each for job, each in self._kept.items() if each.read_at > oldest}
        found = queue_log.entries(journal, self._cursor) if kept and self._cursor else None
        self._kept = {}
        if found is None:
            self._cursor = queue_log.end(journal)
            return
        entries, self._cursor = found
        clusters = set()
        for entry in entries:
            if entry.proc == b"-1":
                clusters.add(entry.cluster.decode())
            elif (job := f"{entry.cluster.decode()}.{entry.proc.decode()}") in kept and not kept[job].take(entry):
                del kept[job]
        self._kept = {
            job: each for job, each in kept.items() if not each.written and job.partition(".")[0] not in clusters
        }


def _lower(names: Iterable[str]) -> frozenset[str]:
    return frozenset(map(str.lower, names))
