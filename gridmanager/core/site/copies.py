"""What one site has of ours, as its last poll and the changes since have shown it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gridmanager.core.jobs import ENDED, RemoteAd, Status

COUNTED = tuple(status for status in Status if status is not Status.TRANSFERRING_OUTPUT)  # As a probe lists them.


class KnownCopies:
    """While the site is `changing`, its counts are sure to differ, and it is asked for its changes straight away."""

    def __init__(self) -> None:
        self.ads: dict[str, RemoteAd] = {}
        self.cursor: int | None = None
        self.changing = False
        self._counts: Counter[Status | None] = Counter()
        self._probed: list[int] = []
        self._news_since_probed = False

    def take_poll(self, ads: dict[str, RemoteAd], cursor: int | None) -> None:
        self.ads, self.cursor = ads, cursor
        self._counts = Counter([ad.status for ad in ads.values()])
        self._counts[Status.RUNNING] += self._counts.pop(Status.TRANSFERRING_OUTPUT, 0)
        self._probed = [self._counts[status] for status in COUNTED]
        self._news_since_probed = False
        self.changing = self.changing and cursor is not None

    def take_counts(self, counts: Sequence[int]) -> bool:
        """Returns whether they have moved since the last probe or poll, or since the changes that came after it."""
        before, self._probed = self._probed, list(counts)
        had_news, self._news_since_probed = self._news_since_probed, False
        return self._probed != before or (had_news and not self.adds_up())

    def take_changes(self, ads: Iterable[RemoteAd], cursor: int | None) -> None:
        """Answers overlap, so not every ad is news."""
        self.changing = False
        for ad in ads:
            old, self.ads[ad.id] = self.ads.get(ad.id), ad
            self._counts[_counted_as(ad)] += 1
            if old:
                self._counts[_counted_as(old)] -= 1
            self.changing = self.changing or old is None or _progress(old) != _progress(ad)
        self._news_since_probed |= self.changing
        if cursor is not None:
            self.cursor = cursor

    def adds_up(self) -> bool:
        """Whether the changes explain the last probe's counts. Copies that are over may leave at any time."""
        return all(
            count <= self._counts[status] if status in ENDED else count == self._counts[status]
            for status, count in zip(COUNTED, self._probed, strict=True)
        )


def _counted_as(ad: RemoteAd) -> Status | None:
    return Status.RUNNING if ad.status is Status.TRANSFERRING_OUTPUT else ad.status


def _progress(ad: RemoteAd) -> tuple[object, ...]:
    return ad.status, ad.entered, ad.output_ready
