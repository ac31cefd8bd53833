"""Puts these parts together."""

from collections.abc import Callable

from gridmanager.report.history import History
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.quality import limits
from gridmanager.service.quality.downtimes import Downtimes
from gridmanager.service.quality.judge import Judge
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import Resource
from gridmanager.service.tasks import Tasks


class Quality:
    """`on_room` is told of a resource whose limits have changed, and `on_drains` that the drains have."""

    def __init__(
        self,
        tracker: Tracker,
        settings: CurrentSettings,
        calls: Calls,
        history: History,
        drain_file: Facts,
        announcer: Announcer,
        tasks: Tasks,
        on_room: Callable[[Resource], None],
        on_drains: Callable[[], None],
    ) -> None:
        self._fleet, self._on_drains = tracker.fleet, on_drains
        recounts = limits.Recounts(on_room)
        self.judge = Judge(self._fleet, settings, history, announcer, tasks, recounts.recount)
        self.ledger = Ledger(tracker, self.judge, settings, calls, history, tasks)
        self.downtimes = Downtimes(self._fleet, settings, drain_file, history, announcer, tasks, self._drains_changed)
        self.listeners = (self.ledger, recounts)
        self.rounds = [self.downtimes.rounds, self.ledger.rounds, self.judge.rounds]

    def settings_changed(self) -> None:
        self._forget_limits()
        self.downtimes.refresh()
        self.judge.settings_changed()

    def _drains_changed(self) -> None:
        self._forget_limits()
        self._on_drains()

    def _forget_limits(self) -> None:
        for site in self._fleet.real_sites():
            limits.forget(site)
