"""Feeds and serves the metrics. Only a service with `metrics.listen` loads this, and the web server with it."""

from collections.abc import Callable

from gridmanager.core.failures import Failure
from gridmanager.core.outcomes import Outcome
from gridmanager.report.metrics import Metrics
from gridmanager.report.metrics_server import MetricsServer
from gridmanager.report.samples import Snapshot
from gridmanager.service.listeners import Listener
from gridmanager.service.state.fleet import NOWHERE, Resource, SiteState


class Exporter(Listener):
    def __init__(self, address: tuple[str, int]) -> None:
        self.metrics, self._address = Metrics(), address
        self._server: MetricsServer | None = None

    def resource_added(self, resource: Resource) -> None:
        if (name := resource.site.name) is not NOWHERE:
            self.metrics.add_site(name.schedd, name.pool)

    def outcome_counted(self, site: SiteState, outcome: Outcome) -> None:
        self.metrics.count_outcome(site.name.schedd, site.name.pool, outcome)

    def site_polled(self, site: SiteState, failure: Failure | None) -> None:
        if failure:
            self.metrics.count_failure(site.name.schedd, site.name.pool, failure.cause)

    def site_forgotten(self, site: SiteState) -> None:
        self.metrics.forget(site.name.schedd, site.name.pool)

    def listen(self, snapshot: Callable[[], Snapshot], ready: Callable[[], bool]) -> None:
        """Raises OSError if it can't."""
        self._server = MetricsServer(self.metrics, self._address, snapshot, ready)

    def close(self) -> None:
        if self._server:
            self._server.close()
