"""What the parts of the service tell one another. `ObserveMode` keeps the listeners."""

from collections.abc import Callable, Collection

from gridmanager.access_point.requests import LocalSchedd
from gridmanager.core.credentials import Inspection
from gridmanager.core.failures import Failure
from gridmanager.core.outcomes import Outcome
from gridmanager.service.state.fleet import Resource, SiteState, TrackedJob


class Listener:
    """A listener overrides the calls that it cares about."""

    def jobs_read(self, jobs: Collection[TrackedJob]) -> None:
        """The local queue has news of these jobs. `jobs_changed` follows."""

    def jobs_came_early(self, jobs: Collection[TrackedJob]) -> None:
        """They wait to be submitted, and the first read of the local queue is still under way."""

    def jobs_changed(self, jobs: Collection[TrackedJob]) -> None:
        """There is news of these jobs, from either queue. Those that have left are `departed`."""

    def copy_left(self, resource: Resource, remote_id: str) -> None:
        """A job no longer points to a copy that the site may still have."""

    def held_as_missing(self, job: TrackedJob) -> None:
        """Its manager noticed before we did."""

    def resource_added(self, resource: Resource) -> None:
        """Its site may be new too."""

    def credential_inspected(self, resource: Resource, inspection: Inspection) -> None:
        """Its files are not what they were."""

    def resource_changed(self, resource: Resource) -> None:
        """Its health is not what it was."""

    def resource_forgotten(self, resource: Resource) -> None:
        """It has had no jobs for `poll.forget_after`, or its room is needed."""

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        """A full poll is over, and what it showed has been applied."""

    def site_forgotten(self, site: SiteState) -> None:
        """Its last resource has been forgotten."""

    def local_described(self, schedd: LocalSchedd) -> None:
        """The local schedd has said how it is configured, and its queue is about to be read."""

    def outcome_counted(self, site: SiteState, outcome: Outcome) -> None:
        """It has been added to the totals."""

    def local_changed(self) -> None:
        """The local schedd has gone or come back, or the first read of a long queue has begun or failed."""


class Listeners(Listener):
    """Passes each call on, in the order in which the listeners were added."""

    def __init__(self) -> None:
        self._all: list[Listener] = []
        for name in vars(Listener):
            if not name.startswith("_"):
                setattr(self, name, self._passing_on(name))

    def add(self, *listeners: Listener) -> None:
        self._all += listeners

    def _passing_on(self, name: str) -> Callable[..., None]:
        def pass_on(*arguments: object) -> None:
            for each in self._all:
                getattr(each, name)(*arguments)

        return pass_on
