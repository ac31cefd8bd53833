"""Which sites a drain is for."""

from gridmanager.core.downtimes import Drain
from gridmanager.core.ids import MalformedError, Site
from gridmanager.drivers import matches, parse_resource


def site_named(text: str) -> Site | None:
    """The site, if the text is a whole GridResource and no glob."""
    try:
        site = parse_resource(text)
    except MalformedError:
        return None
    return None if "*" in text or is_glob(site.schedd) else site


def is_glob(text: str) -> bool:
    """An IPv6 address has brackets too."""
    return "*" in text or "?" in text or ("[" in text and ":" not in text.partition("[")[2].partition("]")[0])


def applies(drain: Drain, site: Site) -> bool:
    named = site_named(drain.match)
    return named == site if named else matches(drain.match, site)
