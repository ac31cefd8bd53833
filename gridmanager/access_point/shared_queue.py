"""The local queue as a small batch sees it: its scans go to the service, which joins them with others."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import classad2

from gridmanager.bindings.ads import Ad, Scalar
from gridmanager.bindings.expressions import literal
from gridmanager.bindings.queue import Queue
from gridmanager.core.jobs import Status
from gridmanager.core.lifecycle import EXTERNAL, SCHEDD
from gridmanager.workers.messages import ReadAds, Scan, SetWhere

# No user writes these values, so reading one back shows that our write went through. That isn't so for a hold.
_JOINABLE = {("JobStatus", Status.RUNNING), ("JobStatus", Status.COMPLETED), ("Managed", EXTERNAL), ("Managed", SCHEDD)}


class SharedQueue(Queue):
    """`ask` returns None if the joint scan failed. The batch then makes its own, whose failure has its own cause."""

    def __init__(self, address: str, ask: Callable[[Scan], Any]) -> None:
        super().__init__(address)
        self._ask = ask

    def select(self, jobs: Collection[str], names: Sequence[str] = (), where: str = "true") -> Iterator[Ad]:
        """Ads may have more attributes than those named."""
        texts = self._ask(ReadAds(list(jobs))) if jobs and where == "true" else None
        if texts is not None:
            try:
                return iter([classad2.ClassAd(text) for text in texts.values()])
            except classad2.ClassAdException:
                pass
        return super().select(jobs, names, where)

    def set(self, jobs: Collection[str], name: str, value: Scalar, where: str | None = None) -> int:
        if jobs and where and (name, value) in _JOINABLE:
            return self._set_jointly(jobs, name, value, where)
        return super().set(jobs, name, value, where)

    def _set_jointly(self, jobs: Collection[str], name: str, value: Scalar, where: str) -> int:
        match self._ask(SetWhere(list(jobs), name, value, where)):
            case "all":
                return len(jobs)
            case "none":
                return 0
            case None:
                super().set(jobs, name, value, where)  # Its count tells nothing: the joint write may have landed.
        return len(self.fetch(jobs, ["ClusterId", "ProcId"], f"{name} =?= {literal(value)}"))
