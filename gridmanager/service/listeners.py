"""What observing tells the rest of the service. `Daemon` says who listens."""

from collections.abc import Collection

from gridmanager.core.failures import Failure
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob


class Listener:
    """A listener overrides the calls that it cares about."""

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        """There is news of these jobs, from either queue. Those that have left are `departed`."""

    def resource_changed(self, resource: Resource) -> None:
        """Its health is not what it was."""

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        """A full poll is over, and what it showed has been applied."""

    def site_forgotten(self, site: SiteState) -> None:
        """It has had no jobs for `poll.forget_after`."""

    def local_changed(self) -> None:
        """The local schedd has gone or come back."""


class Listeners(Listener):
    """Passes each call on, in the order in which the listeners were added."""

    def __init__(self) -> None:
        self._all: list[Listener] = []

    def add(self, *listeners: Listener) -> None:
        self._all += listeners

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        for each in self._all:
            each.jobs_changed(jobs)

    def resource_changed(self, resource: Resource) -> None:
        for each in self._all:
            each.resource_changed(resource)

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        for each in self._all:
            each.site_polled(site, failure)

    def site_forgotten(self, site: SiteState) -> None:
        for each in self._all:
            each.site_forgotten(site)

    def local_changed(self) -> None:
        for each in self._all:
            each.local_changed()
