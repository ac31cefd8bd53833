"""How many calls of each kind may be under way, and which sites share a child."""

from collections import defaultdict
from typing import NamedTuple

from gridmanager.service.state.fleet import Resource
from gridmanager.workers.children import Lane

SITES_PER_PROBER = 20  # As many as one child can ask in 5 s when they are far away.


class Prober(NamedTuple):
    """A child that a few sites share for good. A handshake costs as much as ten probes."""

    name: str
    lane: Lane


class Lanes:
    """Each kind of call has its own, so that hung sites and long transfers can't take the places that polls need."""

    def __init__(self) -> None:
        self.polls = Lane(working=4, most=256, patience=0.25)
        self.pings = Lane(working=4, most=64, patience=0.25)
        self.checks = Lane(working=2, most=64, patience=0.25, behind=self.polls)
        self.actions = Lane(working=4, most=64, patience=2)
        self.transfers = Lane(working=4, most=48, patience=5)
        self.scans = Lane(working=1, most=8, patience=2)
        self.chores = Lane(working=2, most=16, patience=1)
        self.requests = Lane(working=2, most=8, patience=1)
        self._places: dict[str, dict[str, int]] = defaultdict(dict)  # By owner, then by site.
        self._probers: dict[str, Prober] = {}

    def prober(self, resource: Resource) -> Prober:
        owner = resource.identity.owner
        places = self._places[owner]
        name = f"{owner} {places.setdefault(resource.site.key, len(places)) // SITES_PER_PROBER}"
        if name not in self._probers:
            self._probers[name] = Prober(name, Lane(working=1, most=SITES_PER_PROBER, patience=1, behind=self.polls))
        return self._probers[name]
