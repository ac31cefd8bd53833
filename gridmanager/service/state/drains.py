"""Which sites a drain is for, and what tells one drain from another."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec

from gridmanager.core.downtimes import Drain
from gridmanager.core.ids import MalformedError, Site
from gridmanager.drivers import matches, parse_resource

_HOST = re.compile(r"<?(?:.*@)?([^:?>]*)")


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


@lru_cache(maxsize=8192)
def hosts_of(site: Site) -> frozenset[str]:
    """Those in its name and its pool's, since a CE may go by an alias in one. A pool with spares names no one CE."""
    names = (name.lower() for name in (site.schedd, site.pool) if name != site.grid_type and "," not in name)
    return frozenset(found[1].removesuffix(".") for found in map(_HOST.match, names) if found and found[1])


def applies(drain: Drain, site: Site) -> bool:
    if drain.feed:
        return drain.match in hosts_of(site)
    named = site_named(drain.match)
    return named == site if named else matches(drain.match, site)


def sites_under(drains: Iterable[Drain], sites: Sequence[Site]) -> dict[Drain, list[Site]]:
    """As `applies` has it, at a cost that a long feed doesn't multiply."""
    by_host = defaultdict(list)
    for site in sites:
        for host in hosts_of(site):
            by_host[host].append(site)
    return {
        drain: by_host[drain.match] if drain.feed else [site for site in sites if applies(drain, site)]
        for drain in drains
    }


def key_of(drain: Drain) -> str:
    """It is stored. Recurrences that overlap are one downtime, and so is an announcement whose times are changed."""
    if drain.feed:
        return msgspec.json.encode([drain.match, drain.feed, drain.entry]).decode()
    site, when = site_named(drain.match), drain.cron or drain.start
    return msgspec.json.encode([site.key if site else drain.match.lower(), drain.owner, drain.group, when]).decode()


def id_of(drain: Drain) -> str:
    """For people. It needs no storing, and every instance on a host gives one drain the same."""
    return hashlib.sha256(key_of(drain).encode()).hexdigest()[:8]
