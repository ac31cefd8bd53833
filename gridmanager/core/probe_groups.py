"""Which sites share a child for their probes. It asks them one after another, so far sites need more children."""

from collections import deque

MOST_SITES = 20  # In a group, however near they are: those behind a site that hangs have to wait.
MOST_GROUPS = 32  # Past this, probes come late instead of costing more memory.
SAMPLES = 5
ROOMY = 0.7  # A site joins a fuller group than its own only up to this load, or it would go back and forth.


class ProbeGroups:
    """A site's share is the part of `poll.probe_interval` that one probe of it takes. A group's add up to 1."""

    def __init__(self) -> None:
        self._groups: list[dict[str, float]] = [{} for _ in range(MOST_GROUPS)]  # Shares by site.
        self._group_of: dict[str, int] = {}
        self._samples: dict[str, deque[float]] = {}

    def group_of(self, site: str) -> int:
        if site not in self._group_of:
            self._place(site, 1 / MOST_SITES)
        return self._group_of[site]

    def measured(self, site: str, share: float) -> None:
        """The quickest of the last few counts: others include a handshake, or a busy moment at either end."""
        samples = self._samples.setdefault(site, deque(maxlen=SAMPLES))
        samples.append(share)
        if len(samples) > 1:
            self._place(site, min(max(min(samples), 1 / MOST_SITES), 1.0))

    def forget(self, site: str) -> None:
        self._samples.pop(site, None)
        if site in self._group_of:
            del self._groups[self._group_of.pop(site)][site]

    def _place(self, site: str, share: float) -> None:
        present = self._group_of.get(site)
        if present is not None:
            del self._groups[present][site]
        chosen = self._choose(share, present)
        self._groups[chosen][site], self._group_of[site] = share, chosen

    def _choose(self, share: float, present: int | None) -> int:
        loads = [round(sum(group.values()) + share, 6) for group in self._groups]
        if present is not None and loads[present] <= 1:
            return next((group for group in range(present) if share < loads[group] <= ROOMY), present)
        lightest = loads.index(min(loads))
        if present is not None and loads[lightest] > max(1, loads[present] - share):
            return present
        return next((group for group, load in enumerate(loads) if load <= 1), lightest)
