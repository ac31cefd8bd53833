"""A full read of a long local queue, which takes a call for each page."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from gridmanager.access_point.requests import Page, Paging, QueueRead
from gridmanager.service.state.current import Progress


class Pages:
    """`known` are the jobs that have left unless their page has them.

    With `sites_first`, each page is first read for its jobs that are at a site, so that the limit leaves out others.
    """

    def __init__(self, paging: Paging, known: Iterable[str], limit: int, sites_first: bool) -> None:
        rounds = (True, False) if sites_first else (False,)
        self._to_read = deque(Page(number, paging.pages, each) for each in rounds for number in range(paging.pages))
        self.progress, self.left_out = Progress(0, paging.jobs), 0
        self.spare = limit - paging.jobs
        self._known: list[list[str]] = [[] for _ in range(paging.pages)]
        for job in known:
            self._known[Page.holding(job, paging.pages).number].append(job)

    @property
    def done(self) -> bool:
        return not self._to_read

    def coming(self, most: int) -> list[Page]:
        return list(islice(self._to_read, most))

    def took(self, read: QueueRead) -> None:
        """Tells the read which jobs it speaks for."""
        page = self._to_read.popleft()
        read.asked = [] if page.only_at_a_site else self._known[page.number]
        count = self.progress.read + (0 if page.only_at_a_site else len(read.jobs) + read.left_out)
        self.progress = Progress(count, count if self.done else max(count, self.progress.total))
