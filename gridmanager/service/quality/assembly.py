"""Puts these parts together."""

from collections.abc import Callable

from gridmanager.report.history import History
from gridmanager.service.observe.assembly import ObserveMode
from gridmanager.service.quality import limits
from gridmanager.service.quality.backfill import Backfill
from gridmanager.service.quality.causes import Causes
from gridmanager.service.quality.downtimes import Downtimes
from gridmanager.service.quality.feeds import Feeds
from gridmanager.service.quality.incidents import Incidents
from gridmanager.service.quality.judge import Judge
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Resource


class Quality:
    """`on_capacity` is told of a resource whose limits have changed, and `on_drains` that the drains have."""

    def __init__(
        self,
        runtime: Runtime,
        observe: ObserveMode,
        history: History,
        drain_file: Facts,
        on_capacity: Callable[[Resource], None],
        on_drains: Callable[[], None],
    ) -> None:
        self._fleet, self._on_drains = observe.fleet, on_drains
        recounts = limits.Recounts(on_capacity)
        self.judge = Judge(runtime, self._fleet, history, recounts.recount)
        self.causes = Causes(runtime, history)
        self.ledger = Ledger(
            runtime,
            self._fleet,
            observe.registry,
            observe.local.state,
            observe.mode,
            self.judge,
            self.causes,
            history,
            observe.listeners,
        )
        self.feeds = Feeds(runtime, self._fleet, drain_file, lambda: self.downtimes.refresh())
        self.downtimes = Downtimes(runtime, self._fleet, drain_file, self._drains_changed)
        self.incidents = Incidents(runtime, self._fleet, history)
        self._tasks = runtime.tasks
        self._backfill = Backfill(runtime, observe.registry, observe.local.state, self.ledger, history)
        observe.listeners.add(self.ledger, self.ledger.misreports, recounts, self.incidents)

    def start(self) -> None:
        for part in (self.downtimes, self.ledger, self.causes, self.judge, self.incidents):
            part.rounds.start()
        self.feeds.start()
        self._tasks.spawn(self._backfill.run())

    def settings_changed(self) -> None:
        self._forget_limits()
        self.feeds.start()
        self.downtimes.refresh()
        self.judge.settings_changed()

    def _drains_changed(self) -> None:
        self._forget_limits()
        self._on_drains()

    def _forget_limits(self) -> None:
        for site in self._fleet.real_sites():
            limits.forget(site)
