"""The kinds of site, by the first words of a `GridResource`. Importing this loads no driver's client library."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from pkgutil import resolve_name

from gridmanager.core.credentials import Identity
from gridmanager.core.ids import JobLocation, MalformedError, Site
from gridmanager.core.jobs import LocalJob
from gridmanager.drivers.arc import names as arc
from gridmanager.drivers.condor import names as condor
from gridmanager.drivers.interface import Driver, GridType
from gridmanager.drivers.slurm import names as slurm

GRID_TYPES: dict[str, GridType] = {each.name: each for each in (condor.GRID_TYPE, arc.GRID_TYPE, slurm.GRID_TYPE)}


def load_drivers(names: Iterable[str]) -> dict[str, type[Driver]]:
    """For children only."""
    return {name: resolve_name(GRID_TYPES[name].driver) for name in names}


def grid_type_of(text: str) -> GridType | None:
    """By the first words of a `GridResource` or a `GridJobId`."""
    words = " ".join(text[:100].lower().split()[:2]) + " "
    return next((each for each in GRID_TYPES.values() if words.startswith(f"{each.prefix} ")), None)


def our_jobs(constraint: str, grid_types: Iterable[str]) -> str:
    """True or false, never undefined, so that its negation leaves every other job to the stock gridmanager."""
    tests = [
        " && ".join(f'split(GridResource)[{index}] == "{word}"' for index, word in enumerate(prefix.split()))
        for prefix in (GRID_TYPES[name].prefix for name in grid_types)
    ]
    served = tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"
    return f"((JobUniverse == 9 && {served} && ({constraint})) =?= true)"


def matches(glob: str, site: Site) -> bool:
    """On the site's name, or on its whole GridResource."""
    return site.grid_type in GRID_TYPES and GRID_TYPES[site.grid_type].matches(glob.lower(), site)


def _grid_type(text: str, form: Callable[[GridType], str]) -> GridType:
    if found := grid_type_of(text):
        return found
    forms = " or ".join(f"'{form(each)}'" for each in GRID_TYPES.values())
    raise MalformedError(f"{text!r} is not of the form {forms}")


@lru_cache(maxsize=8192)
def parse_resource(text: str) -> Site:
    return _grid_type(text, lambda each: each.resource_form).parse_resource(text)


def parse_job_id(text: str) -> tuple[Site | None, str | None]:
    """The site and the remote id in a `GridJobId`, as far as it has them."""
    return _grid_type(text, lambda each: each.job_id_form).parse_job_id(text)


@lru_cache(maxsize=1024)
def parse_alternatives(text: str) -> tuple[Site, ...]:
    entries = [entry.strip() for entry in text.split(",") if entry.strip()]
    for entry in entries:
        if len(entry.split()) > len(str(parse_resource(entry)).split()):  # Most likely a comma is missing.
            raise MalformedError(f"{entry!r} is not of the form '{_grid_type(entry, str).resource_form}'")
    return tuple(dict.fromkeys(map(parse_resource, entries)))


def listed_sites(local: LocalJob) -> tuple[Site, ...]:
    """The sites that the job names, the one it was submitted for first. Raises MalformedError."""
    first = parse_resource(local.origin or local.grid_resource)
    return tuple(dict.fromkeys((first, *parse_alternatives(local.alternatives or ""))))


def identity_at(site: Site, local: LocalJob) -> Identity:
    """Who the job is to that site."""
    if GRID_TYPES[site.grid_type].takes_credentials:
        return Identity(local.account, local.token, local.proxy)
    return Identity(local.account)


def location_of(local: LocalJob) -> JobLocation:
    if local.forged:
        return JobLocation(problem="GlobalJobId is not the one that the schedd gave the job")
    try:
        site = parse_resource(local.grid_resource)
    except MalformedError as error:
        return JobLocation(problem=f"GridResource {error}")
    if (kind := GRID_TYPES[site.grid_type]).needs_credential and not (local.token or local.proxy or local.grid_job_id):
        return JobLocation(
            problem=f"ScitokensFile and x509userproxy are both unset, and its {kind.noun} needs one of them"
        )
    try:
        return _location_of_copy(local, local.grid_job_id) if local.grid_job_id else JobLocation(site)
    except MalformedError as error:
        return JobLocation(problem=f"GridJobId {error}")


def _location_of_copy(local: LocalJob, grid_job_id: str) -> JobLocation:
    """If the id names no site, it is the one that we noted, since GridResource may have been edited.

    An owner can edit that note too, so it never says where a job is to go.
    """
    named, remote_id = parse_job_id(grid_job_id)
    site = named or parse_resource((remote_id and local.sent_to) or local.grid_resource)
    if remote_id and grid_type_of(grid_job_id) is not GRID_TYPES[site.grid_type]:
        raise MalformedError(f"{grid_job_id!r} is for another kind of site than {site}")
    return JobLocation(site, remote_id)
