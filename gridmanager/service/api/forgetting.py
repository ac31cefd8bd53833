"""`forget`."""

from gridmanager.core.text import plural
from gridmanager.report.history import History
from gridmanager.service.api import protocol
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.site_filter import is_meant, known_sites, no_such_site
from gridmanager.service.api.views import Json
from gridmanager.service.observe.assembly import ObserveMode
from gridmanager.service.quality.ledger import Ledger
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.drains import applies
from gridmanager.service.state.fleet import SiteState

MOST_NAMED = 5


class Forgetting:
    def __init__(self, runtime: Runtime, observe: ObserveMode, ledger: Ledger, history: History) -> None:
        self._announcer, self._ledger, self._history = runtime.announcer, ledger, history
        self._fleet, self._local, self._registry = observe.fleet, observe.local, observe.registry
        self._stale_copies = observe.sites.stale_copies

    async def forget(self, request: protocol.Forget, by: str) -> list[Json]:
        if not await self._local.read():
            raise RefusalError(Exit.UNKNOWN, f"the local queue can't be read: {self._local.state.reason}")
        await self._ledger.catch_up()  # Or counting its last jobs would bring the site back.
        names = [each for each in await known_sites(self._fleet, self._history) if is_meant(request.resource, each)]
        if not names:
            raise no_such_site(request.resource)
        sites = [site for name in names if (site := self._fleet.sites.get(name.key))]
        if busy := [f"{site.name.schedd} has {plural(jobs, 'job')}" for site in sites if (jobs := _jobs(site))]:
            rest = f", and {plural(len(busy) - MOST_NAMED, 'more site')} have some" if len(busy) > MOST_NAMED else ""
            advice = "Drain it and wait, or `move` or remove them. Nothing was forgotten."
            raise RefusalError(Exit.BAD_NEWS, f"{', '.join(busy[:MOST_NAMED])}{rest}. {advice}")
        copies = {site.name: _copies(site) for site in sites}
        for site in () if request.dry_run else sites:
            self._stale_copies.give_up(site)
            self._registry.forget(site)
            message = f"{site.name.schedd} is forgotten."
            self._announcer.say_of_site(
                site.name, "site_forgotten", message, by=by, reason=request.reason, copies=copies[site.name]
            )
        if not request.dry_run and not await self._history.flush():
            raise RefusalError(Exit.BAD_NEWS, "it is forgotten, but that can't be saved and a restart would undo it")
        drains = [each for each in self._fleet.drains if not each.owner and not each.group]
        return [
            {
                "resource": str(name),
                "site": name.schedd,
                "changed": name in copies,
                "copies": copies.get(name, 0),
                "drained": any(applies(each, name) for each in drains),
            }
            for name in names
        ]


def _jobs(site: SiteState) -> int:
    return sum(len(resource.jobs) for resource in site.resources.values())


def _copies(site: SiteState) -> int:
    return len({*site.orphans, *(copy for resource in site.resources.values() for copy in resource.stale_copies)})
