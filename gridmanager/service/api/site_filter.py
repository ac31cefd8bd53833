"""`--resource`: which sites a name, a GridResource or a glob stands for."""

import sqlite3
from collections.abc import Callable
from functools import cache

from gridmanager.core.downtimes import Drain
from gridmanager.core.ids import Site
from gridmanager.report import stored_totals
from gridmanager.report.history import History
from gridmanager.service.api.protocol import NO_SITE, Exit, RefusalError
from gridmanager.service.state.drains import applies, site_named
from gridmanager.service.state.fleet import Fleet


def is_meant(text: str, site: Site) -> bool:
    return site.is_called(text) or applies(Drain(" ".join(text.split())), site)


def site_test(text: str | None) -> Callable[[str], bool]:
    """Tells whether a GridResource is meant. With no text, all are."""

    @cache
    def test(resource: str) -> bool:
        return text is None or ((site := site_named(resource)) is not None and is_meant(text, site))

    return test


def no_such_site(text: str) -> RefusalError:
    return RefusalError(Exit.USAGE, f"{NO_SITE} {text!r}; `gridmanager status` lists the sites that jobs use")


async def require_known(text: str | None, fleet: Fleet, history: History) -> None:
    """For a question about the past. Refuses a text that means no site, whether in use, drained or on record."""
    test = site_test(text)
    present = [*(str(site.name) for site in fleet.real_sites()), *(drain.match for drain in fleet.drains)]
    if text is None or any(map(test, present)):
        return
    try:
        recorded = await history.read(stored_totals.resources)
    except (OSError, sqlite3.Error) as error:
        raise RefusalError(Exit.UNKNOWN, f"the history database can't be read: {error}") from None
    if not any(map(test, recorded)):
        raise no_such_site(text)
