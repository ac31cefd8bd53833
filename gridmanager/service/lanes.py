"""How many calls of each kind may be under way, and which sites share a child."""

from collections import defaultdict
from typing import NamedTuple

from gridmanager.core.probe_groups import ProbeGroups
from gridmanager.service.state.fleet import Resource, SiteState
from gridmanager.workers.children import Lane


class SharedChild(NamedTuple):
    """A child that a few sites share. A handshake costs as much as ten probes."""

    name: str
    lane: Lane


class Lanes:
    """Each kind of call has its own, so that hung sites can't take the places that polls need."""

    def __init__(self) -> None:
        self.polls = Lane(working=4, most=256, patience=0.25)
        self.pings = Lane(working=4, most=64, patience=0.25, behind=self.polls)
        self.lookups = Lane(working=4, most=16, patience=0.25)  # For sites that are down: they may well hang.
        self.checks = Lane(working=2, most=64, patience=0.25, behind=self.polls)
        self.actions = Lane(working=4, most=64, patience=2)
        self.chores = Lane(working=2, most=16, patience=1)
        self.requests = Lane(working=2, most=8, patience=1)
        self._groups: dict[str, ProbeGroups] = defaultdict(ProbeGroups)  # By owner.
        self._probers: dict[str, SharedChild] = {}

    def prober(self, resource: Resource) -> SharedChild:
        owner = resource.identity.owner
        name = f"{owner} {self._groups[owner].group_of(resource.site.key)}"
        if name not in self._probers:
            # A second child lets the others past a site that hangs.
            self._probers[name] = SharedChild(name, Lane(working=1, most=2, patience=3, behind=self.polls))
        return self._probers[name]

    def probe_took(self, resource: Resource, seconds: float) -> None:
        if interval := resource.site.settings.poll.probe_interval:
            self._groups[resource.identity.owner].measured(resource.site.key, seconds / interval)

    def forget(self, site: SiteState) -> None:
        for groups in self._groups.values():
            groups.forget(site.key)
