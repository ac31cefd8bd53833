"""Our own settings, with what the administrator has set for the stock gridmanager where ours say nothing."""

from collections.abc import Callable

from gridmanager.access_point.requests import Describe, LocalSchedd
from gridmanager.core.failures import Failure
from gridmanager.drivers import stock_settings
from gridmanager.drivers.stock_settings import Calls
from gridmanager.service.listeners import Listener
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children

READ_EVERY = 12  # Times `local.interval`. Nothing tells us of a condor_reconfig.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 10.0, 60.0


class SettingsInForce(Listener):
    """Call it to get them. `on_change` is told when HTCondor's have changed."""

    def __init__(self, own: Settings, children: Children) -> None:
        self.from_file = self._merged = own
        self.on_change: Callable[[], None] = lambda: None
        self._children, self._is_described = children, False

    def __call__(self) -> Settings:
        return self._merged

    def replace_own(self, own: Settings) -> None:
        self.from_file, self._merged = own, own.inheriting(self._merged.stock)

    def local_described(self, schedd: LocalSchedd) -> None:
        self._is_described = True
        if schedd.stock_settings is None or schedd.stock_settings == self._merged.stock:
            return
        self._merged, children = self.from_file.inheriting(schedd.stock_settings), self._children
        passed_on = tuple(
            stock_settings.passed_on(schedd.stock_settings, each, self.from_file.grid_types)
            for each in (Calls.LOCAL, Calls.SITES)
        )
        if passed_on != (children.for_local_calls, children.for_site_calls):
            children.for_local_calls, children.for_site_calls = passed_on
            children.renew()
        self.on_change()

    def names(self, that_apply: bool) -> str | None:
        """Of HTCondor's settings that we have a use for: those that apply, or those that give way to another."""
        effects = stock_settings.effects(self._merged.stock, self.from_file.own, self.from_file.grid_types)
        return ",".join(name for name, applies, _ in effects if applies is that_apply) or None

    async def read_again(self) -> float:
        """Returns the seconds until the next time."""
        if self._is_described:  # The first read of the queue asks.
            await self.read()
        return min(max(READ_EVERY * self._merged.local.interval, SHORTEST_INTERVAL), LONGEST_INTERVAL)

    async def read(self) -> None:
        """While the schedd can't be asked, what it last said stands."""
        settings = self._merged
        request = Describe(settings.local.schedd, settings.grid_types)
        if not isinstance(found := await self._children.call(request, None, None, settings.poll.timeout), Failure):
            self.local_described(found)
