"""`--resource`: which sites a name, a GridResource or a glob stands for."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from gridmanager.core.downtimes import Drain
from gridmanager.core.ids import Site
from gridmanager.report import stored_incidents, stored_totals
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


@contextmanager
def readable() -> Iterator[None]:
    """Around reads of the history."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise RefusalError(Exit.UNKNOWN, f"the history database can't be read: {error}") from None


async def known_sites(fleet: Fleet, history: History) -> list[Site]:
    """Those that are in use, drained or on record."""
    with readable():
        recorded = await history.read(lambda file: [*stored_totals.resources(file), *stored_incidents.resources(file)])
    others = map(site_named, [*(drain.match for drain in fleet.drains), *recorded])
    return list(dict.fromkeys([*(site.name for site in fleet.real_sites()), *filter(None, others)]))


async def require_known(text: str | None, fleet: Fleet, history: History) -> None:
    """For a question about the past. Refuses a text that means no known site."""
    if text is None or any(is_meant(text, site.name) for site in fleet.real_sites()):
        return
    if not any(is_meant(text, site) for site in await known_sites(fleet, history)):
        raise no_such_site(text)
