"""Gets the news from one site between polls: its counts while it is quiet, and its changes when they move."""

from gridmanager.core.failures import Failure
from gridmanager.core.polling import PollSchedule
from gridmanager.drivers.requests import ChangesSince, Probe
from gridmanager.service.observe.client import SiteClient
from gridmanager.service.observe.reconciler import Reconciler
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.fleet import Resource, SiteState


class Prober:
    def __init__(
        self,
        site: SiteState,
        schedule: PollSchedule,
        client: SiteClient,
        reconciler: Reconciler,
        settings: CurrentSettings,
    ) -> None:
        self._site, self._schedule, self._client = site, schedule, client
        self._reconciler, self._settings = reconciler, settings

    async def probe(self, resource: Resource) -> None:
        """What the changes don't explain, such as a job that has gone, brings the poll forward."""
        copies, counts = self._reconciler.copies, None
        if not copies.changing and not self._reconciler.has_newcomers:
            counts = await self._client.probe(resource, Probe(resource.target, sorted(self._site.submitters)))
            if isinstance(counts, Failure):
                self._failed()
                return
            if counts is not None and not copies.take_counts(counts):
                self._schedule.all_quiet()
                return
        await self._ask_for_changes(resource)
        if self._reconciler.has_newcomers or (counts is not None and not copies.adds_up()):
            self._schedule.bring_forward()

    async def _ask_for_changes(self, resource: Resource) -> None:
        if (cursor := self._reconciler.copies.cursor) is None:
            return
        request = ChangesSince(resource.target, sorted(self._site.submitters), cursor, self._settings().limits.reply)
        answer = await self._client.probe(resource, request)
        if isinstance(answer, Failure):
            self._failed()
        elif answer:
            self._reconciler.take_changes(answer)

    def _failed(self) -> None:
        self._site.health.call_failed()
        self._schedule.probe_failed()
