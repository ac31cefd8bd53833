"""A full read of a long local queue, which takes a call for each page."""

from collections.abc import Iterable

from gridmanager.access_point.requests import Page, Paging, QueueRead
from gridmanager.core.fairness import within_limit
from gridmanager.core.jobs import LocalJob
from gridmanager.service.state.current import Progress


class Pages:
    """`known` are the jobs that have left unless their page has them. `limit` is that on jobs."""

    def __init__(self, paging: Paging, known: Iterable[str], limit: int) -> None:
        self.next, self.progress = Page(0, paging.pages), Progress(0, paging.jobs)
        self._limit = limit
        self.gathered: list[LocalJob] = []
        self.rest = QueueRead(0.0, {}, None, groups={})  # What the pages so far say besides their jobs.
        self._known: list[list[str]] = [[] for _ in range(paging.pages)]
        for job in known:
            self._known[Page.holding(job, paging.pages).number].append(job)

    @property
    def done(self) -> bool:
        return self.next.number == self.next.of

    def took(self, read: QueueRead) -> None:
        """Tells the read which jobs it speaks for."""
        read.asked = self._known[self.next.number]
        self.next = Page(self.next.number + 1, self.next.of)
        count = self.progress.read + len(read.jobs) + read.left_out
        self.progress = Progress(count, count if self.done else max(count, self.progress.total))

    def gather(self, read: QueueRead) -> None:
        self.gathered += read.decoded()
        kept = within_limit(self.gathered, self._limit)
        self.rest.left_out += read.left_out + len(self.gathered) - len(kept)
        self.gathered = kept
        self.rest.asked_at = self.rest.asked_at or read.asked_at
        self.rest.groups |= read.groups
