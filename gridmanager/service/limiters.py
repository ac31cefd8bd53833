"""How many calls of each kind may be under way, and which sites share a child."""

from collections import Counter, defaultdict
from typing import NamedTuple

from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.workers.limiter import Limiter

# A child asks its sites one after another, and a busy one across an ocean takes a second and a half each time.
FEW_SITES, SITES_PER_CHILD = 3, 10
FEW_CHILDREN = 16  # Up to this many in all, each has only few sites.
MOST_SHARED = 32  # Children of one owner. Past that, probes come late instead of costing more memory.
LARGE_POLL = 10_000  # Jobs.


class SharedChild(NamedTuple):
    """A child that a few sites share. A handshake costs as much as ten probes."""

    name: str
    limiter: Limiter


class Limiters:
    """Each kind of call has its own, so that hung sites can't take the places that polls need."""

    def __init__(self) -> None:
        self.polls = Limiter(working=4, most=256, patience=0.25)
        self._large_polls = Limiter(working=2, most=16, patience=20)
        self.pings = Limiter(working=4, most=64, patience=0.25, behind=self.polls)
        self.silent = Limiter(working=8, most=8, patience=0.25)  # Pings of sites that seem frozen.
        self.lookups = Limiter(working=4, most=16, patience=0.25)  # For sites that are down: they may well hang.
        self.checks = Limiter(working=2, most=64, patience=0.25, behind=self.polls)
        self.actions = Limiter(working=4, most=64, patience=2)
        self.chores = Limiter(working=2, most=16, patience=1)
        self.requests = Limiter(working=2, most=8, patience=1)
        self._children: dict[str, SharedChild] = {}
        self._sites: dict[SiteState, tuple[str, int]] = {}  # The owner and the number of each one's child.
        self._loads: defaultdict[str, Counter[int]] = defaultdict(Counter)  # By owner.

    def for_poll(self, jobs: int) -> Limiter:
        """A large one keeps a processor busy for seconds. Many at once would all run out of time, again and again."""
        return self._large_polls if jobs > LARGE_POLL else self.polls

    def shared_child(self, resource: Resource) -> SharedChild:
        """Only a site that can be probed is asked so often that it has to keep its place."""
        site, owner, number = resource.site, resource.identity.owner, 0
        if site.kind.probes:
            if site not in self._sites or self._sites[site][0] != owner:
                self.forget(site)
                loads, children = self._loads[owner], sum(len(+each) for each in self._loads.values())
                room = FEW_SITES if children < FEW_CHILDREN else SITES_PER_CHILD
                number = min(range(MOST_SHARED), key=lambda each: loads[each] // room)
                self._sites[site] = owner, number
                loads[number] += 1
            number = self._sites[site][1]
        if (name := f"{owner} {number}") not in self._children:
            # A second child lets the others past a site that hangs.
            self._children[name] = SharedChild(name, Limiter(working=1, most=2, patience=3, behind=self.polls))
        return self._children[name]

    def forget(self, site: SiteState) -> None:
        if place := self._sites.pop(site, None):
            self._loads[place[0]][place[1]] -= 1
